"""Coordinates on a coarse grid over an image, each a bump that bilinear upsampling would give."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_CELLS = 8  # Importance is pooled over this many cells a side.


class Coordinates(NamedTuple):
    """Each bump is the product of a weight for each row, column and channel of the image."""

    nodes: tuple[jax.Array, ...]
    rows: jax.Array
    columns: jax.Array
    channels: jax.Array

    @classmethod
    def draw(
        cls,
        key: jax.Array,
        weights: jax.Array,
        count: int,
        sides: jax.Array,
        shape: tuple[int, ...],
    ) -> "Coordinates":
        """Distinct nodes of a grid with these `sides`, which is the top left part of `weights`."""
        row, column, _ = jnp.indices(weights.shape, sparse=True)
        odds = jnp.where((row < sides[0]) & (column < sides[1]), weights, 0).ravel()
        chosen = jax.random.choice(key, odds.size, (count,), replace=False, p=odds / odds.sum())
        nodes = jnp.unravel_index(chosen, weights.shape)
        rows, columns = (_hats(nodes[axis], sides[axis], shape[axis]) for axis in (0, 1))
        return cls(nodes, rows, columns, jax.nn.one_hot(nodes[2], shape[2]))

    def bumps(self) -> jax.Array:
        return jnp.einsum("bh,bw,bc->bhwc", *self[1:], precision="highest")

    def dot(self, image: jax.Array) -> jax.Array:
        return jnp.einsum("hwc,bh,bw,bc->b", image, *self[1:], precision="highest")

    def combined(self, amounts: jax.Array) -> jax.Array:
        return jnp.einsum("b,bh,bw,bc->hwc", amounts, *self[1:], precision="highest")


def importance(delta: jax.Array, sides: jax.Array, nodes: tuple[int, ...]) -> jax.Array:
    """For each node, the largest |delta| in its part of the image, and a little for all."""
    cell = [-(-side // _CELLS) for side in delta.shape[:2]]
    padding = [(0, _CELLS * cell[axis] - delta.shape[axis]) for axis in (0, 1)]
    padded = jnp.pad(jnp.abs(delta), [*padding, (0, 0)])
    peaks = padded.reshape(_CELLS, cell[0], _CELLS, cell[1], -1).max(axis=(1, 3))
    row, column = (jnp.arange(nodes[i]) * delta.shape[i] // (sides[i] * cell[i]) for i in (0, 1))
    return peaks.at[row[:, None], column].get(mode="clip") + peaks.mean() / 10 + 1e-12


def _hats(nodes: jax.Array, grid: jax.Array, side: int) -> jax.Array:
    position = jnp.clip((jnp.arange(side) + 0.5) * (grid / side) - 0.5, 0, grid - 1)
    return jnp.maximum(1 - jnp.abs(position - nodes[:, None]), 0)

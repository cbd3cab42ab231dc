"""Pooling and depthwise convolution as slices and elementwise operations, which XLA vectorises.

Each axis is padded and folded into [tiles, stride]. The value at one offset in every window is
then a plain slice of the folded array.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_WINDOW = 49  # The program grows with the window.


def reduce_rule(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    *,
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
    **geometry: Any,
) -> Callable[..., jax.Array] | None:
    """Replaces max-pooling and sum-pooling. The gradient of the latter is a sum-pooling too."""
    if math.prod(geometry["window_dimensions"]) > MAX_WINDOW or max(window_dilation) > 1:
        return None

    def pool(x: jax.Array) -> jax.Array:
        blank = 0 if combine is jnp.add else -jnp.inf
        cells = cells_of(_dilate(x, blank, base_dilation), blank, **geometry)
        return functools.reduce(combine, cells).squeeze(_odd_axes(x))

    return pool


def max_gradient_rule(*, select_prim: Any, **geometry: Any) -> Callable[..., jax.Array] | None:
    """Replaces the gradient of max-pooling. As in the original, a tie goes to the first."""
    window, strides = geometry["window_dimensions"], geometry["window_strides"]
    if math.prod(window) > MAX_WINDOW or select_prim is not jax.lax.ge_p:
        return None

    def scatter(cotangent: jax.Array, x: jax.Array) -> jax.Array:
        largest, *cells = cells_of(x, -jnp.inf, **geometry)
        winner = jnp.zeros(largest.shape, jnp.int32)
        for number, cell in enumerate(cells, 1):
            winner, largest = jnp.where(cell > largest, number, winner), jnp.maximum(cell, largest)
        # Without the barrier, XLA would find the winner again for every cell.
        winner = jax.lax.optimization_barrier(winner)
        cotangent, zero = cotangent.reshape(winner.shape), jnp.zeros((), cotangent.dtype)

        # A window spans `reach` tiles; each adds its share of the gradient, shifted into place.
        reach = [math.ceil(size / stride) for size, stride in zip(window, strides, strict=True)]
        numbers = _fold(_cell_numbers(window, np.multiply(reach, strides)), strides)
        shares = []
        for shift in np.ndindex(*reach):
            tile = numbers[tuple(part for i in shift for part in (slice(i, i + 1), slice(None)))]
            margins = [
                m for i, n in zip(shift, reach, strict=True) for m in ((i, n - 1 - i), (0, 0))
            ]
            shares.append(
                jnp.where(jnp.pad(winner, margins) == tile, jnp.pad(cotangent, margins), 0)
            )
        folded = functools.reduce(jnp.add, shares)
        padded = folded.reshape(np.multiply(folded.shape[::2], strides))
        sides = zip(geometry["padding"], x.shape, padded.shape, strict=True)
        return jax.lax.pad(padded, zero, [(-low, n + low - m, 0) for (low, _), n, m in sides])

    return scatter


def depthwise(
    x: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
) -> jax.Array:
    """A channels-last convolution that has one filter for each channel."""
    x = _dilate(x, 0, (1, *dilation, 1))
    cells = cells_of(x, 0, (1, *kernel.shape[:-2], 1), (1, *strides, 1), ((0, 0), *padding, (0, 0)))
    weights = kernel.reshape(len(cells), -1)
    terms = [cell.squeeze(_odd_axes(x)) * weights[i] for i, cell in enumerate(cells)]
    return functools.reduce(jnp.add, terms)


def _dilate(x: jax.Array, blank: float, dilation: Sequence[int]) -> jax.Array:
    return jax.lax.pad(x, jnp.array(blank, x.dtype), [(0, 0, d - 1) for d in dilation])


def cells_of(
    x: jax.Array,
    blank: float,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> list[jax.Array]:
    """For each offset within a window, its values over all windows, as [n₀, 1, n₁, 1, …]."""
    counts, margins = [], []
    for n, size, stride, (low, high) in zip(
        x.shape, window_dimensions, window_strides, padding, strict=True
    ):
        counts.append(max(0, (n + low + high - size) // stride + 1))
        margins.append((low, (counts[-1] + (size - 1) // stride) * stride - n - low, 0))
    folded = _fold(jax.lax.pad(x, jnp.array(blank, x.dtype), margins), window_strides)

    def cell(offsets: tuple[int, ...]) -> jax.Array:
        starts = [i for pair in map(divmod, offsets, window_strides) for i in pair]
        sizes = [n for count in counts for n in (count, 1)]
        return jax.lax.slice(folded, starts, np.add(starts, sizes).tolist())

    return [cell(offsets) for offsets in np.ndindex(*window_dimensions)]


def _cell_numbers(window: Sequence[int], shape: Any) -> jax.Array:
    """Each cell's number in a window that is padded to `shape` with −1."""
    numbers = jnp.arange(math.prod(window), dtype=jnp.int32).reshape(window)
    return jnp.pad(numbers, [(0, n) for n in np.subtract(shape, window)], constant_values=-1)


def _fold(x: jax.Array, strides: Sequence[int]) -> jax.Array:
    return x.reshape([m for n, s in zip(x.shape, strides, strict=True) for m in (n // s, s)])


def _odd_axes(x: jax.Array) -> tuple[int, ...]:
    return tuple(range(1, 2 * x.ndim, 2))

"""Stored points, searched a chunk at a time, so that no table of all distances is ever held."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.devices import pad_rows
from advjax.core.frozen import Frozen
from advjax.detectors.parts.scales import Standardizer

_CHUNK = 2048
_FAR = 1e30
_FLOOR = 1e-12


class Store(Frozen):
    """Arrays are [chunks, size, ...]. Padding has the label −1. Each method takes one query.

    Attributes:
        origin: subtracted from `points` and from each query. Without it, a common offset cancels
            the significant digits of ‖p‖² − 2p·q + ‖q‖².
        floor: a squared distance that is negligible at the scale of the points.
    """

    points: jax.Array
    labels: jax.Array
    lengths: jax.Array  # Squared.
    origin: Any = 0.0
    floor: float = _FLOOR

    @classmethod
    def of(cls, points: Any, labels: Any = None, centered: bool = True) -> Self:
        points = np.asarray(points, np.float32).reshape(len(points), -1)
        labels = np.zeros(len(points), np.int32) if labels is None else np.asarray(labels, np.int32)
        standardizer = Standardizer.fit(points)
        origin = standardizer.mean if centered else 0.0
        points = points - np.asarray(origin, np.float32)
        chunks = -(-len(points) // _CHUNK)
        size = -(-len(points) // chunks)

        def folded(array: np.ndarray, padding: Any) -> jax.Array:
            padded = pad_rows(array, chunks * size, padding)
            return jnp.asarray(padded.reshape(chunks, size, *array.shape[1:]))

        return cls(
            points=folded(points, 0),
            labels=folded(labels, -1),
            lengths=folded(np.square(points).sum(axis=1), _FAR),
            origin=origin,
            floor=_FLOOR * standardizer.scale**2,
        )

    def nearest(self, query: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """The rows of the `count` nearest points, and their squared distances, nearest first."""
        closeness, rows = self._highest(lambda chunk: -chunk.squares(query), count)
        return rows, -closeness

    def aligned(self, query: jax.Array, count: int) -> jax.Array:
        """The rows of the `count` points that have the largest product with the query."""
        return self._highest(lambda c: jnp.where(c.labels < 0, -_FAR, c.points @ query), count)[1]

    def log_kernel_sum(self, query: jax.Array, bandwidth: Any, label: Any = None) -> jax.Array:
        """log Σ exp(−d²/2σ²), over all points or those of one class."""

        def partial_sum(chunk: Store) -> jax.Array:
            counted = chunk.labels >= 0 if label is None else chunk.labels == label
            terms = jnp.where(counted, -chunk.squares(query) / (2 * bandwidth**2), -_FAR)
            return jax.nn.logsumexp(terms)

        return jax.nn.logsumexp(self._map_chunks(partial_sum))

    def ranks(self, query: jax.Array, squares: jax.Array) -> jax.Array:
        """For each squared distance, the share of the points that are nearer."""
        counts = self._map_chunks(lambda c: (c.squares(query) < squares[:, None]).sum(axis=1))
        return counts.sum(axis=0) / (self.labels >= 0).sum()

    def squares(self, query: jax.Array) -> jax.Array:
        """The squared distances to the points of one chunk."""
        query = query - self.origin
        return jnp.maximum(self.lengths - 2 * (self.points @ query) + query @ query, 0)

    def at(self, rows: jax.Array) -> "Store":
        """These points, as one chunk."""
        arrays = self._get_arrays().items()
        return self.replace(**{name: x.reshape(-1, *x.shape[2:])[rows] for name, x in arrays})

    def _get_arrays(self) -> dict[str, jax.Array]:
        return {"points": self.points, "labels": self.labels, "lengths": self.lengths}

    def _map_chunks(self, function: Callable[["Store"], Any]) -> Any:
        return jax.lax.map(lambda chunk: function(self.replace(**chunk)), self._get_arrays())

    def _highest(self, merit: Callable[["Store"], jax.Array], count: int) -> Any:
        size = self.labels.shape[1]
        values, rows = self._map_chunks(lambda c: jax.lax.top_k(merit(c), min(count, size)))
        values, places = jax.lax.top_k(values.ravel(), count)
        return values, (rows + size * jnp.arange(len(rows))[:, None]).ravel()[places]


def root(squares: jax.Array, floor: Any = _FLOOR) -> jax.Array:
    """A square root that has a gradient at 0. The default `floor` is for values of unit scale."""
    return jnp.sqrt(squares + floor)

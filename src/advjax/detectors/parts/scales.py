"""The scale of fitted data, to which every floor and ridge is relative."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.frozen import Frozen


def estimate_scale(points: Any) -> float:
    """The root mean variance of the columns of `points`; always positive.

    For constant columns it is their root mean square, and 1 if every value is 0.

    >>> estimate_scale([[1.0], [5.0]]), estimate_scale([[3.0], [3.0]]), estimate_scale([[0.0]])
    (2.0, 3.0, 1.0)
    """
    points = np.asarray(points, np.float64)
    return float(np.sqrt((points - points[0]).var(axis=0).mean() or np.square(points).mean() or 1))


class Standardizer(Frozen):
    """Centres each feature and divides all by one scale, so that dead units are not amplified."""

    mean: jax.Array
    scale: float

    @classmethod
    def fit(cls, points: np.ndarray) -> Self:
        mean = jnp.asarray(points.mean(axis=0, dtype=np.float64), np.float32)
        return cls(mean=mean, scale=estimate_scale(points))

    def __call__(self, points: jax.Array) -> jax.Array:
        return (points - self.mean) / self.scale

    def fold_into(self, kernel: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The dense layer on raw features that equals (`kernel`, `bias`) on standardised ones."""
        kernel = kernel / self.scale
        return kernel, bias - jnp.matmul(self.mean, kernel, precision="highest")

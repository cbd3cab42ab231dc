"""Small fitted maps: projections, the logistic head, and a common scale for scores."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.frozen import Frozen
from advjax.detectors.parts.scales import estimate_scale

_KNOTS = 41
_RESOLUTION = 1e-6  # A smaller relative deviation is float32 rounding error.


class Projection(Frozen):
    """Onto the leading principal components."""

    mean: jax.Array
    basis: jax.Array

    @classmethod
    def fit(cls, points: Any, most: int, whiten: bool = False) -> Self:
        from sklearn.decomposition import PCA  # Slow to import.

        points = np.asarray(points, np.float64)
        with np.errstate(invalid="ignore"):  # Constant features explain 0/0 of the variance.
            found = PCA(min(most, *points.shape), random_state=0).fit(points)
        variances = found.explained_variance_
        # The floor keeps dead units from being blown up.
        floor = 1e-3 * variances.mean() + (_RESOLUTION * estimate_scale(points)) ** 2
        basis = found.components_.T / (np.sqrt(variances + floor) if whiten else 1)
        if len(variances) < points.shape[1]:
            # Rounding error alone would select which part of the null space is kept.
            basis = basis * (variances > _RESOLUTION**2 * variances.sum())
        return cls(**as_weights({"mean": found.mean_, "basis": basis}))

    def __call__(self, points: Any) -> jax.Array:
        return jnp.matmul(points - self.mean, self.basis, precision="highest")


class Logistic(Frozen):
    """The logit of an L2-regularised logistic regression on standardised features."""

    weights: jax.Array
    bias: float

    @classmethod
    def fit(cls, negatives: Any, positives: Any) -> Self:
        from sklearn.linear_model import LogisticRegression  # Slow to import.

        features, classes = labelled(negatives, positives)
        mean, spread = features.mean(axis=0), features.std(axis=0)
        spread[spread <= _RESOLUTION * np.abs(mean)] = np.inf  # A constant feature has weight 0.
        found = LogisticRegression(class_weight="balanced", max_iter=1000)
        weights = found.fit((features - mean) / spread, classes).coef_[0] / spread
        return cls(weights=as_weights(weights), bias=found.intercept_[0] - weights @ mean)

    def __call__(self, features: jax.Array) -> jax.Array:
        return features @ self.weights + self.bias


class Rank(Frozen):
    """A score's place among clean scores, from 0 to 1, with straight tails beyond them."""

    knots: jax.Array
    levels: jax.Array

    @classmethod
    def fit(cls, scores: Any) -> Self:
        scores = np.sort(np.asarray(scores, np.float32))
        knots = np.unique(np.quantile(scores, np.linspace(0, 1, _KNOTS), method="nearest"))
        levels = np.mean([np.searchsorted(scores, knots, side) for side in ("left", "right")], 0)
        # One more knot at each end gives the tails the mean slope.
        reach = float(np.ptp(scores)) or estimate_scale(scores)
        knots = np.concatenate([[knots[0] - reach], knots, [knots[-1] + reach]])
        levels = np.concatenate([[-1], levels / len(scores), [2]])
        return cls(**as_weights({"knots": knots, "levels": levels}))

    def __call__(self, score: jax.Array) -> jax.Array:
        return jnp.interp(score, self.knots, self.levels, "extrapolate", "extrapolate")


def labelled(negatives: Any, positives: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows of both in float64, and whether each is a positive."""
    rows = np.concatenate([negatives, positives], dtype=np.float64)
    return rows, np.arange(len(rows)) >= len(negatives)


def as_weights(tree: Any) -> Any:
    return jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), tree)

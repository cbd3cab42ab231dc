"""A Gaussian mixture for each class."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.devices import pad_rows
from advjax.core.errors import check_count
from advjax.core.frozen import static
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.heads import Projection, as_weights
from advjax.detectors.parts.looks import Look
from advjax.detectors.parts.material import Material

_RIDGE, _QUANTILE, _ENOUGH = 0.01, 0.95, 19


class FittedIDefender(FittedDetector):
    """Arrays are [classes, components, ...]. `constants` holds each weight and determinant."""

    reads_pooled = True

    projection: Projection
    means: jax.Array
    factors: jax.Array
    constants: jax.Array
    offsets: jax.Array

    def measure(self, look: Look, key: Any) -> jax.Array:
        gaps = self.projection(look.pooled[-1]) - self.means[look.label]
        squares = jnp.square((gaps[:, :, None] * self.factors[look.label]).sum(axis=1)).sum(axis=1)
        log_density = jax.nn.logsumexp(self.constants[look.label] - squares / 2)
        return -log_density - self.offsets[look.label]


class IDefender(Detector):
    """s = −log Σ_j w_j·N(h(x); μ_j, Σ_j) for the predicted class, on the last hidden layer.

    Zheng and Hong, "Robust detection of adversarial attacks by modeling the intrinsic properties of
    deep neural networks", NeurIPS 2018. For their threshold for each class, s has that class's 95%
    quantile on held-out images taken off, or the pooled one if it has under 19.

    Attributes:
        mixtures: the most Gaussians for a class. Their number doubles while held-out images gain.
        components: the most dimensions that PCA keeps.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.IDefender(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    mixtures: int = static(default=8)
    components: int = static(default=64)

    def learn(self, material: Material) -> FittedIDefender:
        groups, features = material.by_class(4), material.looks().pooled[-1]
        projection = Projection.fit(features, self.components, whiten=True)
        points = np.asarray(projection(features), np.float64)
        parts = [np.split(points[rows], [len(rows) // 4]) for rows in groups]
        found = [self._mixture(*part) for part in parts]
        costs = [-mix.score_samples(held) for mix, (held, _) in zip(found, parts, strict=True)]
        offsets = [own if len(own) >= _ENOUGH else np.concatenate(costs) for own in costs]
        most = max(mix.n_components for mix in found)

        def stacked(arrays: Any, padding: float = 0) -> np.ndarray:
            return np.stack([pad_rows(array, most, padding) for array in arrays])

        scales = [
            np.log(mix.precisions_cholesky_.diagonal(0, 1, 2) / math.tau**0.5).sum(1)
            for mix in found
        ]
        arrays = {
            "means": stacked(mix.means_ for mix in found),
            "factors": stacked(mix.precisions_cholesky_ for mix in found),
            "constants": stacked(
                (np.log(mix.weights_) + own for mix, own in zip(found, scales, strict=True)), -1e30
            ),
            "offsets": np.array([np.quantile(own, _QUANTILE) for own in offsets]),
        }
        arrays = jax.tree.map(material.scatter_classes, arrays)
        return FittedIDefender(model=material.model, projection=projection, **as_weights(arrays))

    def _mixture(self, held: np.ndarray, points: np.ndarray) -> Any:
        from sklearn.mixture import GaussianMixture  # Slow to import.

        best, count = None, 1
        while count <= min(self.mixtures, len(np.unique(points, axis=0))):
            found = GaussianMixture(count, reg_covar=_RIDGE, random_state=0).fit(points)
            if best is not None and found.score(held) <= best.score(held):
                break
            best, count = found, 2 * count
        return best

    def validate(self) -> None:
        check_count("mixtures", self.mixtures)
        check_count("components", self.components)

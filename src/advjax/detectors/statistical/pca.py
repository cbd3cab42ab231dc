"""The variance of the last whitened components."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.errors import check_real
from advjax.core.inputs import to_unit
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.heads import Projection, as_weights
from advjax.detectors.parts.looks import Look
from advjax.detectors.parts.material import Material

_TILE = 32
_RELATIVE_FLOOR = 1.5e-7
_ROUNDING = 1e-3  # Below this, the variance of a blank border is rounding error.


class FittedPCA(FittedDetector):
    passes = 0

    tail: Projection

    def measure(self, look: Look, key: Any) -> jax.Array:
        return jnp.log(jnp.maximum(self.tail(_tiles(look.image)).var(), _ROUNDING))


class PCA(Detector):
    """s = log Var{uᵢᵀ(x − μ)/√(λᵢ + floor)} over the components of least variance λᵢ.

    Hendrycks and Gimpel, "Early methods for detecting adversarial images", ICLR 2017 workshop. An
    image with a side over 32 pixels is cut into tiles, which share one decomposition. With fewer
    images than values in a tile, the tail is whatever they never showed.

    Attributes:
        tail: the share of the components. The paper has 0.11 for MNIST and 0.19 for CIFAR-10.
        floor: a variance. By default it is 1.5e-7 of the mean variance of a pixel value.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.PCA(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    tail: float = 0.15
    floor: float | None = None

    def learn(self, material: Material) -> FittedPCA:
        count, total, products = 0, 0.0, 0.0
        for images in np.array_split(material.images, -(-material.images.size // 2**24)):
            tiles = _tiles(to_unit(images)).astype(np.float64)
            count += len(tiles)
            total += tiles.sum(axis=0)
            products += tiles.T @ tiles
        mean = np.asarray(total) / count
        kept = min(max(2, round(self.tail * len(mean))), len(mean))
        covariance = products / count - np.outer(mean, mean)
        # LAPACK's search for a subset can drop vectors where many variances are zero.
        variances, vectors = np.linalg.eigh(covariance)
        # The variance of constant images is rounding error, and that of black ones is 0.
        mean_variance = max(variances.mean(), 1e-12 * np.square(mean).mean()) or 1
        floor = self.floor or _RELATIVE_FLOOR * mean_variance
        basis = vectors[:, :kept] / np.sqrt(np.maximum(variances[:kept], 0) + floor)
        tail = Projection(**as_weights({"mean": mean, "basis": basis}))
        return FittedPCA(model=material.model, tail=tail)

    def validate(self) -> None:
        check_real("tail", self.tail, positive=True, below=1)
        if self.floor is not None:
            check_real("floor", self.floor, positive=True)


def _tiles(images: Any) -> Any:
    """[tiles, values], from an image or several. The last tiles overlap, so that none is cut."""
    rows, columns = (_windows(side) for side in images.shape[-3:-1])
    tiles = images[..., rows[:, None, :, None], columns[None, :, None, :], :]
    return tiles.reshape(-1, math.prod(tiles.shape[-3:]))


def _windows(side: int) -> np.ndarray:
    size = min(side, _TILE)
    return np.minimum(np.arange(0, side, size), side - size)[:, None] + np.arange(size)

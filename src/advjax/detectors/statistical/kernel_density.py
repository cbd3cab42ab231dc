"""Kernel density in the last hidden layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.errors import check_real
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.heads import as_weights
from advjax.detectors.parts.looks import Look, over_rows
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.store import Store

_TRIED = 256
_MULTIPLES = np.geomspace(1 / 4, 4, 9, dtype=np.float32)


class FittedKernelDensity(FittedDetector):
    reads_pooled = True

    store: Store
    counts: jax.Array
    bandwidth: float

    def measure(self, look: Look, key: Any) -> jax.Array:
        total = self.store.log_kernel_sum(look.pooled[-1], self.bandwidth, look.label)
        return jnp.log(self.counts[look.label]) - total


class KernelDensity(Detector):
    """s = −log mean exp(−‖h(x) − hᵢ‖²/2σ²) over the stored images of the predicted class.

    Feinman et al., "Detecting adversarial samples from artifacts", 2017. For their KD+BU, join it
    with `BayesianUncertainty` in a logistic `Ensemble`.

    Attributes:
        bandwidth: σ. By default it is the one under which held-out images are likeliest.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.KernelDensity(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    bandwidth: float | None = None

    def learn(self, material: Material) -> FittedKernelDensity:
        groups, features = material.by_class(2), material.looks().pooled[-1]
        return FittedKernelDensity(
            model=material.model,
            store=Store.of(features, material.labels),
            counts=as_weights(material.scatter_classes([len(rows) for rows in groups]).clip(1)),
            bandwidth=self.bandwidth or _likeliest(features, material.labels, groups),
        )

    def validate(self) -> None:
        if self.bandwidth is not None:
            check_real("bandwidth", self.bandwidth, positive=True)


def _likeliest(features: np.ndarray, labels: np.ndarray, groups: list[np.ndarray]) -> float:
    out = np.concatenate(
        [rows[: min(len(rows) // 2, -(-_TRIED // len(groups)))] for rows in groups]
    )
    store = Store.of(np.delete(features, out, axis=0), np.delete(labels, out))
    dimensions = max(1, np.count_nonzero(np.ptp(features, axis=0)))
    nearest = over_rows(_nearest, store, features[out])
    widths = _MULTIPLES * np.sqrt(nearest.mean() / dimensions + np.float32(store.floor))
    sums = over_rows(_log_sums, (store, widths), (features[out], labels[out]))
    return float(widths[np.argmax(sums.mean(axis=0) - dimensions * np.log(widths))])


def _nearest(store: Store, point: jax.Array) -> jax.Array:
    return store.nearest(point, 1)[1][0]


def _log_sums(shared: Any, row: Any) -> jax.Array:
    return jax.vmap(lambda width: shared[0].log_kernel_sum(row[0], width, row[1]))(shared[1])

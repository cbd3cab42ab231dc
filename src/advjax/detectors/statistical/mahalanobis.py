"""The distance to the nearest class, layer by layer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.errors import check_count, check_real
from advjax.core.frozen import static
from advjax.core.gradients import compute_gradient
from advjax.detectors.base import Detector
from advjax.detectors.metrics import auroc
from advjax.detectors.parts.combined import Combined
from advjax.detectors.parts.heads import Projection, as_weights
from advjax.detectors.parts.looks import Look, look_at, spaced
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.scales import estimate_scale

_MOST_COMPONENTS = 512
_RIDGE = 1e-4


class FittedMahalanobis(Combined):
    """Each projection whitens a layer by the covariance that its classes share."""

    projections: tuple[Projection, ...]
    means: tuple[jax.Array, ...]
    nudge: float = static(default=0.0)

    @property
    def reads_pooled(self) -> bool:  # type: ignore[override]
        return not self.nudge

    @property
    def passes(self) -> int:  # type: ignore[override]
        return 1 + 2 * len(self.means) * bool(self.nudge)

    def features(self, look: Look) -> jax.Array:
        if not self.nudge:
            return self._distances(look)

        def at(image: jax.Array) -> jax.Array:
            return self._distances(look_at(self.model, image))

        slopes = compute_gradient(self.model, at, jax.lax.stop_gradient(look.image))
        return jax.vmap(at)(look.image - self.nudge * jnp.sign(slopes)).diagonal()

    def _distances(self, look: Look) -> jax.Array:
        layers = zip(
            spaced(look.pooled, len(self.means)), self.projections, self.means, strict=True
        )
        return jnp.stack(
            [jnp.square(whiten(x) - means).sum(1).min() for x, whiten, means in layers]
        )


class Mahalanobis(Detector):
    """A logistic regression on each layer's min_k (h − μ_k)ᵀΣ⁻¹(h − μ_k), with one shared Σ.

    Lee et al., "A simple unified framework for detecting out-of-distribution samples and
    adversarial attacks", NeurIPS 2018.

    Attributes:
        layers: the most, evenly spaced. With one layer and no nudge, it needs no attacks.
        nudges: the sizes to try for a signed step that first lowers each distance. Any but 0 costs
            two more passes a layer. The paper tries 0, 0.0005, 0.001, 0.0014, 0.002, 0.005, 0.01.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.Mahalanobis(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key, adversarial=1 - images[:9])
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    layers: int = static(default=6)
    nudges: Sequence[float] = static(default=(0.0,))

    @property
    def supervised(self) -> bool:  # type: ignore[override]
        return self.layers > 1 or len(self.nudges) > 1

    def learn(self, material: Material) -> FittedMahalanobis:
        rows = material.apart() if self.supervised else slice(None)
        layers = spaced(material.looks().pooled, self.layers)
        projections, means = zip(
            *(_gaussians(x[rows], material.labels[rows]) for x in layers), strict=True
        )
        plain = FittedMahalanobis(model=material.model, projections=projections, means=means)
        if not self.supervised:
            return plain.replace(nudge=self.nudges[0])
        candidates = [plain.replace(nudge=nudge).with_head(material) for nudge in self.nudges]
        if len(candidates) == 1:
            return candidates[0]
        sides = material.negatives(), material.adversarial
        return max(candidates, key=lambda fitted: auroc(*map(fitted.score, sides)))

    def validate(self) -> None:
        check_count("layers", self.layers)
        check_real("nudges", self.nudges if np.size(self.nudges) else None, several=True)
        vars(self)["nudges"] = tuple(np.ravel(self.nudges).astype(float).tolist())


def _gaussians(features: np.ndarray, labels: np.ndarray) -> tuple[Projection, jax.Array]:
    leading = Projection.fit(features, _MOST_COMPONENTS)
    points = np.asarray(leading(features), np.float64)
    present, places = np.unique(labels, return_inverse=True)
    means = np.stack([points[labels == label].mean(axis=0) for label in present])
    residuals = points - means[places]
    variances, vectors = np.linalg.eigh(residuals.T @ residuals / len(points))
    ridge = _RIDGE * variances.mean() + 1e-12 * estimate_scale(features) ** 2
    whitener = vectors / np.sqrt(np.maximum(variances, 0) + ridge)
    basis = as_weights(np.asarray(leading.basis) @ whitener)
    return leading.replace(basis=basis), as_weights(means @ whitener)

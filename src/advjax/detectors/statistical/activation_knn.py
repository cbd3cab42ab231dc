"""The labels of an image's neighbours in a hidden layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.errors import check_choice, check_count
from advjax.core.frozen import static
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.heads import Projection
from advjax.detectors.parts.looks import Look, pick
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.store import Store, root


class FittedActivationKNN(FittedDetector):
    reads_pooled = True

    projection: Projection
    store: Store
    layer: int = static()
    neighbours: int = static()
    weights: str = static()

    def measure(self, look: Look, key: Any) -> jax.Array:
        rows, squares = self.store.nearest(self._query(look), self.neighbours)
        choices: Any = {
            "uniform": 1.0,
            "rank": jnp.arange(1, len(rows) + 1),
            "distance": squares + 1e-6,
        }
        weights = jnp.broadcast_to(1 / choices[self.weights], rows.shape)
        return (weights * (self.store.at(rows).labels != look.label)).sum() / weights.sum()

    def surrogate(self, look: Look, key: Any) -> jax.Array:
        """The log-odds against the label, when every point votes by a Gaussian kernel."""
        query = self._query(look)
        width = jax.lax.stop_gradient(root(self.store.nearest(query, self.neighbours)[1][-1]) / 3)
        labels = jnp.where(self.store.labels == look.label, -1, self.store.labels)
        others = self.store.replace(labels=labels).log_kernel_sum(query, width)
        return others - self.store.log_kernel_sum(query, width, look.label)

    def _query(self, look: Look) -> jax.Array:
        return self.projection(look.pooled[self.layer])


class ActivationKNN(Detector):
    """s = 1 − Σ wᵢ·1[yᵢ = ŷ] / Σ wᵢ over the nearest stored images, in a whitened layer.

    Carrara et al., "Adversarial image detection in deep neural networks", Multimedia Tools and
    Applications, 2019.

    Attributes:
        neighbours: how many vote; never more than a class has on average.
        weights: "uniform", "rank" for 1/i, or "distance" for 1/d².
        components: the most that PCA keeps.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.ActivationKNN(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    layer: int = static(default=-1)
    neighbours: int = static(default=50)
    weights: str = static(default="distance")
    components: int = static(default=256)

    def learn(self, material: Material) -> FittedActivationKNN:
        features = pick(material.looks().pooled, self.layer)
        projection = Projection.fit(features, self.components, whiten=True)
        return FittedActivationKNN(
            model=material.model,
            projection=projection,
            store=Store.of(projection(features), material.labels),
            layer=self.layer,
            neighbours=min(self.neighbours, len(features) // len(np.unique(material.labels))),
            weights=self.weights,
        )

    def validate(self) -> None:
        check_count("neighbours", self.neighbours)
        check_count("components", self.components)
        check_choice("weights", self.weights, ("uniform", "rank", "distance"))

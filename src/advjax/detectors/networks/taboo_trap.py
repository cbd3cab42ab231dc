"""A limit on activations that only attacks exceed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core import losses
from advjax.core.classifier import Classifier
from advjax.core.errors import check_count, check_real
from advjax.core.frozen import static
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.heads import as_weights
from advjax.detectors.parts.learning import Trained
from advjax.detectors.parts.looks import Look, look_at, over_images, spaced
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.retraining import Retraining
from advjax.detectors.parts.scales import estimate_scale


class FittedTabooTrap(FittedDetector):
    limits: jax.Array

    def measure(self, look: Look, key: Any) -> jax.Array:
        return (_peaks(look, len(self.limits)) / self.limits).max() - 1


class TabooTrap(Trained):
    """s = max_l (max h_l(x) − a_l)/a_l, for a classifier **retrained** to stay below each a_l.

    a_l is a low percentile of the layer's largest activation before retraining. The loss is
    cross-entropy + `penalty` · Σ max(h/a_l − 1, 0) over all units.

    Shumailov et al., "The Taboo Trap: behavioural detection of adversarial samples", 2018. Their
    alarm is this score at a threshold of 0. Batch statistics stay fixed in the retraining.

    Attributes:
        layers: the most, evenly spaced.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.TabooTrap(steps=5), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    learning_rate: float = static(default=2e-4)
    percentile: float = 1.0
    penalty: float = 0.01
    layers: int = static(default=6)

    def learn(self, material: Material) -> FittedTabooTrap:
        model, retraining = material.model, Retraining.create(material)
        peaks = over_images(_all_peaks, model, model, material.take_images(count=2000))
        peaks = spaced(peaks.T, self.layers)
        floors = [1e-6 * estimate_scale(layer_peaks) for layer_peaks in peaks]
        limits = as_weights(np.maximum(np.percentile(peaks, self.percentile, axis=1), floors))
        data, given = (material.images, material.labels), (retraining, limits)
        offsets = self.train(material, retraining.create_offsets(), data, given)
        return FittedTabooTrap(model=retraining.apply_offsets(offsets), limits=limits)

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        (retraining, limits), (images, labels) = given, batch
        looks = jax.vmap(look_at, (None, 0))(retraining.apply_offsets(weights), images)
        layers = zip(spaced(looks.maps, len(limits)), limits, strict=True)
        excess = sum(jax.nn.relu(layer / limit - 1).sum() for layer, limit in layers) / len(images)
        return losses.cross_entropy(looks.logits, labels).mean() + self.penalty * excess

    def validate(self) -> None:
        super().validate()
        check_real("percentile", self.percentile, below=100)
        check_real("penalty", self.penalty)
        check_count("layers", self.layers)


def _peaks(look: Look, layers: int) -> jax.Array:
    return jnp.stack([layer.ravel().max() for layer in spaced(look.maps, layers)])


def _all_peaks(model: Classifier, image: jax.Array) -> jax.Array:
    look = look_at(model, image)
    return _peaks(look, len(look.maps))

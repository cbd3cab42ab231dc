"""A second network, on the pixels."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from advjax import defenses
from advjax.core.errors import check_counts
from advjax.core.frozen import static
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.learning import Trained, initial, paired, separation
from advjax.detectors.parts.looks import Look
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.networks import ConvNet

_EIGHT_BITS = defenses.BitDepth(bits=8)


class FittedBinaryClassifier(FittedDetector):
    passes = 0

    weights: Any
    widths: tuple[int, ...] = static()

    def measure(self, look: Look, key: Any) -> jax.Array:
        return _logits(self.widths, self.weights, look.image[None])[0]


class BinaryClassifier(Trained):
    """s is the logit of a CNN that was trained to tell adversarial images from clean ones.

    It learns one attack's noise, so test it on others. It sees only 8-bit images, or it would learn
    that a value is off the grid.

    Gong, Wang and Ku, "Adversarial and clean data are not twins", 2017. It has one convolution
    before each pooling, where theirs has two.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.BinaryClassifier(steps=5), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key, adversarial=1 - images[:9])
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    supervised = True

    batch_size: int = static(default=32)
    widths: Sequence[int] = static(default=(32, 64))

    def learn(self, material: Material) -> FittedBinaryClassifier:
        widths, data = tuple(self.widths), paired(material.clean(), material.adversarial)
        start = initial(_network(widths), material.key, material.images[:1])
        return FittedBinaryClassifier(
            model=material.model, weights=self.train(material, start, data), widths=widths
        )

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        logits = _logits(tuple(self.widths), weights, jnp.concatenate(batch), key)
        return separation(*jnp.split(logits, 2))

    def validate(self) -> None:
        super().validate()
        vars(self)["widths"] = check_counts("widths", self.widths)


def _network(widths: tuple[int, ...]) -> Any:
    return ConvNet(widths, 128, dropout=0.5)


def _logits(widths: tuple[int, ...], weights: Any, images: jax.Array, key: Any = None) -> jax.Array:
    return _network(widths).apply(weights, _EIGHT_BITS.shown(images, None), key)[:, 0]

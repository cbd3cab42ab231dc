"""Redrawing an image from its logits."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from advjax.core import losses
from advjax.core.errors import check_flag
from advjax.core.frozen import static
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.learning import (
    Trained,
    gentle,
    initial,
    paired,
    separation,
)
from advjax.detectors.parts.looks import Look, look_at, looks_at, over_looks
from advjax.detectors.parts.masks import Classes, select_classes
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.networks import Perceptron, shrunk, small
from advjax.detectors.parts.retraining import Retraining
from advjax.detectors.parts.scales import Standardizer

_INPUT_DIVISOR = 4


class FittedLogitReconstruction(FittedDetector):
    decoder: Any
    judge: Any = None
    signed: bool = static()
    classes: Classes = static(default=None)

    def measure(self, look: Look, key: Any) -> jax.Array:
        if self.judge is not None:
            return _JUDGE.apply(self.judge, _evidence(self, look))[0]
        errors = _errors(self, look)
        return (errors if self.signed else jnp.abs(errors)).mean()


class LogitReconstruction(Trained):
    """s = mean |x − x̂|, where a decoder draws x̂ from the logits and the last hidden layer.

    Both pass through a bottleneck of 10 units. By default the classifier is **retrained** with the
    decoder, on cross-entropy plus the squared error.

    Hendrycks and Gimpel, "Early methods for detecting adversarial images", ICLR 2017 workshop. It
    starts from the trained classifier, and redraws a large image at 32×32.

    Attributes:
        signed: average x − x̂ itself, as the authors' code does.
        judged: instead, train a binary network on x − x̂, the logits and the confidence, as Zhou et
            al. (2024) describe it. That needs adversarial examples.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.LogitReconstruction(steps=5), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    retrain: bool = static(default=True)
    signed: bool = static(default=False)
    judged: bool = static(default=False)

    @property
    def supervised(self) -> bool:  # type: ignore[override]
        return self.judged

    def learn(self, material: Material) -> FittedLogitReconstruction:
        model, shape = material.model, material.images.shape[1:]
        material.check_labels_are_unmasked()
        material.check_mask_is_constant()
        # Retraining looks afresh at every step, and needs only the layer's scale from here.
        looks = looks_at(
            model, material.take_images(count=256) if self.retrain else material.images
        )
        standardizer = Standardizer.fit(looks.pooled[-1])
        inputs = np.zeros(looks.pooled[-1].shape[1] + len(material.list_classes()), np.float32)
        start = initial(_Decoder(small(shape)), material.key, inputs)
        data: Any = material.images, material.labels, None if self.retrain else looks
        retraining = Retraining.create(material) if self.retrain else None
        offsets = retraining.create_offsets() if retraining else {}
        fitted = FittedLogitReconstruction(
            model=model, decoder=None, signed=self.signed, classes=material.unmasked_classes
        )
        given = fitted, retraining, standardizer
        decoder, offsets = self.train(material, (start, offsets), data, given)
        fitted = fitted.replace(
            model=retraining.apply_offsets(offsets) if retraining else model,
            decoder=_fold_standardizer(decoder, standardizer),
        )
        if not self.judged:
            return fitted
        sides = material.negatives(), material.adversarial
        data = paired(*(over_looks(_evidence, fitted, images) for images in sides))
        judging = _Judging(steps=self.steps, batch_size=self.batch_size)
        start = initial(_JUDGE, material.key, data[0][0])
        return fitted.replace(judge=judging.train(material, start, data))

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        (decoder, offsets), (images, labels, looks) = weights, batch
        fitted, retraining, standardizer = given
        if self.retrain:
            looks = jax.vmap(look_at, (None, 0))(retraining.apply_offsets(offsets), images)
        looks = looks._replace(pooled=(standardizer(looks.pooled[-1]),), image=images)
        errors = jax.vmap(_errors, (None, 0))(fitted.replace(decoder=decoder), looks)
        return jnp.square(errors).mean() + losses.cross_entropy(looks.logits, labels).mean()

    def optimizer(self) -> optax.GradientTransformation:
        return gentle(super().optimizer())

    def validate(self) -> None:
        super().validate()
        for name in ("retrain", "signed", "judged"):
            check_flag(name, getattr(self, name))


class _Decoder(nn.Module):
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        drawn = Perceptron((256, math.prod(self.shape)))(nn.Dense(10)(inputs / _INPUT_DIVISOR))
        return nn.sigmoid(drawn).reshape(self.shape)


class _Judging(Trained):
    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        return separation(*(_JUDGE.apply(weights, side) for side in batch))


_JUDGE: Any = Perceptron((64, 1))


@jax.jit
def _fold_standardizer(decoder: Any, standardizer: Standardizer) -> Any:
    """The same decoder for the raw hidden layer."""
    first = decoder["params"]["Dense_0"]
    hidden, logits = jnp.split(first["kernel"], [len(standardizer.mean)])
    hidden, bias = standardizer.fold_into(hidden / _INPUT_DIVISOR, first["bias"])
    first = {"kernel": jnp.vstack([_INPUT_DIVISOR * hidden, logits]), "bias": bias}
    return {"params": decoder["params"] | {"Dense_0": first}}


def _errors(fitted: FittedLogitReconstruction, look: Look) -> jax.Array:
    logits = select_classes(look.logits, fitted.classes)
    image, inputs = shrunk(look.image), jnp.concatenate([look.pooled[-1], logits])
    drawn: Any = _Decoder(image.shape).apply(fitted.decoder, inputs)
    return image - drawn


def _evidence(fitted: FittedLogitReconstruction, look: Look) -> jax.Array:
    confidence = jax.nn.softmax(look.logits).max(keepdims=True)
    logits = select_classes(look.logits, fitted.classes) / _INPUT_DIVISOR
    return jnp.concatenate([_errors(fitted, look).ravel(), logits, confidence])

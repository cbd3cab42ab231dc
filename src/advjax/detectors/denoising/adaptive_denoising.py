"""Adaptive noise reduction."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core import losses
from advjax.core.wrappers import bpda
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.looks import Look
from advjax.detectors.parts.material import Material

_ARM = 3


class FittedAdaptiveDenoising(FittedDetector):
    passes = 2

    def measure(self, look: Look, key: Any) -> jax.Array:
        return -losses.margin(self.model(bpda(denoised)(look.image)[None])[0], look.label)


class AdaptiveDenoising(Detector):
    """s = max_{k≠ŷ} z_k(R(x)) − z_ŷ(R(x)), which is positive if the filter R changes the class.

    R rounds down to 2 levels if the image's entropy is under 4 bits, and to 4 if under 5. Otherwise
    it rounds to 6, and takes the mean over a 13-pixel cross wherever that is nearer to the image.

    Liang et al., "Detecting adversarial image examples in deep neural networks with adaptive noise
    reduction", IEEE TDSC 2021. Their decision is this score at a threshold of 0.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.AdaptiveDenoising(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    most_images = 4

    def learn(self, material: Material) -> FittedAdaptiveDenoising:
        return FittedAdaptiveDenoising(model=material.model)


def denoised(image: jax.Array) -> jax.Array:
    values = jnp.round(255 * image)
    channels = values.reshape(-1, image.shape[-1]).astype(jnp.int32)
    shares = jax.vmap(functools.partial(jnp.bincount, length=256), 1)(channels) / len(channels)
    entropy = jax.scipy.special.entr(shares).sum(axis=1).mean() / jnp.log(2)
    width = jnp.where(entropy < 4, 128, jnp.where(entropy < 5, 64, 43))
    rounded = width * (values // width)
    shifts = [shift for shift in range(-_ARM, _ARM + 1) if shift]
    cross = rounded + sum(jnp.roll(rounded, shift, axis) for shift in shifts for axis in (0, 1))
    cross /= 1 + 2 * len(shifts)
    inside = np.zeros((*image.shape[:2], 1), bool)
    inside[_ARM:-_ARM, _ARM:-_ARM] = True
    smooths = inside & (entropy >= 5) & (jnp.abs(cross - values) < jnp.abs(rounded - values))
    return jnp.where(smooths, cross, rounded) / 255

"""Models that compare an image's mean with thresholds, so that every distance is known."""

import jax
import jax.numpy as jnp
import numpy as np

from advjax import Classifier
from advjax.defenses import Defense


def compute_logits(_, images):
    """Class 0 below a mean of 0.5, class 1 up to 0.8, and class 2 above."""
    mean = images.mean(axis=(1, 2, 3))
    return 10 * jnp.stack([0.5 - mean, 0 * mean, mean - 0.8], axis=1)


def compute_noisy_logits(_, images, key):
    return compute_logits(None, images + 0.1 * jax.random.normal(key, (len(images), 1, 1, 1)))


class RangeGuard(Defense):
    """Rejects an image whose mean is outside [0.1, 0.7]."""

    rejects = True

    def decide(self, model, images, key):
        logits = model(images, key=key)
        excess = jnp.abs(images.mean(axis=(1, 2, 3)) - 0.4) - 0.3
        return jnp.column_stack([logits, logits.max(axis=1) + excess])


def make_images(means):
    """Constant images, all labelled 0."""
    images = np.float32(means).reshape(-1, 1, 1, 1) * np.ones((4, 4, 1), np.float32)
    return images, np.zeros(len(images), np.int32)


MODEL = Classifier.from_fn(compute_logits)
RANDOM = Classifier.from_fn(compute_noisy_logits, random=True, draws=3)
GUARDED = RangeGuard()(MODEL)

"""A problem small enough for examples."""

import jax
import numpy as np

from advjax.core.classifier import Classifier


def toy_problem(count: int = 4) -> tuple[Classifier, np.ndarray, np.ndarray]:
    """A linear model that names the brightest colour, and tinted images with their labels.

    Those after the first four are faintly noisy.
    """
    labels = np.arange(count, dtype=np.int32) % 3
    images = np.full((count, 4, 4, 3), 0.4, np.float32)
    images[np.arange(count), :, :, labels] = 0.5
    images[4:] += np.random.default_rng(0).uniform(-0.03, 0.03, images[4:].shape)
    return Classifier.from_fn(_sum_colours, np.eye(3, dtype=np.float32)), images, labels


def _sum_colours(weights: jax.Array, images: jax.Array) -> jax.Array:
    return images.sum(axis=(1, 2)) @ weights

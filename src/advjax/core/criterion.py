"""The one definition of a successful attack, and of a correct classification.

A guard's rejection is neither. A random model is judged by at least half of its draws. `outputs`
are NumPy or JAX arrays of shape [draws, ..., outputs]; a guard's last output is its rejection.
"""

from typing import Any

import jax
import numpy as np

from advjax.core.batching import batch_size_for, logits_of
from advjax.core.classifier import Classifier
from advjax.core.defense import rejects
from advjax.core.inputs import check_key


def vote(flags: Any) -> Any:
    """Whether at least half of the draws, along the first axis, are true."""
    return 2 * flags.sum(axis=0) >= len(flags)


def meets_goal(outputs: Any, labels: Any, targets: Any = None, has_guard: bool = False) -> Any:
    """For each draw, whether it predicts the target, or else any class but the label."""
    predicted = outputs.argmax(axis=-1)
    if targets is not None:
        return predicted == targets
    is_wrong = predicted != labels
    return is_wrong & (predicted != outputs.shape[-1] - 1) if has_guard else is_wrong


def is_adversarial(outputs: Any, labels: Any, targets: Any = None, has_guard: bool = False) -> Any:
    """Whether at least half of the draws meet the goal.

    >>> outputs = np.array([[[0, 1, 0], [0, 1, 2]]])
    >>> is_adversarial(outputs, np.array([0, 0]), has_guard=True).tolist()
    [True, False]
    """
    return vote(meets_goal(outputs, labels, targets, has_guard))


def is_correct(outputs: Any, labels: Any) -> Any:
    """Whether more than half of the draws are accepted and predict the label."""
    return ~vote(outputs.argmax(axis=-1) != labels)


def is_rejected(outputs: Any, labels: Any, has_guard: bool) -> Any:
    """Whether the input is not misclassified, but a guard's rejections make it an error."""
    return ~is_correct(outputs, labels) & ~is_adversarial(outputs, labels, None, has_guard)


def compute_outputs(model: Classifier, images: Any, key: jax.Array | None) -> np.ndarray:
    """The outputs [draws, N, outputs] for any number of images. Only a random model needs `key`."""
    size = batch_size_for(model, images.shape, forward_only=True)
    keys = jax.random.split(check_key(key, needed=True), model.draws) if model.random else [None]
    return np.stack([logits_of(model, images, draw_key, size) for draw_key in keys])


def find_adversarial(
    model: Classifier, images: Any, labels: Any, targets: Any = None, key: jax.Array | None = None
) -> np.ndarray:
    """`is_adversarial` for each of any number of images."""
    targets = None if targets is None else np.asarray(targets)
    outputs = compute_outputs(model, images, key)
    return is_adversarial(outputs, np.asarray(labels), targets, rejects(model))


def find_correct(
    model: Classifier, images: Any, labels: Any, key: jax.Array | None = None
) -> np.ndarray:
    """`is_correct` for each of any number of images."""
    return is_correct(compute_outputs(model, images, key), np.asarray(labels))

"""The classes of a model that masks some of its logits with a value such as −1e9 or −∞."""

from typing import Any

import jax
import numpy as np

from advjax.core import losses

# The unmasked classes in ascending order, or None if no class is masked.
Classes = tuple[int, ...] | None

_is_masked = jax.jit(losses.is_masked)


def find_unmasked_classes(logits: np.ndarray) -> Classes:
    """From the logits [images, classes]. A masked class is masked for every image."""
    is_masked = np.asarray(_is_masked(logits)).all(axis=0)
    return tuple(np.flatnonzero(~is_masked).tolist()) if is_masked.any() else None


def select_classes(values: Any, classes: Classes) -> Any:
    """The entries of `classes` on the last axis of `values`."""
    return values if classes is None else values[..., np.array(classes)]

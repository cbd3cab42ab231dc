"""What scoring costs."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from advjax.core import hosts
from advjax.core.batching import predict
from advjax.detectors import FittedDetector
from advjax.detectors.parts.looks import shared_looks

_IMAGES, _SECONDS = 512, 0.5


def cost(fitted: FittedDetector, images: Any, key: jax.Array) -> dict[str, float]:
    """Warm time for one image, also in forward passes, and what it stores beside the model."""
    images = images[:_IMAGES]
    with shared_looks(None):
        seconds = _fastest(lambda: np.asarray(fitted.score(images, key=key)))
    stored = jax.tree.leaves(fitted.replace(model=None))
    return {
        "milliseconds": 1000 * seconds / len(images),
        "times_forward": seconds / _fastest(lambda: predict(fitted.model, images)),
        "passes": fitted.passes,
        "megabytes": sum(getattr(leaf, "nbytes", 0) for leaf in stored) / 1e6,
    }


def _fastest(call: Callable[[], Any]) -> float:
    times: list[float] = []
    # At least twice, since the first call may compile.
    while len(times) < 2 or (hosts.anywhere(sum(times) < _SECONDS) and len(times) < 5):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)

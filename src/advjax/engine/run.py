"""Attacks any amount of data."""

import os
from typing import Any

import jax

from advjax.core.classifier import Classifier
from advjax.core.errors import InputError, check_count
from advjax.core.inputs import is_traced
from advjax.engine.attack import Attack, warn_of_doubts
from advjax.engine.checkpoints import Checkpoints
from advjax.engine.loop import Batch, Loop
from advjax.engine.result import Result
from advjax.engine.spans import solve_in_spans

_LARGEST_PADDED_BATCH = 1024


def run(
    attack: Attack,
    model: Classifier,
    images: Any,
    labels: Any,
    *,
    key: jax.Array | None = None,
    targets: Any = None,
    indices: Any = None,
    batch_size: int | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Result:
    """What `attack(model, images, labels, ...)` returns, as NumPy arrays.

    Only a span of the images is in memory at a time, if they are a `numpy.memmap`. It uses every
    device, and every process of `jax.distributed`.

    Args:
        batch_size: the images in each pass through the model. By default it suits the model.
        checkpoints: a folder for finished spans. The same call again skips them.
        progress: whether to show a progress bar once the run has taken a second.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.run(advjax.attacks.DeepFool(), model, images, labels).success.tolist()
    [True, True, True, True]
    """
    if not isinstance(attack, Attack):
        raise InputError(
            "run takes an attack first, such as attacks.DeepFool() or what Patch's or Substitute's "
            f"fit returns, not a {type(attack).__name__}."
        )
    loop, data = attack.bind(model, images, labels, key, targets, indices)
    if is_traced((loop, data)):
        raise InputError("run cannot be traced; under jit or vmap, use attack(model, ...).")
    if batch_size is not None:
        check_count("batch_size", batch_size)
        slots = min(batch_size // attack.width, max(len(data.images), _LARGEST_PADDED_BATCH))
        loop = loop.replace(slots=max(1, slots), widest=batch_size)

    def solve(loop: Loop, data: Batch) -> Result:
        shape = data.images.shape[1:]
        store = None if checkpoints is None else Checkpoints.of(checkpoints, loop, shape)
        return solve_in_spans(loop, data, store, progress)

    return warn_of_doubts(attack.drive(loop, data, solve), attack)

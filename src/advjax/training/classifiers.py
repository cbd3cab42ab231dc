"""Trains a classifier."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from advjax.core import spool
from advjax.core.classifier import Classifier
from advjax.core.defense import Defense
from advjax.core.errors import InputError, check_count, check_real
from advjax.core.inputs import check_key
from advjax.core.model_checks import check_problem, count_classes
from advjax.core.wrappers import as_pytree
from advjax.training.loop import minimise
from advjax.training.objective import Objective
from advjax.training.regimen import Loss, Regimen, WithLoss

_MOST_HELD_OUT, _HELD_OUT_SHARE = 1000, 0.05


def fit(
    module: nnx.Module,
    images: Any,
    labels: Any,
    *,
    key: jax.Array,
    loss: Loss | None = None,
    defense: Defense | None = None,
    epochs: int = 8,
    batch_size: int = 64,
    learning_rate: float = 3e-3,
    optimizer: optax.GradientTransformation | None = None,
    augment: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    validation: int | None = None,
    mean: Any = None,
    std: Any = None,
    checkpoints: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Classifier:
    """Trains a copy of `module`, and returns it as a classifier in inference mode.

    Args:
        loss: `loss(model, frozen, images, labels, key)`, a scalar; by default cross-entropy.
            `model` is in training mode. `frozen` has the same weights in inference mode, for
            `attack.perturb`. The key is new at every step.
        defense: one of `advjax.defenses`. One that does not act in training is added afterwards.
        optimizer: by default AdamW, with `learning_rate` as the peak of a cosine schedule.
        augment: `augment(image, key)`, such as `transforms.Crop()`. It comes before any attack.
        validation: how many images to hold out. The epoch that does best on them is returned, as
            judged by the defence's own attack or bound. By default a defence with a radius holds
            out a twentieth, up to 1,000, and other training none.
        checkpoints: a folder for the run's state. The same call again resumes from there.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> module = advjax.models.MLP(images.shape[1:], 3, rngs=nnx.Rngs(0))
    >>> trained = advjax.training.fit(module, images, labels, key=jax.random.key(0), epochs=50)
    >>> advjax.predict(trained, images).tolist() == labels.tolist()
    True
    """
    check_count("epochs", epochs)
    check_count("batch_size", batch_size)
    check_real("learning_rate", learning_rate, positive=True)
    if not isinstance(module, nnx.Module):
        raise InputError(f"fit trains a Flax NNX module, not a {type(module).__name__}.")
    key, regimen, module = check_key(key, needed=True), _regimen(loss, defense), nnx.clone(module)
    module.eval()
    untrained = Classifier.from_flax(module, mean=mean, std=std)
    images, labels = check_problem(untrained, images, labels)
    if defense is not None:
        count_classes(defense.around(untrained), images.shape[1:])
    data, held = _split(np.asarray(images), labels, validation, regimen.selects)
    batch_size = min(batch_size, len(data[0]))
    steps = epochs * (len(data[0]) // batch_size)
    optimizer = optimizer or _adamw(float(learning_rate), steps)
    inference = nnx.graphdef(module)
    module.train()
    live, (weights, statistics) = nnx.graphdef(module), nnx.state(module, nnx.Param, ...)
    revision = getattr(untrained.network, "revision", None)
    augment = augment and as_pytree(augment, "image", "key")
    parts = {"live": live, "inference": inference, "mean": untrained.mean, "std": untrained.std}

    def train(regimen: Regimen) -> Classifier:
        objective = Objective(regimen=regimen, augment=augment, revision=revision, **parts)

        def merit(*state: Any) -> float:
            batches = [[part[i : i + batch_size] for part in held] for i in starts]
            return np.concatenate([objective.survivors(*state, b, key) for b in batches]).mean()

        starts = range(0, len(held[0]), batch_size)
        trained = minimise(
            objective,
            (weights, regimen.own),
            statistics,
            data,
            key=key,
            optimizer=optimizer,
            steps=steps,
            batch_size=batch_size,
            progress=progress,
            prepare=objective.attacked if regimen.attacks else None,
            merit=merit if starts else None,
            checkpoints=checkpoints,
        )
        return objective.frozen(*trained)

    model = regimen.deployed(train(regimen.prepared(untrained, images, train)), images)
    return model if defense is None or defense is regimen else defense(model)


@functools.lru_cache
def _adamw(rate: float, steps: int) -> optax.GradientTransformation:
    """The same object each time, so that the same training compiles nothing."""
    return optax.adamw(optax.warmup_cosine_decay_schedule(0, rate, steps // 10, steps))


def _regimen(loss: Loss | None, defense: Any) -> Regimen:
    if not isinstance(defense, Defense | None):
        raise InputError(f"defense is {defense!r}; give one, such as defenses.TRADES(eps=0.1).")
    if not isinstance(defense, Regimen):
        return Regimen() if loss is None else WithLoss(function=loss)
    if loss is not None:
        raise InputError(f"{type(defense).__name__} has a loss of its own; leave out loss=.")
    return defense


def _split(images: np.ndarray, labels: np.ndarray, held: int | None, selects: bool) -> Any:
    """The images to learn from and those held out, spaced so that sorted data splits evenly."""
    if held is None:
        held = selects * min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * len(images)))
    check_count("validation", held, least=0)
    if held >= len(images):
        raise InputError(f"validation is {held}, which leaves none of {len(images)} images.")
    if not held:
        return (images, labels), (images[:0], labels[:0])
    out = np.isin(np.arange(len(images)), np.arange(held) * len(images) // held)
    return [(spool.gather(images, np.flatnonzero(part)), labels[part]) for part in (~out, out)]

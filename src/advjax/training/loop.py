"""The one training loop."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from tqdm import trange

from advjax.core import hosts, spool
from advjax.core.errors import InputError
from advjax.core.files import fingerprint, fingerprint_call
from advjax.core.kernels import with_fast_kernels
from advjax.training.sharding import local, on_every_device, replicated
from advjax.training.snapshots import Snapshots

# The same object for the same settings, since a new optimizer would compile the step again.
adam = functools.lru_cache(optax.adam)


class Progress(NamedTuple):
    """All that a resumed run needs."""

    step: Any
    state: Any  # The weights, the statistics and the optimiser's moments.
    best: Any  # The weights and statistics of the highest `merit`.
    merit: Any


def minimise(
    objective: Any,
    weights: Any,
    statistics: Any,
    data: tuple[Any, ...],
    *,
    key: jax.Array,
    optimizer: optax.GradientTransformation,
    steps: int,
    batch_size: int,
    progress: bool,
    prepare: Callable[..., Any] | None = None,
    merit: Callable[[Any, Any], float] | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
) -> tuple[Any, Any]:
    """The weights and statistics after `steps` on shuffled, whole batches of `data`'s rows.

    `objective(weights, statistics, batch, key, done)` is a pytree, and returns a loss and new
    statistics; `done` is the share of the steps taken. `prepare` takes the same arguments, and
    makes the batch over first. With `merit(weights, statistics)`, the result is that of the last
    epoch that scored highest.
    """
    order_key, noise_key = jax.random.split(key)
    count, state = len(data[0]), (weights, statistics, optimizer.init(weights))

    def advance(objective: Any, state: Any, batch: Any, step: int) -> Any:
        key, done = _fold_in(noise_key, step), np.float32((step + 1) / steps)
        batch = prepare(*local(state[:2]), batch, key, done) if prepare else batch
        return on_every_device(_step, optimizer, batch, objective, state, key, done)

    hosts.check_same((objective, state, data, key, steps, batch_size))
    run, store = Progress(np.int32(0), state, state[:2], np.float32(-np.inf)), None
    if checkpoints is not None:
        batch = jax.tree.map(lambda array: array[:batch_size], data)
        program = fingerprint_call(functools.partial(advance, objective, step=0), state, batch)
        store = Snapshots(
            checkpoints, fingerprint((program, objective, key, data, steps, merit is None))
        )
        run = store.read(run)

    objective, state = replicated((objective, run.state))
    first, batches = int(run.step), count // batch_size
    looks: dict[str, Any] = {"desc": "Training", "unit": "step", "delay": 1}
    shown = progress and hosts.is_first()
    bar = trange(first, steps, initial=first, total=steps, disable=not shown, **looks)
    for step in bar:
        epoch, number = divmod(step, batches)
        if number == 0 or step == first:
            order = np.asarray(jax.random.permutation(jax.random.fold_in(order_key, epoch), count))
        rows = order[number * batch_size :][:batch_size]
        batch = jax.tree.map(functools.partial(spool.take, rows=rows), data)
        state, value = advance(objective, state, batch, step)
        run, value = run._replace(step=np.int32(step + 1), state=local(state)), local(value)
        if ends_epoch := number + 1 == batches or step + 1 == steps:
            if not np.isfinite(value):
                raise InputError(
                    f"The loss became {value} in epoch {epoch + 1}; lower learning_rate."
                )
            score = np.float32(merit(*run.state[:2]) if merit else 0)
            if score >= run.merit:
                run = run._replace(best=run.state[:2], merit=score)
            figures = {"loss": float(value)} | ({"validation": f"{score:.1%}"} if merit else {})
            bar.set_postfix(figures, refresh=False)
        if store and (ends_epoch or store.due):
            store.write(run)
    return run.best


_fold_in = jax.jit(jax.random.fold_in)


def _step(optimizer: Any, batch: Any, objective: Any, state: Any, key: Any, done: Any) -> Any:
    weights, statistics, moments = state
    differentiate = with_fast_kernels(jax.value_and_grad(objective, has_aux=True))
    (value, statistics), gradients = differentiate(weights, statistics, batch, key, done)
    updates, moments = optimizer.update(gradients, moments, weights)
    return (optax.apply_updates(weights, updates), statistics, moments), value

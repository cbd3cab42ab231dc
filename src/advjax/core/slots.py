"""Works through a pool of jobs a fixed number at a time, so that shapes stay static."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

NO_LIMIT = 2**31 - 1
_TAIL, _TURN = 3, 4  # Once a stage is down to this many batches, its jobs take turns of this many.


def drain[Jobs](
    stages: Sequence[Callable[[Jobs], Jobs]],
    stage_of: Callable[[Jobs], jax.Array],
    pool: Jobs,
    slots: int,
    max_ticks: Any = NO_LIMIT,
    progress_of: Callable[[Jobs], Any] = lambda _: 0,
) -> Jobs:
    """Applies to each job the stage that it is in, `slots` jobs at a time, until all are finished.

    `pool` is a pytree with a leading axis of jobs, and `stage_of` gives their indices in `stages`,
    or any more once finished. A job that leaves a stage gives its slot to the next. After
    `max_ticks` calls of a stage, the pool is returned as it stands.

    A stage's last jobs take turns, the least `progress_of` first. They then end together, where
    otherwise a few would run their whole length beside empty slots.

    >>> print(drain([lambda n: 2 * n], lambda n: (n >= 10) * 1, jnp.array([1, 20, 3]), slots=2))
    [16 20 12]
    """
    size, finished = len(stage_of(pool)), len(stages)

    def until_one_leaves(stage: int, work: Jobs, ticks: Any, limit: Any) -> tuple[Jobs, jax.Array]:
        return jax.lax.while_loop(
            lambda carry: (stage_of(carry[0]) == stage).all() & (carry[1] < limit),
            lambda carry: (stages[stage](carry[0]), carry[1] + 1),
            (work, ticks),
        )

    def refill(carry: tuple[Jobs, jax.Array, jax.Array]) -> tuple[Jobs, jax.Array, jax.Array]:
        pool, stage, ticks = carry
        # Emptying one stage before turning to the next keeps the slots full.
        waiting = stage_of(pool)
        ahead = jnp.where(waiting < finished, (waiting - stage) % finished, finished)
        stage = ((stage + ahead.min()) % finished).astype(jnp.int32)
        count = (waiting == stage).sum()
        in_turns = (count > slots) & (count <= _TAIL * slots)
        urgency = 1 / (1 + jnp.where(in_turns, progress_of(pool), 0).astype(jnp.float32))
        is_real, chosen = jax.lax.top_k(jnp.where(waiting == stage, urgency, 0), min(slots, size))
        limit = jnp.where(in_turns, jnp.minimum(ticks + _TURN, max_ticks), max_ticks)
        # A spare slot repeats the first job, and its result is dropped.
        sources = jnp.where(is_real > 0, chosen, chosen[0])
        targets = jnp.where(is_real > 0, chosen, size)
        work = jax.tree.map(lambda field: field.at[sources].get(mode="clip"), pool)
        loops = [functools.partial(until_one_leaves, index) for index in range(finished)]
        work, ticks = jax.lax.switch(stage, loops, work, ticks, limit)
        pool = jax.tree.map(lambda field, new: field.at[targets].set(new, mode="drop"), pool, work)
        return pool, stage, ticks

    return jax.lax.while_loop(
        lambda carry: (stage_of(carry[0]) < finished).any() & (carry[2] < max_ticks),
        refill,
        (pool, jnp.int32(0), jnp.int32(0)),
    )[0]

"""The one attack loop. Each image is a job that moves through these phases:

    CLEAN → START → STEP … STEP → LAST → CONFIRM → DONE
              ↑________ restart ____|

A phase runs only on the jobs that are in it, so a finished image costs nothing more. Each
kind of step that an attack has is a phase of its own, numbered from STEP.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from advjax.core.classifier import Classifier
from advjax.core.criterion import is_adversarial, is_rejected
from advjax.core.defense import defenses_in, rejects
from advjax.core.frozen import Frozen, select, static
from advjax.core.inputs import to_unit
from advjax.core.kernels import with_fast_kernels
from advjax.core.networks import fold
from advjax.core.slots import NO_LIMIT, drain
from advjax.engine.goal import Goal
from advjax.engine.oracle import FAILED, FIRM, INVALID, NARROW, Ledger, Oracle, Record
from advjax.engine.result import Result

if TYPE_CHECKING:
    from advjax.engine.attack import Attack

CLEAN, LAST, CONFIRM, START, STEP = range(5)
DONE = NO_LIMIT
FEWEST_QUERIES = 3  # The clean image, one point and its confirmation.
_BACK_OFF, _RETRIES = 1.25, 4
_FEWEST = 16  # Images that walk together, when none can finish early.


class Batch(NamedTuple):
    """Images to attack. An index of −1 marks padding.

    `settings` has, for some of the attack's fields, a value for each image. `budgets` has each
    image's remaining share of a query limit that several attacks have in common.
    """

    images: Any
    labels: Any
    targets: Any
    indices: Any
    settings: Any = None
    budgets: Any = None


class Job(NamedTuple):
    """Everything about one image. Stacked, the jobs are the loop's pool."""

    image: jax.Array
    goal: Goal
    key: jax.Array | None
    phase: jax.Array
    restart: jax.Array
    step: jax.Array
    state: Any
    ledger: Ledger
    settings: Any
    budget: jax.Array | None  # The most forward passes.
    rejected: jax.Array


class Loop(Frozen):
    """An attack bound to a model. With `hardest`, it seeks the highest loss and never retires.

    `slots` images are in hand at a time. At most `widest` points of each meet the model at once.
    """

    attack: "Attack"
    model: Classifier
    key: jax.Array | None
    classes: int = static()
    slots: int = static()
    widest: int = static()
    rounding: float = static()
    hardest: bool = static(default=False)

    @jax.jit
    def solve(self, batch: Batch) -> Result:
        loop, batch = jax.lax.stop_gradient((self, batch))
        return loop.close(loop.advance(loop.open(batch)))

    def last_points(self, batch: Batch) -> jax.Array:
        """Where `max_steps` plain steps end. Nothing is judged or kept along the way."""

        def walk(loop: Loop, item: Batch) -> jax.Array:
            job = loop._new_job(item)
            clean_logits = Oracle(loop, job).judge(job.image).mean(axis=0)
            job = loop._start(job._replace(goal=job.goal._replace(clean_logits=clean_logits)))

            def step(number: Any, state: Any) -> Any:
                key = fold(job.key, number)
                return loop._step(job._replace(state=state, step=number, key=key), 0).state

            return jax.lax.fori_loop(0, loop.attack.max_steps, step, job.state).point

        loop, batch = jax.lax.stop_gradient((self, batch))
        return jax.lax.map(
            functools.partial(walk, loop), batch, batch_size=max(_FEWEST, self.widest)
        )

    def open(self, batch: Batch) -> Job:
        return self._for_each(Loop._new_job)(batch)

    def advance(self, pool: Job, max_ticks: Any = NO_LIMIT) -> Job:
        """Works on the jobs until all are done, or all slots have moved `max_ticks` times."""
        phases: list[Callable[..., Job]] = [Loop._look, Loop._start]
        phases += [functools.partial(Loop._step, move=i) for i in range(len(self.attack.moves()))]
        stages = [with_fast_kernels(self._for_each(phase)) for phase in phases]
        return drain(stages, _stage_of, pool, self.slots, max_ticks, lambda jobs: jobs.step)

    @staticmethod
    def done(pool: Job) -> jax.Array:
        return pool.phase == DONE

    def close(self, pool: Job) -> Result:
        best, *counts, _ = pool.ledger
        success = best.grade >= NARROW
        keep = success | self.hardest
        images = jnp.where(keep[:, None, None, None], best.point, pool.image)
        distance = jnp.where(success, best.distance, jnp.inf)
        return Result(images, success, distance, *counts)._replace(rejected=pool.rejected)

    def _for_each(self, method: Callable[..., Job]) -> Callable[[Any], Job]:
        """Maps a method over jobs, giving the attack each job's own settings."""

        def call(job: Any) -> Job:
            attack = copy.copy(self.attack)
            vars(attack).update(job.settings or {})
            return method(self.replace(attack=attack), job)

        return jax.vmap(call)

    def _new_job(self, item: Batch) -> Job:
        image, zero = jnp.clip(to_unit(item.images), 0, 1), jnp.int32(0)
        goal = Goal(item.labels, item.targets, jnp.zeros(self.classes, jnp.float32))
        ledger = Ledger(_no_record(image), zero, zero, zero, zero, zero)
        phase = jnp.where(item.indices < 0, DONE, CLEAN).astype(jnp.int32)
        key = None if self.key is None else jax.random.fold_in(self.key, item.indices)
        budget = item.budgets
        if self.queries is not None:
            budget = jnp.minimum(self.queries, NO_LIMIT if budget is None else budget)
            budget = budget.astype(jnp.int32)
        job = Job(
            image,
            goal,
            key,
            phase,
            zero,
            zero,
            None,
            ledger,
            item.settings,
            budget,
            jnp.zeros((), bool),
        )
        shapes = jax.eval_shape(lambda job: _narrowed(self.attack.init(Oracle(self, job))), job)
        return job._replace(state=jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes))

    def _start(self, job: Job) -> Job:
        job = job._replace(step=jnp.int32(0))
        oracle = Oracle(self, job)
        state = _narrowed(self.attack.init(oracle))
        return self._route(job._replace(state=state, ledger=oracle.ledger))

    def _step(self, job: Job, move: int) -> Job:
        oracle = Oracle(self, job)
        state = _narrowed(self.attack.moves()[move](job.state, oracle))
        return self._route(job._replace(state=state, ledger=oracle.ledger, step=job.step + 1))

    def _route(self, job: Job) -> Job:
        ended = (job.step >= self.attack.max_steps) | self.attack.finished(job.state)
        onward = jnp.where(ended, LAST, STEP + self.attack.next_move(job.state))
        # With nothing left to spend and nothing to confirm, there is nothing to look at.
        spent = self._spent(job.budget, job.ledger)
        onward = jnp.where(spent, jnp.where(job.ledger.best.grade >= NARROW, CONFIRM, DONE), onward)
        phase = jnp.where(self._satisfied(job.ledger), CONFIRM, onward)
        return job._replace(phase=phase.astype(jnp.int32))

    def _look(self, job: Job) -> Job:
        """The phases that are one forward pass share this, so the model compiles once for them."""
        before = job.ledger.best
        point = jax.lax.select_n(job.phase, job.image, job.state.point, before.point)
        oracle = Oracle(self, job)
        outputs, has_guard = oracle.query(point, final=True), rejects(self.model)
        logits = oracle.read(outputs).mean(axis=0)
        fooled = is_adversarial(outputs, job.goal.label, job.goal.target, has_guard)
        best = oracle.ledger.best
        fooled &= not self.hardest

        def settle(phase: Any, best: Record, **changes: Any) -> Job:
            ledger = oracle.ledger._replace(best=best)
            return job._replace(phase=jnp.int32(phase), ledger=ledger, **changes)

        verdict = jnp.where(fooled, FIRM, FAILED).astype(jnp.int32)
        after_clean = settle(
            jnp.where(fooled, DONE, START),
            best._replace(grade=verdict),
            goal=job.goal._replace(clean_logits=logits),
            rejected=is_rejected(outputs, job.goal.label, has_guard),
        )
        over = self._satisfied(oracle.ledger) | self._spent(job.budget, oracle.ledger)
        again = (job.restart + 1 < self.attack.runs(self.classes)) & ~over
        # A point that has just won a plain forward pass needs no second one.
        just_seen = (best.grade > before.grade) & (not self.model.random)
        unconfirmed = (best.grade >= NARROW) & ~just_seen
        after_last = settle(
            jnp.where(again, START, jnp.where(unconfirmed, CONFIRM, DONE)),
            best,
            restart=job.restart + 1,
        )
        after_confirm = settle(DONE, before._replace(grade=verdict))
        if self.model.random and self.attack.eps is None and self.attack.max_steps:
            # The closest success may have been luck; one further out is better than none.
            further = oracle.beyond(before, _BACK_OFF)
            retry = ~fooled & (job.restart < self.attack.runs(self.classes) + _RETRIES)
            retry &= self.looks_left(job.budget, oracle.ledger) >= 0
            backed_off = settle(CONFIRM, further, restart=job.restart + 1)
            after_confirm = select(retry, backed_off, after_confirm)
        later = select(job.phase == LAST, after_last, after_confirm)
        return select(job.phase == CLEAN, after_clean, later)

    def _satisfied(self, ledger: Ledger) -> jax.Array:
        near = ledger.best.distance <= self.attack.good_enough
        return (ledger.best.grade == FIRM) & (near | self.attack.stop_early)

    def _spent(self, budget: jax.Array | None, ledger: Ledger) -> jax.Array:
        return jnp.asarray(self.looks_left(budget, ledger) < 1)

    def looks_left(self, budget: jax.Array | None, ledger: Ledger) -> jax.Array | float:
        """How many more points the budget allows, keeping one back to confirm a success."""
        if budget is None:
            return math.inf
        return (budget - ledger.forward_passes) // self.model.votes - 1

    @property
    def queries(self) -> int | None:
        """The attack's budget, or the model's own limit if that is lower."""
        limits = [self.attack.queries, *(each.queries for each in defenses_in(self.model))]
        return min((min(limit, NO_LIMIT) for limit in limits if limit is not None), default=None)


def _stage_of(jobs: Job) -> jax.Array:
    return jnp.maximum(jobs.phase - CONFIRM, 0)


def _narrowed(state: Any) -> Any:
    """In 32 bits, which `jax_enable_x64` would otherwise widen from one step to the next."""
    narrow = {"float64": jnp.float32, "int64": jnp.int32}
    arrays = jax.tree.map(jnp.asarray, state)
    return jax.tree.map(lambda x: x.astype(narrow.get(x.dtype.name, x.dtype)), arrays)


def _no_record(image: jax.Array) -> Record:
    return Record(image, jnp.int32(INVALID), jnp.float32(-jnp.inf), jnp.float32(0))

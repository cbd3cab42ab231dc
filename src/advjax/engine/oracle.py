"""An attack's only way to the model. It counts every pass and keeps the best point it is shown."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from advjax.core.batching import in_batches
from advjax.core.criterion import vote
from advjax.core.defense import ACCESS_LEVELS, folded, rejects
from advjax.core.eight_bits import to_eight_bits
from advjax.core.errors import InputError
from advjax.core.frozen import select
from advjax.core.gradients import compute_jacobian
from advjax.core.losses import compute_scale
from advjax.core.norms import NORMS
from advjax.core.softening import softened
from advjax.core.solvers import peak

if TYPE_CHECKING:
    from advjax.engine.loop import Job, Loop

# A higher grade beats a lower one. A NARROW success could be undone by rounding or, on a random
# model, by luck; it counts, but the search goes on for a FIRM one.
INVALID, FAILED, NARROW, FIRM = range(4)


class Record(NamedTuple):
    """A point and how good it is: first by `grade`, then by `merit`."""

    point: jax.Array
    grade: jax.Array
    merit: jax.Array
    distance: jax.Array

    def or_better(self, other: "Record") -> "Record":
        better = jnp.where(
            other.grade == self.grade, other.merit > self.merit, other.grade > self.grade
        )
        return select(better, other, self)


class Ledger(NamedTuple):
    best: Record
    forward_passes: jax.Array
    backward_passes: jax.Array
    dead_gradients: jax.Array
    nan_gradients: jax.Array
    keys_used: jax.Array


class Oracle:
    """One image's view of the model during one call of `init` or `step`.

    Call its methods directly from there, not from inside a `lax` loop or a `vmap`.

    Attributes:
        image: the clean image [H, W, C].
        goal: its label, target and clean logits.
        step, restart: the number of steps taken in this restart, and of restarts before it.
        random: whether the model is.
        ledger: the passes so far, and in `ledger.best` the best point.
    """

    def __init__(self, loop: "Loop", job: "Job") -> None:
        self.image, self.goal, self.step, self.ledger = job.image, job.goal, job.step, job.ledger
        self._attack, self._model, self._key = loop.attack, loop.model, job.key
        self.restart, self.random, self._loop = job.restart, loop.model.random, loop
        self._budget = job.budget

    @property
    def closest(self) -> jax.Array:
        """The distance of the best success so far, or infinity."""
        best = self.ledger.best
        return jnp.where(best.grade >= NARROW, best.distance, jnp.inf)

    @property
    def spent(self) -> jax.Array:
        """The share of the query budget used so far; 0 if there is none."""
        return self.ledger.forward_passes / (jnp.inf if self._budget is None else self._budget)

    @property
    def has_key(self) -> bool:
        return self._key is not None

    def key(self) -> jax.Array:
        """A fresh random key."""
        if self._key is None:
            raise InputError("This attack or model is random; give key=jax.random.key(seed).")
        self.ledger = self.ledger._replace(keys_used=self.ledger.keys_used + 1)
        return jax.random.fold_in(self._key, self.ledger.keys_used)

    def fools(self, points: jax.Array, where: jax.Array | bool = True) -> jax.Array:
        """Whether a point [H, W, C], or each of several [Q, H, W, C], meets the goal.

        Points outside `where` are padding: they are neither counted nor kept. The same goes for
        those past the attack's budget, after which it is not called again.

        On a random model it takes every draw, so that a search stays where successes repeat.
        """
        return self.goal.reached(self.judge(points, where)).all(axis=0)

    def logits(self, points: jax.Array, where: jax.Array | bool = True) -> jax.Array:
        """The logits of one point or several. Needs access to "scores"."""
        self._require("scores")
        return self.judge(points, where).mean(axis=0)

    def gradient(
        self,
        point: jax.Array,
        loss: Callable[[jax.Array], jax.Array] | None = None,
        softness: Any = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The logits at `point`, and the gradient of `loss(logits)`, by default the attack's own.

        A loss with k entries gives k gradients, for one forward and k backward passes. The logits
        are cautious: if they meet the goal, so does every draw, with room for rounding.

        With `softness`, the gradient is that of a model whose ReLUs bend over this share of their
        layer's scale. The logits stay exact.
        """
        objective = loss or (lambda logits: self._attack.objective(logits, self.goal))
        draws, gradient = self._differentiate(point, lambda z: objective(self.read(z)), softness)
        return self._cautious(self.read(draws)), gradient

    def lead_and_alarm(self, point: jax.Array, aim: Any = -1) -> tuple[jax.Array, jax.Array]:
        """On a guarded model, the goal's lead and the detector's alarm apart, with their gradients.

        A success needs a lead above 0 and an alarm below it. Each is that of its worst draw. An
        untargeted attack may `aim` the lead at one class.
        """

        def apart(logits: jax.Array) -> jax.Array:
            classes, lead = logits[:-1], self.goal.lead(logits[:-1])
            if self.goal.target is None:
                lead = jnp.where(aim < 0, lead, self.goal._replace(target=aim).lead(classes))
            return jnp.stack([lead, logits[-1] - classes.max()])

        draws, gradients = self._differentiate(point, apart, None)
        leads, alarms = jax.vmap(apart)(draws).T
        return jnp.stack([leads.min(), alarms.max()]), gradients

    def judge(
        self, points: jax.Array, where: jax.Array | bool = True, final: bool = False
    ) -> jax.Array:
        """Each draw's logits, whatever the attack's access. For the engine's own use."""
        return self.read(self.query(points, where, final))

    def query(
        self, points: jax.Array, where: jax.Array | bool = True, final: bool = False
    ) -> jax.Array:
        """`judge`, but with a guard's rejection still as the last output."""
        batch = jax.vmap(self._as_shown)(points.reshape(-1, *self.image.shape))
        real = jnp.broadcast_to(where, len(batch))
        if self._budget is not None and not final:
            real &= real.cumsum() <= self._loop.looks_left(self._budget, self.ledger)

        def evaluate(key: jax.Array | None) -> tuple[None, jax.Array]:
            if len(batch) < self._loop.widest:
                return None, self._model(batch, key=key)
            return None, in_batches(
                lambda x: self._model(x, key=key), batch, real, self._loop.widest
            )

        outputs = self._draw(evaluate)[1]
        draws = self.read(outputs)
        records = jax.vmap(self._assess, in_axes=(0, 1))(batch, draws)
        grades = jnp.where(real, records.grade, INVALID)
        winner: Any = jnp.where(grades == grades.max(), records.merit, -jnp.inf).argmax()
        winner = winner if len(batch) > 1 else 0  # A fixed index needs no gather.
        best = jax.tree.map(lambda field: field[winner], records._replace(grade=grades))
        unmoved = (draws == self.goal.clean_logits).all(axis=-1) & real & (records.distance > 0)
        self._enter(
            best, real.sum() * len(draws), dead=unmoved.sum() * (self._attack.access == "scores")
        )
        lead = points.shape[: points.ndim - self.image.ndim]
        return outputs.reshape(len(outputs), *lead, -1)

    def beyond(self, record: Record, factor: float) -> Record:
        """The record with its perturbation stretched. For the engine's own use."""
        point = self._as_shown(jnp.clip(self.image + factor * (record.point - self.image), 0, 1))
        distance = NORMS[self._attack.norm].distance(point, self.image)
        return record._replace(point=point, distance=distance)

    def doubt(self, doubtful: jax.Array) -> None:
        """Marks this image's passes as having carried no signal, so that a failure warns."""
        self._enter(self.ledger.best, 0, dead=doubtful * (self.ledger.forward_passes + 1))

    def _differentiate(self, point: jax.Array, objective: Any, softness: Any) -> Any:
        """Each draw's logits as the model gives them, and the mean gradient."""
        self._require("gradients")
        model = self._model if softness is None else softened(self._model, softness)
        point = self._as_shown(point)

        def differentiate(key: jax.Array | None) -> tuple[jax.Array, Any]:
            def evaluate(x: jax.Array) -> tuple[jax.Array, jax.Array]:
                logits = model(x[None], key=key)[0]
                return objective(logits), logits

            gradient, logits = compute_jacobian(self._model, evaluate, point)
            steepest = jax.vmap(peak)(gradient.reshape(-1, point.size))
            # One NaN would spread over the whole image, and so end the search.
            return jnp.nan_to_num(gradient), (logits, steepest)

        gradient, (draws, steepest) = self._draw(differentiate)
        dead = (steepest == 0) | ~jnp.isfinite(steepest)
        counts = len(draws), dead.size, dead.sum(), jnp.isnan(steepest).sum()
        self._enter(self._assess(point, self.read(draws)), *counts)
        return draws, gradient

    def read(self, logits: jax.Array) -> jax.Array:
        """The logits with any guard's rejection merged into the label's. For the engine's use."""
        return folded(logits, self.goal.label) if rejects(self._model) else logits

    def _draw(self, evaluate: Callable[[jax.Array | None], Any]) -> Any:
        """The mean of the first result, and the second stacked, over the model's draws."""
        if not self._model.random:
            mean, each = evaluate(None)
            return mean, jax.tree.map(lambda result: result[None], each)
        keys = jax.random.split(self.key(), self._model.draws)

        def add(total: Any, key: jax.Array) -> Any:
            term, each = evaluate(key)
            return jax.tree.map(lambda a, b: a + b / len(keys), total, term), each

        shapes, _ = jax.eval_shape(evaluate, keys[0])
        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), keys)

    def _as_shown(self, point: jax.Array) -> jax.Array:
        attack = self._attack
        if attack.quantize:
            return to_eight_bits(point, self.image, NORMS[attack.norm], attack.eps)
        return point

    def _assess(self, point: jax.Array, draws: jax.Array) -> Record:
        attack, goal, norm = self._attack, self.goal, NORMS[self._attack.norm]
        distance = norm.distance(point, self.image)
        valid = ((point >= 0) & (point <= 1)).all()
        if attack.eps is not None:
            valid &= distance <= norm.allowance(attack.eps, point.size)
        loss = jax.vmap(attack.objective, in_axes=(0, None))(draws, goal).mean()
        if self._loop.hardest:
            return Record(point, jnp.where(valid, FAILED, INVALID), loss, distance)

        leads, fooled = goal.lead(draws), goal.reached(draws)
        if attack.eps is None:
            fooled &= (leads >= attack.confidence) | (attack.confidence == 0)
        firm = goal.lead(self._cautious(draws)) > attack.confidence
        grade = jnp.where(firm, FIRM, jnp.where(vote(fooled), NARROW, FAILED))
        merit = -distance if attack.eps is None else loss
        if self._model.random:  # The closest narrow win is the luckiest, and the least repeatable.
            merit = jnp.where(firm, merit, leads.mean())
        return Record(point, jnp.where(valid, grade, INVALID), merit, distance)

    def _cautious(self, draws: jax.Array) -> jax.Array:
        """The least fooled draw, moved away from the goal by as much as rounding could."""
        goal = self.goal
        logits = draws[goal.lead(draws).argmin()] if self._model.random else draws[0]
        slack = self._loop.rounding * compute_scale(jnp.stack([logits, goal.clean_logits])).max()
        moved, shift = (goal.label, slack) if goal.target is None else (goal.target, -slack)
        return jnp.where(jnp.arange(len(logits)) == moved, logits + shift, logits)

    def _enter(
        self, record: Record, forward: Any, backward: Any = 0, dead: Any = 0, nan: Any = 0
    ) -> None:
        best, *counts = self.ledger
        added = zip(counts, (forward, backward, dead, nan, 0), strict=True)
        self.ledger = Ledger(best.or_better(record), *(jnp.int32(old + new) for old, new in added))

    def _require(self, level: str) -> None:
        declared = self._attack.access
        if ACCESS_LEVELS.index(declared) < ACCESS_LEVELS.index(level):
            raise InputError(
                f"{type(self._attack).__name__} declares access to {declared} but asks for "
                f'{level}; set access = "{level}" in its class.'
            )

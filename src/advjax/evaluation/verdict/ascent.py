"""The verdict's gradient attack. All its settings are leaves, so one program runs every variant."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from advjax.core.errors import check_real
from advjax.core.frozen import static
from advjax.core.norms import NORMS, unblocked
from advjax.engine import Attack, Goal, Oracle
from advjax.engine.loop import Job, Loop

ANY_CLASS = -1
_FIRST_STRIDES = {"linf": 1.0, "l2": 1.5, "l1": 2.0, "l0": 15.0}
_LAST_STEPS = 10


class Notes(NamedTuple):
    """What a run saw, with its highest loss at the start, ten steps early, and at the end."""

    leads: Any  # The highest z_k − z_y for each class k.
    first: Any
    early: Any
    last: Any


class State(NamedTuple):
    point: jax.Array
    momentum: jax.Array
    notes: Notes


class Ascent(Attack):
    """Projected momentum steps that shrink on a cosine, along gradients that harden as they do.

    The loss is z_aim − z_y, or the log-odds for `ANY_CLASS`. Gradients are normalised, so the scale
    of the logits does not matter.

    Attributes:
        softness: of the ReLUs at the first step; it falls to 0.
        stride: multiplies the norm's usual steps.
        scatter: the radius of the random start, as a share of eps.
    """

    stop_early = True
    inertia = 0.5

    norm: str = static()
    eps: float = 0.0
    steps: Any = 1
    aim: Any = ANY_CLASS
    softness: float = 0.0
    stride: float = 1.0
    scatter: float = 0.0

    def init(self, oracle: Oracle) -> State:
        point = NORMS[self.norm].random_start(oracle.key(), oracle.image, self.scatter * self.eps)
        unseen = jnp.full_like(oracle.goal.clean_logits, -jnp.inf)
        return State(point, jnp.zeros_like(point), Notes(unseen, *[unseen[0]] * 3))

    def step(self, state: State, oracle: Oracle) -> State:
        (point, momentum, notes), image, done = state, oracle.image, oracle.step / self.steps
        logits, gradient = oracle.gradient(point, softness=self.softness * (1 - done) ** 2)
        momentum = self.inertia * momentum + NORMS["l2"].direction(gradient, point)
        best = jnp.fmax(notes.last, self.objective(logits, oracle.goal))
        notes = Notes(
            leads=jnp.fmax(notes.leads, logits - logits[oracle.goal.label]),
            first=jnp.where(oracle.step == 0, best, notes.first),
            early=jnp.where(oracle.step < self.steps - _LAST_STEPS, best, notes.early),
            last=best,
        )
        return State(self.moved(point, momentum, image, done), momentum, notes)

    def moved(
        self, point: jax.Array, momentum: jax.Array, image: jax.Array, done: Any
    ) -> jax.Array:
        if self.norm == "linf":
            move = self.eps * jnp.sign(momentum)
        else:
            # A sparse projection keeps only the top of a step, so there the steps are long.
            length = self.eps if self.norm == "l2" else jnp.sqrt(self.eps)
            free = unblocked(momentum, image if self.norm == "l0" else point)
            move = length * NORMS["l2"].direction(free, point)
        stride = self.stride * _FIRST_STRIDES[self.norm] * (1 + jnp.cos(jnp.pi * done)) / 2
        return NORMS[self.norm].fill_out(point + stride * move, image, self.eps)

    def objective(self, logits: jax.Array, goal: Goal) -> jax.Array:
        aimed = logits[jnp.asarray(self.aim, jnp.int32)] - logits[goal.label]
        return jnp.where(self.aim == ANY_CLASS, goal.loss("ce", logits), aimed)

    def validate(self) -> None:
        check_real("eps", self.eps)


class NotingLoop(Loop):
    """Returns an `Ascent`'s notes beside the result."""

    def close(self, pool: Job) -> Any:
        return super().close(pool), pool.state.notes

"""Auto-PGD."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from advjax.attacks.gradient.target_runs import TargetRun, get_target_run
from advjax.core import losses
from advjax.core.errors import InputError, check_choice, check_count, check_flag, check_real
from advjax.core.frozen import select, static
from advjax.core.norms import L1, NORMS, unblocked
from advjax.core.solvers import divide, largest
from advjax.engine import Attack, Goal, Oracle

_INERTIA = 0.25
_RISING = 0.75  # The share of steps that must raise the loss, or the step size is halved.
_FIRST_SHARE = 0.2  # Of the values that an L1 step moves, without `multi_eps`.


class Visit(NamedTuple):
    point: jax.Array
    loss: jax.Array
    gradient: jax.Array


class Halving(NamedTuple):
    """What decides the step size in Linf and L2."""

    previous: jax.Array
    last_loss: jax.Array
    rises: jax.Array
    loss_to_beat: jax.Array


class State(NamedTuple):
    point: jax.Array
    summit: Visit  # The highest loss of this run, to which it may go back.
    stride: jax.Array
    control: Halving | jax.Array  # In L1, the number of changed values at the last check.
    skipped: jax.Array


class APGD(Attack):
    """PGD with momentum, and a step size that halves whenever the loss stops rising.

    s = Π(x_k + η · u) and x_{k+1} = Π(x_k + 0.75 (s − x_k) + 0.25 (x_k − x_{k−1})), from η = 2 eps.
    At checkpoints it may halve η and go back to the point of highest loss. In L1 it has no
    momentum, adapts how many values a step moves, and works through radii 3 eps, 2 eps and eps.

    Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse
    parameter-free attacks", ICML 2020, and "Mind the box: l1-APGD for sparse adversarial attacks on
    image classifiers", ICML 2021. Here Π is exact on ball and box together in L2 as well, and
    steps leave out the values that the edge of the box blocks.

    Attributes:
        loss: "ce", "dlr" or "margin".
        target_classes: if above 0, this is APGD-T: one run towards each of that many runner-up
            classes. Any wrong class counts as a success. The paper has 9, with `loss="dlr"`.
        published: take the iterates of the authors' code, which is weaker. Steps include the
            blocked values, L2 scales onto the ball and then clips, and the first iterate's loss is
            compared with 0. L1 also evaluates the last iterate at 3 eps and at 2 eps.
        multi_eps: in L1, whether to use the three radii, or `eps` alone.
        restarts, stop_early, confidence: as in `PGD`.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> attack = advjax.attacks.APGD(eps=0.06, target_classes=9)
    >>> attack(model, images, labels, key=jax.random.key(0)).success.tolist()
    [True, True, True, True]
    """

    norms = ("linf", "l2", "l1")

    norm: str = static(default="linf")
    eps: float = dataclasses.field()
    steps: int = static(default=100)
    loss: str = static(default="ce")
    target_classes: int = static(default=0)
    published: bool = static(default=False)
    multi_eps: bool = static(default=True)
    restarts: int = static(default=1)
    stop_early: bool = static(default=True)
    confidence: float = 0.0

    def init(self, oracle: Oracle) -> State:
        norm, image, radius = NORMS[self.norm], oracle.image, self._radius(oracle.step)
        if self.norm == "linf":
            noise = jax.random.uniform(oracle.key(), image.shape, image.dtype, -1, 1)
        else:
            noise = jax.random.normal(oracle.key(), image.shape, image.dtype)
        worst, skipped = jnp.float32(-jnp.inf), self._get_run(oracle).skipped
        noise = jnp.where(skipped, 0, noise)
        if self.norm == "l1":
            point = norm.project(image + noise, image, radius)
            return State(point, Visit(point, worst, noise), radius, jnp.float32(0), skipped)
        point = jnp.clip(image + divide(radius * noise, norm.size(noise)), 0, 1)
        control = Halving(point, jnp.float32(jnp.inf), jnp.int32(0), worst)
        return State(point, Visit(point, worst, noise), 2 * radius, control, skipped)

    def step(self, state: State, oracle: Oracle) -> State:
        logits, gradient = oracle.gradient(state.point, lambda z: self._loss(z, oracle))
        here = Visit(state.point, self._loss(logits, oracle), gradient)
        state = state._replace(summit=select(here.loss > state.summit.loss, here, state.summit))
        if isinstance(state.control, Halving):
            return self._dense_step(state, state.control, here, oracle)
        return self._sparse_step(state, state.control, here, oracle)

    def _dense_step(self, state: State, old: Halving, here: Visit, oracle: Oracle) -> State:
        norm, summit = NORMS[self.norm], state.summit
        gap = jnp.asarray(_gaps(self.steps))[oracle.step]
        rises = old.rises + (here.loss > old.last_loss)
        halve = (gap > 0) & ((rises <= _RISING * gap) | (summit.loss <= old.loss_to_beat))
        stride = jnp.where(halve, state.stride / 2, state.stride)
        start, _, gradient = select(halve, summit, here)
        checked = jnp.int32(0), jnp.where(halve, -jnp.inf, summit.loss)
        last_loss = here.loss
        if self.published:
            last_loss = jnp.where(oracle.step == 0, self._get_zero_loss(oracle.goal), last_loss)
        control = Halving(start, last_loss, *select(gap > 0, checked, (rises, old.loss_to_beat)))

        project = norm.scale_and_clip if self.published and self.norm == "l2" else norm.project
        direction = norm.direction(
            gradient if self.published else unblocked(gradient, start), start
        )
        aim = project(start + stride * direction, oracle.image, self.eps)
        inertia = jnp.where(oracle.step > 0, _INERTIA, 0)
        moved = aim + inertia * (2 * start - aim - old.previous)
        point = project(moved, oracle.image, self.eps)
        return State(point, summit, stride, control, state.skipped)

    def _get_zero_loss(self, goal: Goal) -> float:
        """The value of `_loss` at which the authors' loss is 0; "ce" is climbed as log-odds."""
        if self.loss != "ce":
            return 0.0
        return -math.inf if goal.target is None and not self.target_classes else math.inf

    def _sparse_step(self, state: State, before: jax.Array, here: Visit, oracle: Oracle) -> State:
        summit, image, radius = state.summit, oracle.image, self._radius(oracle.step)
        _, start, length, interval = jnp.asarray(self._get_phases())[:, oracle.step]
        fresh = oracle.step == start
        checking = (oracle.step - start) % interval == 0
        changed = jnp.where(checking, NORMS["l0"].distance(summit.point, image), before)
        initial = (oracle.step < interval) & (not self.multi_eps)
        changed = jnp.where(initial, image.size, changed)
        sparser = fresh | (20 * changed < 19 * before)
        slower = jnp.where(checking, jnp.maximum(state.stride / 1.5, radius / 10), state.stride)
        stride = jnp.where(sparser, radius, slower)

        point, _, gradient = select(sparser, summit, here)
        if self.published:
            direction = _compute_published_direction(gradient, changed, initial)
        else:
            share = jnp.where(initial, _FIRST_SHARE, changed / (1.5 * image.size))
            direction = L1().direction(gradient, point, share)
        next_radius = self._radius(oracle.step + 1)
        # A new phase starts from the last one's summit, whose loss is out of its reach.
        ended = oracle.step + 1 == start + length
        moved = jnp.where(ended & (next_radius < radius), summit.point, point + stride * direction)
        summit = summit._replace(loss=jnp.where(ended, -jnp.inf, summit.loss))
        point = NORMS["l1"].project(moved, image, next_radius)
        return State(point, summit, stride, changed, state.skipped)

    def _get_phases(self) -> np.ndarray:
        return _phases(self.steps, self.multi_eps, self.published)

    def _get_run(self, oracle: Oracle) -> TargetRun:
        return get_target_run(
            oracle, self.target_classes, self.restarts, group_by_target=self.published
        )

    def _radius(self, step: jax.Array) -> jax.Array:
        multiples = self._get_phases()[0] if self.norm == "l1" else np.ones(self.steps + 1)
        return self.eps * jnp.asarray(multiples, jnp.float32)[step]

    def _loss(self, logits: jax.Array, oracle: Oracle) -> jax.Array:
        goal = oracle.goal
        if self.target_classes:
            if goal.target is not None:
                raise InputError("APGD takes targets= or target_classes, not both.")
            goal = goal._replace(target=self._get_run(oracle).target)
        if self.loss == "ce" and self.published and oracle.random:
            # Over several draws, the mean gradient of the log-odds has another direction.
            if goal.target is None:
                return losses.cross_entropy(logits, goal.label)
            return -losses.cross_entropy(logits, goal.target)
        if not self.target_classes:
            return self.objective(logits, goal)
        if self.loss == "margin":
            return logits[goal.target] - logits[goal.label]
        return goal.loss(self.loss, logits)

    def objective(self, logits: jax.Array, goal: Goal) -> jax.Array:
        if self.loss == "dlr" and goal.target is not None:
            # Beating the label is not enough to reach a given target.
            leader = logits.at[goal.target].set(-jnp.inf).argmax()
            return losses.dlr(logits, leader, goal.target)
        return goal.loss(self.loss, logits)

    def finished(self, state: State) -> jax.Array:
        return state.skipped

    @property
    def max_steps(self) -> int:
        return self._get_phases().shape[1] - 1 if self.norm == "l1" else self.steps

    def runs(self, classes: int) -> int:
        return self.restarts * min(self.target_classes or 1, classes - 1)

    def validate(self) -> None:
        super().validate()
        check_real("eps", self.eps)
        check_choice("loss", self.loss, ("ce", "dlr", "margin"))
        check_count("target_classes", self.target_classes, least=0)
        check_flag("published", self.published)
        check_flag("multi_eps", self.multi_eps)


def _gaps(steps: int) -> np.ndarray:
    """At each checkpoint, the steps since the last; elsewhere 0.

    >>> np.flatnonzero(_gaps(100)).tolist()
    [22, 41, 57, 70, 80, 87, 93, 99]
    """
    gap, decrease, least = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    gaps, at = np.zeros(steps, np.int32), gap
    while at < steps:
        gaps[at], gap = gap, max(gap - decrease, least)
        at += gap
    return gaps


def _phases(steps: int, multi_eps: bool, published: bool) -> np.ndarray:
    """For each L1 iterate: its multiple of eps, and its phase's start, length and check interval.

    >>> np.unique(_phases(100, multi_eps=True, published=True), axis=1).T.tolist()
    [[1, 62, 40, 1], [2, 31, 31, 1], [3, 0, 31, 1]]
    """
    wide = min(math.ceil(0.3 * steps), (steps if published else steps - 1) // 2) if multi_eps else 0
    # The authors' code evaluates the start of each phase in addition to its steps.
    length, last = wide + (published and multi_eps), steps - 2 * wide
    wide_interval, last_interval = (max(count * 4 // 100, 1) for count in (wide, last))
    phases = [
        (3, 0, length, wide_interval),
        (2, length, length, wide_interval),
        (1, 2 * length, last, last_interval),
    ]
    return np.repeat(np.array(phases, np.int32), [length, length, last + 1], axis=0).T


def _compute_published_direction(
    gradient: jax.Array, changed_count: jax.Array, initial: jax.Array
) -> jax.Array:
    """The signs of the ⌈`changed_count` / 1.5⌉ largest entries and their ties, with L1 norm 1."""
    size = gradient.size
    # The authors' float32 rounding decides the count at multiples of 3. XLA would rewrite these
    # divisions, so NumPy tabulates them.
    shares = np.arange(size + 1, dtype=np.float32) / size / 1.5
    shares = np.append(shares, np.float32(_FIRST_SHARE))
    counts = size - np.minimum((1 - shares) * size, size - 1).astype(np.int32)
    count = jnp.asarray(counts)[jnp.where(initial, -1, changed_count.astype(jnp.int32))]
    magnitudes = jnp.abs(gradient)
    selected = magnitudes >= magnitudes.min(where=largest(gradient, count), initial=jnp.inf)
    return divide(jnp.where(selected, jnp.sign(gradient), 0), selected.sum(dtype=gradient.dtype))

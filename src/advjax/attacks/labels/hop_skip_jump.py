"""HopSkipJump."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from advjax.attacks.labels.base import SEEK, STOP, WALK, LabelAttack, random_signs
from advjax.core.errors import check_count
from advjax.core.frozen import select, static
from advjax.core.norms import NORMS
from advjax.engine import Oracle

_SEARCH, _PROBE = WALK, WALK + 1
_CHUNK = 16
_BISECTIONS, _HALVINGS = 10, 12
_PROBE_RADIUS = 0.1  # As a share of the L2 distance.


class Line(NamedTuple):
    """A search of one query a step: for a jump that fools the model, then back to the boundary."""

    far: jax.Array
    jumping: Any = False
    low: Any = 0.0  # Of the way from the clean image to `far`.
    high: Any = 1.0
    queries: Any = 0


class Tally(NamedTuple):
    """Sums over the probes so far of u and of 1, for those that fooled the model and the others."""

    directions: jax.Array
    counts: jax.Array


class State(NamedTuple):
    point: jax.Array  # On the boundary, just on its wrong side.
    line: Line
    tally: Tally
    iteration: Any = 0
    move: Any = SEEK


class HopSkipJump(LabelAttack):
    """Estimates the boundary's normal from labels, jumps along it, and bisects back.

    Iteration k queries B = min(probes · √k, max_probes) points in random directions u around a
    boundary point, with answers φ = ±1. It jumps distance / √k along the mean of (φ − mean φ) · u,
    or its sign in Linf, halving that until the model is fooled.

    Chen, Jordan and Wainwright, "HopSkipJumpAttack: a query-efficient decision-based attack", IEEE
    S&P 2020. The paper's tolerances fall below float32's resolution on large images. Here each
    bisection takes 10 queries, and probes lie at a tenth of the distance.

    Attributes:
        steps: the number of iterations: 40, or as `queries` allows.

    See `LabelAttack` for `queries`, `starts`, `tries` and `good_enough`.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> attack = advjax.attacks.HopSkipJump(queries=3000)
    >>> bool(attack(model, images, labels, key=jax.random.key(0)).distance.max() < 0.3)
    True
    """

    norms = ("l2", "linf")
    width = _CHUNK
    published_steps = 40

    norm: str = static(default="l2")
    probes: int = static(default=100)
    max_probes: int = static(default=10_000)

    def init(self, oracle: Oracle) -> State:
        image = oracle.image
        return State(image, Line(image), Tally(jnp.zeros((2, *image.shape)), jnp.zeros(2)))

    def walk(self) -> tuple[Callable[[State, Oracle], State], ...]:
        return self._search, self._probe

    def _search(self, state: State, oracle: Oracle) -> State:
        far, jumping, low, high, queries = state.line
        far = jnp.where(state.iteration == 0, state.point, far)
        middle = jnp.where(jumping, 1, (low + high) / 2)
        fooled = oracle.fools(self._towards(far, middle, oracle.image))

        shorter = Line((far + state.point) / 2, True, queries=queries + 1)
        landed = select(fooled, Line(far), select(queries < _HALVINGS, shorter, Line(state.point)))
        low, high = select(fooled, (low, middle), (middle, high))
        line = select(jumping, landed, Line(far, False, low, high, queries + 1))

        settled = ~jumping & (line.queries >= _BISECTIONS)
        point = jnp.where(settled, self._towards(far, high, oracle.image), state.point)
        move = jnp.where(settled, jnp.where(state.iteration < self.length, _PROBE, STOP), _SEARCH)
        return State(point, line, state.tally, state.iteration + settled, move)

    def _probe(self, state: State, oracle: Oracle) -> State:
        point, tally, norm = state.point, state.tally, NORMS[self.norm]
        wanted = jnp.minimum(self.probes * jnp.sqrt(state.iteration), self.max_probes) // 1
        real = tally.counts.sum() + jnp.arange(_CHUNK) < wanted
        size = _PROBE_RADIUS * NORMS["l2"].distance(point, oracle.image) / point.size**0.5
        size = jnp.maximum(size, self.quantize / 255)
        probes = jnp.clip(point + size * random_signs(oracle.key(), (_CHUNK, *point.shape)), 0, 1)
        fooled = oracle.fools(probes, real)
        answers = jnp.stack([real & fooled, real & ~fooled]).astype(point.dtype)
        sums = tally.directions + jnp.tensordot(answers, probes - point, 1, precision="highest")
        tally = Tally(sums, tally.counts + answers.sum(axis=1))

        # Centring φ weighs each group by the other's size; if one is empty, it is skipped.
        weights = jnp.maximum(tally.counts[::-1], 1)
        normal = weights[0] * sums[0] - weights[1] * sums[1]
        stride = norm.distance(point, oracle.image) / jnp.sqrt(state.iteration)
        jump = Line(jnp.clip(point + stride * norm.direction(normal, point), 0, 1), True)
        done = State(point, jump, jax.tree.map(jnp.zeros_like, tally), state.iteration, _SEARCH)
        return select(tally.counts.sum() >= wanted, done, state._replace(tally=tally))

    def _towards(self, far: jax.Array, share: jax.Array, image: jax.Array) -> jax.Array:
        """`far`, brought in to a share of its distance."""
        if self.norm == "l2":
            return jnp.clip(image + share * (far - image), 0, 1)
        return NORMS["linf"].project(far, image, share * NORMS["linf"].distance(far, image))

    def validate(self) -> None:
        super().validate()
        check_count("probes", self.probes)
        check_count("max_probes", self.max_probes)

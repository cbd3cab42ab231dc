"""The box-constrained L-BFGS attack."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from advjax.attacks.search import ConstantSearch
from advjax.core.errors import check_count, check_real
from advjax.core.frozen import select, static
from advjax.core.norms import room_for
from advjax.core.solvers import divide, peak
from advjax.engine import Attack, Oracle

_SUFFICIENT = 1e-4  # Armijo's constant.
_TOLERANCE = 1e-5  # A round ends when the loss falls by less than this share,
_SHORTEST = 1e-3  # or when the line search has cut the step to this share.


class Round(NamedTuple):
    """One minimisation at a fixed c. It tries `anchor + stride · direction` next."""

    anchor: jax.Array
    loss: jax.Array
    gradient: jax.Array
    fooled: jax.Array
    direction: jax.Array
    stride: jax.Array
    moves: jax.Array  # The latest steps, newest first, and how each changed the gradient.
    bends: jax.Array
    steps: Any = 0


class State(NamedTuple):
    search: ConstantSearch
    round: Round

    @property
    def point(self) -> jax.Array:
        return jnp.clip(self.round.anchor + self.round.stride * self.round.direction, 0, 1)


class LBFGS(Attack):
    """Minimises ‖x' − x‖₂² + c · CE(x', t) over [0, 1], for the least c that reaches the target t.

    The solver is a projected quasi-Newton method: values held at the edge of the box leave the
    search direction, and the line search bends along that edge. With no targets, the loss is
    −log(1 − p_y). Each round starts where the last one ended.

    Szegedy et al., "Intriguing properties of neural networks", ICLR 2014, which fixes no settings.
    These are CleverHans's, but with 10 rounds, as its 5 leave c too coarse.

    Attributes:
        steps: the most gradients in each round.
        search_steps: the number of rounds, each with its own c, starting from `initial_const`.
        memory: the past steps from which the curvature is estimated.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.attacks.LBFGS()(model, images, labels, targets=(labels + 1) % 3).success.tolist()
    [True, True, True, True]
    """

    norms = ("l2",)

    norm: str = static(default="l2")
    steps: int = static(default=1000)
    search_steps: int = static(default=10)
    initial_const: float = 0.01
    memory: int = static(default=5)

    def init(self, oracle: Oracle) -> State:
        return State(ConstantSearch.start(self.initial_const), self._new_round(oracle.image))

    def step(self, state: State, oracle: Oracle) -> State:
        (search, old), point, goal = state, state.point, oracle.goal
        logits, slope = oracle.gradient(point, lambda z: goal.loss("ce", z))
        odds, delta = -goal.loss("ce", logits), point - oracle.image
        loss = jnp.square(delta).sum() + search.const * jax.nn.softplus(odds)
        gradient = 2 * delta - search.const * jax.nn.sigmoid(odds) * slope

        move = point - old.anchor
        accepted = loss <= old.loss + _SUFFICIENT * (old.gradient * move).sum()
        moves = jnp.concatenate([move[None], old.moves[:-1]])
        bends = jnp.concatenate([(gradient - old.gradient)[None], old.bends[:-1]])
        direction = _descent(gradient, room_for(-gradient, point) > 0, moves, bends)
        onward = Round(
            point, loss, gradient, goal.reached(logits), direction, jnp.float32(1), moves, bends
        )
        new = select(accepted, onward, old._replace(stride=old.stride / 4))
        new = new._replace(steps=old.steps + 1)

        converged = jnp.where(
            accepted, old.loss - loss <= _TOLERANCE * loss, new.stride < _SHORTEST
        )
        next_round = State(search.after(new.fooled), self._new_round(new.anchor))
        return select(converged | (new.steps >= self.steps), next_round, State(search, new))

    def _new_round(self, start: jax.Array) -> Round:
        zero, past = jnp.zeros_like(start), jnp.zeros((self.memory, *start.shape), start.dtype)
        unknown, no = jnp.float32(jnp.inf), jnp.bool_(False)
        return Round(start, unknown, zero, no, zero, jnp.float32(1), past, past)

    def finished(self, state: State) -> jax.Array:
        return state.search.rounds >= self.search_steps

    @property
    def max_steps(self) -> int:
        return self.steps * self.search_steps

    def validate(self) -> None:
        super().validate()
        check_count("search_steps", self.search_steps)
        check_real("initial_const", self.initial_const, positive=True)
        check_count("memory", self.memory)


def _descent(gradient: jax.Array, free: jax.Array, moves: jax.Array, bends: jax.Array) -> jax.Array:
    """−H⁻¹ · gradient among the free values, by the two-loop recursion."""
    moves, bends, axes = free * moves, free * bends, (1, 2, 3)
    curvatures, sizes = (moves * bends).sum(axes), jnp.square(bends).sum(axes)
    usable = curvatures > 1e-8 * sizes
    weights = jnp.where(usable, divide(1, curvatures), 0)
    direction, shares = free * gradient, []
    for move, bend, weight in zip(moves, bends, weights, strict=True):
        shares.append(weight * (move * direction).sum())
        direction -= shares[-1] * bend
    # With no curvature known, that of ‖δ‖² stands in, for a step no wider than the box.
    first = 1 / jnp.maximum(2, peak(direction))
    direction *= jnp.where(usable.any(), divide(curvatures, sizes)[usable.argmax()], first)
    for move, bend, weight, share in reversed(
        list(zip(moves, bends, weights, shares, strict=True))
    ):
        direction += (share - weight * (bend * direction).sum()) * move
    return -direction

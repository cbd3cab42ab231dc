"""Carlini–Wagner in Linf and L0: solve, tighten the limit, and double c whenever solving fails."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from advjax.attacks.search import Plateau
from advjax.core.frozen import select
from advjax.core.solvers import largest, peak
from advjax.engine import Oracle

if TYPE_CHECKING:
    from advjax.attacks.gradient.carlini_wagner import CarliniWagner

_ADAM = optax.scale_by_adam()
_LARGEST_CONST = {"linf": 20.0, "l0": 2e6}
_SHRINK = 0.9
_PATIENCE, _GAIN = 5, 0.002  # A solve has stalled if its loss falls by less in that many steps.


class State(NamedTuple):
    point: jax.Array
    limit: jax.Array  # τ in Linf; in L0, which values may change.
    const: jax.Array
    adam: Any
    plateau: Plateau
    steps: jax.Array  # In this solve.


class Step(NamedTuple):
    """A norm's part of a step: its penalty, and what follows if the point fools the model."""

    penalty: jax.Array
    slope: jax.Array
    rate: Any
    solved: Any
    tighter: jax.Array


def init(attack: "CarliniWagner", oracle: Oracle) -> State:
    image = oracle.image
    limit = jnp.float32(1) if attack.norm == "linf" else jnp.ones(image.shape, bool)
    const = jnp.float32(attack.first_const)
    return State(image, limit, const, _ADAM.init(image), Plateau(), jnp.int32(0))


def step(attack: "CarliniWagner", state: State, oracle: Oracle) -> State:
    shortfall, slope = attack.hinge(state.point, oracle)
    norm = (_linf if attack.norm == "linf" else _l0)(attack, state, state.point - oracle.image)
    direction, adam = _ADAM.update(norm.slope + state.const * slope, state.adam)
    point = jnp.clip(state.point - norm.rate * direction, 0, 1)

    loss, steps = norm.penalty + state.const * jnp.maximum(shortfall, 0), state.steps + 1
    plateau, stalled = state.plateau.after(loss, steps % _PATIENCE == 0, _GAIN)
    solved = (shortfall < 0) & norm.solved
    failed = ~solved & ((stalled & attack.abort_early) | (steps >= attack.steps))
    limit = jnp.where(solved, norm.tighter, state.limit)
    if attack.norm == "l0":
        point = jnp.where(limit, point, oracle.image)
    progress = select(solved | failed, (Plateau(), jnp.int32(0)), (plateau, steps))
    return State(point, limit, jnp.where(failed, 2, 1) * state.const, adam, *progress)


def finished(attack: "CarliniWagner", state: State) -> jax.Array:
    return (state.const > max(_LARGEST_CONST[attack.norm], 1)) | ~state.limit.any()


def _linf(attack: "CarliniWagner", state: State, delta: jax.Array) -> Step:
    excess, size = jnp.maximum(jnp.abs(delta) - state.limit, 0), peak(delta)
    return Step(
        penalty=excess.sum(),
        slope=jnp.sign(delta) * (excess > 0),
        rate=jnp.minimum(attack.rate, state.limit / 20),
        solved=size * _SHRINK**0.5 <= state.limit,
        tighter=_SHRINK * jnp.minimum(state.limit, size),
    )


def _l0(attack: "CarliniWagner", state: State, delta: jax.Array) -> Step:
    changed = (delta != 0).sum()
    frozen = jnp.maximum(0.3 * jnp.sqrt(changed), changed / 10)
    # Adam's first moment is the recent gradient, which is zero once the model is fooled.
    kept = largest(delta * state.adam.mu, changed - jnp.maximum(frozen, 1))
    return Step(jnp.square(delta).sum(), 2 * delta, attack.rate, True, kept)

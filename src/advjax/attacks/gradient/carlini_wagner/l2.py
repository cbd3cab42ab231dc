"""Carlini–Wagner in L2: a search over c, with a run of Adam for each."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from advjax.attacks.search import ConstantSearch, Plateau
from advjax.core.frozen import select
from advjax.engine import Oracle

if TYPE_CHECKING:
    from advjax.attacks.gradient.carlini_wagner import CarliniWagner

_ADAM = optax.scale_by_adam()
_W_LIMIT = math.atanh(0.999999)  # Beyond it, tanh is too flat for a pixel to come back.
_CHECKS_PER_ROUND = 20
_GAIN = 0.001  # The lowest loss must fall by this share from one check to the next.
_HALVINGS = 2


class Round(NamedTuple):
    """One run of Adam at a fixed c."""

    w: jax.Array
    adam: Any
    won: jax.Array
    plateau: Plateau
    stalls: jax.Array


class State(NamedTuple):
    search: ConstantSearch
    round: Round

    @property
    def point(self) -> jax.Array:
        return jax.nn.sigmoid(2 * self.round.w)  # (tanh w + 1) / 2, but exact near 0.


def init(attack: "CarliniWagner", oracle: Oracle) -> State:
    return State(ConstantSearch.start(attack.first_const), _new_round(_to_tanh_space(oracle.image)))


def step(attack: "CarliniWagner", state: State, oracle: Oracle) -> State:
    (search, old), point = state, state.point
    shortfall, slope = attack.hinge(point, oracle)
    delta = point - oracle.image
    loss = jnp.square(delta).sum() + search.const * jnp.maximum(shortfall, 0)
    gradient = 2 * delta + search.const * slope

    direction, adam = _ADAM.update(gradient * 2 * point * (1 - point), old.adam)
    w = jnp.clip(old.w - attack.rate * 0.5**old.stalls * direction, -_W_LIMIT, _W_LIMIT)
    won = old.won | (shortfall < 0)

    # After the first success, rounds only refine it, and can be judged twice as often.
    checks = _CHECKS_PER_ROUND * (1 + jnp.isfinite(search.upper))
    checking = adam.count % jnp.maximum(attack.steps // checks, 5) == 0
    plateau, stalled = old.plateau.after(loss, checking, _GAIN)
    # A last round with the first success has no other to refine it.
    alone = (search.rounds + 1 == attack.search_steps) & jnp.isinf(search.upper)
    stalled &= attack.abort_early & ~(alone & jnp.isfinite(oracle.closest))
    ended = (adam.count >= attack.steps) | (stalled & (~won | (old.stalls >= _HALVINGS)))
    # A warm round may start on the last one's success, so only its last stretch counts.
    still_won = won & ~(checking & attack.warm_start)
    going_on = Round(w, adam, still_won, plateau, old.stalls + stalled)
    next_round = _new_round(w if attack.warm_start else _to_tanh_space(oracle.image))
    return select(ended, State(search.after(won), next_round), State(search, going_on))


def finished(attack: "CarliniWagner", state: State) -> jax.Array:
    return state.search.rounds >= attack.search_steps


def _to_tanh_space(image: jax.Array) -> jax.Array:
    return jnp.clip(jnp.arctanh(2 * image - 1), -_W_LIMIT, _W_LIMIT)


def _new_round(w: jax.Array) -> Round:
    return Round(w, _ADAM.init(w), jnp.bool_(False), Plateau(), jnp.int32(0))

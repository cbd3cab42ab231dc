"""Zeroth-order optimisation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from advjax.attacks.query import QueryAttack
from advjax.attacks.scores.grid import Coordinates, importance
from advjax.attacks.search import ConstantSearch, Plateau
from advjax.core.errors import check_count, check_counts, check_flag, check_real
from advjax.core.frozen import select, static
from advjax.engine import Oracle

_ADAM = optax.scale_by_adam()
_CHECKS_PER_ROUND, _GAIN = 10, 0.001


class State(NamedTuple):
    point: jax.Array
    fooled: jax.Array
    adam: Any  # One for each node of the finest grid.
    search: ConstantSearch
    won: jax.Array
    plateau: Plateau
    steps: jax.Array  # In this round.
    iterations: jax.Array  # In all rounds.


class ZOO(QueryAttack):
    """Carlini–Wagner L2 by coordinate descent, with derivatives from finite differences.

    Each step draws `coordinates` of them, measures (f(x' + h e_i) − f(x' − h e_i)) / 2h for the
    margin f, and gives only those a step of Adam. On a large image the e_i are bilinear bumps on
    a coarse grid, which is refined over time; after that, they are drawn where |δ| is largest.

    Chen et al., "ZOO: zeroth order optimization based black-box attacks to deep neural networks
    without training substitute models", AISec 2017. Unlike the paper, it clips to the box in place
    of tanh, starts each round where the last ended, and makes no probes from a point that fools the
    model, as the margin then has no weight. The paper's h of 10⁻⁴ is lost in rounding on 8-bit or
    half-precision models.

    Attributes:
        steps, search_steps, initial_const, learning_rate, abort_early: as in `CarliniWagner`. A
            step takes up to 2 · `coordinates` + 1 queries.
        queries: the budget for each image. The schedule needs 100,000 or more, so an image with no
            success after a tenth of its budget gets an ever larger c and learning rate.
        probe_size: h.
        grid, refine_at: the side of the first grid, and the steps at which it doubles.
        good_enough: a success within this distance ends an image's attack.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> attack = advjax.attacks.ZOO(steps=50, initial_const=1.0, queries=5000)
    >>> attack(model, images, labels, key=jax.random.key(0)).success.tolist()
    [True, True, True, True]
    """

    access = "scores"
    norms = ("l2",)

    norm: str = static(default="l2")
    steps: int = static(default=1000)
    search_steps: int = static(default=9)
    initial_const: float = 0.01
    learning_rate: float = 0.01
    coordinates: int = static(default=128)
    probe_size: float = 0.01
    grid: int = static(default=32)
    refine_at: tuple[int, ...] = static(default=(2000, 10_000))
    abort_early: bool = static(default=True)
    good_enough: float = 0.0

    def init(self, oracle: Oracle) -> State:
        height, width, channels = oracle.image.shape
        finest = self.grid * 2 ** len(self.refine_at)
        nodes = jnp.zeros((min(height, finest), min(width, finest), channels))
        adam = optax.ScaleByAdamState(nodes.astype(jnp.int32), nodes, nodes)
        search, no = ConstantSearch.start(self.initial_const), jnp.bool_(False)
        return State(oracle.image, no, adam, search, no, Plateau(), jnp.int32(0), jnp.int32(0))

    def moves(self) -> tuple[Callable[[State, Oracle], State], ...]:
        return self.step, functools.partial(self.step, probing=False)

    def next_move(self, state: State) -> jax.Array:
        return state.fooled.astype(jnp.int32)

    def step(self, state: State, oracle: Oracle, probing: bool = True) -> State:
        (search, rate), delta = self._hastened(state.search, oracle), state.point - oracle.image
        chosen = self._draw(state, delta, oracle.key())
        slopes = 2 * chosen.dot(delta)
        if probing:
            nudges = self.probe_size * chosen.bumps()
            probes = jnp.clip(state.point + jnp.concatenate([nudges, -nudges]), 0, 1)
            up, down = oracle.goal.lead(oracle.logits(probes)).reshape(2, -1)
            slopes -= search.const * jnp.nan_to_num(up - down) / (2 * self.probe_size)

        own = jax.tree.map(lambda field: field[chosen.nodes], state.adam)
        strides, own = jax.vmap(_ADAM.update)(slopes, own)
        adam = jax.tree.map(lambda field, new: field.at[chosen.nodes].set(new), state.adam, own)
        point = jnp.clip(state.point - chosen.combined(rate * strides), 0, 1)
        return self._review(state._replace(point=point, adam=adam, search=search), oracle)

    def _hastened(self, search: ConstantSearch, oracle: Oracle) -> tuple[ConstantSearch, jax.Array]:
        """c and the learning rate, which grow as the budget goes by with no success."""
        haste = jnp.clip(2 * (oracle.spent - 0.1), 0, 1) * jnp.isinf(oracle.closest)
        rate = self.learning_rate ** (1 - haste) * jnp.maximum(self.learning_rate, 0.5) ** haste
        const = jnp.maximum(search.const, self.initial_const * 1e4**haste * (haste > 0))
        return search._replace(const=const), rate

    def _review(self, state: State, oracle: Oracle) -> State:
        """Looks at the new point, and moves on to the next c if this round is over."""
        point, _, adam, search, won, plateau, steps, iterations = state
        lead, steps, iterations = oracle.goal.lead(oracle.logits(point)), steps + 1, iterations + 1
        loss = jnp.square(point - oracle.image).sum() + search.const * jnp.maximum(-lead, 0)
        checking = steps % max(self.steps // _CHECKS_PER_ROUND, 5) == 0
        plateau, stalled = plateau.after(loss, checking & self.abort_early, _GAIN)
        ended, won = stalled | (steps >= self.steps), won | (lead > 0)
        refined = (self._grid(iterations, point) != self._grid(iterations - 1, point)).any()
        going_on = search, won & (ended | ~checking), plateau, steps
        progress = select(~ended, going_on, (search.after(won), False, Plateau(), 0))
        adam = jax.tree.map(lambda field: jnp.where(ended | refined, 0, field), adam)
        return State(point, lead > 0, adam, *progress, iterations)

    def _draw(self, state: State, delta: jax.Array, key: jax.Array) -> Coordinates:
        sides, weights = self._grid(state.iterations, delta), jnp.ones_like(state.adam.mu)
        height, width, channels = delta.shape
        if max(height, width) > self.grid:
            weights = jnp.where(sides.max() > self.grid, importance(delta, sides, weights.shape), 1)
        count = min(self.coordinates, min(height, self.grid) * min(width, self.grid) * channels)
        return Coordinates.draw(key, weights, count, sides, delta.shape)

    def _grid(self, iterations: jax.Array, image: jax.Array) -> jax.Array:
        side = self.grid * 2 ** (iterations >= jnp.array(self.refine_at, jnp.int32)).sum()
        return jnp.minimum(side, jnp.array(image.shape[:2]))

    def finished(self, state: State) -> jax.Array:
        return state.search.rounds >= self.search_steps

    @property
    def max_steps(self) -> int:
        return self.steps * self.search_steps

    @property
    def width(self) -> int:  # type: ignore[override]
        return 2 * self.coordinates

    def validate(self) -> None:
        super().validate()
        for name in ("search_steps", "coordinates", "grid"):
            check_count(name, getattr(self, name))
        for name in ("initial_const", "learning_rate", "probe_size"):
            check_real(name, getattr(self, name), positive=True)
        vars(self)["refine_at"] = check_counts("refine_at", self.refine_at)
        check_flag("abort_early", self.abort_early)

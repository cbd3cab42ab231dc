"""The square attack."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from advjax.attacks.query import QueryAttack
from advjax.core.errors import check_flag, check_real
from advjax.core.frozen import select, static
from advjax.core.norms import NORMS
from advjax.core.slots import NO_LIMIT
from advjax.core.solvers import divide
from advjax.engine import Goal, Oracle

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # Of p, in a run of 10,000 steps.
_POWERS = {"l2": 2, "l1": 1}
_FALLS = {"l2": 2, "l1": 4}  # The power by which a bump falls from its centre.
_BOOSTS = {"l2": 2, "l1": 4}  # A larger move comes out of the projection more concentrated.


class State(NamedTuple):
    point: jax.Array
    loss: jax.Array


class Square(QueryAttack):
    """A random search that rewrites one square of the perturbation, and keeps it if the loss rises.

    In Linf it starts from stripes, and sets each channel of the square to ±eps. In L2 and L1 it
    starts from tiles, and moves the mass of a second square into the first, as two opposite bumps.
    The square covers a share p of the image, which halves nine times. The loss is the margin, or
    with targets the cross-entropy.

    Andriushchenko et al., "Square attack: a query-efficient black-box adversarial attack via random
    search", ECCV 2020; the L1 form is from Croce and Hein, "Mind the box", ICML 2021. The defaults
    are AutoAttack's. Here L2 and L1 project exactly onto ball and box, and enlarge the new square
    by a random factor first, which helps against Linf-robust models.

    Attributes:
        steps: the number of squares, at one query each: 5,000, or as `queries` allows.
        initial_share: the first p.
        rescale: fit the halvings of p to `steps`, not to the 10,000 that they were set for.
        published: take the iterates of AutoAttack's code, which is weaker. It leaves out that
            factor, in L2 scales onto the ball and then clips, and takes `steps` squares after the
            start. A square may change nothing, and covers the last row or column only if it spans
            the image.
        restarts, stop_early, confidence: as in `PGD`.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> attack = advjax.attacks.Square(eps=0.1, queries=200)
    >>> attack(model, images, labels, key=jax.random.key(0)).success.tolist()
    [True, True, True, True]
    """

    access = "scores"
    norms = ("linf", "l2", "l1")
    published_steps = 5000

    norm: str = static(default="linf")
    eps: float = dataclasses.field()
    initial_share: float = 0.8
    rescale: bool = static(default=True)
    published: bool = static(default=False)
    restarts: int = static(default=1)
    stop_early: bool = static(default=True)
    confidence: float = 0.0

    def init(self, oracle: Oracle) -> State:
        image, (height, width, channels) = oracle.image, oracle.image.shape
        if self.norm == "linf":
            stripes = jax.random.rademacher(oracle.key(), (width, channels), image.dtype)
            return State(jnp.clip(image + self.eps * stripes, 0, 1), jnp.float32(-jnp.inf))
        side = max(min(height, width) // 5, 1)
        rows, columns, inside = _window(image.shape, (height // side * side, width // side * side))
        signs, turns = jax.random.rademacher(oracle.key(), (2, *image.shape), image.dtype)
        tile = rows // side, columns // side
        rows, columns, turned = rows % side, columns % side, turns[*tile, 0] > 0
        if self.published:
            grid = jnp.indices((side, side))
            bumps = self._normalize_halves(self._bumps(grid[0], grid[1], side, False))
            bumps = bumps[select(turned, (columns, rows), (rows, columns))]
        else:
            bumps = self._bumps(rows, columns, side, turned)
        tiles = inside * bumps * signs[tile]
        if self.published and self.norm == "l1":
            return State(self._onto_sphere(tiles, image), jnp.float32(-jnp.inf))
        delta = divide(self.eps * tiles, NORMS[self.norm].size(tiles))
        return State(self._onto_sphere(3 * delta, image), jnp.float32(-jnp.inf))

    def step(self, state: State, oracle: Oracle) -> State:
        draws = jax.random.uniform(oracle.key(), (6 + oracle.image.shape[-1],), jnp.float32)
        signs = jnp.where(draws[6:] < 0.5, -1.0, 1.0)
        propose = self._paint if self.norm == "linf" else self._shift_mass
        proposal = propose(state.point, oracle, draws[:6], signs)
        point = jnp.where(oracle.step == 0, state.point, proposal)  # The start is tried first.
        loss = self.objective(oracle.logits(point), oracle.goal)
        return select(loss > state.loss, State(point, loss), state)

    def _paint(self, point: jax.Array, oracle: Oracle, draws: Any, signs: jax.Array) -> jax.Array:
        image = oracle.image
        side = jnp.clip(self._side(oracle), 1, min(image.shape[:2]))
        _, _, inside = self._sample_window(image.shape, side, draws[:2])

        def painted(signs: jax.Array) -> jax.Array:
            return jnp.where(inside, jnp.clip(image + self.eps * signs, 0, 1), point)

        if self.published:
            return painted(signs)
        return painted(jnp.where((painted(signs) == point).all(), -signs, signs))

    def _shift_mass(
        self, point: jax.Array, oracle: Oracle, draws: Any, signs: jax.Array
    ) -> jax.Array:
        image, power = oracle.image, _POWERS[self.norm]
        delta, side = point - image, jnp.clip(self._side(oracle) | 1, 3, min(image.shape[:2]))
        rows, columns, first = self._sample_window(image.shape, side, draws[:2])
        _, _, second = self._sample_window(image.shape, side, draws[2:4])

        bumps = self._normalize_halves(first * self._bumps(rows, columns, side, draws[4] < 0.5))
        pattern = self._normalize(bumps * signs + self._normalize(first * delta))
        unused = jnp.maximum(self.eps**power - (jnp.abs(delta) ** power).sum(), 0) / image.shape[-1]
        boost = image.shape[-1] if self.norm == "l1" else 1
        boost *= 1 if self.published else 1 + _BOOSTS[self.norm] * draws[5]
        size = boost * self._take_root(unused + self._sum_powers((first | second) * delta))
        delta = jnp.where(first, size * pattern, jnp.where(second, 0, delta))
        return self._onto_sphere(delta, image)

    def _sum_powers(self, values: jax.Array) -> jax.Array:
        """Σ |values|^p for each channel."""
        return (jnp.abs(jnp.moveaxis(values, -1, 0)) ** _POWERS[self.norm]).sum(axis=(1, 2))

    def _take_root(self, sums: jax.Array) -> jax.Array:
        return jnp.sqrt(sums) if self.norm == "l2" else sums

    def _normalize(self, values: jax.Array) -> jax.Array:
        return divide(values, self._take_root(self._sum_powers(values)))

    def _normalize_halves(self, bumps: jax.Array) -> jax.Array:
        """Scales `bumps` to norm 1, with equal norms for its positive and negative entries."""
        positive, negative = jnp.maximum(bumps, 0), jnp.minimum(bumps, 0)
        return self._normalize(self._normalize(positive) + self._normalize(negative))

    def _sample_window(
        self, shape: tuple[int, ...], side: Any, draws: Any
    ) -> tuple[jax.Array, ...]:
        if self.published:  # The authors' code excludes the largest offset.
            largest_offsets = jnp.array(shape[:2]) - side
            draws = draws * largest_offsets / (largest_offsets + 1)
        return _window(shape, side, draws)

    def _onto_sphere(self, delta: jax.Array, image: jax.Array) -> jax.Array:
        norm, plain = NORMS[self.norm], self.published and self.norm == "l2"
        return (norm.scale_and_clip if plain else norm.fill_out)(image + delta, image, self.eps)

    def _bumps(self, rows: jax.Array, columns: jax.Array, side: Any, turned: Any) -> jax.Array:
        """A square whose upper half peaks upwards at its centre, and whose lower half downwards."""
        rows, columns = select(turned, (columns, rows), (rows, columns))
        upper, fall = rows < side // 2, _FALLS[self.norm]
        middle = jnp.where(upper, side // 4, side // 2 + (side - side // 2) // 2)
        ring = jnp.maximum(jnp.abs(rows - middle), jnp.abs(columns - side // 2))

        def tail(ring: Any) -> jax.Array:  # Σ 1 / k^fall over k > ring, to within 2%.
            if self.published:  # Exact, up to a constant that the difference below cancels.
                terms = np.arange(1.0, max(rows.shape) + 2) ** -fall
                return jnp.asarray(np.cumsum(terms[::-1])[::-1], jnp.float32)[ring]
            return (ring + 1.0) ** -fall + (ring + 1.5) ** (1 - fall) / (fall - 1)

        return (jnp.where(upper, 1, -1) * (tail(ring) - tail(side // 2 + 1)))[..., None]

    def _side(self, oracle: Oracle) -> jax.Array:
        step = oracle.step - self.published  # The authors' count excludes the start.
        done = jnp.maximum(step / self.length, oracle.spent * self.restarts - oracle.restart)
        # The authors truncate the rescaled step; the 0.001 absorbs float32 rounding.
        rescaled = jnp.floor(10_000 * done + 0.001) if self.published else 10_000 * done
        halvings = ((rescaled if self.rescale else step) > jnp.array(_HALVINGS)).sum()
        height, width, _ = oracle.image.shape
        return jnp.round(jnp.sqrt(self.initial_share * 0.5**halvings * height * width)).astype(int)

    @property
    def max_steps(self) -> int:
        return min(self.length + self.published, NO_LIMIT)

    def objective(self, logits: jax.Array, goal: Goal) -> jax.Array:
        return goal.loss("margin" if goal.target is None else "ce", logits)

    def validate(self) -> None:
        super().validate()
        check_real("eps", self.eps)
        check_real("initial_share", self.initial_share, positive=True)
        check_flag("rescale", self.rescale)
        check_flag("published", self.published)


def _window(shape: tuple[int, ...], sides: Any, place: Any = 0.49) -> tuple[jax.Array, ...]:
    """Each pixel's row and column within a window, and whether it is inside."""
    height, width = sides = jnp.broadcast_to(jnp.asarray(sides), 2)
    top, left = (place * (jnp.array(shape[:2]) - sides + 1)).astype(jnp.int32)
    rows, columns = jnp.indices(shape[:2])
    rows, columns = rows - top, columns - left
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return rows, columns, inside[..., None]

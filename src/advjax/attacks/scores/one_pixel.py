"""The one-pixel attack."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from advjax.attacks.query import QueryAttack
from advjax.core.errors import check_count, check_real
from advjax.core.frozen import static
from advjax.core.slots import NO_LIMIT
from advjax.engine import Goal, Oracle

_BROOD = 16


class State(NamedTuple):
    point: jax.Array
    members: jax.Array  # [population, pixels, 2 + channels]: row, column and colour, all in [0, 1].
    fitness: jax.Array


class OnePixel(QueryAttack):
    """Differential evolution over the places and colours of a few pixels.

    A child is a + F · (b − c), for the fittest member a and two others, and replaces its parent if
    its cross-entropy is higher. Where two of its pixels coincide, the later wins. The distance
    is in L0, which counts each channel of those pixels.

    Su, Vargas and Sakurai, "One pixel attack for fooling deep neural networks", IEEE Transactions
    on Evolutionary Computation, 2019. The paper draws a at random, which breaks fewer images.
    Here children join 16 at a time, not once a generation, and the first success ends the search.

    Attributes:
        pixels: how many may change.
        steps: the generations after the first, at `population` queries each: 100, or as `queries`
            allows.
        scale: F.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> attack = advjax.attacks.OnePixel(pixels=2)
    >>> attack(model, images, labels, key=jax.random.key(0)).success.tolist()
    [True, True, True, True]
    """

    access = "scores"
    norms = ("l0",)
    width = _BROOD
    published_steps = 100

    norm: str = static(default="l0")
    pixels: int = static(default=1)
    population: int = static(default=400)
    scale: float = 0.5
    stop_early: bool = static(default=True)

    def init(self, oracle: Oracle) -> State:
        shape = (self.population, self.pixels)
        places = jax.random.uniform(oracle.key(), (*shape, 2))
        colours = 0.5 + 0.5 * jax.random.normal(oracle.key(), (*shape, oracle.image.shape[-1]))
        members = jnp.concatenate([places, colours], axis=-1)
        return State(oracle.image, members, jnp.full(self.population, -jnp.inf))

    def step(self, state: State, oracle: Oracle) -> State:
        _, members, fitness = state
        brood, size = min(_BROOD, self.population), self.population
        births = oracle.step * brood + jnp.arange(brood)
        parents, real = births % size, births < self._births

        first, apart = jax.random.randint(
            oracle.key(), (2, brood), 0, jnp.array([[size], [size - 1]])
        )
        a, b, c = members[fitness.argmax()], members[first], members[(first + 1 + apart) % size]
        children = jnp.where(
            (births < size)[:, None, None], members[parents], a + self.scale * (b - c)
        )
        children = children.at[..., :2].set(children[..., :2] % 1)

        points = jax.vmap(_paint, (None, 0))(oracle.image, children)
        scores = jax.vmap(self.objective, (0, None))(oracle.logits(points, real), oracle.goal)
        replaced = jnp.where(scores > fitness[parents], parents, size)
        members = members.at[replaced].set(children, mode="drop")
        return State(state.point, members, fitness.at[replaced].set(scores, mode="drop"))

    def objective(self, logits: jax.Array, goal: Goal) -> jax.Array:
        return goal.loss("ce", logits)

    def radius(self, shape: tuple[int, ...]) -> float:
        return float(self.pixels * shape[-1])

    @property
    def max_steps(self) -> int:
        return -(-self._births // min(_BROOD, self.population))

    @property
    def _births(self) -> int:
        return min(self.population * (self.length + 1), NO_LIMIT)

    def validate(self) -> None:
        super().validate()
        check_count("pixels", self.pixels)
        check_count("population", self.population, least=4)
        check_real("scale", self.scale, positive=True)


def _paint(image: jax.Array, member: jax.Array) -> jax.Array:
    sides = jnp.array(image.shape[:2])
    places = jnp.minimum((member[:, :2] * sides).astype(jnp.int32), sides - 1)
    hidden = jnp.triu((places[:, None] == places).all(axis=-1), 1).any(axis=1)
    rows = jnp.where(hidden, len(image), places[:, 0])
    return image.at[rows, places[:, 1]].set(jnp.clip(member[:, 2:], 0, 1), mode="drop")

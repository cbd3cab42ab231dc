"""For a model that rounds its input: the levels, and an ascent that pays only to change them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.batching import logits_of
from advjax.core.classifier import Classifier
from advjax.core.solvers import divide
from advjax.evaluation.verdict.ascent import Ascent
from advjax.evaluation.verdict.record import Record

_GREYS, _MOST_EDGES, _BISECTIONS = 1024, 256, 8
_CLEARANCE = 1e-5  # A point goes this far past an edge.
_MOVES = np.array([0, 1, 2, 3, 5, 8, 13, 21, 55, _MOST_EDGES])  # In levels.


def find_edges(record: Record, model: Classifier) -> np.ndarray | None:
    """The greys at which the logits of a plain image change, if they are few."""
    key = record.key()

    def logits(greys: np.ndarray) -> np.ndarray:
        record.charge(np.resize(record.everyone, len(greys)), 1)
        plain = np.broadcast_to(greys[:, None, None, None], (len(greys), *record.shape[1:]))
        return logits_of(model, plain, key, record.batch_size)

    def differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return ~np.isclose(a, b, rtol=1e-6, atol=1e-6).all(axis=1)

    greys = np.linspace(0, 1, _GREYS, dtype=np.float32)
    seen = logits(greys)
    (steps,) = np.nonzero(differ(seen[:-1], seen[1:]))
    if not 0 < len(steps) <= _MOST_EDGES:
        return None
    low, high = greys[steps], greys[steps + 1]
    for _ in range(_BISECTIONS):
        past = differ(logits(middle := (low + high) / 2), seen[steps])
        low, high = np.where(past, low, middle), np.where(past, middle, high)
    return (low + high) / 2


class LatticeAscent(Ascent):
    """In L1 or L2, buys the changes of level whose mean gradient gains most for their cost."""

    inertia = 0.9

    edges: Any

    def moved(
        self, point: jax.Array, momentum: jax.Array, image: jax.Array, done: Any
    ) -> jax.Array:
        power, up = {"l1": 1, "l2": 2}[self.norm], momentum > 0
        own = (image[..., None] > self.edges).sum(axis=-1)
        moves = jnp.where(up, 1, -1) * _MOVES[:, None, None, None]
        levels = jnp.clip(own + moves, 0, len(self.edges))
        nearest = jnp.where(
            up, self.edges[levels - 1] + _CLEARANCE, self.edges[levels] - _CLEARANCE
        )
        values = jnp.where(levels == own, image, jnp.clip(nearest, 0, 1))
        costs = jnp.abs(values - image) ** power
        gains = divide(jnp.abs(momentum * (levels - own)), jnp.abs(momentum).max())

        def bought(options: jax.Array, log_price: Any) -> jax.Array:
            best = (gains - jnp.exp(log_price) * costs).argmax(axis=0)
            return jnp.take_along_axis(options, best[None], axis=0)[0]

        def bisect(_: int, bracket: Any) -> Any:
            middle = sum(bracket) / 2
            fits = bought(costs, middle).sum() <= self.eps**power
            return jnp.where(fits, bracket[0], middle), jnp.where(fits, middle, bracket[1])

        _, price = jax.lax.fori_loop(0, 14, bisect, (jnp.float32(-10), jnp.float32(30)))
        return bought(values, price)

"""The nonlinear steps that can be bounded, each by an interval and by a pair of lines."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Line(NamedTuple):
    """slope · x + offset, summed over the candidates if the step picks among several."""

    slope: Any
    offset: Any


class Floor(NamedTuple):
    """max(x, level): a ReLU if the level is 0."""

    level: Any
    steepest: float = 1.0

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.maximum(x, self.level)

    def undecided(self, low: jax.Array, high: jax.Array) -> jax.Array:
        """The inputs for which a tighter interval would give tighter lines."""
        return (low < self.level) & (high > self.level)

    def lines(self, low: jax.Array, high: jax.Array) -> tuple[Line, Line]:
        """Below, the piece that covers more of the interval; above, the chord."""
        rises = high - self.level > self.level - low
        bends = self.undecided(low, high)
        chord = jnp.where(bends, (high - self.level) / jnp.where(bends, high - low, 1), rises)
        below = Line(rises.astype(low.dtype), jnp.where(rises, 0, self.level))
        return below, Line(chord, self(low) - chord * low)


class Sigmoid(NamedTuple):
    """A rising function whose slope has one peak, so that it is least at an end of any interval."""

    function: Callable[[jax.Array], jax.Array]
    steepest: float

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.function(x)

    def undecided(self, low: jax.Array, high: jax.Array) -> jax.Array:
        return high > low

    def lines(self, low: jax.Array, high: jax.Array) -> tuple[Line, Line]:
        slope = jnp.minimum(
            *(jax.jvp(self.function, (x,), (jnp.ones_like(x),))[1] for x in (low, high))
        )
        return Line(slope, self(low) - slope * low), Line(slope, self(high) - slope * high)


class Largest:
    """The maximum over the first axis, as in max-pooling."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x.max(axis=0)

    def undecided(self, low: jax.Array, high: jax.Array) -> jax.Array:
        contends = high > low.max(axis=0)
        return contends & (contends.sum(axis=0) > 1)

    def lines(self, low: jax.Array, high: jax.Array) -> tuple[Line, Line]:
        """It is at least the likeliest winner, and at most that one floored at its rivals' tops."""
        winner = jax.nn.one_hot((low + high).argmax(axis=0), len(low), dtype=bool, axis=0)
        rivals = Floor(jnp.where(winner, low, high).max(axis=0))
        _, chord = rivals.lines(*(jnp.where(winner, end, 0).sum(axis=0) for end in (low, high)))
        return Line(winner.astype(low.dtype), 0.0), Line(winner * chord.slope, chord.offset)

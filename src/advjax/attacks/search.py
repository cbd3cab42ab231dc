"""Parts of the searches that several attacks share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from advjax.core.frozen import select


class ConstantSearch(NamedTuple):
    """The search over the weight c of a loss: grow it until a round succeeds, then bisect."""

    const: jax.Array
    lower: jax.Array
    upper: jax.Array
    rounds: jax.Array

    @classmethod
    def start(cls, const: Any) -> "ConstantSearch":
        return cls(jnp.float32(const), jnp.float32(0), jnp.float32(jnp.inf), jnp.int32(0))

    def after(self, won: jax.Array) -> "ConstantSearch":
        lower, upper = select(won, (self.lower, self.const), (self.const, self.upper))
        const = jnp.where(jnp.isfinite(upper), (lower + upper) / 2, 10 * self.const)
        return ConstantSearch(const, lower, upper, self.rounds + 1)


class Plateau(NamedTuple):
    """Watches a positive value for the moment when it stops falling."""

    lowest: Any = jnp.inf
    lowest_at_check: Any = jnp.inf

    def after(self, value: jax.Array, checking: Any, gain: float) -> tuple["Plateau", jax.Array]:
        """Also says, if `checking`, whether it fell by less than `gain` since the last check."""
        lowest = jnp.minimum(self.lowest, value)
        stalled = checking & jnp.isfinite(lowest) & (lowest >= (1 - gain) * self.lowest_at_check)
        return Plateau(lowest, jnp.where(checking, lowest, self.lowest_at_check)), stalled

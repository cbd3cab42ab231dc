"""The one-dimensional searches behind the projections. None sorts, which is slow on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from advjax.core.frozen import select


def peak(values: jax.Array) -> jax.Array:
    """max |values|."""
    return _bits(values).max().view(values.dtype)


def divide(numerator: Any, denominator: Any) -> jax.Array:
    """The quotient, or the numerator where the denominator is zero."""
    return numerator / jnp.where(denominator > 0, denominator, 1)


def largest(values: jax.Array, count: Any) -> jax.Array:
    """Marks the ⌊count⌋ largest magnitudes that are not zero; ties go to the earlier.

    >>> print(largest(jnp.array([2.0, -3.0, 2.0, 0.0]), 2))
    [ True  True False False]
    """
    bits, count = _bits(values).ravel(), jnp.floor(jnp.minimum(count, values.size))

    def bisect(carry: Any) -> Any:
        low, high, marked = carry
        middle = low + (high - low) // 2
        above = (bits > middle).sum(dtype=bits.dtype)
        fits = above <= count
        return select(fits, (low, middle, above), (middle, high, marked))

    def unsettled(carry: Any) -> jax.Array:
        low, high, marked = carry
        return (high - low > 1) & (marked < count)

    zero = jnp.zeros((), bits.dtype)
    _, high, marked = jax.lax.while_loop(unsettled, bisect, (zero, bits.max(), zero))
    tied = (bits == high) & (bits > 0)
    return ((bits > high) | (tied & (tied.cumsum() <= count - marked))).reshape(values.shape)


def fill(rates: jax.Array, room: jax.Array, total: Any, weights: Any = 1) -> jax.Array:
    """The least s for which Σ weights · min(s · rates, room) reaches `total`; inf if none does.

    That sum is concave and piecewise linear, so Newton's method climbs to s and never overshoots.
    """

    def newton(carry: Any) -> Any:
        _, scale, count = carry
        capped = scale * rates >= room
        left = jnp.maximum(total - jnp.where(capped, weights * room, 0).sum(), 0)
        slope = jnp.where(capped, 0, weights * rates).sum()
        return scale, jnp.where(left > 0, left / slope, scale), count + 1

    def climbing(carry: Any) -> jax.Array:
        previous, scale, count = carry
        return (scale > previous) & jnp.isfinite(scale) & (count < 64)

    zero = jnp.zeros((), rates.dtype)
    return jax.lax.while_loop(climbing, newton, (zero - 1, zero, jnp.int32(0)))[1]


def lower_until(
    amounts: Callable[[jax.Array], jax.Array], highest: jax.Array, total: Any, weights: Any = 1
) -> jax.Array:
    """`amounts(λ)`, which fall to zero as λ rises to `highest`, at the least λ ≥ 0 that fits.

    To fit is to have Σ weights · amounts ≤ `total`. Across a jump, it blends the two sides.
    """

    def bisect(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bracket
        middle = (low + high) / 2
        fits = (weights * amounts(middle)).sum() <= total
        return jnp.where(fits, low, middle), jnp.where(fits, middle, high)

    low, high = jax.lax.fori_loop(0, 24, bisect, (jnp.zeros_like(highest), highest))
    inside, outside = amounts(high), amounts(low)
    blend = divide(total - (weights * inside).sum(), (weights * (outside - inside)).sum())
    return inside + jnp.clip(blend, 0, 1) * (outside - inside)


def _bits(values: jax.Array) -> jax.Array:
    """Magnitudes order as their bits do, and a CPU reduces integers much faster than floats."""
    return jnp.abs(values).view(f"int{8 * values.dtype.itemsize}")

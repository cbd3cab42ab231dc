"""The geometry of each threat model. Every function takes one image, with values in [0, 1].

>>> image, point = jnp.array([0.5, 0.75]), jnp.array([1.5, 1.75])
>>> print(NORMS["l1"].project(point, image, 0.75))
[1. 1.]
"""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.errors import InputError, check_real
from advjax.core.solvers import divide, fill, largest, lower_until, peak

Radius = float | jax.Array
_ULP = 2.0**-24  # The spacing of float32 just below 1.
_STRETCH = 16


class Norm(abc.ABC):
    dual: str  # The norm of a gradient that gives the slope in this one.

    @abc.abstractmethod
    def size(self, delta: jax.Array) -> jax.Array:
        """‖delta‖."""

    @abc.abstractmethod
    def direction(self, gradient: jax.Array, point: jax.Array) -> jax.Array:
        """A step of norm 1 that climbs `gradient` from `point`; zero if the gradient is."""

    @abc.abstractmethod
    def _shrink(self, wanted: jax.Array, room: jax.Array, eps: Radius) -> jax.Array:
        """The magnitudes nearest to `wanted` that are at most `room` and have norm at most eps."""

    @abc.abstractmethod
    def _spend(self, pull: jax.Array, room: jax.Array, gain: jax.Array) -> jax.Array:
        """The magnitudes of least norm that are at most `room` and have Σ pull · them = `gain`."""

    @abc.abstractmethod
    def _noise(self, key: jax.Array, image: jax.Array, eps: Radius) -> jax.Array:
        """A random perturbation of norm at most eps."""

    def distance(self, point: jax.Array, image: jax.Array) -> jax.Array:
        return self.size(point - image)

    def project(self, point: jax.Array, image: jax.Array, eps: Radius) -> jax.Array:
        """The nearest point that is both within eps of `image` and inside [0, 1]."""
        delta = point - image
        magnitudes = self._shrink(jnp.abs(delta), room_for(delta, image), eps)
        return jnp.clip(image + jnp.sign(delta) * magnitudes, 0, 1)

    def fill_out(self, point: jax.Array, image: jax.Array, eps: Radius) -> jax.Array:
        """`project`, but in L2 it spends all of eps: what the box cuts off goes to other values."""
        return self.project(point, image, eps)

    def scale_and_clip(self, point: jax.Array, image: jax.Array, eps: Radius) -> jax.Array:
        """The papers' stand-in for `project`, which loses whatever [0, 1] cuts off."""
        scale = jnp.minimum(divide(jnp.float32(eps), self.distance(point, image)), 1)
        return jnp.clip(image + scale * (point - image), 0, 1)

    def reach(self, gradient: jax.Array, point: jax.Array, gain: Radius) -> jax.Array:
        """The shortest move d from `point`, inside [0, 1], with gradient · d = `gain`.

        If there is none, it is the move that comes nearest.
        """
        scale = peak(gradient)
        slope = jnp.sign(gain) * divide(gradient, scale)
        needed = divide(jnp.abs(gain), scale)
        return jnp.sign(slope) * self._spend(jnp.abs(slope), room_for(slope, point), needed)

    def random_start(self, key: jax.Array, image: jax.Array, eps: Radius) -> jax.Array:
        """A uniformly random point of the ball, clipped to [0, 1]."""
        return jnp.clip(image + self._noise(key, image, eps), 0, 1)

    def allowance(self, eps: Radius, values: int) -> Radius:
        """The largest distance that counts as within eps: float32 cannot hit it exactly."""
        return eps * (1 + 1e-5) + self._rounding(values)

    def _rounding(self, values: int) -> float:
        return _ULP


class Linf(Norm):
    """The largest change to any value."""

    dual = "l1"

    def size(self, delta: jax.Array) -> jax.Array:
        return peak(delta)

    def direction(self, gradient: jax.Array, point: jax.Array) -> jax.Array:
        return jnp.sign(gradient)

    def _shrink(self, wanted: jax.Array, room: jax.Array, eps: Radius) -> jax.Array:
        return jnp.minimum(wanted, eps)

    def _spend(self, pull: jax.Array, room: jax.Array, gain: jax.Array) -> jax.Array:
        return _at_rates(jnp.ones_like(pull), pull, room, gain)

    def _noise(self, key: jax.Array, image: jax.Array, eps: Radius) -> jax.Array:
        return eps * jax.random.uniform(key, image.shape, image.dtype, -1, 1)


class L2(Norm):
    """The Euclidean length, not squared."""

    dual = "l2"

    def size(self, delta: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.square(delta).sum())

    def direction(self, gradient: jax.Array, point: jax.Array) -> jax.Array:
        # Squares of a tiny gradient underflow, so scale it up first.
        scaled = divide(gradient, peak(gradient))
        return divide(scaled, self.size(scaled))

    def fill_out(self, point: jax.Array, image: jax.Array, eps: Radius) -> jax.Array:
        return self.project(image + _STRETCH * (point - image), image, eps)

    def _shrink(self, wanted: jax.Array, room: jax.Array, eps: Radius) -> jax.Array:
        # The answer is min(s · wanted, room) for the largest feasible s ≤ 1.
        scale = jnp.sqrt(fill(wanted**2, room**2, eps**2))
        return jnp.minimum(jnp.minimum(scale, 1) * wanted, room)

    def _spend(self, pull: jax.Array, room: jax.Array, gain: jax.Array) -> jax.Array:
        return _at_rates(pull, pull, room, gain)

    def _noise(self, key: jax.Array, image: jax.Array, eps: Radius) -> jax.Array:
        # Dropping two coordinates of a point on the sphere leaves a uniform point of the ball.
        normal = jax.random.normal(key, (image.size + 2,), image.dtype)
        return eps * (normal[2:] / self.size(normal)).reshape(image.shape)

    def _rounding(self, values: int) -> float:
        return _ULP * math.sqrt(values)


class L1(Norm):
    """The sum of all changes."""

    dual = "linf"

    def size(self, delta: jax.Array) -> jax.Array:
        return jnp.abs(delta).sum()

    def direction(self, gradient: jax.Array, point: jax.Array, share: Radius = 0.01) -> jax.Array:
        """Spreads the step over the largest `share` of the gradient that is free to move.

        The steepest step (`share=0`) moves a single value, and so makes slow progress.
        """
        chosen = largest(unblocked(gradient, point), jnp.maximum(1, jnp.round(share * point.size)))
        return divide(jnp.where(chosen, jnp.sign(gradient), 0), chosen.sum(dtype=point.dtype))

    def _shrink(self, wanted: jax.Array, room: jax.Array, eps: Radius) -> jax.Array:
        # The answer is clip(wanted − λ, 0, room) for the smallest feasible λ ≥ 0 (Croce and Hein,
        # "Mind the box", 2021).
        return lower_until(lambda cut: jnp.clip(wanted - cut, 0, room), peak(wanted), eps)

    def _spend(self, pull: jax.Array, room: jax.Array, gain: jax.Array) -> jax.Array:
        return lower_until(lambda cut: jnp.where(pull > cut, room, 0), peak(pull), gain, pull)

    def _noise(self, key: jax.Array, image: jax.Array, eps: Radius) -> jax.Array:
        laplace = jax.random.laplace(key, (image.size + 1,), image.dtype)
        return eps * (laplace[1:] / self.size(laplace)).reshape(image.shape)

    def _rounding(self, values: int) -> float:
        return _ULP * values


class L0(Norm):
    """The number of changed values. Each channel of a pixel counts on its own."""

    dual = "linf"

    def size(self, delta: jax.Array) -> jax.Array:
        return (delta != 0).sum().astype(delta.dtype)

    def direction(self, gradient: jax.Array, point: jax.Array) -> jax.Array:
        gain = jnp.abs(gradient) * room_for(gradient, point)
        is_best = jnp.arange(gain.size).reshape(gain.shape) == gain.argmax()
        return jnp.where(is_best & (gain > 0), jnp.sign(gradient), 0)

    def _shrink(self, wanted: jax.Array, room: jax.Array, eps: Radius) -> jax.Array:
        allowed = jnp.minimum(wanted, room)
        return jnp.where(largest(allowed * (2 * wanted - allowed), eps), allowed, 0)

    def _spend(self, pull: jax.Array, room: jax.Array, gain: jax.Array) -> jax.Array:
        worth = pull * room
        return lower_until(lambda cut: jnp.where(worth > cut, room, 0), peak(worth), gain, pull)

    def _noise(self, key: jax.Array, image: jax.Array, eps: Radius) -> jax.Array:
        order, values = jax.random.uniform(key, (2, *image.shape), image.dtype)
        return jnp.where(largest(order, eps), values - image, 0)

    def allowance(self, eps: Radius, values: int) -> Radius:
        return eps


NORMS: dict[str, Norm] = {"linf": Linf(), "l2": L2(), "l1": L1(), "l0": L0()}


def check_radius(norm: str, eps: Any, several: bool = False) -> None:
    """Checks a radius, or each of `several`. In Linf, a radius of 1 already holds every image."""
    check_real("eps", eps, several=several)
    if norm == "linf" and not isinstance(eps, jax.core.Tracer) and np.any(np.greater(eps, 1)):
        raise InputError(
            f"eps is {np.max(eps):g}, but pixels lie in [0, 1], so an Linf radius is at most 1. "
            f"For {np.max(eps):g} levels of 255, give eps={np.max(eps):g}/255."
        )


def unblocked(gradient: jax.Array, point: jax.Array) -> jax.Array:
    """The gradient without the entries that push `point` against the edge of [0, 1]."""
    return jnp.where(room_for(gradient, point) > 0, gradient, 0)


def room_for(direction: Any, point: jax.Array) -> jax.Array:
    """How far each value can move in this direction before it leaves [0, 1]."""
    return jnp.where(direction > 0, 1 - point, point)


def _at_rates(rates: jax.Array, pull: jax.Array, room: jax.Array, gain: jax.Array) -> jax.Array:
    """Moves all values at their `rates`, each until its room runs out, to make the `gain`."""
    return jnp.where(pull > 0, jnp.minimum(fill(rates, room, gain, pull) * rates, room), 0)

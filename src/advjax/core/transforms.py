"""Random, differentiable changes to one image, for `advjax.eot`. Each keeps it in [0, 1].

>>> Viewpoint(rotation=30)(jnp.ones((8, 6, 3)), jax.random.key(0)).shape
(8, 6, 3)
"""

import dataclasses

import jax
import jax.numpy as jnp

from advjax.core.errors import check_count, check_flag, check_real
from advjax.core.frozen import Frozen, static
from advjax.core.imaging import smooth, warp

__all__ = ["Blur", "Crop", "Lighting", "Noise", "Viewpoint"]
_BLUR_RADIUS = 4


class Transform(Frozen):
    """Each setting is the most that may be drawn, in either direction."""

    def validate(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            check_real(field.name, getattr(self, field.name))


class Viewpoint(Transform):
    """Turns by `rotation` degrees; zooms, shifts and tilts by those shares of the image."""

    rotation: float = 10.0
    zoom: float = 0.1
    shift: float = 0.05
    tilt: float = 0.05

    def __call__(self, image: jax.Array, key: jax.Array) -> jax.Array:
        turn, zoom, *rest = jax.random.uniform(key, (6,), image.dtype, -1, 1)
        angle, scale = jnp.deg2rad(self.rotation * turn), (1 + self.zoom) ** zoom
        cos, sin = scale * jnp.cos(angle), scale * jnp.sin(angle)
        homography = [
            [cos, -sin, 2 * self.shift * rest[0]],
            [sin, cos, 2 * self.shift * rest[1]],
            [self.tilt * rest[2], self.tilt * rest[3], 1],
        ]
        return warp(image, jnp.array(homography, image.dtype))[0]


class Lighting(Transform):
    """Adds `brightness`, scales about mid-grey by `contrast`, and each channel by `colour`."""

    brightness: float = 0.1
    contrast: float = 0.2
    colour: float = 0.05

    def __call__(self, image: jax.Array, key: jax.Array) -> jax.Array:
        draws = jax.random.uniform(key, (2 + image.shape[-1],), image.dtype, -1, 1)
        lit = 0.5 + (image - 0.5) * (1 + self.contrast * draws[0]) + self.brightness * draws[1]
        return jnp.clip(lit * (1 + self.colour * draws[2:]), 0, 1)


class Blur(Transform):
    """A Gaussian blur of up to `sigma` pixels, within a 9×9 window."""

    sigma: float = 1.0

    def __call__(self, image: jax.Array, key: jax.Array) -> jax.Array:
        sigma = self.sigma * jax.random.uniform(key, (), image.dtype)
        return smooth(image, jnp.maximum(sigma, 1e-3), _BLUR_RADIUS)


class Noise(Transform):
    """Gaussian noise of deviation `std`."""

    std: float = 0.02

    def __call__(self, image: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.clip(image + self.std * jax.random.normal(key, image.shape, image.dtype), 0, 1)


class Crop(Transform):
    """Shifts by up to `padding` whole pixels, filling with black; with `flip`, mirrors half."""

    padding: int = static(default=4)
    flip: bool = static(default=False)

    def __call__(self, image: jax.Array, key: jax.Array) -> jax.Array:
        place_key, flip_key = jax.random.split(key)
        row, column = jax.random.randint(place_key, (2,), 0, 2 * self.padding + 1)
        padded = jnp.pad(image, [(self.padding, self.padding)] * 2 + [(0, 0)])
        image = jax.lax.dynamic_slice(padded, (row, column, 0), image.shape)
        if not self.flip:
            return image
        return jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image)

    def validate(self) -> None:
        check_count("padding", self.padding, least=0)
        check_flag("flip", self.flip)

"""Differentiable operations on one image [H, W, C]."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates


def warp(image: jax.Array, homography: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The image sampled at homography · (row, column, 1), and where that falls inside it.

    Coordinates are from the centre, in units of half the longer side. Outside, the edge repeats.
    """
    sides = jnp.array(image.shape[:2], jnp.float32)[:, None, None]
    centre, unit = (sides - 1) / 2, sides.max() / 2
    grid = (jnp.indices(image.shape[:2]) - centre) / unit
    moved = (homography[:, :2, None, None] * grid).sum(axis=1) + homography[:, 2, None, None]
    places = moved[:2] / moved[2] * unit + centre

    def sample(channel: jax.Array) -> jax.Array:
        return map_coordinates(channel, list(places), order=1, mode="nearest")

    inside = (jnp.abs(places - centre) <= centre + 1e-3).all(axis=0)
    return jax.vmap(sample, 2, 2)(image), inside


def smooth(image: jax.Array, sigma: Any, radius: int) -> jax.Array:
    """`blur`, at the same size."""
    return blur(jnp.pad(image, [(radius, radius)] * 2 + [(0, 0)], "edge"), sigma, radius)


def blur(image: jax.Array, sigma: Any, radius: int) -> jax.Array:
    """Gaussian means over each window that fits: `radius` pixels are lost from every edge."""
    weights = jax.nn.softmax(-0.5 * (jnp.arange(-radius, radius + 1.0) / sigma) ** 2)
    for _ in range(2):
        rows = len(image) - 2 * radius
        shifted = (weight * image[i : i + rows] for i, weight in enumerate(weights))
        image = sum(shifted, start=jnp.zeros((), image.dtype)).swapaxes(0, 1)
    return image

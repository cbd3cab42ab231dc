"""Rounding to the 256 levels that an image file stores."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core import spool
from advjax.core.errors import InputError
from advjax.core.inputs import is_traced, to_unit
from advjax.core.norms import Norm

_TOLERANCE = 1e-3  # In levels.


def check_eight_bits(images: Any) -> None:
    """Rounding other images would by itself use up a small radius, so they would look robust."""
    if images.dtype == np.uint8 or is_traced(images):
        return

    def off_level(images: np.ndarray) -> np.ndarray:
        levels = 255 * images.astype(np.float32)
        return np.abs(levels - levels.round()).max(axis=(1, 2, 3)) > _TOLERANCE

    if (off := spool.map_chunks(off_level, np.asarray(images))).any():
        raise InputError(
            f"quantize needs 8-bit images, but image {off.argmax()} lies between levels. "
            "Give uint8, or round with np.round(255 * images) / 255."
        )


def to_eight_bits(point: jax.Array, image: jax.Array, norm: Norm, eps: Any) -> jax.Array:
    """`point` in 8 bits. It rounds towards `image` just enough to stay within any `eps`."""
    base = jnp.round(255 * image)
    change = 255 * jnp.clip(point, 0, 1) - base

    def rounded(bias: Any) -> jax.Array:
        return jnp.sign(change) * jnp.floor(jnp.abs(change) + bias)

    def bisect(step: jax.Array, bias: jax.Array) -> jax.Array:
        more = bias + 0.25 * jnp.float32(0.5) ** step
        fits = norm.size(rounded(more) / 255) <= norm.allowance(eps, point.size)
        return jnp.where(fits, more, bias)

    bias = 0.5 if eps is None else jax.lax.fori_loop(0, 8, bisect, jnp.float32(_TOLERANCE))
    levels = rounded(bias)
    return jnp.where(levels == 0, image, to_unit((base + levels).astype(jnp.uint8)))

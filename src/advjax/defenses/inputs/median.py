"""Median smoothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.defense import Defense
from advjax.core.errors import InputError, check_count
from advjax.core.frozen import static

_LARGEST = 7  # The work grows as the fourth power of the size.


class Median(Defense):
    """Each value becomes the median of a window in its channel. **Broken:** it has a gradient.

    It equals SciPy's `median_filter`. The edge is mirrored, and an even window reaches up and left
    and gives the upper of its two middle values.

    Xu, Evans and Qi, "Feature squeezing", NDSS 2018.

    >>> print(Median(size=3).shown(jnp.zeros((1, 3, 3, 1)).at[0, 1, 1].set(1), None).max())
    0.0
    """

    broken = "An attack that differentiates through it is hardly slowed (He et al., 2017)."

    size: int = static(default=2)

    def shown(self, images: jax.Array, key: Any) -> jax.Array:
        (_, height, width, _), margin = images.shape, (self.size // 2, (self.size - 1) // 2)
        padded = jnp.pad(images, [(0, 0), margin, margin, (0, 0)], "symmetric")
        offsets = np.ndindex(self.size, self.size)
        cells = jnp.stack([padded[:, i : i + height, j : j + width] for i, j in offsets])
        # The median is the least value that over half of the window does not exceed.
        not_above = sum((cell <= cells).astype(jnp.int8) for cell in cells)
        return jnp.where(not_above > len(cells) // 2, cells, jnp.inf).min(axis=0)

    def validate(self) -> None:
        check_count("size", self.size)
        if self.size > _LARGEST:
            raise InputError(f"size is {self.size}; give a window of up to {_LARGEST} pixels.")

"""Non-local means."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from advjax.core.defense import Defense
from advjax.core.errors import InputError, check_count, check_real
from advjax.core.frozen import static
from advjax.core.wrappers import bpda


class NonLocalMeans(Defense):
    """Each pixel becomes a mean of those in a `search` window, weighted by exp(−d²/strength²).

    d² is the mean squared difference of the patches around the two. **Broken** by BPDA: its
    derivative here is the identity's, so that a gradient attack adapts by default.

    Buades, Coll and Morel, CVPR 2005, as a defence by Xu, Evans and Qi, NDSS 2018. They use
    OpenCV's version, in 8 bits and LAB space; this one works on the channels as they are.

    >>> print(NonLocalMeans().shown(jnp.full((1, 4, 4, 3), 0.5), None).mean())
    0.5
    """

    broken = "An attack that steps over it is hardly slowed (Athalye et al., 2018)."

    search: int = static(default=13)
    patch: int = static(default=3)
    strength: float = 2 / 255

    def shown(self, images: jax.Array, key: Any) -> jax.Array:
        return bpda(self._denoised)(images)

    def _denoised(self, images: jax.Array) -> jax.Array:
        # Channels first, so that the work below runs along whole rows.
        planes, (_, height, width, _) = images.transpose(3, 0, 1, 2), images.shape
        reach, rim = self.search // 2, self.patch // 2
        padded = jnp.pad(planes, [(0, 0)] * 2 + [(reach + rim, reach + rim)] * 2, "reflect")
        scale = -1 / (len(planes) * (self.patch * self.strength) ** 2)

        def moved(array: jax.Array, offset: Any, margin: int) -> jax.Array:
            corner = [step + rim - margin for step in divmod(offset, self.search)]
            sizes = *array.shape[:-2], height + 2 * margin, width + 2 * margin
            return jax.lax.dynamic_slice(array, [0] * (array.ndim - 2) + corner, sizes)

        def add(offset: jax.Array, totals: Any) -> Any:
            gaps = sum(jnp.square(moved(plane, offset, rim) - centre) for plane, centre in channels)
            # A product of exponentials, since XLA would work out a sum's terms anew for each use.
            weight: Any = jnp.exp(scale * gaps)
            weight = math.prod(weight[:, i : i + height] for i in range(self.patch))
            weight = math.prod(weight[:, :, j : j + width] for j in range(self.patch))
            return totals[0] + weight * moved(padded, offset, 0), totals[1] + weight

        channels = [(plane, moved(plane, self.search**2 // 2, rim)) for plane in padded]
        nothing = jnp.zeros_like(planes)
        # Behind the barrier, the loop stays a loop when the verdict flattens the program.
        offsets = jax.lax.optimization_barrier(self.search**2)
        total, weights = jax.lax.fori_loop(0, offsets, add, (nothing, nothing[0]))
        return (total / weights).transpose(1, 2, 3, 0)

    def validate(self) -> None:
        check_real("strength", self.strength, positive=True, below=1)
        for name, side in {"search": self.search, "patch": self.patch}.items():
            check_count(name, side)
            if side % 2 == 0:
                raise InputError(f"{name} is {side}; give an odd number of pixels.")

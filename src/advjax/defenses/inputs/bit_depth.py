"""Bit-depth reduction."""

from typing import Any

import jax
import jax.numpy as jnp

from advjax.core.defense import Defense
from advjax.core.errors import InputError, check_count
from advjax.core.frozen import static
from advjax.core.wrappers import bpda


class BitDepth(Defense):
    """Rounds each value to `bits` bits: round(x · (2ᵇ − 1)) / (2ᵇ − 1). **Broken** by BPDA.

    Its derivative here is the identity's, so that a gradient attack adapts by default.

    Xu, Evans and Qi, "Feature squeezing", NDSS 2018, with 1 bit for MNIST and 5 for CIFAR-10.

    >>> print(BitDepth(bits=1).shown(jnp.array([0.2, 0.7]), None))
    [0. 1.]
    """

    broken = (
        "It hides gradients, and an attack that steps over the rounding needs little more "
        "distortion (He et al., 2017; Athalye et al., 2018)."
    )

    bits: int = static(default=5)

    def shown(self, images: jax.Array, key: Any) -> jax.Array:
        steps = 2**self.bits - 1
        return bpda(lambda x: jnp.round(x * steps) / steps)(images)

    def validate(self) -> None:
        check_count("bits", self.bits)
        if self.bits > 8:
            raise InputError(f"bits is {self.bits}; give the number of bits to keep, from 1 to 8.")

"""PixelDP's noise layer."""

import math

from advjax.certify.noise import Noise
from advjax.core.errors import check_choice, check_real


def pixel_dp(
    *, norm: str = "l2", eps: float, layer: str = "first", privacy: float = 1.0, delta: float = 0.05
) -> Noise:
    """The noise that makes a model (privacy, delta)-private against changes of up to `eps`.

    In L2 it is Gaussian, with σ = √(2·ln(1.25/delta)) · eps/privacy. In L1 it is Laplace, of scale
    eps/privacy. `certify.PixelDP` gives the proof and the paper.

    >>> round(pixel_dp(eps=0.1).scale, 3)
    0.254
    """
    check_choice("norm", norm, ("l2", "l1"))
    check_real("eps", eps, positive=True)
    check_real("privacy", privacy, positive=True, below=1 + 1e-9 if norm == "l2" else math.inf)
    check_real("delta", delta, positive=True, below=1)
    if norm == "l1":
        return Noise(scale=eps / privacy, distribution="laplace", layer=layer)
    return Noise(scale=math.sqrt(2 * math.log(1.25 / delta)) * eps / privacy, layer=layer)

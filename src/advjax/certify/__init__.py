"""The catalogue of certificates: proofs that no point of a ball changes an image's class."""

from advjax.certify.base import Certificate, Proof, UnsupportedModelError
from advjax.certify.crown import CROWN
from advjax.certify.ibp import IBP
from advjax.certify.pixel_dp import PixelDP
from advjax.certify.sdp import SDP
from advjax.certify.smoothing import Smoothing

__all__ = [
    "CROWN",
    "IBP",
    "SDP",
    "Certificate",
    "PixelDP",
    "Proof",
    "Smoothing",
    "UnsupportedModelError",
]

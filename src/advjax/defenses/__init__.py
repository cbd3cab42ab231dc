"""The catalogue of defences. Give one to `training.fit`, or call it on a finished model."""

from advjax.certify.noise import Noise
from advjax.core.defense import Defense
from advjax.defenses.distillation import Distillation
from advjax.defenses.inputs.bit_depth import BitDepth
from advjax.defenses.inputs.median import Median
from advjax.defenses.inputs.non_local_means import NonLocalMeans
from advjax.defenses.inputs.resize_and_pad import ResizeAndPad
from advjax.defenses.privacy import pixel_dp
from advjax.defenses.restricted import Restricted
from advjax.defenses.robust.fgsm import FGSMTraining
from advjax.defenses.robust.ibp import IBPTraining
from advjax.defenses.robust.pgd import PGDTraining
from advjax.defenses.robust.sdp import SDPTraining
from advjax.defenses.robust.trades import TRADES

__all__ = [
    "TRADES",
    "BitDepth",
    "Defense",
    "Distillation",
    "FGSMTraining",
    "IBPTraining",
    "Median",
    "Noise",
    "NonLocalMeans",
    "PGDTraining",
    "ResizeAndPad",
    "Restricted",
    "SDPTraining",
    "pixel_dp",
]

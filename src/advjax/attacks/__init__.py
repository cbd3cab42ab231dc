"""The catalogue of attacks."""

from advjax.attacks.autoattack import AutoAttack
from advjax.attacks.gradient.apgd import APGD
from advjax.attacks.gradient.carlini_wagner import CarliniWagner
from advjax.attacks.gradient.ddn import DDN
from advjax.attacks.gradient.deepfool import DeepFool
from advjax.attacks.gradient.fab import FAB
from advjax.attacks.gradient.fmn import FMN
from advjax.attacks.gradient.jsma import JSMA
from advjax.attacks.gradient.lbfgs import LBFGS
from advjax.attacks.gradient.mifgsm import MIFGSM
from advjax.attacks.gradient.pgd import BIM, FGSM, PGD
from advjax.attacks.gradient.sigma_zero import SigmaZero
from advjax.attacks.labels.boundary import Boundary
from advjax.attacks.labels.hop_skip_jump import HopSkipJump
from advjax.attacks.labels.pointwise import Pointwise
from advjax.attacks.physical.patch import Patch
from advjax.attacks.scores.one_pixel import OnePixel
from advjax.attacks.scores.square import Square
from advjax.attacks.scores.zoo import ZOO
from advjax.attacks.transfer.substitute import Substitute
from advjax.attacks.transfer.transfer import Transfer

__all__ = [
    "APGD",
    "BIM",
    "DDN",
    "FAB",
    "FGSM",
    "FMN",
    "JSMA",
    "LBFGS",
    "MIFGSM",
    "PGD",
    "ZOO",
    "AutoAttack",
    "Boundary",
    "CarliniWagner",
    "DeepFool",
    "HopSkipJump",
    "OnePixel",
    "Patch",
    "Pointwise",
    "SigmaZero",
    "Square",
    "Substitute",
    "Transfer",
]

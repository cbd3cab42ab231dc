"""The catalogue of detectors, their guard and its attacker, and measures of how well they do."""

from advjax.detectors.adaptive import AdaptiveAttack
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.denoising.adaptive_denoising import AdaptiveDenoising
from advjax.detectors.denoising.feature_squeezing import FeatureSqueezing
from advjax.detectors.denoising.magnet import MagNet
from advjax.detectors.ensemble import Ensemble
from advjax.detectors.generative.defense_gan import DefenseGAN
from advjax.detectors.generative.ganomaly import GANomaly
from advjax.detectors.guards import guard, load, reformed
from advjax.detectors.learned.binary_classifier import BinaryClassifier
from advjax.detectors.learned.extra_class import ExtraClass
from advjax.detectors.learned.gat import GAT
from advjax.detectors.learned.subnetwork import Subnetwork
from advjax.detectors.metrics import auroc, roc_curve, tpr_at_fpr
from advjax.detectors.networks.feature_distance import FeatureDistance
from advjax.detectors.networks.i_defender import IDefender
from advjax.detectors.networks.safety_net import SafetyNet
from advjax.detectors.networks.taboo_trap import TabooTrap
from advjax.detectors.networks.unmask import UnMask
from advjax.detectors.parts.material import NotApplicableError
from advjax.detectors.statistical.activation_knn import ActivationKNN
from advjax.detectors.statistical.gaussian_process import GaussianProcess
from advjax.detectors.statistical.kernel_density import KernelDensity
from advjax.detectors.statistical.lid import LID
from advjax.detectors.statistical.logit_reconstruction import LogitReconstruction
from advjax.detectors.statistical.mahalanobis import Mahalanobis
from advjax.detectors.statistical.mmd import MMD
from advjax.detectors.statistical.mutation import Mutation
from advjax.detectors.statistical.nnif import NNIF
from advjax.detectors.statistical.pca import PCA
from advjax.detectors.statistical.softmax import Softmax
from advjax.detectors.statistical.uncertainty import BayesianUncertainty

__all__ = [
    "GAT",
    "LID",
    "MMD",
    "NNIF",
    "PCA",
    "ActivationKNN",
    "AdaptiveAttack",
    "AdaptiveDenoising",
    "BayesianUncertainty",
    "BinaryClassifier",
    "DefenseGAN",
    "Detector",
    "Ensemble",
    "ExtraClass",
    "FeatureDistance",
    "FeatureSqueezing",
    "FittedDetector",
    "GANomaly",
    "GaussianProcess",
    "IDefender",
    "KernelDensity",
    "LogitReconstruction",
    "MagNet",
    "Mahalanobis",
    "Mutation",
    "NotApplicableError",
    "SafetyNet",
    "Softmax",
    "Subnetwork",
    "TabooTrap",
    "UnMask",
    "auroc",
    "guard",
    "load",
    "reformed",
    "roc_curve",
    "tpr_at_fpr",
]

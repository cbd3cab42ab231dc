"""What can be chosen from each group. Everything is named, so that `--help` imports none of it."""

from pathlib import Path
from typing import Any

Choices = dict[str, dict[str, Any]]


def conf() -> Path:
    """conf/, which is inside the package in a wheel and beside src/ in a checkout."""
    package = Path(__file__).parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"


def _preset(target: str, **options: Any) -> dict[str, Any]:
    return {"_target_": f"advjax.{target}", **options}


def _from(module: str, **names: str) -> Choices:
    return {choice: _preset(f"{module}.{name}") for choice, name in names.items()}


_NONE: Choices = {"none": {}}
_ATTACKS = _from(
    "attacks",
    fgsm="FGSM",
    bim="BIM",
    pgd="PGD",
    mifgsm="MIFGSM",
    apgd="APGD",
    autoattack="AutoAttack",
    lbfgs="LBFGS",
    cw="CarliniWagner",
    deepfool="DeepFool",
    jsma="JSMA",
    ddn="DDN",
    fmn="FMN",
    fab="FAB",
    sigma_zero="SigmaZero",
    zoo="ZOO",
    one_pixel="OnePixel",
    square="Square",
    boundary="Boundary",
    hopskipjump="HopSkipJump",
    pointwise="Pointwise",
    substitute="Substitute",
    patch="Patch",
)
_DETECTORS = _from(
    "detectors",
    pca="PCA",
    softmax="Softmax",
    activation_knn="ActivationKNN",
    mutation="Mutation",
    feature_squeezing="FeatureSqueezing",
    magnet="MagNet",
    adaptive_denoising="AdaptiveDenoising",
    defense_gan="DefenseGAN",
    ganomaly="GANomaly",
    i_defender="IDefender",
    taboo_trap="TabooTrap",
    unmask="UnMask",
    logit_reconstruction="LogitReconstruction",
    kernel_density="KernelDensity",
    bayesian_uncertainty="BayesianUncertainty",
    lid="LID",
    nnif="NNIF",
    gaussian_process="GaussianProcess",
    extra_class="ExtraClass",
    binary_classifier="BinaryClassifier",
    gat="GAT",
    subnetwork="Subnetwork",
    safety_net="SafetyNet",
    feature_distance="FeatureDistance",
    mahalanobis="Mahalanobis",
)
_ENSEMBLES = {
    name: _preset("detectors.Ensemble", members=members, combine=combine)
    for name, members, combine in [
        ("kd_bu", ["kernel_density", "bayesian_uncertainty"], "logistic"),
        ("ensemble", ["pca", "softmax", "kernel_density"], "vote"),
    ]
}
_DEFENSES = _from(
    "defenses",
    fgsm_training="FGSMTraining",
    pgd_training="PGDTraining",
    trades="TRADES",
    ibp_training="IBPTraining",
    sdp_training="SDPTraining",
    noise="Noise",
    pixel_dp="pixel_dp",
    distillation="Distillation",
    resize_and_pad="ResizeAndPad",
    bit_depth="BitDepth",
    median="Median",
    non_local_means="NonLocalMeans",
    restricted="Restricted",
)
_CERTIFICATES = _from(
    "certify", ibp="IBP", crown="CROWN", sdp="SDP", smoothing="Smoothing", pixel_dp="PixelDP"
)
_LOADERS = ("digits", "folder", "csv", "npz", "npy", "tfds")
_TFDS_NAMES = ("mnist", "fashion_mnist", "cifar10", "cifar100", "svhn")
# The models that the command trains.
NETWORKS = {"small_cnn": _preset("models.LeNet", downsample="stride")} | _from(
    "models",
    mlp="MLP",
    lenet="LeNet",
    resnet="ResNet",
    wide_resnet="WideResNet",
    preact_resnet="PreActResNet",
)
_READERS = _from(
    "models",
    saved="load",
    published="load_published",
    pretrained="pretrained",
    torch_resnet="load_resnet",
    own="load_own",
    callable="load_callable",
)

CHOICES: dict[str, Choices] = {
    "attack": _ATTACKS,
    "certificate": _CERTIFICATES | _NONE,
    "compare": _ATTACKS | _NONE,
    "data": {name: _preset(f"data.{name}") for name in _LOADERS}
    | {name: _preset("data.tfds", name=name) for name in _TFDS_NAMES},
    "defense": _DEFENSES | _NONE,
    "detector": _DETECTORS | _ENSEMBLES | _NONE,
    "model": NETWORKS | _READERS,
    "verdict": {
        "standard": {"norm": None, "eps": None, "thorough": False},
        "thorough": {"norm": None, "eps": None, "thorough": True},
        **_NONE,
    },
}

"""Flax NNX networks, and classifiers on disk."""

from advjax.core.preprocessing import Preprocessing
from advjax.models.checkpoints import load_checkpoint
from advjax.models.files import load, save
from advjax.models.hub import class_names, input_size, load_preprocessing, pretrained
from advjax.models.imported import load_callable, load_own
from advjax.models.networks import MLP, LeNet, ResNet
from advjax.models.packing import ARCHITECTURES
from advjax.models.preactivated import PreActResNet, WideResNet
from advjax.models.robust_resnets import load_resnet
from advjax.models.torch import PUBLISHED, load_published, load_torch
from advjax.models.toy import toy_problem

__all__ = [
    "ARCHITECTURES",
    "MLP",
    "PUBLISHED",
    "LeNet",
    "PreActResNet",
    "Preprocessing",
    "ResNet",
    "WideResNet",
    "class_names",
    "input_size",
    "load",
    "load_callable",
    "load_checkpoint",
    "load_own",
    "load_preprocessing",
    "load_published",
    "load_resnet",
    "load_torch",
    "pretrained",
    "save",
    "toy_problem",
]

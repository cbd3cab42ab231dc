"""Wide and pre-activation ResNets, in the layouts in which robust models are published."""

import collections
import os
import re
from typing import Any

import numpy as np

from advjax.core.classifier import Classifier
from advjax.core.errors import InputError, check_real
from advjax.models.layers import abstract
from advjax.models.preactivated import PreActResNet, WideResNet
from advjax.models.torch import read_state_dict, renamed, with_state_dict

_DEEPMIND_NAMES: dict[str, Any] = {
    r"^(init_conv|conv_2d)\.": "conv1.",
    r"^layer[._](\d)(\.block)?": lambda found: f"layer{int(found[1]) + 1}",
    r"batchnorm_(\d)": lambda found: f"bn{int(found[1]) + 1}",
    r"conv_(\d)\.": lambda found: f"conv{int(found[1]) + 1}.",
    r"conv_2d_": "conv",
    r"^batchnorm\.": "bn.",
    r"^logits\.": "linear.",
}
_TRADES_NAMES = {
    r"^block(\d)\.layer": r"layer\1",
    r"convShortcut": "shortcut",
    r"^bn1\.": "bn.",
    r"^fc\.": "linear.",
}
# By an array that only it has: a layout's network, its names, and the options on which all of
# RobustBench's models with those names agree.
_LAYOUTS: dict[str, tuple[Any, dict[str, Any], dict[str, str]]] = {
    "block1.layer.0.conv1.weight": (
        WideResNet,
        _TRADES_NAMES,
        {"activation": "relu", "shortcut": "activated", "padding": "symmetric"},
    ),
    "init_conv.weight": (WideResNet, _DEEPMIND_NAMES, {"shortcut": "activated", "padding": "same"}),
    "conv_2d.weight": (PreActResNet, _DEEPMIND_NAMES, {"shortcut": "raw", "padding": "same"}),
    "layer2.0.shortcut.0.weight": (
        PreActResNet,
        {r"shortcut\.0": "shortcut"},
        {"activation": "relu", "padding": "symmetric"},
    ),
}
_CHOICES = {
    "activation": '"relu" or "silu"',
    "shortcut": '"activated" or "raw"',
    "head": '"linear" or "cosine"',
    "input_padding": "0 or the pixels added to each side (2 in DeepMind's MNIST models)",
}
_WIDE_OPTIONS = {"head", "standardize", "input_padding"}
_BUFFERS = {"mean": ("mu", "mean", "normalize.mean"), "std": ("sigma", "std", "normalize.std")}


def load_resnet(
    path: str | os.PathLike[str],
    *,
    activation: str | None = None,
    shortcut: str | None = None,
    padding: str | None = None,
    head: str | None = None,
    standardize: bool | None = None,
    input_padding: int | None = None,
    mean: Any = None,
    std: Any = None,
) -> Classifier:
    """A `WideResNet` or `PreActResNet` from a PyTorch state dict saved as safetensors.

    Family, depth, width and classes are read off the arrays. Where published models with the same
    array names and shapes compute different functions, the option that selects one is required.

    Args:
        activation, shortcut, padding, head, standardize: as in `WideResNet`.
        input_padding: the black pixels added to each side of the image, before normalisation.
        mean, std: those used in training (0 and 1 for none). Required, unless the file holds
            them or `standardize` is true.
    """
    arrays = renamed(read_state_dict(path), {r"^((module|model)\.)+": ""})
    # TRADES builds a second first stage, and never calls it.
    arrays = {name: array for name, array in arrays.items() if not name.startswith("sub_block1.")}
    mean, std = _statistic(arrays, "mean", mean), _statistic(arrays, "std", std)
    architecture, names, usual = _layout(arrays, path)
    arrays = renamed(arrays, names)
    try:
        sizes = _sizes(architecture, arrays)
    except (KeyError, IndexError) as error:
        raise InputError(f"{path} is not a whole ResNet ({error!r}); save it again.") from error
    given = {
        "activation": activation,
        "shortcut": shortcut,
        "padding": padding,
        "head": head,
        "standardize": standardize,
        "input_padding": input_padding,
    }
    options: dict[str, Any] = usual | {
        name: value for name, value in given.items() if value is not None
    }
    if architecture is not WideResNet and (unsupported := sorted(_WIDE_OPTIONS & options.keys())):
        raise InputError(
            f"{path} holds a pre-activation ResNet, which has no option {unsupported[0]}."
        )
    missing = _list_missing_options(options, sizes, is_deepmind=names is _DEEPMIND_NAMES)
    if not standardize and (mean is None or std is None):
        alternative = ", or standardize=True if each image is standardised separately"
        missing.append(
            f"mean and std (0 and 1 for none{alternative if architecture is WideResNet else ''})"
        )
    if missing:
        raise InputError(
            f"Models laid out like {path} differ in ways that their weights do not show. "
            f"From the code that trained it, give {', and '.join(missing)}."
        )
    if input_padding:
        if standardize:
            raise InputError("input_padding and standardize cannot be combined; give one.")
        options["input_padding_value"] = (-np.ravel(mean) / np.ravel(std)).tolist()
    module = with_state_dict(abstract(architecture, **sizes, **options), arrays, path)
    return Classifier.from_flax(module, mean=mean, std=std)


def _list_missing_options(
    options: dict[str, Any], sizes: dict[str, Any], is_deepmind: bool
) -> list[str]:
    """Each option that neither the file nor the caller states, with its choices."""
    required_names = ["activation", "shortcut"]
    if sizes.get("final_bias") is False:
        required_names.append("head")
    if is_deepmind and "depth" in sizes and sizes["image_shape"][-1] == 1:
        required_names.append("input_padding")
    return [f"{name}={_CHOICES[name]}" for name in required_names if name not in options]


def _layout(arrays: dict[str, np.ndarray], path: Any) -> tuple[Any, dict[str, Any], dict[str, str]]:
    activates_last = "layer2.0.shortcut.1.weight" in arrays  # An ordinary ResNet.
    for sign, layout in _LAYOUTS.items():
        if sign in arrays and not activates_last:
            return layout
    raise InputError(
        f"{path} is not a wide or pre-activation ResNet in a known layout. "
        "Write the network in Flax NNX, and fill it with load_torch."
    )


def _statistic(arrays: dict[str, np.ndarray], kind: str, given: Any) -> Any:
    """Takes the mean or std out of the arrays, if it is there."""
    if given is not None:
        check_real(kind, given, positive=kind == "std", several=True)
    for name in _BUFFERS[kind]:
        if name in arrays:
            stored = arrays.pop(name).ravel()
            if given is not None and not (
                np.size(given) in (1, stored.size) and np.allclose(np.ravel(given), stored)
            ):
                raise InputError(f"{kind} is {given}, but the file has {stored}; leave it out.")
            given = stored.astype(np.float32)
    return given


def _sizes(architecture: Any, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    stages = collections.Counter(
        name.split(".")[0] for name in arrays if re.fullmatch(r"layer\d\.\d+\.conv1\.weight", name)
    )
    channels = arrays["layer1.0.conv1.weight"].shape[0]
    sizes = {
        "image_shape": (32, 32, arrays["conv1.weight"].shape[1]),  # Only the channels matter.
        "classes": arrays["linear.weight"].shape[0],
    }
    if architecture is WideResNet:
        depth = 6 * stages["layer1"] + 4
        return sizes | {
            "depth": depth,
            "width": channels // 16,
            "final_bias": "linear.bias" in arrays,
        }
    return sizes | {
        "blocks": [stages[name] for name in sorted(stages)],
        "width": channels,
        "shortcut_size": arrays["layer2.0.shortcut.weight"].shape[-1],
        "final_norm": "bn.weight" in arrays,
    }

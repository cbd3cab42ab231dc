"""The network and the evaluation transform that a timm config.json describes."""

import functools
import math
from typing import Any

import numpy as np

from advjax.core.errors import InputError, check_choice, check_count, check_real
from advjax.core.preprocessing import Preprocessing, parse_size
from advjax.models.imagenet import ImageNetResNet, MobileNetV2
from advjax.models.layers import abstract


def _resnet(*blocks: int, bottleneck: int | None = None) -> Any:
    return functools.partial(ImageNetResNet, blocks=blocks, bottleneck=bottleneck)


ARCHITECTURES = {
    "resnet18": _resnet(2, 2, 2, 2),
    "resnet34": _resnet(3, 4, 6, 3),
    "resnet50": _resnet(3, 4, 6, 3, bottleneck=64),
    "resnet101": _resnet(3, 4, 23, 3, bottleneck=64),
    "resnet152": _resnet(3, 8, 36, 3, bottleneck=64),
    "wide_resnet50_2": _resnet(3, 4, 6, 3, bottleneck=128),
    "wide_resnet101_2": _resnet(3, 4, 23, 3, bottleneck=128),
    "mobilenetv2_100": MobileNetV2,
}
# transformers nests a timm network in a wrapper module.
RENAME_RULES = {r"^timm_model\.": ""}

_AVERAGE_POOLS = ("avg", "fast", "fastavg")
_TRAINING_ARGUMENTS = {
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "drop_connect_rate",
    "bn_momentum",
    "zero_init_last",
}
# Any other argument or value might change the forward pass and leave the weights' shapes alone.
_COMMON_ARGUMENTS = {"global_pool": _AVERAGE_POOLS, "output_stride": [32], "features_only": [False]}
_RESNET_ARGUMENTS = {"act_layer": ["relu"], "stem_type": [""], "avg_down": [False]}
_MOBILENET_ARGUMENTS = {"act_layer": ["relu6"], "pad_type": [""], "bn_eps": [1e-5]}
_PRETRAINED_CFG_DEFAULTS = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


def is_timm_config(config: dict[str, Any]) -> bool:
    return "pretrained_cfg" in config or "architecture" in config


def build_module(config: dict[str, Any]) -> Any:
    """The abstract network."""
    architecture, arguments = config["architecture"], config.get("model_args") or {}
    check_choice("The timm architecture", architecture, ARCHITECTURES)
    check_choice("global_pool", config.get("global_pool", "avg"), _AVERAGE_POOLS)
    supported: dict[str, Any] = _COMMON_ARGUMENTS | (
        _RESNET_ARGUMENTS if "resnet" in architecture else _MOBILENET_ARGUMENTS
    )
    unsupported = {
        name: arguments[name]
        for name in sorted(arguments.keys() - _TRAINING_ARGUMENTS - {"num_classes", "in_chans"})
        if arguments[name] not in supported.get(name, ())
    }
    pretrained_cfg = get_pretrained_cfg(config)
    if label_offset := pretrained_cfg.get("label_offset"):
        unsupported["label_offset"] = label_offset
    if unsupported:
        raise InputError(
            f"The config's model_args or pretrained_cfg entries {unsupported} are not supported. "
            "Wrap the PyTorch model with Classifier.from_callable."
        )
    class_count = (pretrained_cfg | config | arguments).get("num_classes")
    check_count("num_classes", class_count, 2)
    return abstract(ARCHITECTURES[architecture], get_image_shape(config)[2], class_count)


def get_pretrained_cfg(config: dict[str, Any]) -> dict[str, Any]:
    """With timm's defaults. Early exports have these entries at the top level."""
    entries = config.get("pretrained_cfg", config)
    return _PRETRAINED_CFG_DEFAULTS | {name: value for name, value in entries.items() if value}


def get_image_shape(config: dict[str, Any]) -> tuple[int, int, int]:
    """(H, W, C) from input_size: timm's resolve_data_config uses test_input_size only if asked."""
    channel_count, *sides = get_pretrained_cfg(config)["input_size"]
    channel_count = (config.get("model_args") or {}).get("in_chans") or channel_count
    check_count("in_chans", channel_count)
    return *parse_size("input_size", sides), channel_count


def get_normalisation(config: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and std. As in timm, those for another channel count are averaged."""
    pretrained_cfg, channel_count = get_pretrained_cfg(config), get_image_shape(config)[2]
    mean, std = (np.array(pretrained_cfg[name], float, ndmin=1) for name in ("mean", "std"))
    mean, std = (x if len(x) == channel_count else x.mean(keepdims=True) for x in (mean, std))
    return mean, std


def build_preprocessing(config: dict[str, Any]) -> Preprocessing:
    """The geometry of timm.data.create_transform for evaluation."""
    height, width, channel_count = get_image_shape(config)
    pretrained_cfg = get_pretrained_cfg(config)
    crop_pct, crop_mode = pretrained_cfg["crop_pct"], pretrained_cfg["crop_mode"]
    check_real("crop_pct", crop_pct, positive=True)
    resize_size = math.floor(height / crop_pct), math.floor(width / crop_pct)
    resize_modes = {
        "center": "cover_floor" if resize_size[0] == resize_size[1] else "cover",
        "squash": "squash",
        "border": "contain",
    }
    check_choice("crop_mode", crop_mode, resize_modes)
    mean_colour = tuple(round(255 * value) for value in get_normalisation(config)[0].tolist())
    return Preprocessing(
        size=(height, width),
        resize_size=resize_size,
        resize_mode=resize_modes[crop_mode],
        interpolation=pretrained_cfg["interpolation"],
        channels=channel_count,
        fill=mean_colour if crop_mode == "border" else (0,),
    )

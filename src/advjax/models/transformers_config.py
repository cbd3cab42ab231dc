"""The network and the image processor that the config files of transformers describe."""

import dataclasses
import re
from typing import Any

import numpy as np
from PIL import Image

from advjax.core.errors import InputError, check_choice, check_count, check_real
from advjax.core.preprocessing import Preprocessing, parse_size
from advjax.models import timm_config
from advjax.models.layers import abstract
from advjax.models.vit import ViT, ViTConfig

RENAME_RULES = {
    # The names that save_pretrained writes with save_original_format=False.
    r"^vit\.layers\.": "layer.",
    r"\.q_proj\.": ".query.",
    r"\.k_proj\.": ".key.",
    r"\.v_proj\.": ".value.",
    r"\.mlp\.fc1\.": ".intermediate.",
    r"\.mlp\.fc2\.": ".output.",
    r"attention\.(output|o_proj)\.": "attended.",
    r"^vit\.(embeddings\.(patch_embeddings\.)?|encoder\.)?|attention\.|dense\.": "",
}

_UNSUPPORTED_MODEL_FIELDS = ("pruned_heads", "quantization_config", "per_layer_config", "is_causal")
_UNSUPPORTED_PIXEL_FIELDS = ("rescale_offset", "include_top", "do_flip_channel_order")
_CONVNEXT_SQUASH_SIZE = 384  # From this shortest_edge up, ConvNext's processor does not crop.
_BASE_DEFAULTS = {
    "do_resize": True,
    "resample": Image.Resampling.BICUBIC,
    "default_to_square": True,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}
_CENTRED = {"image_mean": 0.5, "image_std": 0.5}
_CLIP_DEFAULTS = {
    "size": 224,
    "default_to_square": False,
    "do_center_crop": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": _CENTRED | {"resample": Image.Resampling.BILINEAR},
    "Beit": _CENTRED,
    "DeiT": _CENTRED | {"size": 256, "do_center_crop": True},
    "ConvNext": _CENTRED | {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "Bit": _CLIP_DEFAULTS,
    "CLIP": _CLIP_DEFAULTS,
}


def build_module(config: dict[str, Any]) -> Any:
    """The abstract network."""
    if config.get("architectures") != ["ViTForImageClassification"]:
        raise InputError(
            f"The config is for {config.get('architectures')}, but only ViTForImageClassification "
            f"and timm's {', '.join(timm_config.ARCHITECTURES)} are built in. "
            "Wrap any other with Classifier.from_callable."
        )
    _refuse_fields(config, _UNSUPPORTED_MODEL_FIELDS)
    fields = {field.name for field in dataclasses.fields(ViTConfig)}
    vit_config = ViTConfig(**{name: config[name] for name in fields & config.keys()})
    class_count = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    check_count("num_labels", class_count)
    return abstract(ViT, vit_config, class_count)


def get_image_shape(config: dict[str, Any]) -> tuple[int, int, int] | None:
    """(H, W, C) of a ViT. Other architectures take the size that their processor gives."""
    if config.get("architectures") != ["ViTForImageClassification"]:
        return None
    sides = parse_size("image_size", config.get("image_size", ViTConfig.image_size))
    return *sides, get_channel_count(config)


def get_channel_count(config: dict[str, Any]) -> int:
    check_count("num_channels", channel_count := config.get("num_channels", ViTConfig.num_channels))
    return channel_count


def get_normalisation(processor: dict[str, Any]) -> tuple[Any, Any]:
    """The mean and std for pixels in [0, 1], with the processor's rescaling folded in."""
    options = _add_defaults(processor)
    _refuse_fields(options, _UNSUPPORTED_PIXEL_FIELDS)
    check_real("rescale_factor", options["rescale_factor"], positive=True)
    scale = 255 * (options["rescale_factor"] if options["do_rescale"] else 1)
    if not options["do_normalize"]:
        return None, None if scale == 1 else 1 / scale
    return np.divide(options["image_mean"], scale), np.divide(options["image_std"], scale)


def build_preprocessing(
    processor: dict[str, Any], image_shape: tuple[int, int, int] | None, channel_count: int
) -> Preprocessing:
    """The geometry of the image processor, for a model that takes only `image_shape`, if any."""
    processor_type, options = _get_processor_type(processor), _add_defaults(processor)
    check_choice("The image processor type", processor_type, _PROCESSOR_DEFAULTS)
    if options.get("do_pad"):
        _refuse_fields(options, ("pad_size",))
    model_size = image_shape[:2] if image_shape else None
    crop_size = None
    if options["do_center_crop"]:
        crop_size = _parse_size_field("crop_size", options["crop_size"], True)[0]
    resize_size, is_shortest_edge = None, False
    if options["do_resize"]:
        size = options.get("size", model_size or 224)
        resize_size, is_shortest_edge = _parse_size_field(
            "size", size, options["default_to_square"]
        )
        if processor_type == "ConvNext":
            _refuse_fields(options, ("do_center_crop",))
            if not is_shortest_edge:
                raise InputError(f"The ConvNext processor's size is {size}; give shortest_edge.")
            if is_shortest_edge := resize_size[0] < _CONVNEXT_SQUASH_SIZE:
                check_real("crop_pct", options["crop_pct"], positive=True)
                side = int(resize_size[0] / options["crop_pct"])
                crop_size, resize_size = resize_size, (side, side)
    output_size = crop_size or (None if is_shortest_edge else resize_size)
    if output_size and model_size and output_size != model_size:
        raise InputError(
            f"The image processor gives images of size {list(output_size)}, but the model's "
            f"image_size is {list(model_size)}. Correct preprocessor_config.json, or set "
            f"size={list(model_size)} to resize and crop without it."
        )
    if (output_size := output_size or model_size or resize_size) is None:
        raise InputError("The image processor has neither do_resize nor do_center_crop; set size.")
    return Preprocessing(
        size=output_size,
        resize_size=resize_size,
        resize_mode="cover_floor" if is_shortest_edge else "squash",
        interpolation=Image.Resampling(options["resample"]).name.lower(),
        channels=channel_count,
        crop_rounding="floor" if crop_size else None,
    )


def _get_processor_type(processor: dict[str, Any]) -> str:
    class_name = processor.get("image_processor_type") or processor.get("feature_extractor_type")
    return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", class_name or "ViT")


def _add_defaults(processor: dict[str, Any]) -> dict[str, Any]:
    stated = {name: value for name, value in processor.items() if value is not None}
    return _BASE_DEFAULTS | _PROCESSOR_DEFAULTS.get(_get_processor_type(processor), {}) | stated


def _parse_size_field(
    name: str, size: Any, default_to_square: bool
) -> tuple[tuple[int, int], bool]:
    """(H, W), and whether it is the length of the shortest edge."""
    if not isinstance(size, dict):
        return parse_size(name, size), isinstance(size, int) and not default_to_square
    stated = {key: value for key, value in size.items() if value is not None}
    if stated.keys() == {"height", "width"}:
        return parse_size(name, [stated["height"], stated["width"]]), False
    if stated.keys() == {"shortest_edge"} and name == "size":
        return parse_size(name, stated["shortest_edge"]), True
    raise InputError(
        f"The image processor's {name} is {stated}, which is not supported. Give it a height and a "
        "width, or set the data's size to resize and crop without it."
    )


def _refuse_fields(config: dict[str, Any], names: tuple[str, ...]) -> None:
    if stated := {name: config[name] for name in names if config.get(name)}:
        raise InputError(
            f"The config's entries {stated} are not supported. "
            "Wrap the PyTorch model with Classifier.from_callable."
        )

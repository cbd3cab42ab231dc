"""Weights in PyTorch's layout, read from safetensors without PyTorch."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from advjax.core.classifier import Classifier
from advjax.core.errors import InputError, check_choice, check_count
from advjax.models.layers import abstract, for_inference
from advjax.models.networks import Architecture, LeNet, ResNet
from advjax.models.weights import INDEX_SUFFIX, cast_array, check_shapes, read_safetensors

_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_NORMALISATIONS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm)


def load_torch(
    module: nnx.Module,
    path: str | os.PathLike[str],
    *,
    rename: Mapping[str, str] | None = None,
    flattened: Mapping[str, int] | None = None,
    mean: Any = None,
    std: Any = None,
    outputs: str = "logits",
    random: bool = False,
    **options: Any,
) -> Classifier:
    """A classifier with `module`'s structure, in inference mode, and the file's weights.

    Args:
        rename: the file's name for each layer that the module calls something else.
        flattened: each dense layer that reads a flattened feature map, with the map's channels.
            PyTorch flattens in C, H, W order and Flax in H, W, C, so these weights are reordered.
            So are those of a normalisation layer on that map. Built-in networks know theirs.
        random, options: as in `load_checkpoint`.
    """
    if not isinstance(module, nnx.Module):
        raise InputError(
            f"Loading PyTorch weights needs an NNX module, not a {type(module).__name__}."
        )
    if flattened is None:
        if not isinstance(module, Architecture):
            raise InputError(
                "PyTorch flattens feature maps in another order than Flax. Name the dense layer "
                'that reads one, as in flattened={"linear1": channels}, or give flattened={}.'
            )
        flattened = dict(module.flattened)
    if not isinstance(module, Architecture):
        _check_normalisations_listed(module, flattened)
    module = with_state_dict(module, read_state_dict(path), path, rename, flattened, random)
    settings = {"mean": mean, "std": std, "outputs": outputs, "random": random, **options}
    return Classifier.from_flax(module, **settings)


def read_state_dict(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    arrays = renamed(read_safetensors(path)[0], {r"^module\.": ""})
    return {name: a for name, a in arrays.items() if not name.endswith("num_batches_tracked")}


def renamed(arrays: dict[str, np.ndarray], rules: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The arrays, with each of the `re.sub` rules applied in turn to their names."""
    found = {}
    for name, array in arrays.items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        if name in found:
            raise InputError(f"The file has two arrays for {name}; save one model's state dict.")
        found[name] = array
    return found


def with_state_dict(
    module: nnx.Module,
    stored: dict[str, np.ndarray],
    path: str | os.PathLike[str],
    rename: Mapping[str, str] | None = None,
    flattened: Mapping[str, int] | None = None,
    random: bool = False,
) -> nnx.Module:
    """A copy of the module in inference mode, with the arrays that were `stored` at `path`."""
    module, flattened = for_inference(module, random), flattened or {}
    _check_flattened(module, flattened)

    layers, places = _get_layers(module), {}
    for at, variable in nnx.iter_graph(module):
        if isinstance(variable, nnx.Param | nnx.BatchStat):
            layer, kind = ".".join(map(str, at[:-1])), str(at[-1])
            name = f"{(rename or {}).get(layer, layer)}.{_TORCH_NAMES.get(kind, kind)}".lstrip(".")
            # Flax has [..., inputs, outputs] where PyTorch has [outputs, inputs, ...].
            rank, owner = variable.ndim, layers.get(layer)
            axes = (*range(2, rank), 1, 0) if kind == "kernel" else tuple(range(rank))
            flipped_axes: tuple[int, ...] = ()
            # PyTorch's transposed convolution is Flax's with transpose_kernel=True.
            if kind == "kernel" and not getattr(owner, "transpose_kernel", True):
                axes, flipped_axes = (*range(2, rank), 0, 1), tuple(range(rank - 2))
            is_per_input = kind == "kernel" or isinstance(owner, _NORMALISATIONS)
            channels = flattened.get(layer) if is_per_input else None
            places[name] = variable, axes, flipped_axes, channels
    wanted = {n: tuple(v.shape[i] for i in np.argsort(axes)) for n, (v, axes, *_) in places.items()}
    check_shapes(path, stored, wanted)

    for name, (variable, axes, flipped_axes, channels) in places.items():
        array = np.flip(stored[name].transpose(axes), flipped_axes)
        if channels:
            grouped = array.reshape(channels, -1, *array.shape[1:])
            array = grouped.swapaxes(0, 1).reshape(array.shape)
        variable.set_value(cast_array(array, variable.dtype, name, path))
    return module


def _get_layers(module: nnx.Module) -> dict[str, Any]:
    return {".".join(map(str, at)): layer for at, layer in nnx.iter_modules(module)}


def _count_inputs(layer: Any) -> int | None:
    """The input features of a dense or normalisation layer; None for any other layer."""
    if isinstance(layer, _NORMALISATIONS):
        return layer.num_features
    shape = np.shape(getattr(layer, "kernel", 0))
    return shape[0] if len(shape) == 2 else None


def _check_flattened(module: nnx.Module, flattened: Mapping[str, int]) -> None:
    layers = _get_layers(module)
    for name, channels in flattened.items():
        check_count(f"flattened[{name!r}]", channels)
        if (input_count := _count_inputs(layers.get(name))) is None:
            raise InputError(f"flattened names {name!r}, but the module has no such dense layer.")
        if input_count % channels:
            raise InputError(
                f"{name} has {input_count} inputs, so reads no map of {channels} channels; "
                "correct flattened."
            )


def _check_normalisations_listed(module: nnx.Module, flattened: Mapping[str, int]) -> None:
    """A normalisation as wide as a flattened map may or may not be applied to that map."""
    layers = _get_layers(module)
    channels_by_size = {_count_inputs(layers.get(name)): c for name, c in flattened.items()}
    for name, layer in layers.items():
        if name in flattened or not isinstance(layer, _NORMALISATIONS):
            continue
        channels = channels_by_size.get(layer.num_features, 1)
        if channels not in (1, layer.num_features):
            raise InputError(
                f"{name} has {layer.num_features} features, as the flattened map does. Add "
                f'"{name}": {channels} to flattened if it normalises that map, or "{name}": 1.'
            )


class Published(NamedTuple):
    """How to read one published weight file."""

    architecture: Any
    arguments: dict[str, Any]
    rename: dict[str, str] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


_MNIST = {"image_shape": (28, 28, 1), "classes": 10, "dropout": 0.0}
_CIFAR = {"image_shape": (32, 32, 3), "classes": 10}
_LENET5 = Published(LeNet, {**_MNIST, "channels": (32, 64), "hidden": 200})

PUBLISHED = {
    "mnist_lenet5_clean": _LENET5,
    "mnist_lenet5_adv": _LENET5,
    "mnist_cnn_a_adv": Published(
        LeNet,
        {**_MNIST, "channels": (16, 32), "hidden": 100, "downsample": "stride"},
        rename={"conv1": "0", "conv2": "2", "linear1": "5", "linear2": "7"},
    ),
    "cifar10_resnet2b": Published(
        ResNet,
        {
            **_CIFAR,
            "blocks": 2,
            "widths": (8, 16),
            "strides": (2, 2),
            "batch_norm": False,
            "shortcut": "project",
            "hidden": 100,
        },
        mean=(0.4914, 0.4822, 0.4465),
        std=(0.2471, 0.2435, 0.2616),
    ),
    "cifar10_resnet20": Published(
        ResNet, _CIFAR, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    ),
}


def load_published(path: str | os.PathLike[str], name: str | None = None) -> Classifier:
    """One of the `PUBLISHED` models, from its weights. `name` defaults to the file's stem."""
    name = name or Path(Path(path).name.removesuffix(INDEX_SUFFIX)).stem
    check_choice("The published model's name", name, PUBLISHED)
    architecture, arguments, rename, mean, std = PUBLISHED[name]
    return load_torch(abstract(architecture, **arguments), path, rename=rename, mean=mean, std=std)

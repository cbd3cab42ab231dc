"""Small NNX classifiers. Padding is symmetric and layers are named as is usual in PyTorch."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from advjax.core.errors import InputError, check_choice, check_count, check_counts, check_real
from advjax.core.inputs import MAX_CLASSES
from advjax.models.layers import MAX_BLOCKS, batch_norm, blocks_of, conv


class Architecture(nnx.Module):
    """A network that remembers its arguments, so that a saved file can rebuild it.

    Attributes:
        flattened: for the dense layer that reads a flattened feature map, that map's channels.
    """

    def __init__(self, **arguments: Any) -> None:
        check_counts("image_shape", arguments["image_shape"])
        check_count("classes", arguments["classes"])
        check_real("classes", arguments["classes"], below=MAX_CLASSES + 1)
        self.arguments = nnx.static(tuple((k, _as_json(v)) for k, v in arguments.items()))
        self.flattened: tuple[tuple[str, int], ...] = ()


class MLP(Architecture):
    """Dense layers with ReLU.

    >>> MLP((28, 28, 1), 10, rngs=nnx.Rngs(0))(jnp.zeros((2, 28, 28, 1))).shape
    (2, 10)
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        classes: int,
        *,
        hidden: Sequence[int] = (256, 128),
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(image_shape=image_shape, classes=classes, hidden=hidden)
        check_counts("hidden", hidden)
        if len(hidden) > MAX_BLOCKS:
            raise InputError(f"hidden has {len(hidden)} layers; give at most {MAX_BLOCKS}.")
        sizes = itertools.pairwise([math.prod(image_shape), *hidden, classes])
        self.layers = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in sizes])
        if len(image_shape) == 3:
            self.flattened = (("layers.0", image_shape[-1]),)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = _flatten(x)
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return self.layers[-1](x)


class LeNet(Architecture):
    """Two convolutions that each halve the image, then two dense layers with dropout between.

    `downsample` is "pool" (3×3 convolutions and max-pooling) or "stride" (4×4, stride 2).

    >>> images = jnp.zeros((2, 28, 28, 1))
    >>> jax.eval_shape(lambda: LeNet((28, 28, 1), 10, rngs=nnx.Rngs(0))(images)).shape
    (2, 10)
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        classes: int,
        *,
        channels: Sequence[int] = (16, 32),
        hidden: int = 128,
        dropout: float = 0.25,
        downsample: str = "pool",
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            image_shape=image_shape,
            classes=classes,
            channels=channels,
            hidden=hidden,
            dropout=dropout,
            downsample=downsample,
        )
        check_choice("downsample", downsample, ("pool", "stride"))
        check_count("hidden", hidden)
        check_counts("channels", channels)
        check_real("dropout", dropout, below=1)
        height, width, colours = _check_image_shape(image_shape)
        if len(channels) != 2 or min(height, width) < 4:
            raise InputError("LeNet needs two channel counts, and images of at least 4×4 pixels.")
        self.pool = downsample == "pool"
        size, stride = (3, 1) if self.pool else (4, 2)
        self.conv1 = conv(colours, channels[0], size, stride, rngs, bias=True)
        self.conv2 = conv(channels[0], channels[1], size, stride, rngs, bias=True)
        self.linear1 = nnx.Linear((height // 4) * (width // 4) * channels[1], hidden, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.linear2 = nnx.Linear(hidden, classes, rngs=rngs)
        self.flattened = (("linear1", channels[1]),)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in (self.conv1, self.conv2):
            # Pooling and ReLU commute, and this order gives ReLU a quarter of the work.
            x = nnx.relu(nnx.max_pool(layer(x), (2, 2), (2, 2)) if self.pool else layer(x))
        return self.linear2(self.dropout(nnx.relu(self.linear1(_flatten(x)))))


class Block(nnx.Module):
    """relu(conv(relu(conv x)) + shortcut x)."""

    def __init__(
        self, inputs: int, outputs: int, stride: int, norm: bool, project: bool, rngs: nnx.Rngs
    ) -> None:
        self.stride, self.added = stride, outputs - inputs
        self.conv1 = conv(inputs, outputs, 3, stride, rngs, bias=not norm)
        self.conv2 = conv(outputs, outputs, 3, 1, rngs, bias=not norm)
        self.bn1, self.bn2 = _norm(outputs, norm, rngs), _norm(outputs, norm, rngs)
        layers = []
        if project and (stride > 1 or self.added):
            layers = [conv(inputs, outputs, 1, stride, rngs, not norm), _norm(outputs, norm, rngs)]
        self.shortcut = nnx.List(layers)

    def __call__(self, x: jax.Array) -> jax.Array:
        residual = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.shortcut:
            x = layer(x)
        if x.shape != residual.shape:
            x = jax.lax.slice(x, (0, 0, 0, 0), x.shape, (1, self.stride, self.stride, 1))
            x = jnp.pad(x, [(0, 0)] * 3 + [(self.added // 2, self.added - self.added // 2)])
        return nnx.relu(residual + x)


class ResNet(Architecture):
    """The CIFAR ResNet of He et al., CVPR 2016. The defaults give ResNet-20.

    Args:
        widths, strides: of the first convolution, then of each stage of `blocks` blocks.
        shortcut: where the shape changes, "pad" with zeros or "project" with a 1×1 convolution.
        hidden: the width of a dense layer on the flattened features, in place of their mean.

    >>> images = jnp.zeros((2, 32, 32, 3))
    >>> jax.eval_shape(lambda: ResNet((32, 32, 3), 10, blocks=1, rngs=nnx.Rngs(0))(images)).shape
    (2, 10)
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        classes: int,
        *,
        blocks: int = 3,
        widths: Sequence[int] = (16, 16, 32, 64),
        strides: Sequence[int] = (1, 1, 2, 2),
        batch_norm: bool = True,
        shortcut: str = "pad",
        hidden: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            image_shape=image_shape,
            classes=classes,
            blocks=blocks,
            widths=widths,
            strides=strides,
            batch_norm=batch_norm,
            shortcut=shortcut,
            hidden=hidden,
        )
        check_choice("shortcut", shortcut, ("pad", "project"))
        check_count("blocks", blocks)
        check_counts("widths", widths)
        check_counts("strides", strides)
        if hidden is not None:
            check_count("hidden", hidden)
        if len(widths) != len(strides) or not 0 < blocks * len(widths) <= MAX_BLOCKS:
            raise InputError(f"ResNet needs a stride for each width, and 1 to {MAX_BLOCKS} blocks.")
        height, width, colours = _check_image_shape(image_shape)
        self.conv1 = conv(colours, widths[0], 3, strides[0], rngs, bias=not batch_norm)
        self.bn1 = _norm(widths[0], batch_norm, rngs)
        self.stages = len(widths) - 1
        for stage in range(1, len(widths)):
            shapes = [(widths[stage - 1], widths[stage], strides[stage])]
            shapes += [(widths[stage], widths[stage], 1)] * (blocks - 1)
            layer = [Block(*shape, batch_norm, shortcut == "project", rngs) for shape in shapes]
            setattr(self, f"layer{stage}", nnx.List(layer))
        self.hidden = hidden
        if hidden is None:
            self.linear = nnx.Linear(widths[-1], classes, rngs=rngs)
        else:
            positions = math.prod(math.ceil(side / math.prod(strides)) for side in (height, width))
            self.linear1 = nnx.Linear(positions * widths[-1], hidden, rngs=rngs)
            self.linear2 = nnx.Linear(hidden, classes, rngs=rngs)
            self.flattened = (("linear1", widths[-1]),)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1(x)))
        for block in blocks_of(self):
            x = block(x)
        if self.hidden is None:
            return self.linear(x.mean(axis=(1, 2)))
        return self.linear2(nnx.relu(self.linear1(_flatten(x))))


def _check_image_shape(image_shape: Sequence[int]) -> Sequence[int]:
    if len(image_shape) != 3:
        raise InputError(f"image_shape is {image_shape!r}; give [H, W, C], such as [28, 28, 1].")
    return image_shape


def _as_json(value: Any) -> Any:
    """With tuples for lists, so that it is hashable too."""
    if isinstance(value, list | tuple):
        return tuple(map(_as_json, value))
    return value.item() if isinstance(value, np.generic) else value


def _norm(features: int, wanted: bool, rngs: nnx.Rngs) -> Any:
    return batch_norm(features, rngs) if wanted else nnx.identity


def _flatten(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1)

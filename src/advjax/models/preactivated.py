"""Residual networks that normalise and activate before each convolution."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from advjax.core.errors import InputError, check_choice, check_count, check_counts, check_flag
from advjax.models.layers import MAX_BLOCKS, batch_norm, blocks_of, conv
from advjax.models.networks import Architecture

MAX_INPUT_PADDING = 256
_ACTIVATIONS = {"relu": nnx.relu, "silu": nnx.silu, "swish": nnx.silu}


class PreActBlock(nnx.Module):
    """conv(f(bn(conv(f(bn x))))) + x, with x projected where the shape changes."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        stride: int,
        *,
        activation: str,
        shortcut: str,
        shortcut_size: int,
        padding: str,
        rngs: nnx.Rngs,
    ) -> None:
        self.activation, self.projects_raw = activation, shortcut == "raw"
        padded: dict[str, Any] = {"padding": "SAME"} if padding == "same" else {}
        self.bn1 = batch_norm(inputs, rngs)
        self.conv1 = conv(inputs, outputs, 3, stride, rngs, **padded)
        self.bn2, self.conv2 = batch_norm(outputs, rngs), conv(outputs, outputs, 3, 1, rngs)
        self.shortcut = (
            conv(inputs, outputs, shortcut_size, stride, rngs, **padded)
            if stride > 1 or inputs != outputs
            else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        activate = _ACTIVATIONS[self.activation]
        activated = activate(self.bn1(x))
        if self.shortcut is not None:
            x = self.shortcut(x if self.projects_raw else activated)
        return x + self.conv2(activate(self.bn2(self.conv1(activated))))


class _PreActivated(Architecture):
    """A convolution, stages that each but the first halve the image, the mean, a dense layer."""

    def _build(
        self,
        widths: Sequence[int],
        blocks: Sequence[int],
        rngs: nnx.Rngs,
        *,
        shortcut_size: int = 1,
        final_norm: bool = True,
        final_bias: bool = True,
    ) -> None:
        given = dict(self.arguments)
        check_choice("activation", given["activation"], _ACTIVATIONS)
        check_choice("shortcut", given["shortcut"], ("activated", "raw"))
        check_choice("padding", given["padding"], ("symmetric", "same"))
        check_choice("shortcut_size", str(shortcut_size), ("1", "3"))
        check_flag("final_norm", final_norm)
        check_flag("final_bias", final_bias)
        if not 0 < sum(blocks) <= MAX_BLOCKS:
            raise InputError(f"The network has {sum(blocks)} blocks; give 1 to {MAX_BLOCKS}.")
        style = {name: given[name] for name in ("activation", "shortcut", "padding")}
        style |= {"shortcut_size": shortcut_size, "rngs": rngs}

        self.activation, self.stages = given["activation"], len(blocks)
        self.conv1 = conv(given["image_shape"][-1], widths[0], 3, 1, rngs)
        for stage, count in enumerate(blocks, 1):
            shapes = [(widths[stage - 1], widths[stage], min(stage, 2))]
            shapes += [(widths[stage], widths[stage], 1)] * (count - 1)
            setattr(self, f"layer{stage}", nnx.List([PreActBlock(*s, **style) for s in shapes]))
        self.bn = batch_norm(widths[-1], rngs) if final_norm else None
        self.linear = nnx.Linear(widths[-1], given["classes"], use_bias=final_bias, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.linear(self._compute_features(x))

    def _compute_features(self, x: jax.Array) -> jax.Array:
        x = self.conv1(x)
        for block in blocks_of(self):
            x = block(x)
        if self.bn is not None:
            x = _ACTIVATIONS[self.activation](self.bn(x))
        return x.mean(axis=(1, 2))


class WideResNet(_PreActivated):
    """Zagoruyko and Komodakis, BMVC 2016, without dropout. The defaults give WRN-28-10.

    Args:
        activation: "relu", or "silu", which is also called "swish".
        shortcut: whether a projecting shortcut reads the block's "activated" or "raw" input.
        padding: "symmetric", or "same", with which a strided convolution pads only the far sides.
        final_bias: whether the dense layer has one.
        head: "linear", or "cosine", which scales the features and each class's weights to unit
            L2 norm (Pang et al., NeurIPS 2020). A cosine head needs `final_bias=False`.
        standardize: whether each image is first shifted and scaled to mean 0 and deviation 1.
        input_padding, input_padding_value: the pixels added to each side of the input, and their
            value after normalisation.

    >>> net = nnx.eval_shape(lambda: WideResNet((8, 8, 3), 10, depth=10, width=1, rngs=nnx.Rngs(0)))
    >>> net.linear.in_features
    64
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        classes: int,
        *,
        depth: int = 28,
        width: int = 10,
        activation: str = "relu",
        shortcut: str = "activated",
        padding: str = "symmetric",
        final_bias: bool = True,
        head: str = "linear",
        standardize: bool = False,
        input_padding: int = 0,
        input_padding_value: float | Sequence[float] = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            image_shape=image_shape,
            classes=classes,
            depth=depth,
            width=width,
            activation=activation,
            shortcut=shortcut,
            padding=padding,
            final_bias=final_bias,
            head=head,
            standardize=standardize,
            input_padding=input_padding,
            input_padding_value=input_padding_value,
        )
        check_choice("head", head, ("linear", "cosine"))
        if head == "cosine" and final_bias:
            raise InputError('head="cosine" has no bias; use head="linear" or final_bias=False.')
        check_flag("standardize", standardize)
        _check_input_padding(input_padding, input_padding_value, image_shape[-1])
        check_count("depth", depth, 10)
        check_count("width", width)
        if (depth - 4) % 6:
            raise InputError(f"depth is {depth}; give 6n + 4, such as 16, 28, 34 or 70.")
        widths = (16, 16 * width, 32 * width, 64 * width)
        self._build(widths, [(depth - 4) // 6] * 3, rngs, final_bias=final_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        options = dict(self.arguments)
        if options["standardize"]:
            x = _standardize_images(x)
        if pixel_count := options["input_padding"]:
            value, sides = jnp.asarray(options["input_padding_value"], x.dtype), (pixel_count,) * 2
            x = jnp.pad(x - value, ((0, 0), sides, sides, (0, 0))) + value
        features = self._compute_features(x)
        if options["head"] == "linear":
            return self.linear(features)
        logits = self.linear(features / _compute_l2_norm(features, axis=1))
        return logits / _compute_l2_norm(self.linear.kernel[...], axis=0)


class PreActResNet(_PreActivated):
    """He et al., "Identity mappings in deep residual networks", ECCV 2016, for small images.

    The defaults give PreActResNet-18. The other options are as in `WideResNet`.

    Args:
        blocks, width: the blocks of each stage, and the channels of the first; each has twice more.
        shortcut_size: the side of a projecting shortcut's kernel.
        final_norm: whether batch norm and the activation follow the last block.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        classes: int,
        *,
        blocks: Sequence[int] = (2, 2, 2, 2),
        width: int = 64,
        activation: str = "relu",
        shortcut: str = "activated",
        shortcut_size: int = 1,
        padding: str = "symmetric",
        final_norm: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            image_shape=image_shape,
            classes=classes,
            blocks=blocks,
            width=width,
            activation=activation,
            shortcut=shortcut,
            shortcut_size=shortcut_size,
            padding=padding,
            final_norm=final_norm,
        )
        check_counts("blocks", blocks)
        check_count("width", width)
        widths = [width] + [width * 2**stage for stage in range(len(blocks))]
        self._build(widths, blocks, rngs, shortcut_size=shortcut_size, final_norm=final_norm)


def _check_input_padding(pixel_count: int, value: Any, channel_count: int) -> None:
    check_count("input_padding", pixel_count, 0)
    if pixel_count > MAX_INPUT_PADDING:
        raise InputError(f"input_padding is {pixel_count}; give at most {MAX_INPUT_PADDING}.")
    values = np.asarray(value)
    is_per_channel = values.shape in ((), (1,), (channel_count,))
    if values.dtype.kind not in "iuf" or not is_per_channel or not np.isfinite(values).all():
        raise InputError(
            f"input_padding_value is {value!r}; give a finite number, or one for each channel."
        )


def _standardize_images(images: jax.Array) -> jax.Array:
    """With the sample variance, which is at least 1/n for an image of n values."""
    variance = images.var(axis=(1, 2, 3), ddof=1, keepdims=True)
    deviation = jnp.sqrt(jnp.maximum(variance, 1 / math.prod(images.shape[1:])))
    return (images - images.mean(axis=(1, 2, 3), keepdims=True)) / deviation


def _compute_l2_norm(array: jax.Array, axis: int) -> jax.Array:
    """At least 1e-12, as in PyTorch. The bound precedes the root, whose slope at 0 is infinite."""
    return jnp.sqrt(jnp.maximum(jnp.square(array).sum(axis=axis, keepdims=True), 1e-24))

"""Layers that behave as PyTorch's do, and modules that have shapes in place of weights."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

MAX_BLOCKS = 1000


def conv(
    inputs: int,
    outputs: int,
    size: int,
    stride: int,
    rngs: nnx.Rngs,
    bias: bool = False,
    **options: Any,
) -> nnx.Conv:
    """Padded symmetrically, unless the `options` say otherwise."""
    options = {"padding": (size - 1) // 2} | options
    return nnx.Conv(inputs, outputs, (size, size), stride, use_bias=bias, rngs=rngs, **options)


def batch_norm(features: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(features, momentum=0.9, rngs=rngs)


def blocks_of(network: Any) -> Iterator[Any]:
    """The blocks of a residual network, whose `stages` are named layer1, layer2, ..."""
    for stage in range(1, network.stages + 1):
        yield from getattr(network, f"layer{stage}")


def abstract(architecture: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A module that awaits its weights: drawing some that are then replaced takes seconds."""
    return nnx.eval_shape(lambda: architecture(*args, **kwargs, rngs=nnx.Rngs(0)))


def for_inference(module: Any, random: bool = False) -> Any:
    """A copy in inference mode, except that a `random` one keeps its dropout as it is."""
    module = nnx.clone(module)
    if random:
        module.set_attributes(use_running_average=True, raise_if_not_found=False)
    else:
        module.eval()
    # An abstract module's streams need values, though each call of a random model seeds them anew.
    nnx.update(module, jax.tree.map(_concrete, nnx.state(module, nnx.RngState)))
    return module


def _concrete(leaf: Any) -> jax.Array:
    return jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

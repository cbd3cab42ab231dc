"""One training step as one program over every device, each with a part of the batch.

The compiler divides the work, so batch statistics and random draws are those of one device.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from advjax.core.inputs import is_traced


def on_every_device(step: Callable[..., Any], static: Any, *arguments: Any) -> Any:
    """`step(static, batch, ...)`, compiled. What comes out is `replicated`."""
    if jax.device_count() == 1 or is_traced(arguments):
        return _alone(step)(static, *arguments)
    return _together(step)(static, *replicated(arguments))


def replicated(tree: Any) -> Any:
    """With a copy of each array on every device. One that has them already is left as it is."""

    def copied(leaf: Any) -> Any:
        if getattr(leaf, "sharding", None) == _split():
            return leaf
        copies = [jax.device_put(leaf, device) for device in jax.local_devices()]
        return jax.make_array_from_single_device_arrays(copies[0].shape, _split(), copies)

    return tree if jax.device_count() == 1 or is_traced(tree) else jax.tree.map(copied, tree)


def local(tree: Any) -> Any:
    """This process's first copy of what is `replicated`."""
    if jax.device_count() == 1 or is_traced(tree):
        return tree
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


@functools.cache
def _split(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec(*axes))


@functools.cache
def _alone(step: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(step, static_argnums=0)


@functools.cache
def _together(step: Callable[..., Any]) -> Callable[..., Any]:
    def divided(static: Any, batch: Any, *rest: Any) -> Any:
        # Unlike an argument's sharding, a constraint may leave the parts uneven.
        return step(static, jax.lax.with_sharding_constraint(batch, _split("batch")), *rest)

    return jax.jit(divided, static_argnums=0, out_shardings=_split())

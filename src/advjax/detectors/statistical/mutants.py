"""The four mutation operators. A mutant is a pure function of the weights and a key.

A layer is a kernel [..., units] with its bias, as in Flax; a convolution filter is one unit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.errors import InputError

OPERATORS = ("nai", "gf", "ws", "ns")


class Layer(NamedTuple):
    """Positions among the leaves of the parameters."""

    kernel: int
    bias: int | None
    units: int


def mutate(params: Any, operator: str, rate: float, key: jax.Array) -> Any:
    """`params` with a share `rate` of the weights (gf) or of the units changed, at least one."""
    leaves, structure = jax.tree.flatten(params)
    layers = find_layers(params)
    if operator == "gf":
        for layer, fuzzed in zip(
            layers, _fuzz([leaves[x.kernel] for x in layers], rate, key), strict=True
        ):
            leaves[layer.kernel] = fuzzed
        return jax.tree.unflatten(structure, leaves)

    # Draw how many units change in each layer, then which. A switch takes a pair from one layer.
    group = 2 if operator == "ns" else 1
    owners = np.repeat(np.arange(len(layers)), [layer.units // group for layer in layers])
    draws = max(1, round(rate * len(owners)))
    edges = np.cumsum([len(owners)] + [layer.units for layer in layers])
    lots, *ranks = jnp.split(jax.random.uniform(key, (int(edges[-1]),)), edges[:-1])
    drawn = jnp.asarray(owners)[jax.lax.top_k(lots, draws)[1]]
    for number, (layer, rank) in enumerate(zip(layers, ranks, strict=True)):
        count = group * (drawn == number).sum()
        _, order = jax.lax.top_k(rank, min(layer.units, group * draws))
        units = jnp.where(jnp.arange(len(order)) < count, order, layer.units)
        if operator == "nai":
            negated = jnp.zeros(layer.units, bool).at[units].set(True, mode="drop")
            leaves[layer.kernel] = _negate(leaves[layer.kernel], negated)
            if layer.bias is not None:
                leaves[layer.bias] = _negate(leaves[layer.bias], negated)
        else:
            matrix = leaves[layer.kernel].reshape(-1, layer.units)
            columns = _MOVES[operator](matrix[:, order], count, jax.random.fold_in(key, number))
            matrix = matrix.at[:, units].set(columns, mode="drop")
            leaves[layer.kernel] = matrix.reshape(leaves[layer.kernel].shape)
    return jax.tree.unflatten(structure, leaves)


def find_layers(params: Any) -> list[Layer]:
    """The arrays named "kernel" or, if there are none, all floating-point matrices."""
    paths_and_leaves = jax.tree.leaves_with_path(params)
    names = [jax.tree_util.keystr(path[-1:], simple=True) for path, _ in paths_and_leaves]
    floats = [
        i
        for i, (_, leaf) in enumerate(paths_and_leaves)
        if jnp.ndim(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    is_flax = "kernel" in names
    if is_flax:
        kernels = [i for i in floats if names[i] == "kernel"]
        biases = [i for i in floats if names[i] == "bias"]
    else:
        kernels = [i for i in floats if paths_and_leaves[i][1].ndim > 1]
        biases = [i for i in floats if paths_and_leaves[i][1].ndim == 1]
    if not kernels:
        raise InputError(
            "The model has no weight matrices to mutate; pass them as params to Classifier.from_fn."
        )

    def fits(kernel: int, bias: int) -> bool:
        (kernel_path, weights), (bias_path, offsets) = (paths_and_leaves[i] for i in (kernel, bias))
        return (
            kernel_path[:-1] == bias_path[:-1] and weights.shape[-offsets.ndim :] == offsets.shape
        )

    layers = []
    for kernel in kernels:
        bias = next((bias for bias in biases if fits(kernel, bias)), None)
        if bias is None:
            layers.append(Layer(kernel, None, paths_and_leaves[kernel][1].shape[-1]))
        else:
            layers.append(Layer(kernel, bias, paths_and_leaves[bias][1].size))
            biases.remove(bias)
    return layers


def _fuzz(kernels: list[jax.Array], rate: float, key: jax.Array) -> list[jax.Array]:
    # One weight from each of equal runs: the cost follows the weights changed, not all weights.
    counts = [max(1, round(rate * kernel.size)) for kernel in kernels]
    where_key, value_key = jax.random.split(key)
    cuts = np.cumsum(counts)
    offsets = jnp.split(jax.random.bits(where_key, (int(cuts[-1]),), jnp.uint32), cuts[:-1])
    normals = jnp.split(jax.random.normal(value_key, (int(cuts[-1]),)), cuts[:-1])
    fuzzed = []
    for kernel, offset, normal in zip(kernels, offsets, normals, strict=True):
        edges = np.linspace(0, kernel.size, len(offset) + 1).astype(np.uint32)
        values = (kernel.mean() + kernel.std() * normal).astype(kernel.dtype)
        flat = kernel.ravel().at[edges[:-1] + offset % np.diff(edges)].set(values)
        fuzzed.append(flat.reshape(kernel.shape))
    return fuzzed


def _negate(weights: jax.Array, units: jax.Array) -> jax.Array:
    matrix = weights.reshape(-1, len(units))
    return jnp.where(units, -matrix, matrix).reshape(weights.shape)


# Each takes the incoming weights of some units as columns, of which the first `count` change.
_MOVES: dict[str, Callable[[jax.Array, jax.Array, jax.Array], jax.Array]] = {
    "ws": lambda columns, count, key: jax.random.permutation(key, columns, independent=True),
    "ns": lambda columns, count, key: columns[
        :, (jnp.arange(columns.shape[1]) + 1) % jnp.maximum(count, 1)
    ],
}

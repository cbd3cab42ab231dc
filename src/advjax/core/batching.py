"""How many images go through a model at once, and passes over any number of them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from advjax.core.classifier import Classifier
from advjax.core.defense import settled
from advjax.core.devices import map_images, share_of_lane
from advjax.core.inputs import check_images, check_key
from advjax.core.kernels import with_fast_kernels
from advjax.core.model_checks import count_classes, once_per_structure

# A gradient keeps a few float32 arrays for each layer's output. The rest of the memory is for the
# weights, the span's images and state, and attacks that take several gradients at once.
_BYTES_PER_VALUE = 128
_LARGEST_BATCH = 1024
_SMALLEST_DEVICE = 2**33  # Assumed of one that does not say.


def batch_size_for(model: Classifier, shape: Sequence[int], forward_only: bool = False) -> int:
    """A power of two that suits this model, this machine and images of shape [N, H, W, C]."""
    return min(best_batch_size(model, shape, forward_only), share_of_lane(shape[0]))


def best_batch_size(model: Classifier, shape: Sequence[int], forward_only: bool = False) -> int:
    """`batch_size_for`, were there no shortage of images."""
    values = math.prod(shape[1:]) + sum(layer.size for layer in _layer_outputs(model, shape[1:]))
    if jax.default_backend() == "cpu":
        # A larger batch spreads each pass's fixed cost, but idles more slots as the work runs out.
        size = min(math.isqrt(2**22 // values), 2**19 // values, 32)
        # Reading the weights is such a cost, where they outweigh an image's values.
        size = max(size, min(sum(map(np.size, jax.tree.leaves(model))) // values, 4))
    else:
        size = min(_device_bytes() // (_BYTES_PER_VALUE * values), _LARGEST_BATCH)
    return power_of_two_below(2 * size if forward_only else size)


def _device_bytes() -> int:
    """The capacity, not what is free, which would change the compiled shapes from call to call."""
    statistics = [device.memory_stats() or {} for device in jax.local_devices()]
    return min(each.get("bytes_limit") or _SMALLEST_DEVICE for each in statistics)


def power_of_two_below(size: float) -> int:
    return 2 ** int(math.log2(max(1, size)))


def rounding_of(model: Classifier, shape: Sequence[int]) -> float:
    """How far another batch or device may move the logits, as a share of the largest."""
    types = {layer.dtype for layer in _layer_outputs(model, shape[1:])}
    return max(
        [1e-5] + [2 * float(jnp.finfo(t).eps) for t in types if jnp.issubdtype(t, jnp.floating)]
    )


def predict(model: Classifier, images: Any, *, key: jax.Array | None = None) -> Any:
    """The class that a model gives to each of any number of images; for a random one, in one draw.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.predict(model, images).tolist() == labels.tolist()
    True
    """
    images = check_images(images)
    count_classes(model, images.shape[1:])
    size = batch_size_for(model, images.shape, forward_only=True)
    return logits_of(model, images, key, size).argmax(axis=-1)


def logits_of(model: Classifier, images: Any, key: jax.Array | None, batch_size: int) -> Any:
    """The logits of any number of images; for a random model, of one draw each."""
    problem = images, np.arange(len(images), dtype=np.int32)
    shared = settled(model, images.shape[1:]), check_key(key) if model.random else None
    return map_images(functools.partial(_logits, batch_size), shared, problem, batch_size)


def in_batches(
    function: Callable[[jax.Array], Any], images: jax.Array, wanted: jax.Array, size: int
) -> Any:
    """`function`'s rows for the wanted images, `size` at a time; zeros for the others."""
    count, size = len(images), min(size, len(images))
    (order,) = jnp.nonzero(wanted, size=count + size, fill_value=count)
    function = with_fast_kernels(function)

    def fill(batch: jax.Array, outputs: Any) -> Any:
        rows = jax.lax.dynamic_slice_in_dim(order, batch * size, size)
        # Without the barrier, XLA would run a lone image before the loop, even if it is unwanted.
        rows, chosen = jax.lax.optimization_barrier((rows, images.at[rows].get(mode="clip")))
        return jax.tree.map(
            lambda x, new: x.at[rows].set(new, mode="drop"), outputs, function(chosen)
        )

    shapes = jax.eval_shape(function, images[:size])
    outputs = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), shapes)
    return jax.lax.fori_loop(0, -(-wanted.sum() // size), fill, outputs)


@functools.partial(jax.jit, static_argnums=0)
def _logits(size: int, shared: Any, problem: Any, is_real: jax.Array) -> jax.Array:
    (model, key), (images, indices) = shared, problem

    def evaluate(rows: jax.Array) -> jax.Array:
        if key is None:
            return model(images[rows])
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, indices[rows])
        return jax.vmap(lambda x, key: model(x[None], key=key)[0])(images[rows], keys)

    return in_batches(evaluate, jnp.arange(len(images)), is_real, size)


def trace_forward(model: Classifier, image_shape: Sequence[int]) -> core.Jaxpr:
    """The jaxpr of the model on one image, which is its last input."""
    return _forward.trace(model, jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)).jaxpr.jaxpr


@jax.jit
def _forward(model: Classifier, images: jax.Array) -> jax.Array:
    return model(images, key=jax.random.key(0))


@once_per_structure
def _layer_outputs(model: Classifier, image_shape: Sequence[int]) -> list[Any]:
    """The shape and type of each convolution's and matrix product's output, for one image."""

    def walk(jaxpr: Any) -> Iterator[Any]:
        for equation in jaxpr.eqns:
            if equation.primitive in (primitives.conv_general_dilated_p, primitives.dot_general_p):
                yield equation.outvars[0].aval
            repeats = equation.params["length"] if equation.primitive is primitives.scan_p else 1
            for inner in core.jaxprs_in_params(equation.params):
                yield from list(walk(inner)) * repeats

    return list(walk(trace_forward(model, image_shape)))

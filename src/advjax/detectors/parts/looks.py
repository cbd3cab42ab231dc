"""One pass through the classifier, with its hidden layers, which need no names.

A layer is whatever a dense layer or convolution reads. The last is the penultimate layer.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from advjax.core.batching import best_batch_size, in_batches
from advjax.core.classifier import Classifier
from advjax.core.devices import map_images, share_of_lane
from advjax.core.errors import InputError
from advjax.core.files import fingerprint
from advjax.core.inputs import is_traced, to_unit
from advjax.core.rewriting import LAYERS, dependents, flat_trace, values_of

_FEWEST = 16  # Fewer would compile more shapes, and read large stored arrays more often.
_SHARED: contextvars.ContextVar[dict[Any, "Look"] | None] = contextvars.ContextVar(
    "looks", default=None
)


class Look(NamedTuple):
    """What the classifier makes of one image, or stacked, of many.

    Attributes:
        pooled: each layer's mean over positions.
        maps: each layer in full, with its channels last.
    """

    logits: Any
    pooled: tuple[Any, ...]
    maps: Any = None
    image: Any = None

    @property
    def label(self) -> Any:
        return self.logits.argmax(axis=-1)


@jax.jit
def look_at(model: Classifier, image: jax.Array) -> Look:
    traced, _ = flat_trace(model, image[None])
    taps = _taps(traced.jaxpr)
    logits, *layers = values_of(traced, [*traced.jaxpr.outvars, *taps])(image[None])
    maps = [jnp.moveaxis(x, axis, -1) for x, axis in zip(layers, taps.values(), strict=True)]
    maps = [x[0] if x.ndim > 1 and len(x) == 1 else x for x in maps] or [image.ravel()]
    maps = [x.astype(jnp.float32) for x in maps]
    pooled = tuple(x.reshape(-1, x.shape[-1]).mean(axis=0) for x in maps)
    return Look(logits[0], pooled, tuple(maps), image)


def looks_at(model: Classifier, images: Any) -> Look:
    """The logits and pooled layers of any number of images."""
    if (shared := _SHARED.get()) is None:
        return over_images(_summary, model, model, images)
    # The structure holds every network and stage, including those inside a wrapper.
    if (name := (jax.tree.structure(model), fingerprint((model, images)))) not in shared:
        shared[name] = over_images(_summary, model, model, images)
    return shared[name]


@contextlib.contextmanager
def shared_looks(store: dict[Any, Look] | None) -> Iterator[None]:
    """Within it, `looks_at` keeps its results in `store`, for other detectors to use."""
    token = _SHARED.set(store)
    try:
        yield
    finally:
        _SHARED.reset(token)


def over_looks(function: Callable[..., Any], fitted: Any, images: Any, *rest: Any) -> Any:
    """`function(fitted, look, *rest)` for each of any number of images, by a fitted detector."""
    shared = jax.tree_util.Partial(function), fitted, rest
    if fitted.reads_pooled and not is_traced((shared, images)):
        return over_rows(_on_look, shared, looks_at(fitted.model, images))
    return over_images(_on_image, shared, fitted.model, images)


def over_images(function: Callable[..., Any], shared: Any, model: Classifier, images: Any) -> Any:
    """`function(shared, image)` for each of any number of images, which it gets in [0, 1]."""
    best = best_batch_size(model, images.shape, forward_only=True)
    stores_much = _count_values(shared) > 2 * _count_values(model)
    size = min(max(best, _FEWEST * stores_much), max(_FEWEST, share_of_lane(len(images))))
    return over_rows(_in_unit_range(function), shared, images, size)


def over_rows(function: Callable[..., Any], shared: Any, rows: Any, size: int = 32) -> Any:
    """`function(shared, row)` for each row of a pytree. It compiles once for each function."""
    if is_traced((shared, rows)):  # This loop can be differentiated.
        with jax.default_matmul_precision("highest"):
            return jax.lax.map(functools.partial(function, shared), rows, batch_size=size)
    return map_images(functools.partial(_each, function, size), shared, rows, size)


def spaced(layers: Sequence[Any], most: int) -> list[Any]:
    """Evenly spaced layers, of which the last is always one."""
    chosen = np.linspace(len(layers) - 1, 0, min(most, len(layers))).round().astype(int)
    return [layers[i] for i in chosen[::-1]]


def pick(layers: Sequence[Any], index: int) -> Any:
    if not isinstance(index, int) or not -len(layers) <= index < len(layers):
        raise InputError(f"layer is {index!r}, but the model has {len(layers)}, numbered from 0.")
    return layers[index]


def _count_values(tree: Any) -> int:
    return sum(map(np.size, jax.tree.leaves(tree)))


def _on_look(shared: Any, look: Look) -> Any:
    function, fitted, rest = shared
    return function(fitted, look, *rest)


def _on_image(shared: Any, image: jax.Array) -> Any:
    return _on_look(shared, look_at(shared[1].model, image))


def _summary(model: Classifier, image: jax.Array) -> Look:
    return look_at(model, image)._replace(maps=None, image=None)


@functools.cache
def _in_unit_range(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda shared, image: function(shared, to_unit(image))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _each(function: Any, size: int, shared: Any, rows: Any, is_real: Any) -> Any:
    def batch(chosen: jax.Array) -> Any:
        return jax.vmap(function, (None, 0))(shared, jax.tree.map(lambda x: x[chosen], rows))

    with jax.default_matmul_precision("highest"):
        return in_batches(batch, jnp.arange(len(is_real)), is_real, size)


def _taps(jaxpr: core.Jaxpr) -> dict[Any, int]:
    """Each layer's variable, with the axis of its channels."""
    unflattened = {}
    deep: set[Any] = set()  # What has passed through weights.
    taps: dict[Any, int] = {}
    for equation, inputs in dependents(jaxpr):
        name, (source, *others) = equation.primitive.name, inputs
        if name == "reshape" and equation.outvars[0].aval.ndim == 2:  # type: ignore[attr-defined]
            unflattened[equation.outvars[0]] = source
        weighted = name in LAYERS and not others
        if weighted:
            layout, side = equation.params["dimension_numbers"], source is not equation.invars[0]
            axis = layout.lhs_spec[1] if name.startswith("conv") else (-1, *layout[0][side])[-1]
            last = {source: axis}
            if source in deep:
                taps[source] = axis
        if weighted or deep.intersection(inputs):
            deep.update(equation.outvars)
    if not taps:  # The only weighted layer, if there is one, reads the last hidden one.
        return last if deep else {}
    *earlier, final = taps
    maps = {unflattened.get(v, v): -1 if v in unflattened else taps[v] for v in earlier}
    return maps | {final: taps[final]}

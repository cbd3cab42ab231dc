"""Automatic BPDA: finds what hides a model's gradient in its traced program, and steps over it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from advjax.core.classifier import Classifier
from advjax.core.networks import Activations
from advjax.core.rewriting import (
    dependents,
    descended,
    flat_trace,
    is_relu,
    replaced,
    rewritten,
    values_of,
)
from advjax.core.wrappers import bpda, with_derivative_of

_ROUNDING = ("round", "floor", "ceil", "sign")
_SQUASHING = ("tanh", "logistic")
_SATURATION = "saturating units"
_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}


def unmasked(model: Classifier) -> Classifier:
    """The same values, with a derivative through rounding, thresholds, stopped gradients,
    saturating units, and callbacks that keep their input's shape. Custom derivatives are ignored.

    >>> import advjax
    >>> model, images, _ = advjax.models.toy_problem()
    >>> rounded = advjax.preprocessed(model, jnp.round)
    >>> print(jax.grad(lambda x: unmasked(rounded)(x).sum())(images).min())
    1.0
    """
    return _edited(model, _unmask)


def bypassed(model: Classifier) -> Classifier:
    """The same values, with the identity's derivative up to the last array of the image's shape.

    That steps over any preprocessing, whatever it is made of.
    """
    return _edited(model, _bypass)


def is_preprocessed(model: Classifier, images: Any) -> bool:
    return _last_image(_trace(model, images, jax.random.key(0)).jaxpr) is not None


def masks_in(model: Classifier, images: Any) -> list[str]:
    """What `unmasked` steps over, in plain words."""
    found: list[str] = []
    _unmask(_trace(model, images, jax.random.key(0)), found)
    # Many honest models have such units, so they are blamed only when nothing else is found.
    return list(dict.fromkeys([cause for cause in found if cause != _SATURATION] or found))


def reworks_scores(model: Classifier, shape: tuple[int, ...]) -> bool:
    """Whether it does more than add a bias to its first array with one value for each class."""
    jaxpr = _trace(model, jnp.zeros((1, *shape), jnp.float32), jax.random.key(0)).jaxpr
    later = set(_shaped_like(jaxpr, jaxpr.outvars[0])[1:])
    steps = {step.primitive.name for step in jaxpr.eqns if later.intersection(step.outvars)}
    return not steps <= {"add", "convert_element_type"}


def score_layers(model: Classifier, index: int | None = None) -> Classifier:
    """The model, cut off at one such array; or with all of them side by side, its output last."""
    return _edited(model, _Cut(index))


@dataclasses.dataclass(frozen=True)
class _Cut:
    index: int | None

    def __call__(self, traced: core.ClosedJaxpr) -> core.ClosedJaxpr:
        layers = _shaped_like(traced.jaxpr, output := traced.jaxpr.outvars[0])
        chosen = [*layers, output] if self.index is None else [layers[self.index]]
        run = values_of(traced, chosen)
        return jax.make_jaxpr(lambda x: jnp.hstack(run(x), dtype=jnp.float32))(*traced.in_avals)


def _edited(model: Classifier, edit: Callable[[Any], Any]) -> Classifier:
    return Classifier(network=_Edited(edit), params=model, random=model.random, draws=model.draws)


@dataclasses.dataclass(frozen=True)
class _Edited:
    edit: Callable[[Any], Any]

    def __call__(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> jax.Array:
        # For one image, so that the edit is the same at every batch size.
        edited = core.jaxpr_as_fun(self.edit(_trace(params, inputs[:1], key)))
        return jax.vmap(lambda image: edited(image[None])[0][0])(inputs)

    def activations(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> Activations:
        return params.activations(inputs, key=key)


def _trace(model: Classifier, images: jax.Array, key: jax.Array | None) -> core.ClosedJaxpr:
    return flat_trace(lambda x: model(x, key=key), images)[0]


def _shaped_like(jaxpr: core.Jaxpr, pattern: Any) -> list[Any]:
    """The float arrays of this shape that depend on the input, in order."""
    outputs = [
        equation.outvars[0] for equation, _ in dependents(jaxpr) if len(equation.outvars) == 1
    ]
    return [output for output in outputs if _shape(output) == _shape(pattern) and _is_float(output)]


def _last_image(jaxpr: core.Jaxpr) -> Any:
    return [None, *_shaped_like(jaxpr, jaxpr.invars[0])][-1]


def _bypass(traced: core.ClosedJaxpr) -> core.ClosedJaxpr:
    jaxpr, cut = traced.jaxpr, _last_image(traced.jaxpr)
    if cut is None:
        return traced
    rest = [equation for equation in jaxpr.eqns if cut not in equation.outvars]
    tail = jaxpr.replace(invars=[*jaxpr.invars, cut], eqns=rest)
    stage, network = values_of(traced, [cut]), core.jaxpr_as_fun(traced.replace(jaxpr=tail))

    def call(images: jax.Array) -> jax.Array:
        staged = bpda(lambda x: stage(x)[0])(images).astype(cut.aval.dtype)
        return network(jax.lax.stop_gradient(images), staged)[0]

    return jax.make_jaxpr(call)(*traced.in_avals)


def _unmask(traced: core.ClosedJaxpr, found: list[str] | None = None) -> core.ClosedJaxpr:
    found = [] if found is None else found
    varying = set(traced.jaxpr.invars)
    # For each integer or Boolean array, the floats that it was made from, and its slope in them.
    origins: dict[Any, tuple[Any, int]] = {}
    maxima: set[Any] = set()

    def visit(equation: core.JaxprEqn) -> core.JaxprEqn:
        inputs = [v for v in equation.invars if isinstance(v, core.Var) and v in varying]
        if not inputs or not equation.outvars:
            return equation
        varying.update(equation.outvars)
        name, output = equation.primitive.name, equation.outvars[0]
        if name == "reduce_max" or maxima.issuperset(inputs):
            maxima.add(output)
            if name == "stop_gradient":  # A softmax has one, which hides nothing.
                return equation
        if len(inputs) == 1 and _spreads_to(source := inputs[0], output):
            if source in origins and _is_flag(source) and not _is_flag(output):
                found.append("a threshold")
            if _is_float(source) and not _is_float(output):
                side = 1 if source is equation.invars[0] else -1
                origins[output] = source, side * _COMPARISONS.get(name, 1)
                found.extend(["rounding"] * (name == "convert_element_type"))
            elif source in origins and not _is_float(output):
                origins[output] = origins[source]
            elif source in origins and name in ("convert_element_type", "select_n"):
                return _from_origin(equation, *origins[source])
        return _step_over(equation, found) or descended(equation, lambda e: _step_over(e, found))

    return rewritten(traced, visit)


def _from_origin(equation: core.JaxprEqn, origin: Any, slope: int) -> core.JaxprEqn:
    def call(*operands: jax.Array) -> jax.Array:
        exact = equation.primitive.bind(*operands[:-1], **equation.params)
        rise = operands[2] - operands[1] if equation.primitive.name == "select_n" else 1
        smooth = jnp.broadcast_to(slope * rise * operands[-1], exact.shape)
        return with_derivative_of(exact, smooth.astype(exact.dtype))

    return replaced(equation, call, origin)


def _step_over(equation: core.JaxprEqn, found: list[str]) -> core.JaxprEqn | None:
    name, inputs, outputs = equation.primitive.name, equation.invars, equation.outvars

    def exact(x: jax.Array) -> jax.Array:
        return jax.tree.leaves(equation.primitive.bind(x, **equation.params))[0]

    if name.startswith("custom_") and "call_jaxpr" in equation.params and not is_relu(equation):
        found.append("a custom derivative")
        body = rewritten(equation.params["call_jaxpr"], lambda inner: _step_over(inner, found))
        return replaced(equation, core.jaxpr_as_fun(body))
    if not len(inputs) == len(outputs) == 1 or not all(map(_is_float, (*inputs, *outputs))):
        return None
    if name in _SQUASHING:
        found.append(_SATURATION)
        return replaced(equation, bpda(exact, jnp.arcsinh))
    causes = dict.fromkeys(_ROUNDING, "rounding")
    causes |= {"stop_gradient": "a stopped gradient", "pure_callback": "a callback outside JAX"}
    if name in causes and _shape(inputs[0]) == _shape(outputs[0]):
        found.append(causes[name])
        return replaced(equation, bpda(exact))
    return None


def _is_float(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.floating)


def _spreads_to(source: Any, output: Any) -> bool:
    ours, theirs = _shape(source), _shape(output)
    return len(ours) == len(theirs) and all(a in (1, b) for a, b in zip(ours, theirs, strict=True))


def _is_flag(variable: Any) -> bool:
    return variable.aval.dtype == bool


def _shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape

"""A model's traced program as affine steps and activations. Anything else is refused."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from advjax.certify.activations import Floor, Largest, Sigmoid
from advjax.certify.base import UnsupportedModelError
from advjax.core.classifier import Classifier
from advjax.core.rewriting import LAYERS
from advjax.core.windows import cells_of

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
# Each output is a sum of some of the float operands' entries.
_SUMS = (
    *("add", "add_any", "reduce_sum", "reduce_window_sum", "cumsum", "select_n", "pad"),
    *("reshape", "transpose", "broadcast_in_dim", "squeeze", "concatenate", "rev", "stack"),
    *("slice", "dynamic_slice", "copy", "convert_element_type"),
)
_PRODUCTS = ("mul", "div", *LAYERS)
_SIGMOIDS = {"tanh": Sigmoid(jnp.tanh, 1.0), "logistic": Sigmoid(jax.lax.logistic, 0.25)}
_FULL_PRECISION = {"precision": (jax.lax.Precision.HIGHEST,) * 2}
_NEVER_LARGEST = -1e30  # Pads a pooling window; unlike −∞, it can be multiplied by 0.


class Affine(NamedTuple):
    """Wx + b as a function, and `spread`, which is |W|r. `mixes` if a row has several terms."""

    apply: Callable[..., jax.Array]
    spread: Callable[..., jax.Array]
    mixes: bool = True

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return self.apply(*inputs)


class Node(NamedTuple):
    """An array that depends on the image: its place among the steps."""

    place: int


class Step(NamedTuple):
    operation: Any
    inputs: tuple[int, ...]


class Graph:
    """The model on one image. Step 0 is the image [1, H, W, C], and `output` its logits."""

    def __init__(self, model: Classifier, shape: Sequence[int]) -> None:
        self.steps = [Step(None, ())]
        traced = jax.make_jaxpr(model)(jax.ShapeDtypeStruct((1, *shape), jnp.float32))
        (logits,) = self._read(traced, [Node(0)])
        if not isinstance(logits, Node):
            raise UnsupportedModelError("The model's output does not depend on the image.")
        self.output = logits.place

    def run(self, start: int, value: jax.Array, end: int) -> jax.Array:
        """Step `end`, given step `start`. It raises `KeyError` if that is not enough."""
        values = {start: value}
        for place, (operation, inputs) in enumerate(self.steps[: end + 1]):
            if place > start and all(source in values for source in inputs):
                values[place] = operation(*(values[source] for source in inputs))
        return values[end]

    def _read(self, traced: Any, arguments: list[Any]) -> list[Any]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def look_up(variables: Any) -> list[Any]:
            return [v.val if isinstance(v, core.Literal) else known[v] for v in variables]

        for equation in jaxpr.eqns:
            primitive, operands = equation.primitive, look_up(equation.invars)
            if primitive.name in LAYERS:  # A bound is exact even if the model asks for less.
                equation = equation.replace(params=equation.params | _FULL_PRECISION)
            if primitive.name in _CALLS:
                body = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
                outputs = self._read(body, operands)
            elif any(isinstance(operand, Node) for operand in operands):
                outputs = [self._translate(equation, operands)]
            else:
                outputs = primitive.bind(*operands, **equation.params)
                outputs = outputs if primitive.multiple_results else [outputs]
            known.update(zip(equation.outvars, outputs, strict=True))
        return look_up(jaxpr.outvars)

    def _translate(self, equation: Any, operands: list[Any]) -> Node:
        name, params = equation.primitive.name, equation.params
        exact = functools.partial(equation.primitive.bind, **params)
        varies = [isinstance(operand, Node) for operand in operands]
        types = {str(variable.aval.dtype) for variable in equation.outvars}
        if types - {"float32", "float64"}:
            raise _refusal(f"'{name}' with a result of type {min(types)}")
        # The backward pass transposes a step by its derivative, which must be the step itself.
        if name == "stop_gradient":
            return operands[0]
        if name == "gather":
            fills = params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
            exact = (
                exact if fills else functools.partial(exact, mode=jax.lax.GatherScatterMode.CLIP)
            )
            spread = functools.partial(exact, fill_value=0) if fills else exact
            return self._affine(exact, spread, operands, _zeroed, mixes=False)
        if name in ("scatter", "scatter-add") and varies == [True, False, False]:
            return self._affine(exact, exact, operands, _zeroed, mixes=False)
        if name in _SUMS:
            sums = name.startswith(("add", "reduce", "cumsum")) and all(varies)
            return self._affine(exact, exact, operands, _zeroed, mixes=sums)
        if name in ("sub", "neg"):
            total = jnp.add if name == "sub" else jnp.positive
            return self._affine(exact, total, operands, _zeroed, mixes=sum(varies) > 1)
        if name in _PRODUCTS and sum(varies) == 1 and (name != "div" or varies[0]):
            return self._affine(exact, exact, operands, jnp.abs, mixes=name not in ("mul", "div"))
        if name in _SIGMOIDS:
            return self._add(_SIGMOIDS[name], operands)
        if name == "max":
            return self._larger(operands, equation.outvars[0].aval.shape)
        if name == "min":
            negated = [self._negated(operand) for operand in operands]
            return self._negated(self._larger(negated, equation.outvars[0].aval.shape))
        if name == "reduce_max":
            return self._largest(lambda x, _: _axes_first(x, params["axes"]), operands)
        if name == "reduce_window_max":
            geometry = dict(params)
            if max(*geometry.pop("base_dilation"), *geometry.pop("window_dilation")) == 1:
                shape = equation.outvars[0].aval.shape
                return self._largest(
                    lambda x, pad: jnp.stack(cells_of(x, pad, **geometry)).reshape(-1, *shape),
                    operands,
                )
        raise _refusal(f"'{name}'" + " of values that depend on the image" * (name in _PRODUCTS))

    def _affine(
        self, exact: Any, spread: Any, operands: list[Any], constant: Any, mixes: bool
    ) -> Node:
        """`constant` gives a fixed operand the form in which it acts on a radius."""

        def bound(function: Any, fixed: Any) -> Callable[..., jax.Array]:
            def call(*inputs: jax.Array) -> jax.Array:
                given = iter(inputs)
                return function(
                    *(next(given) if isinstance(x, Node) else fixed(x) for x in operands)
                )

            return call

        operation = Affine(bound(exact, lambda x: x), bound(spread, constant), mixes)
        return self._add(operation, [operand for operand in operands if isinstance(operand, Node)])

    def _larger(self, operands: list[Any], shape: tuple[int, ...]) -> Node:
        nodes = [operand for operand in operands if isinstance(operand, Node)]
        if len(nodes) == 2:
            return self._largest(lambda a, b, _: jnp.stack(jnp.broadcast_arrays(a, b)), nodes)
        (level,) = (operand for operand in operands if not isinstance(operand, Node))
        widen = functools.partial(jnp.broadcast_to, shape=shape)
        return self._add(Floor(level), [self._add(Affine(widen, widen, False), nodes)])

    def _largest(self, stack: Callable[..., jax.Array], nodes: list[Node]) -> Node:
        """`stack(*inputs, padding)` puts the candidates along a new first axis."""
        stacked = Affine(lambda *x: stack(*x, _NEVER_LARGEST), lambda *r: stack(*r, 0.0), False)
        return self._add(Largest(), [self._add(stacked, nodes)])

    def _negated(self, operand: Any) -> Any:
        if not isinstance(operand, Node):
            return jnp.negative(operand)
        return self._add(Affine(jnp.negative, jnp.positive, False), [operand])

    def _add(self, operation: Any, nodes: list[Node]) -> Node:
        self.steps.append(Step(operation, tuple(node.place for node in nodes)))
        return Node(len(self.steps) - 1)


def _zeroed(constant: Any) -> Any:
    """An added constant moves no radius. Indices and masks stay as they are."""
    is_float = jnp.issubdtype(jnp.result_type(constant), jnp.floating)
    return jnp.zeros_like(constant) if is_float else constant


def _axes_first(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    moved = jnp.moveaxis(x, axes, range(len(axes)))
    return moved.reshape(-1, *moved.shape[len(axes) :])


def _refusal(what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The model uses {what}, for which there is no sound bound. Supported are float32 dense "
        "layers, convolutions, pooling, sums, batch norm in inference mode, ReLU, tanh and "
        "sigmoid; certify.Smoothing takes any model."
    )

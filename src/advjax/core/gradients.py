"""Input gradients that stay finite where a model's derivative is singular.

Reverse mode gives 0 · ∞ = NaN for the norm of a zero vector, for the unselected branch of a `where`
and for an overflowing `exp`, and one NaN spreads to every input that it depends on. In the backward
pass of such a model, a zero factor gives zero and an infinite product saturates.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from advjax.core.batching import trace_forward
from advjax.core.classifier import Classifier
from advjax.core.errors import InputError
from advjax.core.model_checks import once_per_structure
from advjax.core.rewriting import dependents, is_relu, replaced, rewritten

_SATURATED = 1e30
_UNBOUNDED = 1e20  # An entry above this comes from a saturated product.
_SINGULAR_PRIMITIVES = {
    *("sqrt", "rsqrt", "cbrt", "pow", "exp", "exp2", "expm1", "log", "log1p", "sinh", "cosh"),
    *("asin", "acos", "acosh", "atanh", "atan2", "erf_inv", "lgamma"),
    *("custom_jvp_call", "custom_vjp_call"),
}
_NO_REVERSE_MODE = {
    "while": "a lax.while_loop, or a fori_loop with a traced trip count",
    "pure_callback": "a callback outside JAX",
    "io_callback": "a callback outside JAX",
}


def compute_jacobian(
    model: Classifier, function: Callable[[jax.Array], tuple[jax.Array, Any]], point: jax.Array
) -> tuple[jax.Array, Any]:
    """`jax.jacrev(function, has_aux=True)(point)`, for a function of `model` at one image.

    An infinite entry gets the magnitude of the largest finite one in its gradient.

    >>> model = Classifier.from_fn(lambda _, x: jnp.sqrt(x[:, 0, 0]))
    >>> point = jnp.array([[[0.0, 0.25]]])
    >>> print(compute_gradient(model, lambda x: model(x[None]).sum(), point))
    [[[1. 1.]]]
    """
    if not _has_singularities(model, point.shape):
        return jax.jacrev(function, has_aux=True)(point)
    values, pull_back, auxiliary = jax.vjp(function, point, has_aux=True)
    backward_pass = core.jaxpr_as_fun(rewritten(jax.make_jaxpr(pull_back)(values), _make_finite))
    basis = jnp.eye(values.size, dtype=values.dtype).reshape(-1, *values.shape)
    rows = jax.vmap(lambda cotangent: _cap_unbounded(*backward_pass(cotangent)))(basis)
    return rows.reshape(*values.shape, *point.shape), auxiliary


def compute_gradient(
    model: Classifier, function: Callable[[jax.Array], jax.Array], point: jax.Array
) -> jax.Array:
    """`compute_jacobian`, for a function with no auxiliary output."""
    return compute_jacobian(model, lambda x: (function(x), None), point)[0]


@once_per_structure
def find_gradient_obstacle(model: Classifier, image_shape: tuple[int, ...]) -> str | None:
    """The operation for which JAX cannot differentiate `model` in reverse mode, if there is one."""
    names = (equation.primitive.name for equation, _ in _trace_dependents(model, image_shape))
    if not (obstacles := [_NO_REVERSE_MODE[name] for name in names if name in _NO_REVERSE_MODE]):
        return None
    gradient = jax.grad(lambda image: model(image, key=jax.random.key(0)).sum())
    try:
        jax.eval_shape(gradient, jax.ShapeDtypeStruct((1, *image_shape), jnp.float32))
    except ValueError:
        return obstacles[0]
    return None  # A custom derivative or a stopped gradient bypasses it.


def check_differentiable(model: Classifier, image_shape: tuple[int, ...], caller: str) -> None:
    if obstacle := find_gradient_obstacle(model, image_shape):
        raise InputError(
            f"{caller} needs gradients, but the model contains {obstacle}, which JAX cannot "
            "differentiate in reverse mode. Give a loop a fixed length with lax.scan, supply a "
            "derivative with advjax.bpda or jax.custom_vjp, or use Square."
        )


@once_per_structure
def _has_singularities(model: Classifier, image_shape: tuple[int, ...]) -> bool:
    """Whether any derivative on the path from the image to the logits can be infinite or NaN."""

    def is_singular(equation: core.JaxprEqn, operands: list[Any]) -> bool:
        if (name := equation.primitive.name) == "div":
            return any(operand is equation.invars[1] for operand in operands)
        if name == "integer_pow":
            return equation.params["y"] < 0
        if name == "abs":
            return jnp.issubdtype(operands[0].aval.dtype, jnp.complexfloating)
        return name in _SINGULAR_PRIMITIVES and not is_relu(equation)

    return any(is_singular(*each) for each in _trace_dependents(model, image_shape))


def _trace_dependents(model: Classifier, image_shape: tuple[int, ...]) -> Iterator[Any]:
    """Each equation that depends on the image, with its operands that do, inside calls too."""

    def walk(jaxpr: core.Jaxpr, inputs: Any) -> Iterator[Any]:
        for equation, operands in dependents(jaxpr, inputs):
            yield equation, operands
            for inner in core.jaxprs_in_params(equation.params):
                yield from walk(inner, inner.invars)

    jaxpr = trace_forward(model, image_shape)
    return walk(jaxpr, jaxpr.invars[-1:])


def _make_finite(equation: core.JaxprEqn) -> core.JaxprEqn | None:
    replacement = {"mul": _multiply, "div": _divide}.get(equation.primitive.name)
    if replacement is None:
        return None
    dtypes = {variable.aval.dtype for variable in (*equation.invars, *equation.outvars)}  # type: ignore[attr-defined]
    is_float = len(dtypes) == 1 and jnp.issubdtype(dtypes.pop(), jnp.floating)
    return replaced(equation, replacement) if is_float else None


def _multiply(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.where((left == 0) | (right == 0), 0, _saturate(left * right))


def _divide(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return jnp.where(numerator == 0, 0, _saturate(numerator / denominator))


def _saturate(values: jax.Array) -> jax.Array:
    limit = min(_SATURATED, float(jnp.finfo(values.dtype).max))
    return jnp.clip(values, -limit, limit)


def _cap_unbounded(gradient: jax.Array) -> jax.Array:
    """Otherwise a few entries would take the whole of a normalised step."""
    magnitudes = jnp.abs(gradient)
    largest = jnp.where(magnitudes <= _UNBOUNDED, magnitudes, 0).max()
    cap = jnp.where(largest > 0, largest, 1)
    return jnp.where(magnitudes > _UNBOUNDED, jnp.sign(gradient) * cap, gradient)

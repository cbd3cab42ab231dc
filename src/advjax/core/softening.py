"""Gradients that see past ReLUs which are off, for any model.

Adversarial training teaches a model to keep units far from their kink, where they pass no gradient
although the ball can switch them on. Here max(x, 0) has the derivative σ(x / (softness · mean|x|)),
with the mean over its layer. The model's values do not change.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from advjax.core.classifier import Classifier
from advjax.core.rewriting import equations, is_relu, replaced, rewritten


def softened(model: Classifier, softness: Any) -> Callable[..., jax.Array]:
    """`model`, with soft derivatives for the ReLUs outside its loops. It takes one image a call."""

    def call(images: jax.Array, key: jax.Array | None = None) -> jax.Array:
        return _softly(lambda x: [model(x, key=key)], images, softness)[0]

    return call


def _softly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` on all but the last argument, which is the softness."""
    traced = jax.make_jaxpr(lambda *arguments: function(*arguments[:-1]))(*arguments)
    softness = traced.jaxpr.invars[-1]

    def rule(equation: core.JaxprEqn) -> core.JaxprEqn:
        if is_relu(equation):
            return replaced(equation, lambda x, *rest: _relu(x, rest[-1]), softness)
        body: Any = equation.params.get("jaxpr")
        if equation.primitive is primitives.jit_p and any(map(is_relu, equations(body.jaxpr))):
            return replaced(equation, functools.partial(_softly, core.jaxpr_as_fun(body)), softness)
        return equation

    return core.jaxpr_as_fun(rewritten(traced, rule))(*arguments)


@jax.custom_jvp
def _relu(x: jax.Array, softness: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0)


@_relu.defjvp
def _relu_jvp(values: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, softness = values
    width = softness * jnp.abs(x).mean(dtype=jnp.float32) + 1e-30
    return jnp.maximum(x, 0), jax.nn.sigmoid(x / width).astype(x.dtype) * tangents[0]

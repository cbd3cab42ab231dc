"""Swaps the operations that XLA runs slowly on a CPU for equal ones that it runs fast.

The swap is made on the traced program, after differentiation, so it works for any model.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from advjax.core import windows
from advjax.core.rewriting import replaced, rewritten


def with_fast_kernels(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with faster convolutions and pooling if it runs on a CPU."""
    if jax.default_backend() != "cpu":
        return function

    def faster(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = core.jaxpr_as_fun(rewritten(traced, _faster))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return faster


def _convolution_rule(*, dimension_numbers: Any, **settings: Any) -> Callable[..., jax.Array]:
    """Inside a loop, XLA finds its fast kernels only for the channels-last layout."""
    inputs, kernel, outputs = dimension_numbers
    rank = len(inputs)
    channels_last = (0, rank - 1, *range(1, rank - 1))
    layout = jax.lax.ConvDimensionNumbers(
        channels_last, (rank - 1, rank - 2, *range(rank - 2)), channels_last
    )
    geometry = [settings[name] for name in ("window_strides", "padding", "lhs_dilation")]

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        x = x.transpose(inputs[0], *inputs[2:], inputs[1])
        w = w.transpose(*kernel[2:], kernel[1], kernel[0])
        # Without the barrier, XLA folds the transposes back in.
        x, w = jax.lax.optimization_barrier((x, w))
        if _is_depthwise(x, w, **settings):
            y = windows.depthwise(x, w, *geometry)
        else:
            y = jax.lax.conv_general_dilated(x, w, dimension_numbers=layout, **settings)
        return y.transpose(np.argsort([outputs[0], *outputs[2:], outputs[1]]))

    return convolve


def _is_depthwise(x: jax.Array, w: jax.Array, **settings: Any) -> bool:
    return (
        1 < settings["feature_group_count"] == x.shape[-1] == w.shape[-1]
        and math.prod(w.shape[:-2]) <= windows.MAX_WINDOW
        and max(settings["rhs_dilation"]) == 1
        and x.dtype == jnp.float32
    )


# A rule takes an equation's parameters, and returns a replacement for it or None.
_RULES: dict[core.Primitive, Callable[..., Callable[..., jax.Array] | None]] = {
    primitives.conv_general_dilated_p: _convolution_rule,
    primitives.reduce_window_max_p: functools.partial(windows.reduce_rule, jnp.maximum),
    primitives.reduce_window_sum_p: functools.partial(windows.reduce_rule, jnp.add),
    primitives.select_and_scatter_add_p: windows.max_gradient_rule,
}


def _faster(equation: core.JaxprEqn) -> core.JaxprEqn | None:
    if equation.primitive not in _RULES:
        return None
    operand: Any = equation.invars[0].aval
    if not jnp.issubdtype(operand.dtype, jnp.floating):
        return None
    replacement = _RULES[equation.primitive](**equation.params)
    return replacement and replaced(equation, replacement)

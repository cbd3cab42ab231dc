"""Reads and edits traced programs, so that a change applies to any model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

Rule = Callable[[core.JaxprEqn], core.JaxprEqn | None]
LAYERS = ("dot_general", "conv_general_dilated")  # Dense layers and convolutions.


def flat_trace(function: Callable[..., Any], *arguments: Any) -> tuple[core.ClosedJaxpr, Any]:
    """The program with its calls inlined, and the shapes of its outputs."""
    with jax.disable_jit():
        return jax.make_jaxpr(function, return_shape=True)(*arguments)


def values_of(traced: core.ClosedJaxpr, variables: Sequence[Any]) -> Callable[..., list[Any]]:
    """The program as a function that returns these of its variables."""
    return core.jaxpr_as_fun(traced.replace(jaxpr=traced.jaxpr.replace(outvars=variables)))


def dependents(
    jaxpr: core.Jaxpr, inputs: Sequence[Any] | None = None
) -> Iterator[tuple[core.JaxprEqn, list[Any]]]:
    """Each outer equation that depends on `inputs`, by default all, with its operands that do."""
    varying = set(jaxpr.invars if inputs is None else inputs)
    for equation in jaxpr.eqns:
        if operands := [v for v in equation.invars if isinstance(v, core.Var) and v in varying]:
            varying.update(equation.outvars)
            yield equation, operands


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation, with those inside calls and loops."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def is_relu(equation: core.JaxprEqn) -> bool:
    """Whether it is max(x, 0), bare or with a derivative of its own."""
    steps = [equation]
    if equation.primitive is primitives.custom_jvp_call_p:
        inside = equations(equation.params["call_jaxpr"].jaxpr)
        steps = [step for step in inside if step.primitive is not primitives.jit_p]
    if len(steps) != 1 or steps[0].primitive is not primitives.max_p:
        return False
    floor: Any = steps[0].invars[1]
    is_float = jnp.issubdtype(floor.aval.dtype, jnp.floating)
    return isinstance(floor, core.Literal) and is_float and floor.val == 0


def rewritten(node: Any, rule: Rule) -> Any:
    """A jaxpr with each equation as `rule` gives it; where that is None, it looks inside."""
    if isinstance(node, core.Jaxpr):
        return node.replace(eqns=[rule(each) or descended(each, rule) for each in node.eqns])
    if isinstance(node, core.ClosedJaxpr):
        return node.replace(jaxpr=rewritten(node.jaxpr, rule))
    if type(node) is tuple:
        return tuple(rewritten(item, rule) for item in node)
    return node


def descended(equation: core.JaxprEqn, rule: Rule) -> core.JaxprEqn:
    """The equation, with any jaxprs inside it rewritten."""
    params = {name: rewritten(value, rule) for name, value in equation.params.items()}
    return equation.replace(params=params)


def replaced(equation: core.JaxprEqn, function: Callable[..., Any], *extra: Any) -> core.JaxprEqn:
    """An equation that calls `function` on this one's operands, and on any `extra` variables."""
    operands = [*equation.invars, *extra]
    with jax.disable_jit(False):
        (call,) = jax.make_jaxpr(jax.jit(function))(*(operand.aval for operand in operands)).eqns
    return call.replace(invars=operands, outvars=equation.outvars)

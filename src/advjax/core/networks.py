"""Flax modules and plain functions behind one hashable interface: a Classifier's static half."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import errors, linen, nnx, traverse_util

from advjax.core.errors import InputError
from advjax.core.revisions import RevisedNetwork

Activations = dict[str, jax.Array]
Options = tuple[tuple[str, Any], ...]

_BATCH_NORM = "The model updates its batch statistics, so batch norm is in training mode. "
_RANDOM = (
    "The model draws random numbers, so dropout is in training mode or it is random by design. "
    "{}, or declare a random model with random=True."
)


class Network(Protocol):
    def __call__(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> jax.Array: ...

    def activations(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> Activations: ...


@dataclasses.dataclass(frozen=True)
class FunctionNetwork(RevisedNetwork):
    apply: Callable[..., jax.Array]
    taps: Callable[..., Activations] | None = None

    def __call__(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.apply(params, inputs) if key is None else self.apply(params, inputs, key)

    def activations(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> Activations:
        if self.taps is None:
            return {}
        return self.taps(params, inputs) if key is None else self.taps(params, inputs, key)


@dataclasses.dataclass(frozen=True)
class NNXNetwork(RevisedNetwork):
    graphdef: nnx.GraphDef
    options: Options

    def module(self, params: Any, key: jax.Array | None = None) -> Any:
        module = nnx.merge(self.graphdef, params, copy=True)
        if key is not None:
            reseed(module, key)
        return module

    def __call__(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> jax.Array:
        module = self.module(params, key)
        watched = _variables(
            module, (nnx.BatchStat, nnx.RngCount) if key is None else nnx.BatchStat
        )
        before = [variable.get_value() for variable in watched]
        outputs = module(inputs, **dict(self.options))
        changed = [v for v, old in zip(watched, before, strict=True) if v.get_value() is not old]
        cure = "Call module.eval() before Classifier.from_flax"
        if any(isinstance(variable, nnx.BatchStat) for variable in changed):
            raise InputError(f"{_BATCH_NORM}{cure}.")
        if changed:
            raise InputError(_RANDOM.format(cure))
        return outputs

    def activations(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> Activations:
        module = self.module(params, key)
        capture = nnx.capture(module, nnx.Intermediate, method_outputs=nnx.Intermediate)
        _, captured = capture(inputs, **dict(self.options))
        return _by_name(nnx.to_pure_dict(captured))


@dataclasses.dataclass(frozen=True)
class LinenNetwork(RevisedNetwork):
    module: linen.Module
    options: Options

    def _apply(self, params: Any, inputs: jax.Array, key: jax.Array | None, **extra: Any) -> Any:
        cure = "Pass its inference option to Classifier.from_flax, such as train=False"
        try:
            return self.module.apply(params, inputs, rngs=key, **dict(self.options), **extra)
        except errors.ModifyScopeVariableError:
            raise InputError(f"{_BATCH_NORM}{cure}.") from None
        except errors.ScopeCollectionNotFound as error:
            raise InputError(f"Give all of module.init's variables, not a part. {error}") from None
        except errors.InvalidRngError:
            raise InputError(_RANDOM.format(cure)) from None

    def __call__(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> jax.Array:
        return self._apply(params, inputs, key)

    def activations(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> Activations:
        _, state = self._apply(params, inputs, key, capture_intermediates=True)
        return _by_name(state["intermediates"])


def split_flax(module: Any, variables: Any, options: Mapping[str, Any]) -> tuple[Network, Any]:
    """A module's structure and a snapshot of its arrays."""
    frozen_options = tuple(sorted(options.items()))
    if isinstance(module, nnx.Module):
        if variables is not None:
            raise InputError("An NNX module holds its own weights; leave out variables=.")
        graphdef, state = nnx.split(module)
        params = jax.tree.map(jnp.asarray, nnx.to_pure_dict(state))
        return NNXNetwork(graphdef, frozen_options), params
    if isinstance(module, linen.Module):
        if variables is None:
            raise InputError("A linen module needs variables=, as returned by module.init.")
        return LinenNetwork(module, frozen_options), jax.tree.map(jnp.asarray, variables)
    raise InputError(
        f"Expected a Flax module, not {type(module).__name__}; "
        "wrap a plain function with Classifier.from_fn."
    )


def reseed(module: nnx.Module, key: jax.Array) -> None:
    """Gives each of the module's random streams a key of its own."""
    for i, stream in enumerate(_variables(module, nnx.RngKey)):
        stream.set_value(jax.random.split(jax.random.fold_in(key, i), stream.shape))


def fold(key: Any, number: int) -> Any:
    """A key for one part of a model, if the whole has one."""
    return None if key is None else jax.random.fold_in(key, number)


def _variables(module: nnx.Module, kind: Any) -> list[Any]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, kind)]


def _by_name(captured: Mapping[Any, Any]) -> Activations:
    """Names outputs by module path; the second call of a module `a.b` is `a.b:1`."""
    named = {}
    for path, calls in traverse_util.flatten_dict(captured).items():
        name = ".".join(str(part) for part in path if part != "__call__")
        for i, output in enumerate(calls if isinstance(calls, tuple) else [calls]):
            if (
                name
                and isinstance(output, jax.Array)
                and jnp.issubdtype(output.dtype, jnp.floating)
            ):
                named[f"{name}:{i}" if i else name] = output
    return named

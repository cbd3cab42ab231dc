"""Keeps a wrapped function from reusing code that was compiled before its closure changed.

`jax.jit` takes equal functions and modules for the same program, whatever closures, globals and
attributes they read. So a network also holds a revision, which records the jaxprs that it traced
to. A new wrapper of an equal network shares that revision only if it still traces to them.
"""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from advjax.core.files import fingerprint_program
from advjax.core.rewriting import equations, is_relu

_CACHE_SIZE = 128


class Revision:
    """Compared by identity. It holds a signature and a digest for each method of a network."""

    def __init__(self, is_shared: bool = True) -> None:
        self._is_shared = is_shared
        self._traces: dict[str, tuple[Any, str]] = {}

    def __repr__(self) -> str:
        return "Revision()"  # The repr of a network is part of cache keys on disk.

    def record_trace(self, network: Any, method_name: str, *arguments: Any) -> None:
        """Stores the digest of the first traced call of this method."""
        if self._is_shared and method_name not in self._traces:
            signature = jax.tree.map(_describe_leaf, arguments[1:])
            digest = _fingerprint_method(getattr(network, method_name), arguments[0], *signature)
            self._traces[method_name] = signature, digest

    def is_current(self, network: Any, params: Any) -> bool:
        """Whether each recorded method of `network` still traces to the same jaxpr."""
        return all(
            _fingerprint_method(getattr(network, method_name), params, *signature) == digest
            for method_name, (signature, digest) in list(self._traces.items())
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RevisedNetwork:
    """The base of the networks that call the user's code."""

    revision: Revision | None = None


def revise[Model](model: Model) -> Model:
    """The classifier with the latest revision of its equals, or a new one if that is stale."""
    classifier: Any = model
    if not isinstance(network := classifier.network, RevisedNetwork):
        return model

    def set_revision(revision: Revision | None) -> Model:
        return classifier.replace(network=dataclasses.replace(network, revision=revision))

    if isinstance(jnp.zeros(()), jax.core.Tracer):
        # Under jit the function may update the caller's state, which a second trace would corrupt.
        return set_revision(Revision(is_shared=False))
    leaves, structure = jax.tree.flatten(set_revision(None))
    latest = _get_latest_revision(structure, *map(_describe_leaf, leaves))
    if not latest[0].is_current(network, classifier.params):
        latest[0] = Revision()
    return set_revision(latest[0])


def _describe_leaf(leaf: Any) -> jax.ShapeDtypeStruct:
    abstract = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(abstract.shape, abstract.dtype)


@functools.lru_cache(_CACHE_SIZE)
def _get_latest_revision(*key: Hashable) -> list[Revision]:
    return [Revision()]


def _fingerprint_method(method: Callable[..., Any], params: Any, *signature: Any) -> str:
    """A digest of the method's jaxprs; if they hide any of its code, one that equals no other."""

    # A new function object, since JAX caches the traces of a known one.
    def run_forward(params: Any, inputs: jax.Array, key: Any) -> Any:
        return method(params, inputs, key)

    def run_backward(params: Any, inputs: jax.Array, key: Any) -> Any:
        outputs, pull_back = jax.vjp(lambda x: method(params, x, key), inputs)
        return pull_back(outputs)

    arguments = jax.tree.map(_describe_leaf, params), *signature
    # The user's code may raise anything if it has side effects or closes over tracers.
    with contextlib.suppress(Exception), jax.default_matmul_precision("highest"):
        programs = [jax.make_jaxpr(run_forward)(*arguments)]
        names = {each.primitive.name for each in equations(programs[0].jaxpr) if not is_relu(each)}
        if any(name.startswith("custom_") for name in names):
            programs.append(jax.make_jaxpr(run_backward)(*arguments))
        if not any(name.endswith("_callback") for name in names):
            return "".join(map(fingerprint_program, programs))
    return uuid.uuid4().hex

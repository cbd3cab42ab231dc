"""Your own model, named by its import path, as a command line must name it."""

import inspect
import os
import pkgutil
import types
from collections.abc import Mapping
from typing import Any

from flax import linen, nnx

from advjax.core.classifier import Classifier
from advjax.core.errors import InputError, check_choice
from advjax.models.checkpoints import load_checkpoint
from advjax.models.torch import load_torch


def load_own(
    module: str,
    path: str | os.PathLike[str],
    *,
    arguments: dict[str, Any] | None = None,
    options: dict[str, Any] | None = None,
    mean: Any = None,
    std: Any = None,
    outputs: str = "logits",
    random: bool = False,
    layout: str = "flax",
    within: str | None = None,
    flattened: dict[str, int] | None = None,
    rename: dict[str, str] | None = None,
) -> Classifier:
    """Imports and builds a Flax module, and fills it from a checkpoint.

    Args:
        module: a class or a function that returns a module, as "pkg.mod.Net" or "pkg.mod:Net".
        arguments: to build it with. `rngs` is added if it takes one.
        options: for every call of the module, such as {"train": False}.
        layout: "flax" for `load_checkpoint`, which takes `within`; or "torch" for `load_torch`,
            which takes `flattened` and `rename`.
    """
    check_choice("layout", layout, ("flax", "torch"))
    unused = [within] if layout == "torch" else [flattened, rename]
    if any(option is not None for option in unused):
        raise InputError('within goes with layout="flax"; flattened and rename with "torch".')
    settings = {"mean": mean, "std": std, "outputs": outputs, "random": random}
    settings |= _keywords("options", options)
    built = _built(module, _keywords("arguments", arguments))
    if layout == "flax":
        return load_checkpoint(built, path, within=within, **settings)
    return load_torch(built, path, rename=rename, flattened=flattened, **settings)


def load_callable(
    function: str,
    classes: int | None = None,
    *,
    channels_first: bool = False,
    outputs: str = "logits",
    mean: Any = None,
    std: Any = None,
    batch_size: int | None = None,
    random: bool = False,
) -> Classifier:
    """`Classifier.from_callable`, on the function with an import path such as "pkg.mod:predict"."""
    return Classifier.from_callable(
        _imported(function),
        classes,
        channels_first=channels_first,
        outputs=outputs,
        mean=mean,
        std=std,
        batch_size=batch_size,
        random=random,
    )


def _imported(name: str) -> Any:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot import {name!r} ({error}). Write it as package.module:name, and install the "
            "package or put its folder on PYTHONPATH."
        ) from error
    if not callable(found):
        raise InputError(f"{name} is a {type(found).__name__}; name a class or a function.")
    return found


def _built(name: str, arguments: dict[str, Any]) -> Any:
    build = _imported(name)
    if isinstance(build, nnx.Module | linen.Module) and not arguments:
        return build
    # The signature of an NNX class is that of its metaclass, which takes anything.
    signature = inspect.signature(
        types.MethodType(build.__init__, build) if isinstance(build, type) else build  # type: ignore[misc]
    )
    if "rngs" in signature.parameters:
        arguments = {"rngs": nnx.Rngs(0)} | arguments
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"The arguments do not suit {name}: {error}. Correct them.") from None
    module = build(**arguments)
    if not isinstance(module, nnx.Module | linen.Module):
        raise InputError(
            f"{name} gave a {type(module).__name__}, not a Flax module. "
            "For a model outside JAX, use load_callable."
        )
    return module


def _keywords(name: str, given: Any) -> dict[str, Any]:
    """With tuples for lists, since a compiled model's settings must be hashable."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    if not isinstance(given, Mapping | None):
        raise InputError(f"{name} is {given!r}; give a dict of keywords.")
    return {key: frozen(value) for key, value in (given or {}).items()}

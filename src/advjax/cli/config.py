"""Hydra's groups, made from the library's signatures so that each default is written once."""

import functools
import inspect
import pkgutil
import re
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from advjax import training
from advjax.cli.choices import CHOICES, NETWORKS
from advjax.core.errors import InputError
from advjax.evaluation.detection import Protocol

# Arguments that the command supplies itself, or that take more than plain values.
_SUPPLIED = {"self", "split", "image_shape", "rngs", "like", "own", "sensitivity"}
_LIBRARY_ONLY = {"starts", "transforms", "network", "teacher", "class_parts", "predictor"}
_TEXTS = {"path", "train_path", "labels_path", "train_labels_path", "root", "data_dir", "cache_dir"}
_TEXTS |= {"name", "revision"}
SEE_OPTIONS = "`advjax --cfg job`, with the same group choices, lists the options."
_TRAINING = ("epochs", "batch_size", "learning_rate", "validation", "mean", "std")


def register() -> None:
    store = ConfigStore.instance()
    for group, nodes in GROUPS.items():
        for name, node in nodes.items():
            store.store(name, node, group, replace=True)
    defaults = _defaults(training.fit)
    options = {name: defaults[name] for name in _TRAINING} | {"crop": 0, "flip": False}
    store.store("training", {"training": options}, replace=True)
    # By default, only the leaderboard pays for the attacker with a copy.
    store.store("protocol", {"protocol": _defaults(Protocol) | {"limited": None}}, replace=True)


def partial(node: dict[str, Any]) -> functools.partial[Any]:
    """A group's choice with its options filled in."""
    options = dict(node)
    target = _resolve(options.pop("_target_", None))
    parameters = _signature(target).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if (unknown := options.keys() - parameters.keys()) and not takes_any:
        raise InputError(f"{target.__name__} has no option {unknown.pop()}. {SEE_OPTIONS}")
    return functools.partial(target, **options)


def norm_of(node: dict[str, Any], otherwise: str) -> Any:
    """The norm of an attack or a defence, which is either an option or fixed by its class."""
    return node.get("norm", getattr(partial(node).func, "norm", otherwise))


def names_own_code(node: dict[str, Any]) -> bool:
    own = (GROUPS["model"][name]["_target_"] for name in ("own", "callable"))
    return not str(node.get("_target_")).startswith("advjax.") or node["_target_"] in own


def with_defaults(node: dict[str, Any]) -> dict[str, Any]:
    """The user's config may leave out the norm and the radius, which the command reads."""
    parameters = _signature(target := partial(node).func).parameters
    read = (name for name in ("norm", "eps") if name in parameters and name not in node)
    node = node | {name: _default(parameters[name]) for name in read}
    for name in _parameters(target).keys() - node.keys():
        if _default(parameters[name]) is MISSING:
            raise InputError(f"{target.__name__} needs {name}; add it to its config file.")
    return node


def parsed(value: Any, name: str = "") -> Any:
    """A config with each "8/255" as a number, and each path as text."""
    if isinstance(value, dict):
        return {key: parsed(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [parsed(item) for item in value]
    if name in _TEXTS and isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, str):
        fraction = re.fullmatch(r"(\d*\.?\d+)\s*/\s*(\d+\.?\d*)", value)
        if fraction and float(fraction[2]):
            return float(fraction[1]) / float(fraction[2])
    return value


def _resolve(name: Any) -> Any:
    if not isinstance(name, str):
        raise InputError("A config file of your own needs _target_, the import path of its class.")
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{name} cannot be imported ({error}). Its module must be installed, or lie in the "
            "current folder or the config folder."
        ) from error


def _with_options(group: str, name: str) -> dict[str, Any]:
    if "_target_" not in (node := CHOICES[group][name]):
        return node
    options = _defaults(_resolve(node["_target_"]))
    if group == "certificate":
        del options["eps"]  # The verdict sets it.
    if group == "data":
        options["split"] = None  # The loader's evaluation split.
    if group == "model" and name in NETWORKS:
        del options["classes"]  # The data sets it.
    return {"_target_": node["_target_"]} | options | node


def _defaults(target: Any) -> dict[str, Any]:
    return {name: _default(each) for name, each in _parameters(target).items()}


def _default(parameter: inspect.Parameter) -> Any:
    # With no radius, the command takes the usual one for the data.
    unset = None if parameter.name == "eps" else MISSING
    return unset if parameter.default is parameter.empty else parameter.default


def _signature(target: Any) -> inspect.Signature:
    return inspect.signature(target.__init__ if inspect.isclass(target) else target)


def _parameters(target: Any) -> dict[str, inspect.Parameter]:
    return {
        name: each
        for name, each in _signature(target).parameters.items()
        if name not in _SUPPLIED | _LIBRARY_ONLY
        and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


GROUPS = {
    group: {name: _with_options(group, name) for name in names} for group, names in CHOICES.items()
}

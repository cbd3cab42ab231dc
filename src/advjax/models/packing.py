"""Frozen objects and built-in networks as JSON and arrays."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

from advjax.core.classifier import Classifier
from advjax.core.defense import Defense, peeled
from advjax.core.errors import InputError
from advjax.core.files import is_key, to_stored
from advjax.core.frozen import Frozen
from advjax.core.networks import NNXNetwork
from advjax.models.layers import abstract, for_inference
from advjax.models.networks import MLP, LeNet, ResNet
from advjax.models.preactivated import PreActResNet, WideResNet

ARCHITECTURES: dict[str, Any] = {
    "mlp": MLP,
    "lenet": LeNet,
    "resnet": ResNet,
    "wide_resnet": WideResNet,
    "preact_resnet": PreActResNet,
}
MAX_DEFENSE_COUNT = 100


def pack(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The node as JSON. Its arrays are added to `arrays`."""
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        arrays[name := f"#{len(arrays)}"] = to_stored(node)
        return {"key" if is_key(node) else "array": name}
    if isinstance(node, Classifier):
        inner, defenses = peeled_whole(node)
        if not (architecture := describe(inner)):
            raise InputError("A second model inside a detector is saved only if it is built in.")
        fields = pack({k: v for k, v in vars(inner).items() if k != "network"}, arrays)
        return {"architecture": architecture, "fields": fields, "defenses": pack(defenses, arrays)}
    if isinstance(node, Frozen):
        names = [field.name for field in dataclasses.fields(node)]  # type: ignore[arg-type]
        fields = {name: pack(getattr(node, name), arrays) for name in names}
        return {"class": get_class_name(type(node)), "fields": fields}
    if type(node) in (tuple, list):
        return {type(node).__name__: [pack(item, arrays) for item in node]}
    if isinstance(node, dict):
        return {"dict": [[name, pack(item, arrays)] for name, item in node.items()]}
    raise InputError(f"A {type(node).__name__} cannot be saved, since a file holds no code.")


def peeled_whole(model: Classifier) -> tuple[Classifier, list[Defense]]:
    """`peeled`, if that loses nothing."""
    inner, defenses = peeled(model)
    for _ in defenses:
        if model.mean is not None or model.std is not None or model.outputs != "logits":
            raise InputError(
                "mean, std and outputs are saved only from the model inside a defence."
            )
        model = model.params[0]
    return inner, defenses


def check_defense_count(count: int) -> None:
    if count > MAX_DEFENSE_COUNT:
        raise InputError(f"A model file holds at most {MAX_DEFENSE_COUNT} defences, not {count}.")


def flatten_params(params: Any) -> dict[str, Any]:
    """The leaves by their dotted paths."""
    return {format_key_path(at): leaf for at, leaf in jax.tree.leaves_with_path(params)}


def format_key_path(key_path: Any) -> str:
    return jax.tree_util.keystr(key_path, simple=True, separator=".")


def describe(model: Classifier) -> dict[str, Any] | None:
    """The built-in architecture, if rebuilding it gives exactly this network."""
    if not isinstance(model.network, NNXNetwork) or model.network.options:
        return None
    module = model.network.module(model.params)
    for name, architecture in ARCHITECTURES.items():
        if type(module) is architecture:
            description = {"name": name, **dict(module.arguments)}
            if rebuild(description, model.random)[0].graphdef == _with_default_streams(module):
                return description
    return None


def rebuild(description: dict[str, Any], random: bool) -> tuple[NNXNetwork, Any]:
    """A built-in network, and the shapes of its weights."""
    arguments = dict(description)
    architecture = ARCHITECTURES[arguments.pop("name")]
    graphdef, state = nnx.split(for_inference(abstract(architecture, **arguments), random))
    return NNXNetwork(graphdef, ()), nnx.to_pure_dict(state)


def _with_default_streams(module: nnx.Module) -> nnx.GraphDef:
    """Its structure, whether it was built with `Rngs(0)` or `Rngs(params=0, dropout=1)`."""
    for _, layer in list(nnx.iter_modules(module)):
        if isinstance(layer, nnx.Dropout) and layer.rngs is not None:
            layer.rngs = nnx.RngStream(layer.rngs.key[...], tag="default")
    return nnx.graphdef(module)


def get_class_name(kind: type) -> str:
    """Our own classes go by their folder, so that they can move to another file."""
    package, *folders = kind.__module__.split(".")
    return f"{folders[0] if package == 'advjax' else kind.__module__}:{kind.__qualname__}"

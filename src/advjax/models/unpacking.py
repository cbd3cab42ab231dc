"""The inverse of `packing`. It builds only our classes, and those that are already imported."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.classifier import Classifier
from advjax.core.defense import Defense
from advjax.core.errors import InputError
from advjax.core.files import is_key
from advjax.core.frozen import Frozen
from advjax.core.networks import Network
from advjax.core.revisions import revise
from advjax.models.layers import MAX_BLOCKS
from advjax.models.packing import check_defense_count, flatten_params, get_class_name, rebuild
from advjax.models.weights import check_shapes

# The only packages that a file can cause to be imported.
_OWN_PACKAGES = ("attacks", "certify", "core", "defenses", "detectors", "engine", "training")


class Unpacker:
    """Unpacks the objects of one file. The header is untrusted, and any error means damage."""

    def __init__(self, arrays: dict[str, np.ndarray], path: Any) -> None:
        self._unused_arrays, self._path = dict(arrays), path
        self._find_class = functools.cache(_find_class)
        self._defense_count = 0

    def unpack(self, packed: Any) -> Any:
        match packed:
            case None | bool() | int() | float() | str():
                return packed
            # Each array is used once, so that a short header cannot make many copies of it.
            case {"array": name}:
                return jnp.asarray(self._unused_arrays.pop(name))
            case {"key": name}:
                return jax.random.wrap_key_data(jnp.asarray(self._unused_arrays.pop(name)))
            case {"architecture": architecture, "fields": fields, "defenses": defenses}:
                fields = self.unpack(fields)
                weights = flatten_params(fields["params"])
                network, _ = self.rebuild_network(architecture, fields["random"], weights)
                return self.build_classifier(network, fields, defenses)
            case {"class": str(name), "fields": dict(fields)}:
                return self._build_object(self._find_class(name), fields)
            case {"tuple": list(items)}:
                return tuple(self.unpack(item) for item in items)
            case {"list": list(items)}:
                return [self.unpack(item) for item in items]
            case {"dict": list(items)}:
                return {name: self.unpack(item) for name, item in items}
        raise ValueError(f"{packed!r:.100} is not a packed value")

    def rebuild_network(
        self, description: dict[str, Any], random: bool, weights: dict[str, Any]
    ) -> tuple[Network, Any]:
        """`rebuild`, if the flattened `weights` fit. Their number bounds the work."""
        if any(isinstance(v, list) and len(v) > MAX_BLOCKS for v in description.values()):
            raise ValueError(f"an argument of the architecture has over {MAX_BLOCKS} entries")
        if (layer_count := _count_layers(description)) > len(weights):
            raise InputError(
                f"{self._path} does not fit the network: its header claims {layer_count} layers, "
                f"but it has {len(weights)} arrays for them. Save it again."
            )
        network, template = rebuild(description, random)
        check_params(self._path, weights, template)
        return network, template

    def build_classifier(
        self, network: Network, fields: dict[str, Any], packed_defenses: Any
    ) -> Classifier:
        _check_classifier_fields(fields)
        model = revise(Classifier(network=network, **fields))
        defenses = self.unpack(packed_defenses)
        # Nested classifiers share the limit, since each defence deepens every later recursion.
        self._defense_count += len(defenses)
        check_defense_count(self._defense_count)
        for defense in defenses:
            if not isinstance(defense, Defense):
                raise TypeError(f"a {type(defense).__name__} is not a defence")
            model = defense.around(model)
        return model

    def check_all_arrays_used(self) -> None:
        """An unused array means that the header lost a defence, or part of one."""
        if self._unused_arrays:
            raise ValueError(f"nothing refers to the array {min(self._unused_arrays)}")

    def _build_object(self, cls: Any, packed_fields: dict[str, Any]) -> Any:
        if issubclass(cls, Classifier):
            raise TypeError("a classifier has no architecture")
        fields = {name: self.unpack(item) for name, item in packed_fields.items()}
        for field in dataclasses.fields(cls):
            value, expected_type = fields.get(field.name), field.type
            is_frozen = isinstance(expected_type, type) and issubclass(expected_type, Frozen)
            is_ours = cls.__module__.startswith("advjax.")
            if is_ours and is_frozen and not isinstance(value, expected_type | None):  # type: ignore[operator]
                raise TypeError(f"{cls.__name__}.{field.name} is a {type(value).__name__}")
        return cls(**fields)


def check_params(path: Any, weights: dict[str, Any], template: Any) -> None:
    """Checks that the flattened `weights` have the names and shapes of `template`'s leaves."""

    def get_stored_form(leaf: Any) -> Any:
        return jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf

    leaves = flatten_params(template)
    expected_shapes = {name: np.shape(get_stored_form(leaf)) for name, leaf in leaves.items()}
    check_shapes(path, {name: get_stored_form(w) for name, w in weights.items()}, expected_shapes)


def _count_layers(description: dict[str, Any]) -> int:
    """A lower bound on the layers with weights, for the architectures of variable depth."""
    match description:
        case {"name": "mlp", "hidden": list(hidden)}:
            return len(hidden) + 1
        case {"name": "resnet"}:
            stage_count = len(description["widths"]) - 1 if "widths" in description else 1
            return 2 * int(description.get("blocks", 1)) * stage_count
        case {"name": "wide_resnet", "depth": int(depth)}:
            return depth - 4
        case {"name": "preact_resnet", "blocks": list(blocks)}:
            return 2 * sum(blocks)
    return 0


def _check_classifier_fields(fields: dict[str, Any]) -> None:
    if fields["random"] not in (True, False):
        raise TypeError(f"random is {fields['random']!r:.100}")
    for name in ("mean", "std"):
        if fields[name] is None:
            continue
        values = np.asarray(fields[name], np.float32)
        is_valid = np.isfinite(values) & ((values != 0) | (name == "mean"))
        if not (values.ndim and values.size and is_valid.all()):
            raise ValueError(f"{name} is {values}")


def _find_class(name: str) -> type:
    if (package_name := name.partition(":")[0]) in _OWN_PACKAGES:
        package = importlib.import_module(f"advjax.{package_name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    known = {get_class_name(kind): kind for kind in _subclasses(Frozen)}
    if name not in known:
        raise InputError(f"The file holds a {name}; import its class, or upgrade advjax.")
    return known[name]


def _subclasses(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)

"""Classifiers on disk: a safetensors file whose header holds the rest as JSON."""

import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from advjax.core.classifier import Classifier, check_classifier
from advjax.core.defense import peeled
from advjax.core.errors import InputError
from advjax.core.files import from_stored, to_stored, write_atomically
from advjax.core.foreign import is_foreign
from advjax.models.header import parse_header
from advjax.models.packing import (
    check_defense_count,
    describe,
    flatten_params,
    format_key_path,
    pack,
    peeled_whole,
)
from advjax.models.unpacking import Unpacker, check_params
from advjax.models.weights import read_safetensors

FORMAT_VERSION = 2  # Version 1 had no defences.


def save(model: Classifier, path: str | os.PathLike[str]) -> None:
    """Writes the weights, the preprocessing, the defences and any built-in architecture."""
    check_classifier(model)
    if is_foreign(model):
        raise InputError("A callable's weights are out of reach; save them with its own library.")
    draws, (model, defenses) = model.draws, peeled_whole(model)
    check_defense_count(len(defenses))
    arrays = {name: to_stored(leaf) for name, leaf in flatten_params(model.params).items()}
    if len(arrays) != len(jax.tree.leaves(model.params)) or any(map(_is_reserved, arrays)):
        raise InputError(
            "The dotted paths of params must be distinct, must not start with # and must not be "
            "__metadata__; rename the keys of params."
        )
    header = {
        "version": FORMAT_VERSION,
        "architecture": describe(model),
        "mean": None if model.mean is None else np.asarray(model.mean).tolist(),
        "std": None if model.std is None else np.asarray(model.std).tolist(),
        "outputs": model.outputs,
        "random": model.random,
        "draws": draws,
        "defenses": [pack(defense, arrays) for defense in defenses],
    }
    parse_header(text := json.dumps(header), path)  # What `load` would refuse is not written.
    write_atomically(path, safetensors.numpy.save(arrays, {"advjax": text}))


def load(path: str | os.PathLike[str], like: Classifier | None = None) -> Classifier:
    """Reads what `save` wrote. No code is stored, so a network of your own needs `like`.

    Args:
        like: any classifier with the same network. Only that network is taken from it.
    """
    if like is not None:
        check_classifier(like)
    arrays, metadata = read_safetensors(path)
    if "advjax" not in metadata:
        raise InputError(f"{path} was not saved by advjax; import PyTorch weights with load_torch.")
    try:
        return _assemble(parse_header(metadata["advjax"], path), arrays, like, path)
    except InputError:
        raise
    except Exception as error:  # Any constructor may receive values of any type.
        raise InputError(f"{path} has a damaged header ({error!r}); save it again.") from error


def _assemble(
    header: dict[str, Any], arrays: dict[str, np.ndarray], like: Classifier | None, path: Any
) -> Classifier:
    if type(header["version"]) is not int or header["version"] < 1:
        raise ValueError(f"version is {header['version']!r}")
    if header["version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format version {header['version']}; upgrade advjax.")
    weights = {name: array for name, array in arrays.items() if not name.startswith("#")}
    unpacker = Unpacker({name: arrays[name] for name in arrays.keys() - weights.keys()}, path)
    if like is not None:
        like = peeled(like)[0]
        network, template = like.network, like.params
        check_params(path, weights, template)
    elif header["architecture"] is not None:
        network, template = unpacker.rebuild_network(
            header["architecture"], header["random"], weights
        )
    else:
        raise InputError(
            f"{path} holds a network that is not built in; "
            "call models.load(path, like=a_classifier_with_that_network)."
        )
    params = jax.tree.map_with_path(
        lambda key_path, leaf: from_stored(weights[format_key_path(key_path)], leaf), template
    )
    settings = {name: header[name] for name in ("outputs", "random", "draws")}
    for name in ("mean", "std"):
        settings[name] = None if header[name] is None else jnp.asarray(header[name], jnp.float32)
    packed_defenses = header.get("defenses", []) if header["version"] == 1 else header["defenses"]
    model = unpacker.build_classifier(
        network, settings | {"params": params}, {"list": packed_defenses}
    )
    unpacker.check_all_arrays_used()
    return model


def _is_reserved(name: str) -> bool:
    return name.startswith("#") or name == "__metadata__"

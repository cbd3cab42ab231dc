"""Reads safetensors weights, from one file or from shards, and checks that they fit a network."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from advjax.core.errors import InputError

INDEX_SUFFIX = ".safetensors.index.json"
MAX_INDEX_BYTES = 16 * 2**20
_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d+-of-(?P<shard_count>\d{1,9})\.safetensors")
_LISTED_NAME_COUNT = 8

Weights = tuple[dict[str, np.ndarray], dict[str, str]]


def read_safetensors(path: str | os.PathLike[str]) -> Weights:
    """The arrays and metadata in a file, a shard index, or a directory that has one index."""
    path = Path(path).expanduser()
    if path.is_dir():
        path = _find_index(path)
    if not path.is_file():
        raise InputError(f"There is no model file at {path}; check the path.")
    if path.name.endswith(INDEX_SUFFIX):
        return _read_shards(path)
    _check_not_shard(path)
    return _read_file(path)


def has_shards(directory: Path) -> bool:
    return any(
        path.name.endswith(INDEX_SUFFIX) or _SHARD_NAME.fullmatch(path.name)
        for path in directory.iterdir()
    )


def read_shard_index(index_path: Path) -> dict[str, set[str]]:
    """The array names of each shard, by its file name in the directory of `index_path`."""
    if index_path.stat().st_size > MAX_INDEX_BYTES:
        raise InputError(f"The shard index {index_path} exceeds {MAX_INDEX_BYTES} bytes.")
    shards: dict[str, set[str]] = {}
    try:
        for array_name, shard_name in json.loads(index_path.read_bytes())["weight_map"].items():
            shards.setdefault(shard_name, set()).add(array_name)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{index_path} is not a shard index with a weight_map ({error!r}); save it again."
        ) from error
    if not shards:
        raise InputError(f"The weight_map of {index_path} lists no shards; save it again.")
    for shard_name in shards:
        # The name is checked and not the resolved path: the hub's cache consists of symlinks.
        if not _is_file_name(shard_name):
            raise InputError(
                f"{index_path} lists the shard {shard_name!r}, which is not a plain file name. "
                "Shards must be in the directory of their index."
            )
    return shards


def check_shapes(path: Any, arrays: dict[str, Any], wanted: dict[str, tuple[int, ...]]) -> None:
    """Every array must find its place, or the model would run with wrong weights."""
    found = {name: np.shape(array) for name, array in arrays.items()}
    faults = [
        f"{name} is {found.get(name, 'absent')} in the file and {wanted.get(name, 'absent')} in "
        "the network"
        for name in sorted(found | wanted)
        if found.get(name) != wanted.get(name)
    ]
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise InputError(
            f"{path} does not fit the network: {'; '.join(faults[:3])}{more}. "
            "Use the architecture and layer names that it was saved with."
        )


def cast_array(array: Any, dtype: Any, name: str, path: Any) -> jax.Array:
    """`array` in the network's `dtype`, which may round a float but must not alter an integer."""
    array, dtype = np.asarray(array), jax.dtypes.canonicalize_dtype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        is_valid = jnp.issubdtype(dtype, jnp.complexfloating) or not np.iscomplexobj(array)
    else:
        with np.errstate(invalid="ignore"):
            is_valid = not np.iscomplexobj(array) and np.array_equal(array.astype(dtype), array)
    if not is_valid:
        raise InputError(
            f"{name} is {array.dtype} in {path}, with values that the network's {dtype} cannot "
            "hold. Use the network that it was saved with."
        )
    return jnp.asarray(array, dtype)


def _is_file_name(name: object) -> bool:
    return (
        isinstance(name, str)
        and name.isprintable()
        and 0 < len(name.encode()) < 256
        and name not in (".", "..")
        and not re.search(r"[/\\:]", name)
    )


def _find_index(directory: Path) -> Path:
    index_paths = list(directory.glob(f"*{INDEX_SUFFIX}"))
    if not index_paths:
        file_names = _format_names(path.name for path in directory.glob("*.safetensors"))
        raise InputError(
            f"The directory {directory} has no shard index (*{INDEX_SUFFIX}). Add the index, or "
            f"give the path of an unsharded file. Its safetensors files: {file_names or 'none'}."
        )
    unsharded_path = index_paths[0].with_name(index_paths[0].name.removesuffix(".index.json"))
    if unsharded_path.is_file() and unsharded_path.name not in read_shard_index(index_paths[0]):
        index_paths.append(unsharded_path)
    if len(index_paths) > 1:
        raise InputError(
            f"The directory {directory} has several sets of weights; give the path of one of "
            f"{_format_names(path.name for path in index_paths)}."
        )
    return index_paths[0]


def _read_shards(index_path: Path) -> Weights:
    shards, directory = read_shard_index(index_path), index_path.parent
    if missing_names := [name for name in shards if not (directory / name).is_file()]:
        raise InputError(
            f"{index_path} lists shards that are missing: {_format_names(missing_names)}. "
            f"Copy them to {directory}."
        )
    arrays, metadata = dict[str, np.ndarray](), dict[str, str]()
    for shard_name, expected_names in shards.items():
        shard_arrays, shard_metadata = _read_file(directory / shard_name)
        if differing_names := expected_names ^ shard_arrays.keys():
            raise InputError(
                f"The shard {shard_name} and {index_path} disagree on the arrays "
                f"{_format_names(differing_names)}. Use the shards and the index of one export."
            )
        arrays |= shard_arrays
        metadata |= shard_metadata
    return arrays, metadata


def _check_not_shard(path: Path) -> None:
    """Part of a network can pass for a smaller network, so a single shard is never read."""
    for index_path in path.parent.glob(f"*{INDEX_SUFFIX}"):
        try:
            shards = read_shard_index(index_path)
        except (InputError, OSError):
            continue  # An unreadable index of another model must not block this file.
        if path.name in shards and len(shards) > 1:
            raise InputError(
                f"{path} is one of the shards {_format_names(shards)}; give {index_path}."
            )
    if (match := _SHARD_NAME.fullmatch(path.name)) and int(match["shard_count"]) > 1:
        raise InputError(
            f"{path} is one of the {int(match['shard_count'])} shards "
            f"{match['stem']}-*-of-{match['shard_count']}.safetensors; "
            f"give their index, {match['stem']}{INDEX_SUFFIX}."
        )


def _read_file(path: Path) -> Weights:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Pickled checkpoints are never "
            "opened; convert one with safetensors.torch.save_file(model.state_dict(), path)."
        ) from None
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{path} has an array whose dtype or shape NumPy does not support ({error}); "
            "save the weights as float32."
        ) from error


def _format_names(names: Iterable[str]) -> str:
    sorted_names = sorted(names)
    omitted_count = len(sorted_names) - _LISTED_NAME_COUNT
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(sorted_names[:_LISTED_NAME_COUNT]) + suffix

"""Reads an Orbax checkpoint without knowing its structure, or the devices that wrote it."""

import math
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from advjax.core.errors import InputError

_MARK = "_METADATA"  # Each saved pytree has this file.
_UNCHECKED_BYTES = 2**28
_MAX_COMPRESSION_RATIO = 1000


def read_orbax(folder: Path) -> Any:
    """The tree in a checkpoint, in a manager's step, or in a manager's latest step.

    A step's named items are the tree's first level.
    """
    if (folder / _MARK).is_file():
        return _restore(folder)
    steps = {
        int(found[1]): child
        for child in folder.iterdir()
        if child.is_dir() and (found := re.fullmatch(r"(?:.*_)?(\d+)", child.name))
    }
    if steps and not (folder / "_CHECKPOINT_METADATA").is_file():
        return read_orbax(steps[max(steps)])
    items = {mark.parent.name: _restore(mark.parent) for mark in folder.glob(f"*/{_MARK}")}
    if not items:
        raise InputError(f"{folder} holds no Orbax checkpoint; check the path.")
    return items["default"] if list(items) == ["default"] else items


def _restore(folder: Path) -> Any:
    import orbax.checkpoint as ocp  # Slow to import.
    from etils import epath

    def as_numpy(leaf: Any) -> Any:
        is_array = isinstance(leaf, ocp.metadata.ArrayMetadata)
        return ocp.RestoreArgs(restore_type=np.ndarray if is_array else None)

    path, handler = epath.Path(folder.resolve()), ocp.PyTreeCheckpointHandler()
    if any(ocp.utils.TMP_DIR_SUFFIX in part for part in path.parts[-2:]):
        raise InputError(f"Orbax did not finish writing {folder}; give an earlier checkpoint.")
    try:
        tree = handler.metadata(path).tree
        arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, ocp.metadata.ArrayMetadata)]
        _check_claimed_size(arrays, folder)
        wanted = jax.tree.map(as_numpy, tree)
        return handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=wanted))
    except Exception as error:  # Orbax raises many kinds, the bare one among them.
        raise InputError(
            f"The checkpoint in {folder} is damaged ({error}); copy or save it again."
        ) from error


def _check_claimed_size(arrays: list[Any], directory: Path) -> None:
    """Orbax allocates each array by the shape in its metadata, before it reads any data."""
    claimed_bytes = sum(math.prod(array.shape) * np.dtype(array.dtype).itemsize for array in arrays)
    stored_bytes = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    if claimed_bytes > max(_UNCHECKED_BYTES, _MAX_COMPRESSION_RATIO * stored_bytes):
        raise ValueError(f"its metadata claims {claimed_bytes:,} bytes in {stored_bytes:,} on disk")

"""A training run's state on disk, in a file named by everything that the run depends on."""

import os
import time
from pathlib import Path
from typing import Any

import jax

from advjax.core import hosts
from advjax.core.array_entries import decode_arrays, encode_arrays
from advjax.core.cache import decode_entry, write_entry
from advjax.core.files import from_stored, to_stored

_SECONDS_BETWEEN = 30


class Snapshots:
    def __init__(self, folder: str | os.PathLike[str], name: str) -> None:
        self._path = Path(folder).expanduser() / f"{name}.safetensors"
        self._written = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._written > _SECONDS_BETWEEN

    def read(self, fresh: Any) -> Any:
        """The stored state, or `fresh` if its entry is absent or damaged."""
        leaves, structure = jax.tree.flatten(fresh)
        arrays = decode_arrays(decode_entry(hosts.read(self._path)), self._path.stem, len(leaves))
        if arrays is None:
            return fresh
        return jax.tree.unflatten(structure, map(from_stored, arrays, leaves))

    def write(self, state: Any) -> None:
        arrays = [to_stored(leaf) for leaf in jax.tree.leaves(state)]
        if hosts.is_first():
            write_entry(self._path, encode_arrays(arrays, self._path.stem))
        self._written = time.monotonic()

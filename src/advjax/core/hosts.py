"""Several processes joined by `jax.distributed`. All make the same calls on the same data.

Each works on its share of the images, then all hold every result. With one process, nothing here
does any work.
"""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from advjax.core import files, spool
from advjax.core.errors import InputError
from advjax.core.files import fingerprint, is_key, to_stored
from advjax.core.output_directory import OutputDirectory

_SAMPLED_VALUES = 1024


def is_first() -> bool:
    """Whether this is the process that writes."""
    return jax.process_index() == 0


def anywhere(flag: bool) -> bool:
    return bool(multihost_utils.process_allgather(flag).any()) if _several() else flag


def lock_on(path: Path) -> contextlib.AbstractContextManager[Any]:
    """Only the first locks, lest two jobs each hold what a process of the other waits for."""
    return files.lock_on(path) if is_first() else contextlib.nullcontext()


def read(path: Path) -> bytes | None:
    """The file as the first process has it, if it does. The others need not share its disk."""
    return _broadcast(path.read_bytes() if is_first() and path.is_file() else b"") or None


def run_on_first(function: Callable[[], object]) -> None:
    """Calls `function` in the first process, and raises its InputError in every process."""
    try:
        if is_first():
            function()
    except (InputError, OSError) as error:
        _broadcast(str(error).encode(errors="replace"))
        raise
    if message := _broadcast(b""):
        raise InputError(message.decode())


def stage_on_first(directory: OutputDirectory) -> contextlib.AbstractContextManager[Path]:
    """`directory.stage()` in the first process. The others get a path that they must not write."""
    return directory.stage() if is_first() else contextlib.nullcontext(directory.path)


def check_same(tree: Any) -> None:
    """Compares a sample of each array, since shares of different problems would mix unnoticed."""
    if not _several():
        return
    digest = np.frombuffer(fingerprint(jax.tree.map(_sample, jax.tree.leaves(tree))).encode(), "u1")
    if (multihost_utils.process_allgather(digest) != digest).any():
        raise InputError(
            "The processes differ in their images, weights, settings or key. Give each the whole "
            "problem: advjax divides it."
        )


def share(rows: np.ndarray) -> np.ndarray:
    """This process's rows. If there are too few, it repeats one, to learn the results' shapes."""
    own = rows[jax.process_index() :: jax.process_count()]
    return own if len(own) else rows[:1]


def exchange(results: Any, rows: np.ndarray) -> None:
    """Fills in the rows of every other process's `share`."""
    if not _several():
        return
    count, arrays = jax.process_count(), jax.tree.leaves(results)
    width = sum(array[0].size for array in arrays)
    for chunk in spool.chunks(math.ceil(len(rows) / count), count * width):
        shares = [rows[index::count][chunk] for index in range(count)]
        # To a power of two, so that few shapes are compiled.
        own = np.resize(shares[jax.process_index()], 2 ** math.ceil(math.log2(len(shares[0]))))
        parts = multihost_utils.process_allgather([spool.take(array, own) for array in arrays])
        for array, by_process in zip(arrays, parts, strict=True):
            for places, part in zip(shares, by_process, strict=True):
                spool.put(array, places, part[: len(places)])


def _broadcast(content: bytes) -> bytes:
    """The first process's `content`. The others pass an empty one."""
    if _several() and (size := int(multihost_utils.broadcast_one_to_all(len(content)))):
        values = np.frombuffer(content.ljust(size), np.uint8)
        return multihost_utils.broadcast_one_to_all(values).astype(np.uint8).tobytes()
    return content


def _several() -> bool:
    return jax.process_count() > 1


def _sample(leaf: Any) -> Any:
    values = to_stored(leaf) if is_key(leaf) else np.asarray(leaf)
    sample = values.flat[:: 1 + values.size // _SAMPLED_VALUES]
    spool.release(values)
    return values.shape, sample

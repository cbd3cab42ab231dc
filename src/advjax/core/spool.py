"""Arrays of any size in flat memory. A large one lies in a file, and is visited in chunks."""

import contextlib
import math
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from advjax.core.errors import InputError

MOST_BYTES_IN_MEMORY = 2**25
_CHUNK_VALUES = 2**21
_FEW_ROWS = 16


class TemporaryStorageError(OSError, InputError):
    """The temporary directory cannot hold an array."""


def blank(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """`np.zeros`; if large, over a nameless file in $TMPDIR that goes when the array does."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= MOST_BYTES_IN_MEMORY:
        return np.zeros(shape, dtype)
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile())
            if hasattr(os, "posix_fallocate"):  # A full disk is an error now, but a crash later.
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            # `tempfile.tempdir` is unset if no candidate directory accepted a file.
            directory = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
            raise TemporaryStorageError(
                f"The temporary directory {directory} cannot hold {size / 2**20:,.0f} MiB for an "
                f"array of shape {list(shape)} ({error.strerror}). Free space there, set TMPDIR to "
                "a directory on a larger disk, or use fewer images."
            ) from error
        return np.asarray(np.memmap(file, dtype, "r+", shape=tuple(shape)))


def release(*arrays: Any) -> None:
    """Lets go of the pages that memory maps hold. Their values stay in their files."""
    for pages in filter(None, map(_pages_of, arrays)):
        pages.madvise(mmap.MADV_DONTNEED)


def take(array: Any, rows: Any) -> np.ndarray:
    """A few rows, in memory."""
    if _are_scattered(array, rows):
        return np.concatenate([take(array, half) for half in np.array_split(rows, 2)])
    part = np.array(array[rows]) if isinstance(rows, slice) else np.asarray(array[rows])
    release(array)
    return part


def put(array: np.ndarray, rows: Any, values: np.ndarray) -> None:
    if _are_scattered(array, rows):
        for half in zip(np.array_split(rows, 2), np.array_split(values, 2), strict=True):
            put(array, *half)
    else:
        array[rows] = values
        release(array)


def pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """The whole array, a chunk at a time."""
    return (take(array, chunk) for chunk in chunks(len(array), math.prod(array.shape[1:])))


def chunks(count: int, row_size: int) -> Iterator[slice]:
    """Slices over `count` rows of `row_size` values, each of which fits easily in memory."""
    size = max(1, _CHUNK_VALUES // max(1, row_size))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def map_chunks(function: Callable[..., Any], *arrays: Any, rows: Any = None) -> np.ndarray:
    """`function(*arrays)`, or that of their `rows`, for a function that treats each row alone.

    >>> map_chunks(np.add, np.arange(4), np.ones(4, int), rows=np.array([3, 0])).tolist()
    [4, 1]
    """
    count, whole = len(arrays[0] if rows is None else rows), None
    for chunk in chunks(max(1, count), max(math.prod(array.shape[1:]) for array in arrays)):
        chosen = chunk if rows is None else rows[chunk]
        part = np.asarray(function(*(take(array, chosen) for array in arrays)))
        whole = blank((count, *part.shape[1:]), part.dtype) if whole is None else whole
        put(whole, chunk, part)
    assert whole is not None
    return whole


def gather(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Any number of rows."""
    return map_chunks(np.asarray, array, rows=rows)


def _pages_of(array: Any) -> mmap.mmap | None:
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    # A copy-on-write map has its changes nowhere else.
    shared = isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED")
    return array.base if shared and isinstance(array.base, mmap.mmap) else None


def _are_scattered(array: Any, rows: Any) -> bool:
    """The system maps up to megabytes around each row, so far-flung ones bring in a whole file."""
    if not isinstance(rows, np.ndarray) or rows.dtype == bool or rows.size <= _FEW_ROWS:
        return False
    return bool(_pages_of(array)) and int(np.ptp(rows)) * array.strides[0] > MOST_BYTES_IN_MEMORY

"""Decoded pixels, kept in files that are named by everything they depend on."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import PIL

from advjax.core.errors import InputError
from advjax.core.files import lock_on, replacing, write_atomically, write_npy

FORMAT = 2  # Raise it whenever the same files would decode to other pixels.


def cached(
    cache_dir: str | os.PathLike[str],
    sources: Sequence[str],
    options: object,
    make: Callable[[], tuple[np.ndarray, str]],
) -> tuple[np.ndarray, str]:
    """The pixels and the note that `make` returns, or once did. The pixels are memory-mapped."""
    path = Path(cache_dir).expanduser() / f"{_name(sources, options)}.npy"
    try:
        if (found := _load(path)) is not None:
            return found
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock_on(path):
            if (found := _load(path)) is not None:
                return found
            pixels, note = make()
            _save(path, pixels, note)
            return _map_pixels(path), note
    except OSError as error:
        raise InputError(
            f"The cache in {path.parent} cannot be written ({error}); choose another cache_dir."
        ) from None


def _name(sources: Sequence[str], options: object) -> str:
    digest = hashlib.sha256(ascii((FORMAT, PIL.__version__, options)).encode())
    for source in map(Path, sources):
        status = source.stat()
        # Unlike the modification time, a copy or an archive cannot set the change time back.
        stamp = str(source.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        digest.update(ascii(stamp).encode())
    return digest.hexdigest()[:32]


def _map_pixels(path: Path) -> np.ndarray:
    return np.asarray(np.lib.format.open_memmap(path, "r"))


def _compute_checksum(path: Path, note: str) -> str:
    """It covers the name too, so another entry's files do not pass for this one's."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(f"{path.name}\n{note}".encode())
    return digest.hexdigest()


def _load(path: Path) -> tuple[np.ndarray, str] | None:
    """None for an entry that is absent or damaged."""
    with contextlib.suppress(OSError, ValueError):
        checksum, note = path.with_suffix(".txt").read_text("utf-8").split("\n", 1)
        if checksum == _compute_checksum(path, note):
            return _map_pixels(path), note
    return None


def _save(path: Path, pixels: np.ndarray, note: str) -> None:
    for abandoned in path.parent.glob(f".{path.name}.{'?' * 32}"):  # By a process that was killed.
        abandoned.unlink()
    with replacing(path) as partial, partial.open("wb") as file:
        write_npy(file, pixels)
        file.flush()
        os.fsync(file.fileno())
    write_atomically(path.with_suffix(".txt"), f"{_compute_checksum(path, note)}\n{note}".encode())

"""Writing files that are whole or absent, and naming them by what they depend on."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import site
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import jax
import jax.numpy as jnp
import numpy as np

from advjax.core import spool
from advjax.core.rewriting import equations
from advjax.version import VERSION

UNSEEN = "<unseen>"  # A program that prints this may change unnoticed, so no digest of it repeats.


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A hidden file to write, which takes the place of `path` only once it is whole."""
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_npy(file: IO[bytes], array: np.ndarray) -> None:
    """As `np.save` does, but with one piece of the array in memory at a time."""
    header = np.lib.format.header_data_from_array_1_0(array) | {"fortran_order": False}
    np.lib.format.write_array_header_1_0(file, header)
    file.writelines(piece.tobytes() for piece in spool.pieces(array))


def lock_on(path: Path) -> contextlib.AbstractContextManager[Any]:
    """Lets one process at a time make `path`. The system frees the lock of one that is killed."""
    return filelock.FileLock(path.with_name(f".{path.name}.lock"))


def as_cell(text: str) -> str:
    """Text that a spreadsheet will not run as a formula."""
    return re.sub(r"^(?=[=+\-@\s])", "'", text)


def fingerprint(tree: Any) -> str:
    """A digest of a pytree's strings, numbers and arrays, and of where they stand in it."""
    digest = hashlib.sha256()
    for where, leaf in jax.tree.leaves_with_path(tree):
        array = to_stored(leaf)
        digest.update(f"{jax.tree_util.keystr(where)} {array.dtype} {array.shape}".encode())
        for piece in spool.pieces(np.atleast_1d(array)):
            digest.update(piece.tobytes())
    return digest.hexdigest()[:32]


def fingerprint_call(function: Callable[..., Any], *arguments: Any) -> str:
    """A digest of the arguments and of the traced program, which stands for all of its code."""
    program = jax.make_jaxpr(function)(*arguments)
    return fingerprint((VERSION, fingerprint_program(program), arguments))


def fingerprint_program(program: Any) -> str:
    """A digest of a closed jaxpr and its constants."""
    text = _printed(program.jaxpr).replace(UNSEEN, uuid.uuid4().hex)
    return fingerprint((text, _constants(program)))


@functools.lru_cache(8)
def _printed(jaxpr: Any) -> str:
    """Remembered, since printing a program takes longer than a short run of it."""
    return re.sub("0x[0-9a-f]+", "", str(jaxpr))


def _constants(program: Any) -> list[Any]:
    """What a program closes over, counting the programs that it calls."""
    steps = list(equations(program.jaxpr))
    inner = jax.tree.leaves([list(each.params.values()) for each in steps])
    # The printed jaxpr abbreviates a literal that is not a scalar.
    literals = [v.val for each in steps for v in each.invars if np.ndim(getattr(v, "val", 0))]  # type: ignore[union-attr]
    return [literals, *(getattr(each, "consts", ()) for each in (program, *inner))]


def fingerprint_code(own: bool = True) -> str:
    """A digest of advjax and what computes for it; with `own`, of the user's modules too."""
    files = set(Path(__file__).parents[1].rglob("*.py"))
    if own:
        installed = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getuserbase()
        names = (getattr(each, "__dict__", {}).get("__file__") for each in [*sys.modules.values()])
        files |= {Path(name) for name in names if name and not name.startswith(installed)}
    sources = sorted(_as_first_seen(file) for file in files if file.is_file())
    return fingerprint((sources, versions(), jax.local_devices()[0].device_kind))


@functools.cache
def _as_first_seen(source: Path) -> str:
    """A later edit does not change the module that is running."""
    return hashlib.sha256(source.read_bytes()).hexdigest()


def versions() -> dict[str, str]:
    packages = ("jax", "jaxlib", "flax", "optax", "numpy")
    return {"advjax": VERSION} | {name: importlib.metadata.version(name) for name in packages}


def to_stored(leaf: Any) -> np.ndarray:
    """An array, a number or a random key, as an array that safetensors can hold."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf, order="C")


def from_stored(array: np.ndarray, like: Any) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(array)) if is_key(like) else jnp.asarray(array)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)

"""JAX's persistent compilation cache, with damaged entries removed so that they are rebuilt.

JAX neither writes an entry atomically nor replaces an existing one, so it would compile a program
with a truncated entry in every later run.
"""

import contextlib
import importlib
import json
import warnings
import zlib
from pathlib import Path

import jax

from advjax.core import cache

_DIRECTORY, _INDEX = "compiled", "compiled.index"
_ZSTD_MAGIC = bytes.fromhex("28b52ffd")


def enable_cache(cache_directory: Path) -> None:
    verify_entries(cache_directory)
    jax.config.update("jax_compilation_cache_dir", str(cache_directory / _DIRECTORY))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # An entry that another job is still writing is compiled again.
    warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")


def verify_entries(cache_directory: Path) -> None:
    """Removes each entry that is truncated, or that has changed since it was first verified.

    The index holds the size, modification time and CRC-32 of each entry, so that only new and
    modified entries are read.
    """
    previous = json.loads(cache.read_entry(cache_directory / _INDEX) or "{}")
    index = {}
    for path in (cache_directory / _DIRECTORY).glob("*-cache"):
        with contextlib.suppress(OSError):  # Another job removed it, or the cache is read-only.
            if record := _verify_entry(path, previous.get(path.name)):
                index[path.name] = record
            else:
                path.unlink()
    if index != previous:
        with contextlib.suppress(OSError):  # The next run then reads the entries again.
            cache.write_entry(cache_directory / _INDEX, json.dumps(index).encode())


def _verify_entry(path: Path, record: list[int] | None) -> list[int] | None:
    """The entry's current record, or None if it is damaged."""
    status = path.stat()
    if record and record[:2] == [status.st_size, status.st_mtime_ns]:
        return record
    checksum = zlib.crc32(content := path.read_bytes())
    is_intact = checksum == record[2] if record else _can_decompress(content)
    return [status.st_size, status.st_mtime_ns, checksum] if is_intact else None


def _can_decompress(content: bytes) -> bool:
    try:
        codec = importlib.import_module(
            "compression.zstd" if content[:4] == _ZSTD_MAGIC else "zlib"
        )
        codec.decompress(content)
    except ImportError:  # This Python has no Zstandard decoder to check it with.
        return True
    except Exception:  # Each codec has its own error class.
        return False
    return True

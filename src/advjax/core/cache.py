"""Cache entries with a checksum, so that a damaged entry is a miss and never a wrong result."""

import hashlib
from pathlib import Path

from advjax.core.files import write_atomically

_DIGEST_SIZE = hashlib.sha256().digest_size


def write_entry(path: Path, content: bytes) -> None:
    write_atomically(path, hashlib.sha256(content).digest() + content)


def read_entry(path: Path) -> bytes | None:
    """The content that `write_entry` stored, or None if the entry is absent or damaged."""
    try:
        return decode_entry(path.read_bytes())
    except FileNotFoundError:
        return None


def decode_entry(stored: bytes | None) -> bytes | None:
    """`read_entry`, for the bytes of an entry's file."""
    if stored is None:
        return None
    digest, content = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return content if hashlib.sha256(content).digest() == digest else None

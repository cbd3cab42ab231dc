"""What the loaders' messages share."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from advjax.core.errors import InputError
from advjax.core.spool import TemporaryStorageError

GIB = 2**30
MAX_LISTED = 10
HOLDS_OBJECTS = (
    "holds Python objects, which are unsafe to unpickle. Save one numeric array, with all images "
    "of the same size."
)


def listed(items: Iterable[object], separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    names = list(map(str, items))
    rest = [f"and {len(names) - MAX_LISTED:,} more"] if len(names) > MAX_LISTED else []
    return separator.join(names[:MAX_LISTED] + rest)


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Starts each refusal with the path, and makes one of any error from the file system."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The path is {path!r}; give the name of a file or a folder.")
    try:
        yield
    except TemporaryStorageError:
        raise  # The input is not the cause.
    except InputError as error:
        raise InputError(f"{path}: {error}") from error.__cause__
    except OSError as error:
        raise InputError(f"{path}: {error}. Check the path, and that you may use it.") from None

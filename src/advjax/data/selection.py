"""Which split of a source, and which of its rows."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

import numpy as np

from advjax.core.errors import InputError, check_count
from advjax.data.wording import listed

MAX_FILES = 5_000_000
SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLITS)})(?![a-z])")


def split_of(name: str) -> str:
    """A split's name in its usual spelling."""
    name = unicodedata.normalize("NFKC", str(name)).casefold().rstrip(".")
    return SPLITS.get(name, name)


def is_split(name: str) -> bool:
    return name.casefold() in SPLITS


def choose_split(names: Collection[str], split: str) -> list[str]:
    """The names that mean `split`. "val" serves for "test" if there is no test."""
    wanted = split_of(split)
    for choice in (wanted, "val") if wanted == "test" else (wanted,):
        if found := sorted(name for name in names if split_of(name) == choice):
            return found
    raise InputError(f"It has no split {split!r}; set split to one of {listed(sorted(names))}.")


def find_sibling_splits(path: Path) -> dict[Path, str]:
    """The split of each path that differs from `path` only by a split's name, itself included.

    For test_labels.csv, train_labels.csv is one; for test/images, train/images is one.
    """

    def parse_name(each: Path) -> list[str]:
        return _SPLIT_WORD.split(re.sub(r"\.tsv$", ".csv", each.name.casefold()), maxsplit=1)

    path = path.resolve() if path.is_dir() else path.absolute()
    for component, child_name in ((path, ""), (path.parent, path.name)):
        if len(own_parts := parse_name(component)) > 1:
            return {
                sibling: split_of(parts[1])
                for each in sorted(component.parent.glob("*"))
                if (parts := parse_name(each))[::2] == own_parts[::2] and len(parts) > 1
                if (sibling := each / child_name).exists() and sibling.is_dir() == path.is_dir()
            }
    return {}


def sample(count: int, limit: int | None) -> np.ndarray:
    """At most `limit` rows, in order: always the same ones, and a part of any larger sample."""
    if limit is None:
        return np.arange(count)
    check_count("limit", limit)
    return np.sort(fixed_order(count)[:limit])


def fixed_order(count: int) -> np.ndarray:
    # NumPy promises never to change RandomState's stream, unlike Generator's.
    return np.random.RandomState(0).permutation(count)


def check_file_count(count: int) -> None:
    if count > MAX_FILES:
        raise InputError(f"It has more than {MAX_FILES:,} images, the limit; divide it into parts.")

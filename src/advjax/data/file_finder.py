"""The files that a table names, however it spells them."""

import functools
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from advjax.core.errors import InputError
from advjax.data.picture import has_image_suffix
from advjax.data.wording import listed


def find_files(wanted: Iterable[tuple[str, Sequence[Path]]]) -> list[str | None]:
    """The path of each name in the first of its folders that has it, or None.

    A name may lack its extension or leading zeros, or differ in letter case.
    """
    index = functools.cache(_index)

    def find(name: str, folders: Sequence[Path]) -> str | None:
        paths = [folder / name.replace("\\", "/") for folder in folders]
        for path in paths:
            if path.is_file():
                return str(path)
        for path in paths:
            matches = index(path.parent).get(_key(path.name), [])
            if len(matches) > 1:
                raise InputError(f"{name} could be any of {listed(matches)}; give its whole name.")
            if matches:
                return str(path.parent / matches[0])
        return None

    return [find(name, folders) for name, folders in wanted]


def _index(folder: Path) -> dict[str, list[str]]:
    index: dict[str, list[str]] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if has_image_suffix(path.name):
            for spelling in (path.name, path.stem):
                index.setdefault(_key(spelling), []).append(path.name)
    return index


def _key(name: str) -> str:
    name = unicodedata.normalize("NFC", name).casefold()
    number = name.removesuffix(".0")
    return number.lstrip("0") if number.isdecimal() else name

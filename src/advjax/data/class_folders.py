"""Images in a folder per class."""

import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from advjax.core.errors import InputError
from advjax.core.preprocessing import Size
from advjax.data.dataset import Dataset
from advjax.data.decoding import Pictures, decode
from advjax.data.labelling import ClassNames, by_label, names_of, sorted_labels, stated_labels
from advjax.data.picture import is_image
from advjax.data.selection import (
    check_file_count,
    choose_split,
    find_sibling_splits,
    is_split,
    sample,
    split_of,
)
from advjax.data.wording import listed, reading

_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")


def folder(
    path: str | os.PathLike[str],
    split: str = "test",
    *,
    size: Size = None,
    channels: int | None = None,
    white_level: float | None = None,
    limit: int | None = None,
    class_names: ClassNames = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """The images in `path/CLASS/`, or in `path/SPLIT/CLASS/`.

    A class's label is its place in `class_names`, else its name if that is a number, else its
    place in sorted order.

    Args:
        size: a side or [H, W], reached by resizing and cropping. By default, the most common.
            `models.input_size(name)` applies a pretrained model's own resize and crop.
        channels: 1 or 3. By default 3, unless every image is grey.
        white_level: the value of white in files with more than 8 bits per sample.
        limit: read only a fixed random sample of this many.
        class_names: the model's classes, as a list or by label.
        cache_dir: a folder in which to keep the decoded pixels.
    """
    known = by_label(class_names)
    with reading(path):
        root = Path(path).expanduser()
        chosen, splits = _find_splits(root, split)
        files = _list_files(chosen)
        labels, class_count = _number_classes(splits, known)
        files = [files[row] for row in sample(len(files), limit)]
        paths = [file for _, file in files]
        names = [Path(file).relative_to(root).as_posix() for file in paths]
        images = decode(Pictures.in_files(paths, names), size, channels, cache_dir, white_level)
    return Dataset(
        images,
        np.array([labels[name] for name, _ in files], np.int32),
        class_names=names_of(labels, known),
        files=np.array(names),
        class_count=class_count,
    )


def _find_splits(root: Path, split: str) -> tuple[Path, dict[Path, str]]:
    """The directory to read, and the split of each directory that must share its labels."""
    inside = _subfolders(root)
    named = [each for each in inside if is_split(each.name)]
    # "train" is also a vehicle, but then it holds images and has other classes beside it.
    if named and (named == inside or any(map(_holds_classes, named))):
        options = [each.name for each in inside if each in named or _holds_classes(each)]
        first, *others = choose_split(options, split)
        if others:
            raise InputError(f"Both {first} and {others[0]} could be meant; give one as the path.")
        return root / first, {each: split_of(each.name) for each in (root / first, *named)}
    return root, {root: ""} | find_sibling_splits(root)


def _holds_classes(path: Path) -> bool:
    return any(map(_has_images, _subfolders(path))) and not any(_images_in(path, deep=False))


def _list_files(parent: Path) -> list[tuple[str, str]]:
    """Each image's class and path."""
    files = []
    for each in _subfolders(parent):
        for file in _images_in(each):
            files.append((each.name, file))
            check_file_count(len(files))
    loose = [Path(file).name for file in _images_in(parent, deep=False)]
    if not files:
        found = f"images with no class ({listed(loose)})" if loose else "no images"
        raise InputError(
            f"The folder {parent.name} holds {found}. Put images in a folder for each class, "
            "choose another split, or list their labels in a table and use data.csv."
        )
    if loose:
        warnings.warn(
            f"These images in {parent} are in no class's folder, so are left out: {listed(loose)}.",
            stacklevel=3,
        )
    return files


def _number_classes(
    splits: dict[Path, str], known: dict[int, str]
) -> tuple[dict[str, int], int | None]:
    """Each class's label, and the `class_count` of the data set."""
    folders = [(split, each) for path, split in splits.items() for each in _subfolders(path)]
    filled = {each.name for _, each in folders if _has_images(each)}
    if (labels := stated_labels(filled, known)) is not None:
        return labels, None
    names = {each.name for _, each in folders}
    trained = [each.name for split, each in folders if split == "train"]
    labels = sorted_labels(names, known, trained)
    if empty := sorted(names - filled):
        warnings.warn(
            f"These folders hold no images, but each takes a label: {listed(empty)}. Remove any "
            "that is not a class, or give class_names.",
            stacklevel=3,
        )
    return labels, len(labels)


def _subfolders(path: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(path) if entry.is_dir()]


def _has_images(path: Path) -> bool:
    return any(_images_in(path))


def _images_in(path: Path, deep: bool = True, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """In torchvision's order: a folder's own files, then those of its subfolders."""
    if (real := path.resolve()) in above:  # A link back up.
        return
    entries = _entries(path)
    yield from (entry.path for entry in entries if not entry.is_dir() and is_image(entry.path))
    inner = (Path(entry) for entry in entries if deep and entry.is_dir())
    yield from itertools.chain.from_iterable(_images_in(p, deep, (*above, real)) for p in inner)


def _entries(path: Path) -> list[os.DirEntry[str]]:
    def is_stray(entry: os.DirEntry[str]) -> bool:
        return (
            entry.name.startswith("." if entry.is_dir() else "._") or entry.name in _SYSTEM_FOLDERS
        )

    with os.scandir(path) as entries:
        return sorted(itertools.filterfalse(is_stray, entries), key=lambda entry: entry.name)

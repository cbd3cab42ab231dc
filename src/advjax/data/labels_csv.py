"""Images whose labels are in a table."""

import dataclasses
import os
from collections import Counter
from pathlib import Path

import numpy as np

from advjax.core.errors import InputError
from advjax.core.preprocessing import Preprocessing, Size
from advjax.data import labelling
from advjax.data.csv_columns import bare_heading
from advjax.data.csv_table import Row, read_table
from advjax.data.dataset import Dataset
from advjax.data.decoding import Pictures, decode
from advjax.data.file_finder import find_files
from advjax.data.labelling import ClassNames, whole_number
from advjax.data.selection import choose_split, find_sibling_splits, is_split, sample, split_of
from advjax.data.wording import listed, reading

_NIPS_2017 = {"imageid", "truelabel", "targetclass"}
_EXPORT_COLUMNS = {"prediction", "norm", "distance", "source_index"}  # Written by save_pngs.
_NO_VALUE = ("", "n/a", "#n/a", "na", "nan", "null", "?", "-")


def csv(
    path: str | os.PathLike[str],
    split: str = "test",
    *,
    root: str | os.PathLike[str] | None = None,
    size: Size = None,
    channels: int | None = None,
    white_level: float | None = None,
    limit: int | None = None,
    class_names: ClassNames = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """The images that a CSV file lists, in its order. `path` is the file, or its folder.

    Its columns are `file` and `label`, and at will `label_name`, `target`, `target_name` and
    `split`. The images lie in `root`, by default beside the table or in `images/`. The other
    options are those of `folder`.
    """
    known = labelling.by_label(class_names)
    with reading(path):
        table = _find_table(Path(path).expanduser(), split)
        header, every_row = read_table(table)
        rows = _rows_of_split(every_row, split)
        _check_filled(rows, "file", "label")
        if targeted := any(row.target for row in rows):
            _check_filled(rows, "target")
        labels, class_count = _number_classes(table, header, every_row, known)
        names = _own_names(every_row, labels, known) | labelling.names_of(labels, known)
        paths = _paths_of(rows, table, root, labels)
        chosen = sample(len(rows), limit)
        rows, paths = [rows[i] for i in chosen], [paths[i] for i in chosen]
        files = [row.file for row in rows]
        if size is not None and set(header) >= _EXPORT_COLUMNS:
            # These are model inputs already, and resampling would erase their perturbations.
            original = Preprocessing.from_size(size)
            plain = Preprocessing.from_size(original.size)
            size = dataclasses.replace(plain, channels=original.channels)
        images = decode(Pictures.in_files(paths, files), size, channels, cache_dir, white_level)
    return Dataset(
        images,
        np.array([labels[row.label] for row in rows], np.int32),
        class_names=dict(sorted(names.items())),
        targets=np.array([labels[row.target] for row in rows], np.int32) if targeted else None,
        files=np.array(files),
        class_count=class_count,
    )


def _tables_in(folder: Path) -> list[Path]:
    tables = (each for each in folder.iterdir() if each.suffix.lower() in (".csv", ".tsv"))
    return sorted(each for each in tables if not each.name.startswith((".", "~$")))


def _find_table(path: Path, split: str) -> Path:
    if not path.is_dir():
        return path
    tables = _tables_in(path)
    if usual := [each for each in tables if each.stem.lower() == "labels"]:
        tables = usual
    elif splits := {each.stem for each in tables if is_split(each.stem)}:
        tables = [each for each in tables if each.stem in choose_split(splits, split)]
    if len(tables) != 1:
        found = listed(each.name for each in tables) or "no .csv file"
        raise InputError(f"The folder holds {found}; give the path of the table of labels.")
    return tables[0]


def _rows_of_split(rows: list[Row], split: str) -> list[Row]:
    if not any(row.split for row in rows):
        return rows
    _check_filled(rows, "split")
    chosen = choose_split({row.split for row in rows}, split)
    return [row for row in rows if row.split in chosen]


def _check_filled(rows: list[Row], *columns: str) -> None:
    for column in columns:
        if lines := [row.line for row in rows if getattr(row, column).lower() in _NO_VALUE]:
            raise InputError(f"There is no {column} on line {listed(lines)}; fill in or remove it.")


def _classes_in(rows: list[Row]) -> set[str]:
    cells = {cell for row in rows for cell in (row.label, row.target)}
    return {cell for cell in cells if cell.lower() not in _NO_VALUE}


def _number_classes(
    table: Path, header: list[str], rows: list[Row], known: dict[int, str]
) -> tuple[dict[str, int], int | None]:
    """Each cell's label, and the `class_count` of the data set."""
    cells = _classes_in(rows)
    numbers = {cell: number for cell in cells if (number := whole_number(cell)) is not None}
    if len(numbers) == len(cells):
        labelling.check_label_limit(max(numbers.values()))
        first = _first_label(header, min(numbers.values()), known)
        return {cell: number - first for cell, number in numbers.items()}, None
    if (labels := labelling.stated_labels(cells, known) if known else None) is not None:
        return labels, None
    if any(map(labelling.is_number, cells)):
        odd = cells - numbers.keys()
        faults = (f"{c!r} on line {r.line}" for r in rows for c in (r.label, r.target) if c in odd)
        raise InputError(
            f"Labels must be all names or all whole numbers from 0, but it has {listed(faults)}. "
            "Correct them, or give class_names."
        )
    trained = _classes_in([row for row in rows if split_of(row.split) == "train"])
    for other, split in find_sibling_splits(table).items():
        try:
            with reading(other):
                cells |= (theirs := _classes_in(read_table(other)[1]))
            trained |= theirs if split == "train" else set()
        except InputError as error:
            if split == "train":  # Another split may have no labels.
                raise InputError(
                    f"The labels depend on the classes of {error} Or give class_names."
                ) from None
    return labelling.sorted_labels(cells, known, trained), len(cells)


def _first_label(header: list[str], lowest: int, known: dict[int, str]) -> int:
    """1 in the table of the NIPS 2017 competition, whose models had a background class at 0."""
    headings = {heading.lower() for heading in header}
    if lowest == 0:
        return 0
    if headings >= _NIPS_2017:
        return int(len(known) != labelling.IMAGENET_CLASSES + 1)
    if headings >= _NIPS_2017 - {"targetclass"} or set(map(bare_heading, header)) >= _NIPS_2017:
        raise InputError(
            "Its columns are much like those of NIPS 2017, which counts labels from 1. Name them "
            "ImageId, TrueLabel and TargetClass to count from 1, or file and label to count from 0."
        )
    return 0


def _own_names(rows: list[Row], labels: dict[str, int], known: dict[int, str]) -> dict[int, str]:
    """The names that the table gives to its labels, if they do not gainsay the model's."""
    names = {
        labels[cell]: name
        for row in rows
        for cell, name in ((row.target, row.target_name), (row.label, row.label_name))
        if name and cell in labels
    }
    labelling.check_names_agree(names, known, "class_names")
    return names


def _paths_of(
    rows: list[Row], table: Path, root: str | os.PathLike[str] | None, labels: dict[str, int]
) -> list[str]:
    base = table.parent if root is None else Path(root).expanduser()
    folders = {
        split: [
            top / inner for inner in (split or table.stem, "") for top in (base, base / "images")
        ]
        for split in {row.split for row in rows}
    }
    folders = {split: list(filter(Path.is_dir, each)) for split, each in folders.items()}
    found = find_files((row.file, folders[row.split]) for row in rows)
    pairs = list(zip(rows, found, strict=True))
    if missing := [f"{row.file} (line {row.line})" for row, path in pairs if path is None]:
        raise InputError(
            f"These images are not in {base} or its images folder: {listed(missing)}. Correct the "
            "names, or set root to the folder that holds them."
        )
    counts = Counter(path for path, _ in {(path, labels[row.label]) for row, path in pairs})
    if torn := [f"{row.file} (line {row.line})" for row, path in pairs if counts[path] > 1]:
        raise InputError(f"These images have more than one label: {listed(torn)}. Keep one each.")
    return [str(path) for path in found]

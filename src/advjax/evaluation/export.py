"""Adversarial examples as PNG files that still fool the model when they are read back."""

import csv
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from advjax.core import hosts, spool
from advjax.core.batching import batch_size_for
from advjax.core.classifier import Classifier
from advjax.core.errors import InputError, check_choice, check_real
from advjax.core.files import as_cell
from advjax.core.inputs import check_images, check_key, check_targets, clean_images
from advjax.core.model_checks import check_problem, count_classes
from advjax.core.norms import NORMS
from advjax.core.output_directory import OutputDirectory
from advjax.data.labelling import ClassNames, by_label
from advjax.data.wording import listed, reading
from advjax.evaluation.repair import Repair
from advjax.evaluation.verdict.result import Verdict

TABLE = "labels.csv"
COLUMNS = (
    *("file", "label", "label_name", "target", "target_name", "prediction", "prediction_name"),
    *("norm", "distance", "source_index", "source_file"),
)
IMAGE_NAME = re.compile(r"advjax_[0-9]{6,}(_[\w-]*)?\.png")
_LONGEST_STEM = 50


class Export(NamedTuple):
    """What `save_pngs` did. `saved`, `lost` and `unchanged` are positions in the images.

    Attributes:
        files, distances, predictions: an entry for each saved example.
        lost: the examples for which no 8-bit image in the ball was found to fool the model.
        unchanged: the images that met the goal with no attack, and so are no examples.
    """

    saved: np.ndarray
    files: list[str]
    distances: np.ndarray
    predictions: np.ndarray
    lost: np.ndarray
    unchanged: np.ndarray


class ExportDirectory(OutputDirectory):
    """The directory of one export."""

    manifest = ".advjax-export.json"
    marker = TABLE
    advice = "choose another directory"
    foreign_reason = "not from an export, or changed since"

    def find_unlisted_files(self, has_manifest: bool) -> Iterable[str]:
        """An export without a manifest consists of its table and the PNGs that it lists."""
        if has_manifest or not (self.path / TABLE).is_file():
            return ()
        with (self.path / TABLE).open(encoding="utf-8-sig", errors="replace") as file:
            if tuple(re.findall(r"\w+", file.readline())) != COLUMNS:
                return ()
            first_cells = (line.partition(",")[0].strip('"') for line in file)
            return [TABLE, *filter(IMAGE_NAME.fullmatch, first_cells)]


def save_pngs(
    folder: str | os.PathLike[str],
    model: Classifier,
    images: Any,
    labels: Any,
    found: Any,
    *,
    norm: str | None = None,
    eps: float | None = None,
    targets: Any = None,
    key: jax.Array | None = None,
    files: Any = None,
    class_names: ClassNames = None,
) -> Export:
    """Writes the examples as PNGs, with a labels.csv for `data.csv`, in place of an earlier export.

    An example that rounding to 8 bits would undo is stretched, or else found anew by a short
    attack. One that still fails is not written, and a warning says so. The earlier export stays
    until the new one is complete. A conflict with any other file raises InputError.

    Args:
        found: a `Result`; or a `Verdict`, whose norm and largest radius are then the defaults.
        eps: no file lies further than this from its clean image. Give it if the attack had one.
        key: needed if the model is random.
        files, class_names: as a `Dataset` has them, for the files' names and the table.

    >>> import advjax, tempfile
    >>> model, images, labels = advjax.models.toy_problem()
    >>> found = advjax.attacks.FGSM(eps=0.1)(model, images, labels)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_pngs(folder, model, images, labels, found, norm="linf", eps=0.1).saved.tolist()
    [0, 1, 2, 3]
    """
    images, labels = check_problem(model, images, labels)
    if images.shape[-1] not in (1, 3):
        raise InputError(f"The images have {images.shape[-1]} channels; a PNG takes 1 or 3.")
    if targets is not None:
        targets = check_targets(targets, labels, count_classes(model, images.shape[1:]))
    if files is not None and len(files) != len(images):
        raise InputError(f"There are {len(files)} files for {len(images)} images; give one each.")
    key = check_key(jax.random.key(0) if key is None and not model.random else key, needed=True)
    points, success, norm, eps = _examples_in(found, images.shape, norm, eps)
    images, names = np.asarray(images), by_label(class_names)
    moved = spool.map_chunks(_differ, images, points)
    wanted, table = np.flatnonzero(success & moved), []
    batch_size = batch_size_for(model, images.shape, forward_only=True)

    sources = {row: "" if files is None else str(files[row]) for row in wanted.tolist()}
    with reading(folder):
        directory = ExportDirectory(Path(folder).expanduser())
    file_names = [TABLE, *map(_file_name, sources, sources.values())]
    hosts.run_on_first(lambda: directory.check_writable(file_names))
    with hosts.stage_on_first(directory) as staging_directory:
        for chunk in spool.chunks(len(wanted), images[0].size // 2):
            rows = wanted[chunk]
            goal = labels[rows], None if targets is None else targets[rows]
            own_key = jax.random.fold_in(key, chunk.start)
            repair = Repair(
                model, clean_images(images, rows), *goal, norm, eps, own_key, batch_size
            )
            predictions = repair.mend(clean_images(points, rows))
            for position in np.flatnonzero(predictions >= 0).tolist():
                row, pixels = int(rows[position]), repair.pixels[position]
                source = sources[row]
                entry = {
                    "file": _file_name(row, source),
                    "source_index": row,
                    "source_file": source,
                }
                entry |= {"norm": norm, "distance": repair.distance(position, pixels)}
                classes = {"label": labels[row], "prediction": predictions[position]}
                classes |= {} if targets is None else {"target": targets[row]}
                table.append(entry | dict(_class_cells(classes, names)))
                _write_png(staging_directory / _file_name(row, source), pixels)
        _write_table(staging_directory / TABLE, table)

    def column(name: str, dtype: type) -> np.ndarray:
        return np.array([entry[name] for entry in table], dtype)

    saved = column("source_index", int)
    if len(lost := np.setdiff1d(wanted, saved)):
        warnings.warn(
            f"{len(lost)} of {len(wanted)} examples were not saved, since no 8-bit image within "
            f"reach fooled the model: images {listed(lost)}. Attack with quantize=True, or with a "
            "confidence.",
            stacklevel=2,
        )
    details = column("file", str).tolist(), column("distance", float), column("prediction", int)
    return Export(saved, *details, lost, np.flatnonzero(success & ~moved))


def _examples_in(
    found: Any, shape: tuple[int, ...], norm: Any, eps: Any
) -> tuple[np.ndarray, np.ndarray, str, float | None]:
    """The points, which of them are successes, and the ball."""
    if eps is not None:
        check_real("eps", eps)
    if isinstance(found, Verdict):
        norm = next(iter(found.examples)) if norm is None and len(found.examples) == 1 else norm
        check_choice("norm", norm, found.examples)
        eps = max(each.eps for each in found.survives if each.norm == norm) if eps is None else eps
        found = found.result(norm)
        inside = found.distance <= NORMS[norm].allowance(eps, int(np.prod(shape[1:])))
        found = found._replace(success=inside)
    check_choice("norm", norm, NORMS)
    if not (hasattr(found, "images") and hasattr(found, "success")):
        raise InputError(f"found is a {type(found).__name__}; give a Result or a Verdict.")
    points, success = np.asarray(check_images(found.images)), np.asarray(found.success, bool)
    if points.shape != shape or success.shape != shape[:1]:
        raise InputError(
            f"The examples have shape {points.shape}, but the images {shape}. Give the images "
            "that were attacked."
        )
    return points, success, norm, None if eps is None else float(eps)


def _differ(images: np.ndarray, points: np.ndarray) -> np.ndarray:
    return (clean_images(images) != clean_images(points)).any(axis=(1, 2, 3))


def _file_name(row: int, source: str) -> str:
    stem = re.sub(r"[^\w-]+", "-", Path(source).stem)[:_LONGEST_STEM]
    return f"advjax_{row:06d}{stem and '_'}{stem}.png"


def _class_cells(classes: dict[str, Any], names: dict[int, str]) -> Iterator[tuple[str, Any]]:
    for role, label in classes.items():
        yield role, int(label)
        yield f"{role}_name", names.get(int(label), "")


def _write_png(path: Path, pixels: np.ndarray) -> None:
    if hosts.is_first():
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(path, "PNG")


def _write_table(path: Path, table: list[dict[str, Any]]) -> None:
    if not hosts.is_first():
        return
    # A spreadsheet needs the byte order mark to read UTF-8, and may split bare text at semicolons.
    options: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "replace", "newline": ""}
    with path.open("w", **options) as file:
        writer = csv.DictWriter(file, COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        for entry in table:
            writer.writerow({k: as_cell(v) if isinstance(v, str) else v for k, v in entry.items()})

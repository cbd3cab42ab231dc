"""Reads a prepared TFDS set without TensorFlow, an example at a time."""

import contextlib
import io
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from advjax.core.errors import InputError
from advjax.data.decoding import Pictures
from advjax.data.selection import check_file_count, sample, split_of
from advjax.data.wording import reading

TFRECORD_HEADER = struct.Struct("<Q4x")  # A record's length, and that length's checksum.
TFRECORD_FOOTER_BYTES = 4


def find_evaluation_split(builder: Any, label_key: str) -> str:
    """The test split, or the validation split if the test split is absent or unlabelled."""
    names = sorted(builder.info.splits)
    for kind in ("test", "val"):
        for name in names:
            if split_of(name) == kind and _has_labels(builder, name, label_key):
                return name
    raise InputError(
        f"{builder.name} has no labelled test or validation split. Set split to a labelled one of "
        f"{', '.join(names)}, or to a slice that the model was not trained on."
    )


def read_split(
    builder: Any, split: str, keys: tuple[str, str], limit: int | None
) -> tuple[Pictures, np.ndarray]:
    """The images, still encoded, and the labels. `keys` names their features."""
    (image_key, label_key), shards = keys, _find_shards(builder, split)
    with reading(f"{builder.name}, split {split!r}"):
        check_file_count(example_count := sum(shard.take for shard in shards))
    rows = sample(max(example_count, 0), limit).tolist()
    if not rows:
        raise InputError(f"The split {split!r} of {builder.name} is empty; choose a wider slice.")
    labels = np.zeros(len(rows), np.int32)
    with _blaming_files(builder):
        example, class_count = _reader(builder, split), builder.info.features[label_key].num_classes
        for position, row in enumerate(rows):
            labels[position] = example(row)[label_key]
            if labels[position] < 0:
                raise _unlabelled(builder, split, label_key)
            if class_count and labels[position] >= class_count:
                raise ValueError(
                    f"example {row} has label {labels[position]} of {class_count} classes"
                )
    pictures = Pictures(
        [f"example {row} of {split}" for row in rows],
        lambda position: io.BytesIO(example(rows[position])[image_key]),
        [shard.filename for shard in shards],
    )
    return pictures, labels


def _find_shards(builder: Any, split: str) -> list[Any]:
    try:
        return builder.info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError):
        names = sorted(builder.info.splits)
        raise InputError(
            f"{builder.name} has no split {split!r}; choose one of {', '.join(names)}, or a slice "
            f"such as '{names[0]}[:1000]'."
        ) from None


def _has_labels(builder: Any, split: str, label_key: str) -> bool:
    with _blaming_files(builder):
        is_empty = not builder.info.splits[split].num_examples
        return not is_empty and _reader(builder, f"{split}[:1]")(0)[label_key] >= 0


def _unlabelled(builder: Any, split: str, label_key: str) -> InputError:
    labelled = [name for name in builder.info.splits if _has_labels(builder, name, label_key)]
    choices = ", ".join(sorted(set(labelled) - {split}))
    return InputError(
        f"The split {split!r} of {builder.name} has images without labels; "
        + (f"set split to one of {choices}." if choices else "choose another set.")
    )


@contextlib.contextmanager
def _blaming_files(builder: Any) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each file format has its own errors.
        raise InputError(
            f"The files in {builder.data_dir} cannot be read ({error}). "
            "Copy them again, or delete that folder to prepare them again."
        ) from error


def _reader(builder: Any, split: str) -> Callable[[int], dict[str, Any]]:
    """Gives the example at any position, in any thread, with its images still encoded."""
    from tensorflow_datasets import core, decode, features

    fields, lock = builder.info.features, threading.Lock()
    skipped = {k: decode.SkipDecoding() for k, v in fields.items() if isinstance(v, features.Image)}
    if builder.info.file_format in (core.FileFormat.TFRECORD, None):  # Old sets name none.
        records = _TFRecords(_find_shards(builder, split))
    else:
        raw = decode.DeserializeMethod.RAW_BYTES
        records = builder.as_data_source(split, deserialize_method=raw)

    def example(row: int) -> dict[str, Any]:
        with lock:
            return fields.deserialize_example_np(records[row], decoders=skipped)

    return example


class _TFRecords:
    """TFDS itself reads this format, its default, only through TensorFlow."""

    def __init__(self, shards: list[Any]) -> None:
        self._paths = [Path(shard.filename) for shard in shards]
        places = (
            (number, *place)
            for number, shard in enumerate(shards)
            for place in _find_records(self._paths[number], shard.skip, shard.take)
        )
        self._places = np.fromiter(places, (np.int64, 3))

    def __getitem__(self, row: int) -> bytes:
        shard, start, length = self._places[row].tolist()
        with self._paths[shard].open("rb") as file:
            file.seek(start)
            return file.read(length)


def _find_records(path: Path, skip: int, take: int) -> Iterator[tuple[int, int]]:
    """Where each record starts, and its length."""
    size, end = path.stat().st_size, 0
    with path.open("rb") as file:
        for number in range(skip + take):
            file.seek(end)
            header = file.read(TFRECORD_HEADER.size)
            (length,) = TFRECORD_HEADER.unpack(header.ljust(TFRECORD_HEADER.size, b"\0"))
            start = end + TFRECORD_HEADER.size
            end = start + length + TFRECORD_FOOTER_BYTES
            if end > size:
                raise EOFError(f"{path.name} is truncated")
            if number >= skip:
                yield start, length

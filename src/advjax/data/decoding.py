"""Many image files as one array, decoded in threads and in flat memory."""

import dataclasses
import functools
import math
import os
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import UnidentifiedImageError
from tqdm import tqdm

from advjax.core import spool
from advjax.core.errors import InputError, check_count, check_real
from advjax.core.preprocessing import Preprocessing, Size
from advjax.data.picture import read_picture
from advjax.data.pixel_cache import cached
from advjax.data.wide_samples import SampleRange, check_ranges, merge_ranges
from advjax.data.wording import GIB, MAX_LISTED, listed

MAX_DECODED_BYTES = 256 * GIB
_THREADS = min(8, os.cpu_count() or 1)
_GLANCE = 16

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Pictures:
    """Encoded images.

    Attributes:
        names: what messages call each.
        file_of: gives the path or the content of the image at a position, in any thread.
        paths: the files that hold them all.
    """

    names: Sequence[str]
    file_of: Callable[[int], str | IO[bytes]]
    paths: Sequence[str]

    @classmethod
    def in_files(cls, paths: Sequence[str], names: Sequence[str]) -> "Pictures":
        if missing := [n for n, path in zip(names, paths, strict=True) if not Path(path).is_file()]:
            raise _unreadable(f"{name} (it is missing, or not a file)" for name in missing)
        return cls(names, paths.__getitem__, paths)


class _ImageInfo(NamedTuple):
    shape: Shape
    sample_range: SampleRange | None


def decode(
    pictures: Pictures,
    size: Size,
    channels: int | None,
    cache_dir: str | os.PathLike[str] | None,
    white_level: float | None = None,
) -> np.ndarray:
    """uint8 [N, H, W, C]. By default the size is the most common, and any colour makes C 3."""
    preprocessing = None if size is None else Preprocessing.from_size(size)
    if channels is None and preprocessing:
        channels = preprocessing.channels
    if channels is not None:
        check_count("channels", channels)
        if channels not in (1, 3):
            raise InputError(f"channels is {channels!r}; give 1 for grey or 3 for colour.")
    if white_level is not None:
        check_real("white_level", white_level, positive=True)
    make = functools.partial(_decode, pictures, preprocessing, channels, white_level)
    options = preprocessing, channels, white_level, list(pictures.names)
    images, note = make() if cache_dir is None else cached(cache_dir, pictures.paths, options, make)
    if note:
        warnings.warn(note, stacklevel=3)
    return images


def _decode(
    pictures: Pictures,
    preprocessing: Preprocessing | None,
    channels: int | None,
    white_level: float | None,
) -> tuple[np.ndarray, str]:
    """The pixels, and a warning if one is due."""

    def choose_preprocessing(shapes: Counter[Shape]) -> Preprocessing:
        chosen = preprocessing or Preprocessing.from_size(_usual_size(shapes))
        return dataclasses.replace(chosen, channels=channels or max(shape[2] for shape in shapes))

    # A glance at a few nearly always tells the shape, which saves reading every file twice.
    count = len(pictures.names)
    glanced = (
        _read(pictures, row, white_level) for row in range(0, count, math.ceil(count / _GLANCE))
    )
    seen = Counter(info.shape for info in glanced if isinstance(info, _ImageInfo))
    first_choice = choose_preprocessing(seen or Counter([(1, 1, 1)]))
    images, shapes = _fill(pictures, first_choice, white_level)
    if first_choice != choose_preprocessing(shapes):
        del images
        images, _ = _fill(pictures, choose_preprocessing(shapes), white_level)
    height, width = images.shape[1:3]
    resized = sum(number for shape, number in shapes.items() if shape[:2] != (height, width))
    if preprocessing or not resized:
        return images, ""
    return images, (
        f"The images differ in size, so {resized:,} of {count:,} were resized and cropped to the "
        f"most common, [{height}, {width}]. Set size to the one that the model expects."
    )


def _usual_size(shapes: Counter[Shape]) -> Shape:
    """The most common [H, W]; of several, the middle one by area."""
    sizes = Counter(shape[:2] for shape in shapes.elements())
    most = max(sizes.values())
    tied = sorted((math.prod(size), size) for size in sizes if sizes[size] == most)
    return tied[(len(tied) - 1) // 2][1]


def _fill(
    pictures: Pictures, preprocessing: Preprocessing, white_level: float | None
) -> tuple[np.ndarray, Counter[Shape]]:
    """The preprocessed pixels, and a count of the shapes that they had."""
    assert preprocessing.channels is not None
    count, shape = len(pictures.names), (*preprocessing.size, preprocessing.channels)
    _check_room(count, shape)
    images = spool.blank((count, *shape), np.uint8)
    shapes: Counter[Shape] = Counter()
    ranges: list[SampleRange] = []
    faults: list[str] = []

    def read_row(row: int) -> _ImageInfo | str:
        def store_pixels(pixels: np.ndarray) -> None:
            images[row] = preprocessing.transform_image(pixels)

        return _read(pictures, row, white_level, store_pixels)

    bar = tqdm(total=count, desc="Reading", unit="image", delay=2, leave=False)
    with bar, ThreadPoolExecutor(_THREADS) as threads:
        for chunk in spool.chunks(count, max(math.prod(shape) // _THREADS, 2**12)):
            rows = range(count)[chunk]
            outcomes = list(threads.map(read_row, rows))
            infos = [outcome for outcome in outcomes if isinstance(outcome, _ImageInfo)]
            shapes.update(info.shape for info in infos)
            ranges = merge_ranges(ranges + [i.sample_range for i in infos if i.sample_range])
            faults += [outcome for outcome in outcomes if isinstance(outcome, str)]
            spool.release(images)
            bar.update(len(rows))
            if len(faults) >= MAX_LISTED:
                break
    if faults:
        raise _unreadable(faults)
    if white_level is None:
        check_ranges(ranges)
    return images, shapes


def _read(
    pictures: Pictures,
    row: int,
    white_level: float | None,
    store_pixels: Callable[[np.ndarray], None] | None = None,
) -> _ImageInfo | str:
    """An image's own shape and sample range, or else its name and what is wrong with it."""
    try:
        image, sample_range = read_picture(pictures.file_of(row), white_level)
        if store_pixels:
            store_pixels(np.atleast_3d(np.asarray(image)))
    except UnidentifiedImageError:
        return f"{pictures.names[row]} (it is damaged, or in an unknown format)"
    except Exception as error:  # Each decoder has its own errors.
        return f"{pictures.names[row]} ({error})"
    return _ImageInfo((image.height, image.width, len(image.getbands())), sample_range)


def _check_room(count: int, shape: Shape) -> None:
    needed, free = count * math.prod(shape), shutil.disk_usage(tempfile.gettempdir()).free
    cause = f"{count:,} images of shape {list(shape)} take {needed / GIB:,.1f} GiB"
    if needed > MAX_DECODED_BYTES:
        raise InputError(
            f"{cause}, past the limit of {MAX_DECODED_BYTES // GIB} GiB. Lower size, or set limit."
        )
    if needed > max(free, spool.MOST_BYTES_IN_MEMORY):
        raise InputError(
            f"{cause}, but {tempfile.gettempdir()} has {free / GIB:.1f} GiB free. Lower size, set "
            "limit, or set TMPDIR to a larger disk."
        )


def _unreadable(faults: Iterable[str]) -> InputError:
    lines = listed(faults, "\n- ")
    return InputError(
        f"These images cannot be read. Copy them again, convert them, or remove them:\n- {lines}"
    )

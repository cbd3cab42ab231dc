"""Images and labels from a NumPy .npz file."""

import contextlib
import math
import os
import warnings
import zipfile
from pathlib import Path

import numpy as np

from advjax.core import spool
from advjax.core.errors import InputError
from advjax.core.inputs import MAX_CLASSES
from advjax.core.preprocessing import Size
from advjax.data.array_resizing import resize_arrays
from advjax.data.dataset import Dataset, apply_class_names
from advjax.data.labelling import ClassNames, by_label
from advjax.data.npz_names import HOW_TO_SAVE, choose_extras, choose_keys
from advjax.data.selection import split_of
from advjax.data.tidy import tidy
from advjax.data.wording import GIB, HOLDS_OBJECTS, reading

MAX_UNPACKED_BYTES = 16 * GIB


def npz(
    path: str | os.PathLike[str],
    split: str = "test",
    train_path: str | os.PathLike[str] | None = None,
    *,
    size: Size = None,
    class_names: ClassNames = None,
) -> Dataset:
    """The arrays `images` and `labels` (or x and y, and the like) of an .npz file.

    `split` picks among names such as x_train and x_test; a file without those is read whole. The
    training split comes from `train_path`, if there is one. Beside the labels, it may hold
    `targets` and `class_names`. The option `class_names` maps those names to a model's labels.
    `size` is that of `folder`, but arrays that already have that size are not cropped again.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/grey.npz", images=np.zeros((2, 8, 8)), labels=[3, 5])
    ...     images, labels = npz(f"{folder}/grey.npz")
    >>> images.shape, labels.tolist()
    ((2, 8, 8, 1), [3, 5])
    """
    known = by_label(class_names)
    path = train_path if train_path is not None and split_of(split) == "train" else path
    with reading(path), _open_archive(Path(path).expanduser()) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.filelist}
        keys = choose_keys(members, split)
        extras = {role: members[key] for role, key in choose_extras(members, *keys).items()}
        _check_unpacked_bytes([*(members[key] for key in keys), *extras.values()])
        images, labels = (_read_array(archive, members[key]) for key in keys)
        targets = _read_array(archive, extras["targets"]) if "targets" in extras else None
        dataset = resize_arrays(tidy(images, labels, targets), size)
        if "class_names" in extras:
            dataset.class_names = _read_names(archive, extras["class_names"], dataset)
        return apply_class_names(dataset, known)


def _open_archive(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except OSError as error:
        raise InputError(f"{error.strerror}; give the path of a readable .npz file.") from None
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise InputError(
            f"It is truncated, or not an .npz file. Copy it again, or write it with {HOW_TO_SAVE}."
        ) from None


def _check_unpacked_bytes(members: list[zipfile.ZipInfo]) -> None:
    size = sum(member.file_size for member in members)
    if size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"Its images and labels unpack to {size / GIB:.1f} GiB, past the limit of "
            f"{MAX_UNPACKED_BYTES // GIB} GiB. Save fewer images, or save them as uint8."
        )


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """What `np.load` returns, but in flat memory."""
    try:
        with archive.open(member) as stream:
            if np.lib.format.read_magic(stream) == (1, 0):
                shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
            else:
                shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(stream)
            if dtype.hasobject:
                raise InputError(f"{member.filename} {HOLDS_OBJECTS}")
            if not dtype.itemsize:  # The file's size would not bound the number of values.
                raise ValueError(f"The type {dtype} has no size.")
            if math.prod(shape) * dtype.itemsize > member.file_size - stream.tell():
                raise EOFError("The header promises more than the file holds.")
            values = spool.blank([math.prod(shape)], dtype)
            for chunk in spool.chunks(len(values), 1):
                content = stream.read(values[chunk].nbytes)
                spool.put(values, chunk, np.frombuffer(content, dtype, len(values[chunk])))
            return values.reshape(shape, order="F" if is_fortran else "C")
    except InputError:
        raise
    except Exception as error:  # Each decompressor, and the header's parser, has its own errors.
        raise InputError(
            f"{member.filename} is damaged. Copy the file again, or write it with {HOW_TO_SAVE}."
        ) from error


def _decode_names(names: np.ndarray) -> list[str]:
    """NumPy does not validate the code points of a stored string."""
    encoding = "utf-8" if names.dtype.kind == "S" else "utf-32-le"
    contents = names.astype(names.dtype.newbyteorder("<")).view(f"V{names.itemsize}").tolist()
    return [content.decode(encoding, errors="replace").rstrip("\0") for content in contents]


def _read_names(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, dataset: Dataset
) -> dict[int, str]:
    """Names are an extra, so a file whose names are of no use still loads."""
    highest = max(each.max() for each in (dataset.labels, dataset.targets) if each is not None)
    with contextlib.suppress(InputError):
        names = _read_array(archive, member)
        if names.ndim == 1 and names.dtype.kind in "SU" and highest < len(names) <= MAX_CLASSES:
            texts = _decode_names(names)
            if len(set(texts)) > len(texts) / 2:  # Or else it has a name for each image.
                return dict(enumerate(texts))
    warnings.warn(
        f"{member.filename} is left out; save it as a list of strings, one for each class.",
        stacklevel=3,
    )
    return {}

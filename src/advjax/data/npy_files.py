"""Images and labels from two NumPy .npy files."""

import os
from pathlib import Path

import numpy as np

from advjax.core.errors import InputError
from advjax.core.preprocessing import Size
from advjax.data.array_resizing import resize_arrays
from advjax.data.dataset import Dataset
from advjax.data.selection import split_of
from advjax.data.tidy import tidy
from advjax.data.wording import HOLDS_OBJECTS, reading


def npy(
    path: str | os.PathLike[str],
    labels_path: str | os.PathLike[str],
    split: str = "test",
    *,
    size: Size = None,
    train_path: str | os.PathLike[str] | None = None,
    train_labels_path: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Images and labels as `np.save` writes them. The images are memory-mapped, and read-only.

    The training split comes from `train_path` and `train_labels_path`. Without those, `split` is
    ignored. `size` is that of `npz`.
    """
    if (train_path is None) != (train_labels_path is None):
        raise InputError("Give both train_path and train_labels_path, or neither.")
    if split_of(split) == "train" and train_path is not None and train_labels_path is not None:
        path, labels_path = train_path, train_labels_path
    images, labels = _map(path), _map(labels_path)
    with reading(f"{path} and {labels_path}"):
        return resize_arrays(tidy(images, labels), size)


def _map(path: str | os.PathLike[str]) -> np.ndarray:
    with reading(path):
        try:
            return np.asarray(np.lib.format.open_memmap(Path(path).expanduser(), "r"))
        except OSError:
            raise
        except Exception as error:  # The header's parser has errors of its own.
            if "Python objects" in str(error):
                raise InputError(f"It {HOLDS_OBJECTS}") from None
            raise InputError(
                "It is truncated, or not an .npy file. Copy it again, or write it with np.save."
            ) from error

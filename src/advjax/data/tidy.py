"""Turns arrays as people save them into a checked Dataset."""

import numpy as np

from advjax.core import spool
from advjax.core.errors import InputError
from advjax.core.inputs import check_images, check_labels
from advjax.data.dataset import Dataset
from advjax.data.labelling import check_label_limit


def tidy(images: np.ndarray, labels: np.ndarray, targets: np.ndarray | None = None) -> Dataset:
    images = _tidy_images(images)
    labels = check_labels(_tidy_labels(labels), len(images))
    check_label_limit(int(labels.max()))
    if targets is not None:
        targets = check_labels(_tidy_labels(targets), len(images), name="targets")
        check_label_limit(int(targets.max()))
    return Dataset(images, labels, targets=targets)


def _tidy_images(images: np.ndarray) -> np.ndarray:
    if images.size == 0:
        raise InputError("The set of images is empty; give at least one image.")
    if images.ndim < 3:
        raise InputError(f"Images have shape {images.shape}; reshape them to [N, H, W, C].")
    if images.ndim == 3:
        images = images[..., None]
    if images.dtype == bool:
        images = spool.map_chunks(lambda part: part * np.uint8(255), images)
    elif images.dtype.kind in "iu":
        _check_integers(images)
        images = _stored_as(images, np.uint8)
    check_images(images)
    return _stored_as(images, np.uint8 if images.dtype == np.uint8 else np.float32)


def _stored_as(images: np.ndarray, dtype: type) -> np.ndarray:
    if images.dtype == dtype and images.flags.c_contiguous:
        return images
    return spool.map_chunks(lambda part: part.astype(dtype), images)


def _check_integers(images: np.ndarray) -> None:
    low = high = images.flat[0]
    for piece in spool.pieces(images):
        low, high = min(low, piece.min()), max(high, piece.max())
        if images.dtype == np.uint8 and high > 1:  # Spares reading the rest of a large file.
            return
    if low < 0 or high > 255:
        raise InputError(
            f"Integer pixels range from {low} to {high}, but must lie in 0-255. "
            "Scale them to floats in [0, 1]."
        )
    if high == 1:
        raise InputError(
            "Integer pixels are all 0 or 1, so 1 could mean white or nearly black. "
            "Convert them to floats in [0, 1]."
        )


def _tidy_labels(labels: np.ndarray) -> np.ndarray:
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.dtype.kind not in "bf":
        return labels
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.int64)
    if (wrong := np.flatnonzero(whole != labels)).size:
        raise InputError(f"Label {wrong[0]} is {labels[wrong[0]]}; give integer class indices.")
    return whole

"""The images for fitting, calibrating and testing a detector. No image is in two parts."""

from typing import NamedTuple

import jax
import numpy as np

from advjax.data import Dataset
from advjax.evaluation.sampling import attack_order


class Splits(NamedTuple):
    """A detector is fitted on `sources`, which may be attacked, and then on `training`.

    Attributes:
        training, spare: of the classifier's training images; `spare` is for an attacker's copy.
        indices: the places of `test` in the data.
    """

    sources: Dataset
    training: Dataset
    spare: Dataset
    calibration: Dataset
    test: Dataset
    indices: np.ndarray


def split(
    data: Dataset, order: np.ndarray, tested: int, held: int, train: Dataset | None, most: int
) -> Splits:
    """The first of `order` are tested, the next `held` calibrate, and as many more are the sources.

    With an `order` from `attack_order`, each part and each of its prefixes is a stratified sample.
    Each of `training` and `spare` has up to `most` images of `train`. They overlap if it is short.
    """
    train = train or _rows(data, order[:0])
    shuffled = attack_order(train.labels, jax.random.key(0))
    tested = min(tested, len(order) - 2 * held)
    indices, calibrating, sources = np.split(order, tested + held * np.arange(3))[:3]
    return Splits(
        sources=_rows(data, sources),
        training=_rows(train, shuffled[:most]),
        spare=_rows(train, shuffled[::-1][:most]),
        calibration=_rows(data, calibrating),
        test=_rows(data, indices),
        indices=indices,
    )


def _rows(data: Dataset, rows: np.ndarray) -> Dataset:
    return Dataset(data.images[rows], data.labels[rows])

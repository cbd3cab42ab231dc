"""An attack's successes on a set of images, each beside harmless noise of the same size."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from advjax.core.classifier import Classifier
from advjax.core.criterion import find_correct
from advjax.core.inputs import to_unit
from advjax.core.norms import room_for
from advjax.data import Dataset
from advjax.engine import Result
from advjax.evaluation.robustness import distances


class Trial(NamedTuple):
    """`rows` are the source images of `examples` and `distances`; `noisy_rows`, of `noisy`."""

    rows: np.ndarray
    examples: np.ndarray
    distances: np.ndarray
    noisy_rows: np.ndarray
    noisy: np.ndarray

    @classmethod
    def of(cls, model: Classifier, data: Dataset, result: Result, norm: str) -> "Trial":
        rows = np.flatnonzero(result.broken)
        clean, examples = to_unit(data.images[rows]), result.images[rows]
        sizes = distances(result, data.images, norm)[rows]
        if not len(rows):
            return cls(rows, examples, sizes, rows, examples)
        noisy = scrambled(clean, examples)
        harmless = find_correct(model, noisy, data.labels[rows])
        return cls(rows, examples, sizes, rows[harmless], noisy[harmless])


def scrambled(clean: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """Each perturbation's values at random places, turned round where [0, 1] has more room."""
    flat = (examples - clean).reshape(len(clean), -1)
    noise = np.random.default_rng(0).permuted(flat, axis=1).reshape(clean.shape)
    blocked = np.asarray(room_for(noise, clean)) < np.minimum(np.abs(noise), 0.5)  # type: ignore[arg-type]
    return np.clip(clean + np.where(blocked, -noise, noise), 0, 1)


def lessons(trials: Collection[Trial]) -> dict[str, Any]:
    """What a supervised detector's `fit` takes from these trials."""
    return {
        "adversarial": _in_turns([(trial.rows, trial.examples) for trial in trials]),
        "noisy": _in_turns([(trial.noisy_rows, trial.noisy) for trial in trials]),
    }


def _in_turns(pairs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """One image for each source row, with the attacks taking turns."""
    rows, images = (np.concatenate(side) for side in zip(*pairs, strict=True))
    turns = np.concatenate([(own - i) % len(pairs) for i, (own, _) in enumerate(pairs)])
    order = np.lexsort((turns, rows))
    return images[order[np.unique(rows[order], return_index=True)[1]]]

"""How often a wrong answer gets past a detector, by what the attacker knows of it."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.batching import batch_size_for
from advjax.core.classifier import Classifier
from advjax.core.criterion import find_adversarial, find_correct
from advjax.core.inputs import to_unit
from advjax.core.norms import NORMS
from advjax.core.unmasking import unmasked
from advjax.data import Dataset
from advjax.detectors import AdaptiveAttack, FittedDetector, guard
from advjax.engine import Result
from advjax.engine.run import run
from advjax.evaluation.detection.trials import Trial
from advjax.evaluation.robustness import share

_DRAWS = 2  # Of a random detector, for each gradient.


class Attackers:
    """They all try the same `rows` of `data`, within `attack`'s ball."""

    def __init__(
        self,
        fitted: FittedDetector,
        attack: AdaptiveAttack,
        data: Dataset,
        rows: np.ndarray,
        keys: tuple[jax.Array, jax.Array],
    ) -> None:
        self._fitted, self._attack, self._data, self._rows = fitted, attack, data, rows
        self._attack_key, self._score_key = keys
        self._guarded = guard(fitted, draws=_DRAWS)

    def figures(self, trials: Mapping[str, Trial], copy: FittedDetector | None) -> dict[str, Any]:
        """Each attacker's success rate on `rows`.

        `robust` has, for every image up to the last of `rows`, whether the guarded model classifies
        it correctly and the attacker failed. Its mean is a robust accuracy.
        """
        rows, (unaware, limited) = self._rows, np.zeros((2, len(self._data.labels)), bool)
        norm, image = NORMS[self._attack.norm], self._data.images[0]
        reach = norm.allowance(self._attack.eps, image.size)
        for trial in trials.values():
            tried = np.isin(trial.rows, rows) & (trial.distances <= reach)
            unaware[self._find_evaded(trial.rows[tried], trial.examples[tried])] = True

        # One size for every run, so that only the first compiles. Idle slots cost as much as busy.
        most = len(rows) if copy is not None else max(1, (~unaware[rows]).sum())
        size = max(4, batch_size_for(self._fitted.model, (most, *image.shape)))
        attempt = functools.partial(self._run, size)
        if copy is not None:
            points = attempt(guard(copy, draws=_DRAWS), rows).images
            limited[self._find_evaded(rows, points)] = True

        won, victim, untested = unaware | limited, self._guarded, 0
        if len(rest := rows[~won[rows]]):
            won[rest] = (found := attempt(victim, rest)).success
            if found.blind.any():
                won[rest] |= attempt(victim := unmasked(victim), rest).success
        # An attack that fails with no limit on the change shows nothing by failing within one.
        if len(rest := rows[~won[rows]]):
            everywhere = norm.size(jnp.ones(image.shape))
            untested = int((~attempt(victim, rest, eps=everywhere).success).sum())
        correct = np.zeros(rows.max() + 1, bool)
        images, labels = to_unit(self._data.images[rows]), self._data.labels[rows]
        correct[rows] = find_correct(self._guarded, images, labels, self._score_key)
        evaded = {"zero_knowledge": unaware, "perfect_knowledge": won}
        return {
            "norm": self._attack.norm,
            "eps": self._attack.eps,
            "images": len(rows),
            "untested": untested,
            "zero_knowledge": share(unaware[rows])._asdict(),
            "limited_knowledge": None if copy is None else share(limited[rows])._asdict(),
            "perfect_knowledge": share(won[rows])._asdict(),
            "robust": {
                name: (correct & ~flags[: len(correct)]).tolist() for name, flags in evaded.items()
            },
        }

    def _run(self, size: int, victim: Classifier, rows: np.ndarray, **changes: Any) -> Result:
        images, labels = (part[rows] for part in self._data)
        how: dict[str, Any] = {"key": self._attack_key, "indices": rows, "batch_size": size}
        with warnings.catch_warnings(action="ignore"):  # The figures say what is untested.
            return run(self._attack.replace(**changes), victim, images, labels, **how)

    def _find_evaded(self, rows: np.ndarray, points: Any) -> np.ndarray:
        """The rows whose point is adversarial for the guarded model."""
        if not len(rows):
            return rows
        # One shape and type for every call, so that the guard compiles once.
        batch = np.resize(points, (len(self._rows), *points.shape[1:]))
        labels = np.resize(self._data.labels[rows], len(batch))
        return rows[
            find_adversarial(self._guarded, batch, labels, key=self._score_key)[: len(rows)]
        ]

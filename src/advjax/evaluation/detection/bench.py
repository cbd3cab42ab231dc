"""Fits, calibrates, tests and attacks detectors, all on the same splits and examples."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from advjax.core.classifier import Classifier
from advjax.core.criterion import find_correct
from advjax.core.defense import unrestricted
from advjax.core.errors import check_count, check_flag
from advjax.core.files import fingerprint
from advjax.core.frozen import Frozen, static
from advjax.core.inputs import to_unit
from advjax.data import Dataset
from advjax.detectors import AdaptiveAttack, Detector, FittedDetector, NotApplicableError, auroc
from advjax.detectors.base import check_scores
from advjax.detectors.parts.looks import Look, shared_looks
from advjax.engine import Attack, Result
from advjax.engine.run import run
from advjax.evaluation.detection.attackers import Attackers
from advjax.evaluation.detection.cost import cost
from advjax.evaluation.detection.separation import separation
from advjax.evaluation.detection.splits import Splits
from advjax.evaluation.detection.trials import Trial, lessons
from advjax.evaluation.verdict.threats import Threat

_CAUTION = 4  # An attacker's copy flags this many times more clean images, to leave some room.


class Protocol(Frozen):
    """How much is spent on a detector.

    Attributes:
        training_images: the most of the classifier's training images to fit it on.
        adaptive_images, adaptive_steps: for the attacker who knows it; the steps are for each form.
        limited: whether an attacker also transfers from a copy, which takes a second fit.
        cross: whether a supervised one is also fitted on each attack alone.
    """

    training_images: int = static(default=5000)
    adaptive_images: int = static(default=32)
    adaptive_steps: int = static(default=100)
    limited: bool = static(default=True)
    cross: bool = static(default=True)

    def validate(self) -> None:
        check_count("protocol.training_images", self.training_images, least=0)
        check_count("protocol.adaptive_images", self.adaptive_images, least=0)
        check_count("protocol.adaptive_steps", self.adaptive_steps)
        check_flag("protocol.limited", self.limited)
        check_flag("protocol.cross", self.cross)


class _Exam(NamedTuple):
    """One model on the test images: which it gets right, and each attack's trial."""

    correct: np.ndarray
    trials: dict[str, Trial]


class Bench:
    """Examples and activations are computed once, for all the detectors that share a model.

    Args:
        ball: the adaptive attacker's.
        known: results of some attacks on `splits.test`, if they have been run already.
    """

    def __init__(
        self,
        model: Classifier,
        splits: Splits,
        attacks: Mapping[str, Attack],
        ball: Threat,
        fpr: float,
        key: jax.Array,
        checkpoints: Path | None = None,
        known: Mapping[str, Result] | None = None,
    ) -> None:
        self.model, self.splits, self.attacks = unrestricted(model), splits, attacks
        self.ball, self.fpr, self._checkpoints, self._known = ball, fpr, checkpoints, known or {}
        self._attack_key, self._fit_key, self._copy_key, self._key = jax.random.split(key, 4)
        self._trials: dict[str, dict[str, Trial]] = {}
        self._looks: dict[str, Look] = {}
        self._own_exam: _Exam | None = None

    def assess(self, detector: Detector, protocol: Protocol) -> dict[str, Any]:
        """The detector's figures, as plain data. `scores` has None for an image that has none."""
        with shared_looks(self._looks):
            fitted = self._fitted(detector, protocol)
            images, labels = self.splits.test
            exam = self._exam(fitted.model)
            figures: dict[str, Any] = {
                "name": type(detector).__name__,
                "clean_accuracy": float(np.mean(fitted.answers(images, key=self._key) == labels)),
                **self._tested(fitted, exam, noise=True),
            }
            figures["cost"] = cost(fitted, images, self._key)
            figures["cross"] = self._cross(detector, protocol) if protocol.cross else {}
            figures["adaptive"] = self._adaptive(detector, fitted, exam, protocol)
        return figures

    def trials(self, model: Classifier, data: Dataset) -> dict[str, Trial]:
        if (name := fingerprint((model, data))) not in self._trials:
            known = self._known if model is self.model and data is self.splits.test else {}
            how: dict[str, Any] = {"key": self._attack_key, "checkpoints": self._checkpoints}
            trials = {}
            for label, attack in self.attacks.items():
                result = known.get(label) or run(attack, model, *data, **how)
                trials[label] = Trial.of(model, data, result, self.ball.norm)
            self._trials[name] = trials
        return self._trials[name]

    @functools.cached_property
    def _source_trials(self) -> dict[str, Trial]:
        return self.trials(self.model, self.splits.sources)

    def _exam(self, model: Classifier) -> _Exam:
        """Kept for the bench's own model, which most detectors leave as it is."""
        if model is self.model and self._own_exam:
            return self._own_exam
        correct = find_correct(model, *self.splits.test)
        if not correct.any():
            raise NotApplicableError("The model gets none of the test images right.")
        exam = _Exam(correct, self.trials(model, self.splits.test))
        if model is self.model:
            self._own_exam = exam
        return exam

    def _fitted(
        self, detector: Detector, protocol: Protocol, attack: str = "", copy: bool = False
    ) -> FittedDetector:
        """Fitted on one attack or on all, and calibrated on correctly classified images."""
        sources, taught = self.splits.sources, {}
        more, key = (
            (self.splits.spare, self._copy_key) if copy else (self.splits.training, self._fit_key)
        )
        images = [sources.images, more.images]
        images = images if sources.images.dtype == more.images.dtype else list(map(to_unit, images))
        data = np.concatenate(images), np.concatenate([sources.labels, more.labels])
        if detector.supervised and not self.model.random:
            trials = self._source_trials
            taught = lessons([trials[attack]] if attack else trials.values())
        most = min(len(sources.labels) + protocol.training_images, detector.most_images or 2**31)
        fitted = detector.fit(self.model, *(part[:most] for part in data), key=key, **taught)
        held, labels = self.splits.calibration
        correct = held[find_correct(fitted.model, held, labels)]
        fpr = max(self.fpr, min(_CAUTION * self.fpr, 0.5)) if copy else self.fpr
        return fitted.calibrate(correct, fpr=fpr, key=self._key)

    def _tested(self, fitted: FittedDetector, exam: _Exam, noise: bool) -> dict[str, Any]:
        (images, labels), correct = self.splits.test, exam.correct

        def scored(rows: Any, points: np.ndarray) -> np.ndarray:
            scores = np.full(len(labels), np.nan, np.float32)
            scores[rows] = check_scores(fitted.score(points, key=self._key)) if len(points) else 0
            return scores

        clean, threshold = scored(slice(None), to_unit(images)), np.float32(fitted.threshold)
        negatives, attacks, scores = np.where(correct, clean, np.nan), {}, {}
        fpr = float(np.mean(clean[correct] > threshold))
        for name, trial in exam.trials.items():
            scores[name] = own = scored(trial.rows, trial.examples)
            if not len(trial.rows):
                continue
            flagged = float(np.mean(own[trial.rows] > threshold))
            attacks[name] = separation(negatives, own) | {"flagged": flagged}
            attacks[name]["accuracy"] = (flagged + 1 - fpr) / 2
            if noise:
                noisy = scored(trial.noisy_rows, trial.noisy)[trial.noisy_rows]
                harmless = np.concatenate([clean[correct], noisy])
                attacks[name]["auroc_with_noise"] = auroc(harmless, own[trial.rows])
                attacks[name]["noise_flagged"] = (
                    float(np.mean(noisy > threshold)) if len(noisy) else None
                )
        return {
            "threshold": float(threshold),
            "negatives": int(correct.sum()),
            "fpr": fpr,
            "fpr_with_misclassified": float(np.mean(clean > threshold)),
            "attacks": attacks,
            "scores": {
                "clean": clean.tolist(),
                "negatives": _listed(negatives),
                "attacks": {name: _listed(own) for name, own in scores.items()},
            },
        }

    def _cross(self, detector: Detector, protocol: Protocol) -> dict[str, Any]:
        """By the attack that it was fitted on, then by the attack tested."""
        if not detector.supervised or len(self.attacks) < 2:
            return {}
        matrix = {}
        for name, trial in self._source_trials.items():
            if len(trial.rows) >= 4:
                fitted = self._fitted(detector, protocol, name)
                exam = self._exam(fitted.model)
                matrix[name] = self._tested(fitted, exam, noise=False)["attacks"]
        return matrix

    def _adaptive(
        self, detector: Detector, fitted: FittedDetector, exam: _Exam, protocol: Protocol
    ) -> Any:
        rows = np.flatnonzero(exam.correct)[: protocol.adaptive_images]
        if not len(rows) or self.ball.norm not in AdaptiveAttack.norms:
            return None
        attack = AdaptiveAttack(
            **self.ball._asdict(),
            steps=protocol.adaptive_steps,
            quantize=any(each.quantize for each in self.attacks.values()),
        )
        copy = self._fitted(detector, protocol, copy=True) if protocol.limited else None
        attackers = Attackers(fitted, attack, self.splits.test, rows, (self._attack_key, self._key))
        return attackers.figures(exam.trials, copy)


def _listed(scores: np.ndarray) -> list[float | None]:
    return [None if np.isnan(score) else score for score in scores.tolist()]

"""The measurements behind the field's story, each a share of images that survive."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from advjax import attacks, certify
from advjax.core.batching import predict
from advjax.core.classifier import Classifier
from advjax.core.criterion import find_adversarial, find_correct
from advjax.core.inputs import clean_images
from advjax.detectors import Detector
from advjax.engine import Attack, Result
from advjax.engine.run import run
from advjax.evaluation.detection import Bench, Protocol, Splits
from advjax.evaluation.robustness import share, worst_case
from advjax.evaluation.study import Shown
from advjax.evaluation.verdict import Verdict, evaluate
from advjax.evaluation.verdict.threats import Threat

PLAIN, SOURCE, DISTILLED = "Undefended", "Source", "Distilled"
HARDENED, PROVABLE = "PGD-trained", "IBP-trained"
OTHER_NORMS = "l2", "l0"


class Story:
    """Attacks `splits.test` on `models`, which has one for each of the names above.

    Attributes:
        rows: each share as plain data, with its model and its test in words.
        examples: by row, what the attacks found.
        detection: as `Bench.assess` gives it.
    """

    def __init__(
        self,
        models: Mapping[str, Classifier],
        splits: Splits,
        radii: Mapping[str, float],
        key: jax.Array,
        checkpoints: Path | None = None,
    ) -> None:
        self._models, self._splits, self._radii = models, splits, radii
        self._how: dict[str, Any] = {"key": key, "checkpoints": checkpoints}
        self.ball = Threat("linf", radii["linf"])
        self.images, self.labels = clean_images(splits.test.images), splits.test.labels
        self.rows: dict[str, dict[str, Any]] = {}
        self.examples: dict[str, Shown] = {}
        self.detection: dict[str, Any] = {}
        self._correct = {
            name: find_correct(model, self.images, self.labels, key)
            for name, model in models.items()
        }
        for name, correct in self._correct.items():
            self._count(f"{name} clean", name, "clean", None, correct)

    def access(self, queries: int) -> None:
        eps, limit = self.ball.eps, f"{queries:,} queries"
        self._attack("gradients", PLAIN, "PGD", attacks.PGD(eps=eps))
        self._attack("scores", PLAIN, f"Square, {limit}", attacks.Square(eps=eps, queries=queries))
        hops = attacks.HopSkipJump(norm="linf", queries=queries, good_enough=eps)
        self._attack("labels", PLAIN, f"HopSkipJump, {limit}", hops)

    def transfer(self) -> None:
        noise = self.ball.eps * jax.random.rademacher(self._how["key"], self.images.shape)
        noisy = np.clip(self.images + noise, 0, 1)
        fooled = find_adversarial(self._models[PLAIN], noisy, self.labels, key=self._how["key"])
        self._count("noise", PLAIN, "random signs", self.ball, self._correct[PLAIN] & ~fooled)
        attack = attacks.Transfer(
            source=self._models[SOURCE], attack=attacks.MIFGSM(eps=self.ball.eps)
        )
        self._attack("transfer", PLAIN, "MI-FGSM on the source", attack)

    def masking(self) -> None:
        naive = attacks.PGD(eps=self.ball.eps, loss="plain_ce")
        self._attack("masked", DISTILLED, "PGD on plain cross-entropy", naive)
        self._judge("unmasked", DISTILLED, self.ball)

    def detector(self, detector: Detector, protocol: Protocol, fpr: float) -> None:
        unaware = {"PGD": attacks.PGD(eps=self.ball.eps, stop_early=False)}
        bench = Bench(self._models[PLAIN], self._splits, unaware, self.ball, fpr, **self._how)
        self.detection = bench.assess(detector, protocol)
        found, name = self.detection["adaptive"], "Detector"
        tests = {"zero_knowledge": "PGD that ignores it", "perfect_knowledge": "adaptive attack"}
        for row, test in tests.items():
            self._count(row, name, test, self.ball, found["robust"][row])

    def holding(self) -> None:
        self._judge("hardened", HARDENED, self.ball)
        verdict = self._judge("provable", PROVABLE, self.ball, certificate=certify.IBP())
        self._count("certified", PROVABLE, "proved", self.ball, verdict.certified[self.ball])

    def norms(self) -> None:
        for norm in OTHER_NORMS:
            for row, name in {"plain": PLAIN, "hardened": HARDENED}.items():
                self._judge(f"{row} {norm}", name, Threat(norm, self._radii[norm]))

    def _attack(self, row: str, name: str, test: str, attack: Attack) -> None:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as doubts:
            result = run(attack, self._models[name], self.images, self.labels, **self._how)
        survives = worst_case(result, self.images, dict([self.ball])).union
        self._found(row, name, test, self.ball, result, survives)
        self.rows[row]["checks"] = [str(doubt.message) for doubt in doubts]

    def _judge(self, row: str, name: str, ball: Threat, **options: Any) -> Verdict:
        model, how = self._models[name], ball._asdict() | self._how | options
        with warnings.catch_warnings(action="ignore"):  # Its checks are reported with the row.
            verdict = evaluate(model, self.images, self.labels, **how)
        self._found(row, name, "the verdict", ball, verdict.result(ball.norm), verdict.robust)
        self.rows[row] |= {"trusted": verdict.trusted, "checks": list(map(str, verdict.fired))}
        return verdict

    def _found(
        self, row: str, name: str, test: str, ball: Threat, result: Result, survives: np.ndarray
    ) -> None:
        self._count(row, name, test, ball, survives)
        predictions = predict(self._models[name], result.images)
        self.examples[row] = Shown(ball.norm, result._replace(success=~survives), predictions)

    def _count(self, row: str, name: str, test: str, ball: Threat | None, survives: Any) -> None:
        self.rows[row] = {"model": name, "test": test, "within": ball and str(ball)}
        self.rows[row] |= {"images": len(survives), **share(survives)._asdict()}
        self.rows[row] |= {"trusted": True, "checks": []}

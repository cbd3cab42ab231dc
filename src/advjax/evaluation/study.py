"""A study: a verdict and attacks on a model, then a detector against what the attacks found."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from advjax.attacks import Transfer
from advjax.attacks.learner import Learner
from advjax.attacks.transfer.substitute import FittedSubstitute
from advjax.core import spool
from advjax.core.batching import batch_size_for
from advjax.core.classifier import Classifier
from advjax.core.criterion import compute_outputs, find_correct
from advjax.core.defense import Defense, defenses_in, peeled, unrestricted
from advjax.core.errors import InputError, check_count, check_flag, check_real
from advjax.core.frozen import Frozen, static
from advjax.core.inputs import clean_images
from advjax.core.model_checks import check_problem, count_classes
from advjax.data import Dataset
from advjax.detectors import Detector, NotApplicableError
from advjax.detectors.base import calibration_rank
from advjax.engine import Attack, Result
from advjax.engine.run import run
from advjax.evaluation.detection import Bench, Protocol, split
from advjax.evaluation.robustness import (
    Curve,
    QueryCurve,
    WorstCase,
    accuracy_curve,
    distances,
    mark_incorrect,
    query_curve,
    worst_case,
)
from advjax.evaluation.sampling import attack_order
from advjax.evaluation.similarity import pass_score, ssim
from advjax.evaluation.verdict import Verdict, evaluate
from advjax.evaluation.verdict.threats import Threat, threats_from, widest

_IMAGES_TO_LEARN_FROM = 150


class _AttackRun(NamedTuple):
    recipe: Attack | Learner
    attack: Attack
    radius: float
    result: Result
    targets: np.ndarray | None
    seconds: float


class Outcome(NamedTuple):
    """In `result`, every image that the study does not count as correct is at distance 0."""

    recipe: Attack | Learner
    attack: Attack
    radius: float
    is_minimum_norm: bool  # Otherwise its distances only bound the minimum from above.
    result: Result
    nearest: np.ndarray  # Each image's least distance, counting the runs for `curve`.
    predictions: np.ndarray
    curve: Curve
    queries: QueryCurve | None
    ssim: np.ndarray
    pass_score: np.ndarray
    training: dict[str, Any]  # The figures of a substitute.
    targets: np.ndarray | None
    seconds: float


class Shown(NamedTuple):
    norm: str
    result: Result
    predictions: np.ndarray


class Judgement(NamedTuple):
    verdict: Verdict
    predictions: np.ndarray  # On its images.
    seconds: float


@dataclasses.dataclass(frozen=True)
class Study:
    """Arrays have one entry per attacked image; `indices` are their places in the data."""

    model: Classifier
    indices: np.ndarray
    images: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray
    correct: np.ndarray
    classes: int
    radii: dict[str, float]  # The first is the headline's.
    worst: WorstCase
    judgement: Judgement | None
    outcomes: dict[str, Outcome]
    detection: dict[str, Any] | None  # As `Bench.assess` gives it, with a score for each image.
    defenses: list[Defense]
    warnings: list[str]
    class_names: Mapping[int, str]
    files: np.ndarray | None

    @property
    def norm(self) -> str:
        return next(iter(self.radii))

    @functools.cached_property
    def shown(self) -> dict[str, Shown]:
        """What each attack found, and the verdict too."""
        found = {
            name: Shown(outcome.attack.norm, outcome.result, outcome.predictions)
            for name, outcome in self.outcomes.items()
        }
        if self.judgement:
            verdict, predictions, _ = self.judgement
            norm = next(iter(verdict.distances))
            result = verdict.result(norm)._replace(images=verdict.images, success=~verdict.robust)
            result = result._replace(distance=distances(result, self.images, norm))
            found["Verdict"] = Shown(norm, result, predictions)
        return found

    @property
    def robust(self) -> np.ndarray:
        """Whether each image survives in the headline's ball; with no attacks, in the verdict's."""
        return self.worst.survives[self.norm] if self.outcomes else self.worst.union


class Plan(Frozen):
    """How much a study does. conf/config.yaml explains each setting."""

    images: int = static()
    detector_images: int = static()
    fpr: float
    curve_points: int = static()
    batch_size: int | None = static()
    targeted: bool = static(default=False)

    def held(self, count: int) -> int:
        """How many of `count` images a detector is fitted on, and calibrated on."""
        return min(self.detector_images, count // 3)

    def validate(self) -> None:
        for name in ("images", "detector_images", "curve_points"):
            check_count(name, getattr(self, name))
        check_real("fpr", self.fpr, positive=True, below=1)
        check_flag("targeted", self.targeted)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)


def conduct(
    model: Classifier,
    data: Dataset,
    attacks: Mapping[str, Attack | Learner],
    detector: Detector | None,
    plan: Plan,
    *,
    radii: Mapping[str, float],
    key: jax.Array,
    verdict: Mapping[str, Any] | None = None,
    protocol: Protocol | None = None,
    training: Dataset | None = None,
    checkpoints: Path | None = None,
) -> Study:
    """Attacks a stratified sample of `data`. The detector and a `Learner` fit on other images.

    `radii` serve the attacks that have none. `verdict` has the arguments of `evaluate`; with no
    `eps`, it takes the first attack's ball. `training` has more images for the detector to fit on.
    """
    if certificate := verdict and verdict.get("certificate"):
        subject = certificate.subject(unrestricted(model))
        model = subject if subject.random and not model.random else model  # Smoothing adds noise.
    check_problem(model, *data)
    if plan.targeted and data.targets is None:
        raise InputError("targeted=true needs data with targets, such as a CSV with that column.")
    order_key, attack_key, fit_key, score_key = jax.random.split(key, 4)
    order = attack_order(data.labels, order_key)
    held = plan.held(len(order))
    if detector is not None:
        try:
            calibration_rank(held, plan.fpr)
        except InputError as error:
            raise InputError(
                f"{error} A third of the data at most is used; or set detector=none."
            ) from None

    learns = any(isinstance(attack, Learner) for attack in attacks.values())
    if learns and len(order) < 3:
        raise InputError("This attack learns from images that it does not attack; give 3 or more.")
    spare = order[len(order) - learns * min(_IMAGES_TO_LEARN_FROM, len(order) // 3) :]
    available = order[: len(order) - len(spare)]
    indices = available[: plan.images] if plan.images < len(available) else np.sort(available)
    clean, labels = clean_images(data.images, indices), data.labels[indices]

    targets, files = (None if x is None else x[indices] for x in (data.targets, data.files))
    # One batch size for all runs, so that those of a curve compile nothing.
    size = plan.batch_size or batch_size_for(model, clean.shape)
    how: dict[str, Any] = {"key": attack_key, "batch_size": size, "checkpoints": checkpoints}
    how["indices"] = indices

    def run_attack(
        recipe: Attack | Learner, attack: Attack | Learner, targets: np.ndarray | None = None
    ) -> _AttackRun:
        start = time.perf_counter()
        if isinstance(attack, Learner):
            attack = attack.fit(model, data.images[spare], data.labels[spare], key=fit_key)
        result = run(attack, model, clean, labels, targets=targets, **how)
        seconds, radius = time.perf_counter() - start, attack.radius(clean.shape[1:])
        radius = radii[attack.norm] if radius is None else radius
        return _AttackRun(recipe, attack, radius, result, targets, seconds)

    runs = {name: run_attack(recipe, recipe) for name, recipe in attacks.items()}
    if bare := _undefended(model, clean):
        for name, recipe in attacks.items():
            if isinstance(recipe, Attack):
                runs[f"{name} (unaware)"] = run_attack(recipe, Transfer(source=bare, attack=recipe))
    doubts: list[str] = []
    results = {name: found.result for name, found in runs.items()}
    # The first attack in each norm sets its radius.
    limits: dict[str, float] = {}
    for found in runs.values():
        limits.setdefault(found.attack.norm, found.radius)
    detection = None
    if detector is not None:
        protocol, ball = protocol or Protocol(limited=False), Threat(*next(iter(limits.items())))
        splits = split(data, order, len(indices), held, training, protocol.training_images)
        sorter = np.argsort(indices)
        positions = sorter[np.searchsorted(indices, splits.indices, sorter=sorter)]
        tested = jax.tree.map(lambda array: spool.gather(array, positions), results)
        bench = Bench(
            model, splits, _for_detector(runs), ball, plan.fpr, score_key, checkpoints, tested
        )
        try:
            detection = bench.assess(detector, protocol)
            detection["scores"] = _scatter_scores(detection["scores"], positions, len(indices))
        except NotApplicableError as error:
            doubts.append(f"The detector was left out. {error}")
    for name, recipe in attacks.items() if plan.targeted else ():
        if isinstance(recipe, Attack) and recipe.can_target:
            runs[f"{name} (targeted)"] = run_attack(recipe, recipe, targets)
        else:
            doubts.append(f"{name} cannot be aimed at each image's target.")

    judgement, found_by_any = None, [found.result for found in runs.values()]
    if verdict is not None:
        balls = dict([next(iter(limits.items()))]) if verdict["eps"] is None else verdict["eps"]
        threats = threats_from(verdict["norm"], balls)
        if certificate:
            threats = _with_curve(threats, certificate.norm, radii, plan.curve_points)
        norms, sizes = zip(*threats, strict=True)
        judgement = _judge(
            model,
            clean,
            labels,
            key=key,
            checkpoints=checkpoints,
            **{**verdict, "norm": norms, "eps": sizes},
        )
        limits = limits or dict(widest(judgement.verdict.survives))
        found_by_any += map(judgement.verdict.result, judgement.verdict.examples)
    # One set for all figures, since each run on a random model judges the clean images afresh.
    correct = judgement.verdict.correct if judgement else find_correct(model, clean, labels, key)
    outcomes = {
        name: _measure_run(found, model, clean, labels, correct, plan.curve_points, how)
        for name, found in runs.items()
    }
    nearest = worst_case(found_by_any, clean, limits).distances
    for outcome in outcomes.values():
        nearest[outcome.attack.norm] = np.minimum(nearest[outcome.attack.norm], outcome.nearest)
    nearest = {norm: np.where(correct, values, 0) for norm, values in nearest.items()}
    return Study(
        model=model,
        indices=indices,
        images=clean,
        labels=labels,
        predictions=_predicted(model, clean, key),
        correct=correct,
        classes=count_classes(model, clean.shape[1:]),
        radii=limits,
        worst=WorstCase.from_distances(nearest, limits, clean[0].size),
        judgement=judgement,
        outcomes=outcomes,
        detection=detection,
        defenses=defenses_in(model),
        warnings=doubts,
        class_names=data.class_names,
        files=files,
    )


def _measure_run(
    found: _AttackRun,
    model: Classifier,
    images: np.ndarray,
    labels: np.ndarray,
    correct: np.ndarray,
    curve_points: int,
    settings: dict[str, Any],
) -> Outcome:
    """`settings` go to the further runs that the curves need."""
    attack, result, key = found.attack, mark_incorrect(found.result, ~correct), settings["key"]
    problem, settings = (model, images, labels), settings | {"targets": found.targets}
    curve, nearest = accuracy_curve(attack, result, *problem, curve_points, **settings)
    queries, training = None, {}
    if attack.access != "gradients" and attack.max_steps:
        queries = query_curve(attack, result, *problem, found.radius, **settings)
    if isinstance(attack, FittedSubstitute):
        agreement = attack.agreement(model, images, key)
        training = {"training_queries": attack.queries_used, "agreement": agreement}
    has_budget = attack.radius(images.shape[1:]) is not None
    return Outcome(
        **found._replace(result=result)._asdict(),
        is_minimum_norm=not has_budget and not getattr(found.recipe, "good_enough", 0),
        nearest=nearest,
        predictions=_predicted(model, result.images, key),
        curve=curve,
        queries=queries,
        ssim=ssim(result.images, images),
        pass_score=pass_score(result.images, images),
        training=training,
    )


def _judge(model: Classifier, images: Any, labels: Any, **settings: Any) -> Judgement:
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FAIL")  # The report shows the checks.
        verdict = evaluate(model, images, labels, **settings)
    seconds = time.perf_counter() - start
    return Judgement(verdict, _predicted(model, verdict.images, settings["key"]), seconds)


def _for_detector(runs: dict[str, _AttackRun]) -> dict[str, Attack]:
    """Examples from an attack that stops early lie on the boundary, which flatters a detector."""
    attacks = {name: found.attack for name, found in runs.items()}
    return attacks | {
        f"{name} (all steps)": attack.replace(stop_early=False)
        for name, attack in attacks.items()
        if attack.eps is not None and vars(attack).get("stop_early")
    }


def _scatter_scores(scores: Any, positions: np.ndarray, image_count: int) -> Any:
    """Moves the entries of each list in `scores` to `positions`, with None at other positions."""
    if isinstance(scores, dict):
        return {name: _scatter_scores(own, positions, image_count) for name, own in scores.items()}
    scattered = np.full(image_count, None)
    scattered[positions] = scores
    return scattered.tolist()


def _predicted(model: Classifier, images: Any, key: jax.Array) -> np.ndarray:
    """Each image's most frequent class over the model's draws. A rejection counts as a class."""
    classes = compute_outputs(model, images, key).argmax(axis=-1)
    return np.array([np.bincount(draws).argmax() for draws in classes.T])


def _undefended(model: Classifier, images: Any) -> Classifier | None:
    """What an attacker sees who misses the defences on the input, if it takes these images."""
    inner, defenses = peeled(model)
    if not any(defense.changes_images for defense in defenses):
        return None
    try:
        count_classes(inner, images.shape[1:])
    except InputError:
        return None
    return inner


def _with_curve(
    threats: list[Threat], norm: str, radii: Mapping[str, float], points: int
) -> list[Threat]:
    """The threats, with evenly spaced radii in a certificate's norm unless it has several."""
    own = [threat for threat in threats if threat.norm == norm] or [Threat(norm, radii[norm])]
    if len(own) > 1:
        return threats
    return threats + [Threat(norm, eps) for eps in np.linspace(own[0].eps, 0, points, False)]

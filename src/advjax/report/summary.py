"""A study's figures, as plain data and as tables."""

import dataclasses
from typing import Any

import numpy as np

from advjax.evaluation.robustness import WorstCase, share
from advjax.evaluation.study import Judgement, Outcome, Study
from advjax.evaluation.verdict.result import headline_of
from advjax.evaluation.verdict.threats import NORM_NAMES, Threat, widest

Table = list[dict[str, str]]


def summarise(study: Study) -> dict[str, Any]:
    """The figures in results.json. One that is undefined or infinite is None."""
    correct = study.correct
    figures: dict[str, Any] = {
        "task": "study" if study.outcomes else "evaluate",
        "images": len(correct),
        "norm": study.norm,
        "eps": study.radii[study.norm],
        "clean_accuracy": share(correct)._asdict(),
        "robust_accuracy": share(study.robust)._asdict(),
        "verdict": study.judgement and _verdict(study.judgement),
        "attacks": {name: _attack(outcome, study) for name, outcome in study.outcomes.items()},
        "worst_case": {
            "norms": {
                norm: {
                    "eps": study.radii[norm],
                    "robust_accuracy": share(flags)._asdict(),
                    "median_distance": _compute_median_minimum_distance(study, norm),
                }
                for norm, flags in study.worst.survives.items()
            },
            "union": share(study.worst.union)._asdict(),
        },
        "detector": study.detection,
        "defenses": [
            {"name": type(defense).__name__, "broken": defense.broken or None}
            for defense in study.defenses
        ],
        "warnings": list(study.warnings),
    }
    if not study.judgement:  # Otherwise a check says so.
        figures["warnings"] += [defense.warning for defense in study.defenses if defense.broken]
    if not study.judgement and share(correct).low <= 1 / study.classes:
        figures["warnings"].append(
            "Clean accuracy is not clearly above chance; check the model's data and preprocessing."
        )
    ball = Threat(study.norm, study.radii[study.norm])
    if study.judgement and ball not in study.judgement.verdict.survives:
        figures["warnings"].append(
            f"The verdict is for another ball than {ball}, so the headline has not been checked."
        )
    for name, outcome in study.outcomes.items():
        attack, result = outcome.attack, outcome.result
        figures["warnings"] += [f"{name}: {message}" for message in result.warnings()]
        if (getattr(attack, "step_size", None) or np.inf) * attack.length < (attack.eps or 0):
            figures["warnings"].append(f"{name}: its steps are too short to reach the radius.")
    return figures


def headline(study: Study) -> str:
    balls = [Threat(*ball) for ball in study.radii.items()][: 1 if study.outcomes else None]
    trusted = not study.judgement or study.judgement.verdict.trusted
    return headline_of(study.robust, study.correct, balls, trusted)


def verdict_notes(study: Study) -> list[str]:
    assert study.judgement is not None
    verdict, _, seconds = study.judgement
    balls = " and ".join(map(str, widest(verdict.survives)))
    alone = f"The verdict leaves {verdict.robust_accuracy:.1%} within {balls}, in {seconds:.0f} s."
    return [" ".join([alone, *verdict.details()])]


def ball_table(figures: dict[str, Any]) -> Table:
    """The verdict in each ball; empty if the headline says it all."""
    threats = sorted(figures["verdict"]["threats"], key=lambda ball: (ball["norm"], ball["eps"]))
    certificate, rows = figures["verdict"]["settings"]["certificate"], []
    for ball in threats:
        row = {"Within": str(Threat(ball["norm"], ball["eps"]))}
        if certificate:
            proved = ball["certified_accuracy"]
            row[f"Certified by {certificate['name']}"] = shown(proved and proved["value"], ".1%")
        rows.append(row | {"Survive the attacks": f"{ball['robust_accuracy']['value']:.1%}"})
    return rows if certificate or len(rows) > 1 else []


def check_table(figures: dict[str, Any]) -> Table:
    return [
        {"Check": check["name"], "Status": check["status"], "Finding": check["finding"]}
        for check in figures["verdict"]["checks"]
    ]


def attack_table(figures: dict[str, Any]) -> Table:
    return [
        {
            "Attack": name,
            "Norm": NORM_NAMES[attack["settings"]["norm"]],
            "Radius": "any" if attack["unbounded"] else f"{attack['eps']:.4g}",
            "Broken": str(attack["broken"]),
            "Not broken": str(attack["not_broken"]),
            "Already wrong": str(attack["already_misclassified"]),
            "Median distance": shown(attack["median_distance"], ".4g"),
            "Passes per image": f"{attack['passes'] / figures['images']:,.0f}",
            "Seconds": f"{attack['seconds']:.1f}",
        }
        for name, attack in figures["attacks"].items()
    ]


def norm_table(figures: dict[str, Any]) -> Table:
    worst = figures["worst_case"]
    rows = {NORM_NAMES[norm]: found for norm, found in worst["norms"].items()}
    return [
        {
            "Norm": name,
            "Radius": shown(found.get("eps"), ".4g"),
            "Survive": f"{found['robust_accuracy']['value']:.1%}",
            "Median distance": shown(found.get("median_distance"), ".4g"),
        }
        for name, found in (rows | {"All": {"robust_accuracy": worst["union"]}}).items()
    ]


def substitute_notes(figures: dict[str, Any]) -> list[str]:
    return [
        f"{name} was trained with {attack['training_queries']:,} queries, and agrees with the "
        f"model on {attack['agreement']:.1%} of the attacked images."
        for name, attack in figures["attacks"].items()
        if "agreement" in attack
    ]


def _verdict(judgement: Judgement) -> dict[str, Any]:
    verdict = judgement.verdict
    proved = {threat: share(flags)._asdict() for threat, flags in verdict.certified.items()}
    return {
        "robust_accuracy": share(verdict.robust)._asdict(),
        "threats": [
            threat._asdict()
            | {"robust_accuracy": share(flags)._asdict(), "certified_accuracy": proved.get(threat)}
            for threat, flags in verdict.survives.items()
        ],
        "trusted": verdict.trusted,
        "broken_by": verdict.broken_by,
        "eight_bit_share": verdict.eight_bit_share,
        "forward_passes": int(verdict.forward_passes.sum()),
        "backward_passes": int(verdict.backward_passes.sum()),
        "seconds": judgement.seconds,
        "settings": verdict.settings,
        "checks": [check._asdict() | {"images": check.images.tolist()} for check in verdict.checks],
    }


def _compute_median_minimum_distance(study: Study, norm: str) -> float | None:
    """None unless an attack minimised this norm: any other's distances reflect its own radius."""
    minimised = {each.attack.norm for each in study.outcomes.values() if each.is_minimum_norm}
    return _median(study.worst.distances[norm][study.correct]) if norm in minimised else None


def _attack(outcome: Outcome, study: Study) -> dict[str, Any]:
    result, norm = outcome.result, outcome.attack.norm
    budget = outcome.attack.radius(study.images.shape[1:])
    eps = study.radii[norm] if budget is None else budget
    alone = WorstCase.from_distances({norm: outcome.nearest}, {norm: eps}, study.images[0].size)
    median = _median(result.distance[study.correct]) if outcome.is_minimum_norm else None
    forward, backward = int(result.forward_passes.sum()), int(result.backward_passes.sum())
    return {
        "settings": {"norm": norm} | dataclasses.asdict(outcome.recipe),
        "unbounded": budget is None,
        "eps": float(eps),
        "robust_accuracy": share(alone.union)._asdict(),
        "broken": int(result.broken.sum()),
        "not_broken": int((~result.success).sum()),
        "already_misclassified": int((result.distance == 0).sum()),
        "median_distance": median,
        "forward_passes": forward,
        "backward_passes": backward,
        "passes": forward + backward,
        "seconds": outcome.seconds,
        "median_ssim": _median(outcome.ssim[result.broken]),
        "median_pass": _median(outcome.pass_score[result.broken]),
        "curve": _listed(outcome.curve),
        "success_against_queries": outcome.queries and _listed(outcome.queries),
    } | outcome.training


def _listed(curve: Any) -> dict[str, list[float]]:
    return {name: values.tolist() for name, values in curve._asdict().items()}


def _median(values: np.ndarray) -> float | None:
    median = np.median(values) if len(values) else np.inf
    return float(median) if np.isfinite(median) else None


def shown(value: Any, style: str, missing: str = "–") -> str:
    return missing if value is None else format(value, style)

"""One detector's figures as tables and pictures."""

from typing import Any

import numpy as np

from advjax.evaluation.verdict.threats import Threat
from advjax.report import plots
from advjax.report.summary import Table, shown


def note(entry: dict[str, Any]) -> str:
    return (
        f"The {entry['name']} detector flags {entry['fpr_with_misclassified']:.1%} of unseen clean "
        f"images, and {entry['fpr']:.1%} of the correctly classified ones. {adaptive_note(entry)}"
    )


def adaptive_note(entry: dict[str, Any]) -> str:
    if not (found := entry["adaptive"]):
        return "These attacks ignore the detector; one that targets it will do better."
    won, copied = found["perfect_knowledge"], found["limited_knowledge"]
    limited = f", one with a copy on {copied['value']:.0%}" if copied else ""
    untested = bool(found["untested"]) * (
        f" On {found['untested']} images the attack failed even with no limit on the change, so "
        "they are untested, not safe."
    )
    return (
        f"Within {Threat(found['norm'], found['eps'])}, an attacker who knows it gets a wrong "
        f"answer accepted on {won['value']:.0%} of {found['images']} images (95% interval "
        f"{won['low']:.0%} to {won['high']:.0%}){limited}, and the attacks below, which ignore it, "
        f"on {found['zero_knowledge']['value']:.0%}.{untested}"
    )


def table(entry: dict[str, Any], intervals: bool = True) -> Table:
    def cell(found: dict[str, Any], field: str, style: str) -> str:
        text, ends = shown(found.get(field), style), found.get("intervals", {}).get(field)
        return f"{text} ({ends[0]:{style}}–{ends[1]:{style}})" if ends and intervals else text

    columns = {
        "Examples": ("positives", "d"),
        "AUROC": ("auroc", ".2f" if intervals else ".3f"),
        "TPR at 1% FPR": ("tpr_at_1_percent_fpr", ".0%"),
        "TPR at 5% FPR": ("tpr_at_5_percent_fpr", ".0%"),
        "Flagged": ("flagged", ".0%"),
        "AUROC with noise": ("auroc_with_noise", ".2f"),
        "Noise flagged": ("noise_flagged", ".0%"),
    }
    return [
        {"Attack": name}
        | {
            t: cell(entry["attacks"].get(name, {"positives": 0}), *how)
            for t, how in columns.items()
        }
        for name in entry["scores"]["attacks"]
    ]


def cross_table(entry: dict[str, Any]) -> Table:
    rows = []
    for fitted_on, tested in entry["cross"].items():
        cells = {name: tested.get(name, {}).get("auroc") for name in entry["scores"]["attacks"]}
        cells["Worst"] = min((each["auroc"] for each in tested.values()), default=None)
        rows.append({"Fitted on": fitted_on} | {k: shown(v, ".2f") for k, v in cells.items()})
    return rows


def cost_note(entry: dict[str, Any]) -> str:
    return (
        "A score takes {milliseconds:.2g} ms, or {times_forward:.1f} times a forward pass. "
        "Passes through the classifier: {passes}. Stored beside the model: {megabytes:.2g} MB."
    ).format(**entry["cost"])


def roc(entry: dict[str, Any]) -> plots.Figure:
    return plots.roc(*_scores(entry))


def histogram(entry: dict[str, Any]) -> plots.Figure:
    return plots.histogram(*_scores(entry), entry["threshold"])


def _scores(entry: dict[str, Any]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    attacks = entry["scores"]["attacks"].items()
    positives = {name: _present(own) for name, own in attacks if name in entry["attacks"]}
    return _present(entry["scores"]["negatives"]), positives


def _present(scores: list[float | None]) -> np.ndarray:
    return np.array([score for score in scores if score is not None])

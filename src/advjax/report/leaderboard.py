"""All detectors side by side."""

from typing import Any

import numpy as np

from advjax.evaluation.verdict.threats import Threat
from advjax.report import plots
from advjax.report.summary import Table, shown

_ATTACKERS = {
    "Unaware": "zero_knowledge",
    "Copy": "limited_knowledge",
    "Adaptive": "perfect_knowledge",
}


def ranked(figures: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The finished entries: hardest to evade first, with untested images as evaded."""

    def weakness(name: str) -> tuple[float, float]:
        entry = done[name]
        lowest = min((each["auroc"] for each in entry["attacks"].values()), default=0)
        return _evaded(entry, "perfect_knowledge", missing=2) + _untested(entry), -lowest

    done = {name: each for name, each in figures["detectors"].items() if each["status"] == "done"}
    return {name: done[name] for name in sorted(done, key=weakness)}


def headline(figures: dict[str, Any]) -> str:
    rates = [_evaded(entry, "perfect_knowledge") for entry in ranked(figures).values()]
    text = (
        f"{len(rates)} of {len(figures['detectors'])} detectors ran, on {figures['images']} images."
    )
    if not (rates := [rate for rate in rates if rate is not None]):
        return f"{text} No attacker knew of them, so these figures flatter them."
    return (
        f"{text} Within {Threat(figures['norm'], figures['eps'])}, an attacker who knows the "
        f"detector evades {sum(rate >= 0.9 for rate in rates)} of them on 90% of the images or "
        f"more, and the hardest on {min(rates):.0%}."
    )


def legend(figures: dict[str, Any]) -> str:
    return (
        "Under each attack is the AUROC against it, when it ignores the detector. A supervised "
        "detector is fitted on a mixture of them all. Unaware, Copy and Adaptive are the shares of "
        f"images with a wrong answer accepted, within the radius and at {figures['fpr']:.0%} FPR: "
        "by those attacks, by an attacker with a copy, and by the best attacker for each image. "
        "Untested images held, but so they did with no radius, which shows only a weak attack. "
        "Time is a multiple of the forward pass."
    )


def table(figures: dict[str, Any]) -> Table:
    return [
        {"Detector": name}
        | {a: shown(entry["attacks"].get(a, {}).get("auroc"), ".2f") for a in figures["attacks"]}
        | {title: shown(_evaded(entry, field), ".0%") for title, field in _ATTACKERS.items()}
        | {"Untested": shown(entry["adaptive"] and _untested(entry), ".0%")}
        | {"FPR": f"{entry['fpr']:.1%}", "Accuracy": f"{entry['clean_accuracy']:.1%}"}
        | {"Time": f"{entry['cost']['times_forward']:.1f}"}
        for name, entry in ranked(figures).items()
    ]


def attack_table(figures: dict[str, Any]) -> Table:
    return [
        {"Attack": name, "Success": f"{attack['success']:.1%}", "Examples": str(attack["examples"])}
        for name, attack in figures["attacks"].items()
    ]


def absences(figures: dict[str, Any]) -> list[str]:
    entries = figures["detectors"].items()
    return [f"{k} ({v['status']}): {v['reason']}" for k, v in entries if v["status"] != "done"]


def published_table(figures: dict[str, Any]) -> Table:
    """Beside each published figure, ours; if there is one, from a fit on that attack alone."""
    rows, entries = [], ranked(figures)
    for name, measures in figures["published"].items():
        for measure, values in measures.items() if name in entries else ():
            row = {"Detector": name, "Measure": measure.replace("auroc", "AUROC")}
            for attack in figures["attacks"]:
                tested = entries[name]["cross"].get(attack, entries[name]["attacks"])
                ours, theirs = tested.get(attack, {}).get(measure), values.get(attack)
                row[attack] = "" if None in (ours, theirs) else f"{100 * ours:.1f} ({theirs:.1f})"
            rows.append(row)
    return rows


def records(figures: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each detector and attack."""
    rows = []
    for name, entry in figures["detectors"].items():
        for attack, found in entry.get("attacks", {"": {}}).items():
            row = {"detector": name, "status": entry["status"], "attack": attack}
            row |= {field: value for field, value in found.items() if field != "intervals"}
            for measure, (low, high) in found.get("intervals", {}).items():
                row |= {f"{measure}_low": low, f"{measure}_high": high}
            if entry["status"] == "done":
                row |= {f"evaded_{field}": _evaded(entry, field) for field in _ATTACKERS.values()}
                row["untested"] = _untested(entry)
                row |= {field: entry[field] for field in ("fpr", "clean_accuracy")} | entry["cost"]
            rows.append(row)
    return rows


def heat_map(figures: dict[str, Any]) -> plots.Figure:
    """The share of each attack that is caught at the threshold, and of images that withstand."""
    entries, attacks = ranked(figures), list(figures["attacks"])
    rates = [
        [entry["attacks"].get(attack, {}).get("flagged", np.nan) for attack in attacks]
        + [1 - _evaded(entry, "perfect_knowledge", missing=np.nan) - _untested(entry)]
        for entry in entries.values()
    ]
    return plots.heat_map(np.array(rates), list(entries), [*attacks, "Adaptive"], "Blues", 0.26)


def _evaded(entry: dict[str, Any], attacker: str, missing: Any = None) -> Any:
    found = entry["adaptive"] and entry["adaptive"][attacker]
    return found["value"] if found else missing


def _untested(entry: dict[str, Any]) -> float:
    found = entry["adaptive"]
    return found["untested"] / found["images"] if found else 0

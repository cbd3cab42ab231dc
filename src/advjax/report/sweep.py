"""The jobs of a sweep side by side."""

from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from advjax.evaluation.verdict.threats import Threat
from advjax.report import leaderboard, plots, story
from advjax.report.summary import Table, shown

_COLUMNS = {
    "Within": ("within", "s"),
    "Clean": ("clean_accuracy", ".1%"),
    "Attack alone": ("attack_robust_accuracy", ".1%"),
    "Compare within": ("compare_within", "s"),
    "Compare alone": ("compare_robust_accuracy", ".1%"),
    "Certified": ("certified_accuracy", ".1%"),
    "Survive": ("robust_accuracy", ".1%"),
    "95% interval": ("interval", "s"),
    "Checks": ("checks", "s"),
    "Median distance": ("median_distance", ".4g"),
    "Compare's median": ("compare_median_distance", ".4g"),
    "Attack's AUROC": ("attack_auroc", ".2f"),
    "Compare's AUROC": ("compare_auroc", ".2f"),
    "Lowest AUROC": ("lowest_auroc", ".2f"),
    "Evaded": ("evaded", ".0%"),
    "Transfer": ("transfer", ".1%"),
    "Claims shown": ("claims_shown", "d"),
}
_MOST_LINES = 10
_LINE_STYLES: list[dict[str, Any]] = [
    {"linestyle": "-", "marker": "o"},
    {"linestyle": "--", "marker": "x"},
    {"linestyle": ":", "marker": "+"},
]
_ACCURACY = "Robust accuracy"
_GROUPS = "attack", "compare"  # The config groups of a study's attacks, in the results' order.


class Entry(NamedTuple):
    """One job. It has the contents of its results.json, or an `error`."""

    number: int
    overrides: list[str]
    error: str | None
    folder: Path
    results: dict[str, Any] | None


def swept(entries: list[Entry]) -> list[dict[str, str]]:
    """Each job's values for the options in which the jobs differ."""
    given = [dict(text.lstrip("+").partition("=")[::2] for text in e.overrides) for e in entries]
    names = dict.fromkeys(name for options in given for name in options)
    varied = [name for name in names if len({options.get(name) for options in given}) > 1]
    return [{name: options.get(name, "") for name in varied} for options in given]


def figures(entry: Entry) -> dict[str, Any]:
    """The few figures that say most of a job, whatever its task."""
    if (results := entry.results) is None:
        return {}
    if results["task"] == "story":
        return {"claims_shown": sum(story.tally(results))}
    if results["task"] == "transfer":
        rates = [r for s, row in results["transfer"].items() for v, r in row.items() if s != v]
        return {
            "transfer": np.mean(values) if (values := [r["value"] for r in rates if r]) else None
        }
    found: dict[str, Any] = {"within": str(Threat(results["norm"], results["eps"]))}
    if results["task"] == "leaderboard":
        return found | _detection(next(iter(leaderboard.ranked(results).values()), None))
    if results["task"] == "evaluate":
        balls = results["worst_case"]["norms"].items()
        found["within"] = " and ".join(str(Threat(norm, ball["eps"])) for norm, ball in balls)
    value, low, high = results["robust_accuracy"].values()
    found |= {"clean_accuracy": results["clean_accuracy"]["value"], "robust_accuracy": value}
    found |= {"robust_accuracy_low": low, "robust_accuracy_high": high}
    found["checks"] = "not run"
    if verdict := results["verdict"]:
        own = [t for t in verdict["threats"] if str(Threat(t["norm"], t["eps"])) == found["within"]]
        if own or results["task"] == "evaluate":
            found["checks"] = _checks(verdict)
        if own and own[0]["certified_accuracy"]:
            found["certified_accuracy"] = own[0]["certified_accuracy"]["value"]
    for group, name in _get_attack_names(results).items():
        metrics = _collect_attack_figures(results, name)
        if group == "attack":
            found["median_distance"] = metrics.pop("median_distance")
        found |= {f"{group}_{field}": value for field, value in metrics.items()}
    return found | _detection(results["detector"])


def _get_attack_names(results: dict[str, Any]) -> dict[str, str]:
    """By config group, the attack's name in `results`."""
    names = [name for name in results["attacks"] if not name.endswith(("(unaware)", "(targeted)"))]
    return dict(zip(_GROUPS, names, strict=False))


def _collect_attack_figures(results: dict[str, Any], name: str) -> dict[str, Any]:
    """One attack's figures, without the examples of the verdict or of another attack."""
    attack, detected = results["attacks"][name], (results["detector"] or {}).get("attacks", {})
    aurocs = [detected[each]["auroc"] for each in (name, f"{name} (all steps)") if each in detected]
    accuracy = attack["robust_accuracy"]
    return {
        "name": name,
        "within": str(Threat(attack["settings"]["norm"], attack["eps"])),
        "robust_accuracy": accuracy["value"],
        "robust_accuracy_low": accuracy["low"],
        "robust_accuracy_high": accuracy["high"],
        "median_distance": attack["median_distance"],
        "auroc": min(aurocs, default=None),
    }


def _find_swept_groups(entries: list[Entry]) -> list[str]:
    """Those of `_GROUPS` whose attack or its settings differ between the studies."""
    studies = [e.results for e in entries if e.results and e.results["task"] == "study"]
    variants: dict[str, set[str]] = {group: set() for group in _GROUPS}
    for results in studies:
        names = _get_attack_names(results)
        for group, seen in variants.items():
            name = names.get(group, "")
            settings = name and results["attacks"][name]["settings"]
            seen.add(repr((name.removesuffix(" (compare)"), settings)))
    return [group for group, seen in variants.items() if len(seen) > 1]


def records(entries: list[Entry]) -> list[dict[str, Any]]:
    return [
        {"job": entry.number, **options, **figures(entry), "error": entry.error}
        for entry, options in zip(entries, swept(entries), strict=True)
    ]


def table(entries: list[Entry]) -> Table:
    found = [figures(entry) for entry in entries]
    for each in filter(lambda each: "robust_accuracy" in each, found):
        each["interval"] = "{robust_accuracy_low:.1%}–{robust_accuracy_high:.1%}".format(**each)
    hidden = tuple(set(_GROUPS) - set(_find_swept_groups(entries)))
    used = {
        title: (field, style)
        for title, (field, style) in _COLUMNS.items()
        if not field.startswith(hidden) and any(each.get(field) is not None for each in found)
    }
    return [
        {"Job": str(entry.number), **options}
        | {title: shown(each.get(field), style) for title, (field, style) in used.items()}
        for entry, options, each in zip(entries, swept(entries), found, strict=True)
    ]


def headline(entries: list[Entry]) -> str:
    over = f", over {' and '.join(names)}" if (names := swept(entries)[0]) else ""
    return f"{sum(e.error is None for e in entries)} of {len(entries)} jobs finished{over}."


def notes(entries: list[Entry]) -> list[str]:
    """Each job's failure, or its warnings."""
    return [
        f"Job {entry.number}: {message}"
        for entry in entries
        for message in (entry.results.get("warnings", []) if entry.results else [entry.error])
    ]


def chart(entries: list[Entry]) -> plots.Figure | None:
    """Robust accuracy with its interval: against an option that is a number, or else by job.

    Beside the worst case over all attacks, it has that under each swept attack alone.
    """
    every = zip(swept(entries), map(figures, entries), strict=True)
    if not (jobs := [(options, found) for options, found in every if "robust_accuracy" in found]):
        return None
    numeric = [name for name in jobs[0][0] if all(_number(o[name]) is not None for o, _ in jobs)]
    axis = next((name for name in numeric if name != "seed"), None)
    series = {"Every attack": "robust_accuracy"} | {
        f"{group.capitalize()} alone": f"{group}_robust_accuracy"
        for group in _find_swept_groups(entries)
    }
    lines: dict[str, list[Any]] = {}
    shares = [[_get_interval(found, field) for field in series.values()] for _, found in jobs]
    for (options, _), own in zip(jobs, shares, strict=True):
        name = ", ".join(f"{k}={v}" for k, v in options.items() if k != axis)
        lines.setdefault(name, []).append((_number(options[axis]) if axis else 0, own))
    handles: list[Any]
    if axis and len(lines) <= _MOST_LINES:
        figure = _against(axis, lines)
        handles = [Line2D([], [], color="0.3", **style) for style in _LINE_STYLES]
    else:
        figure = _draw_bars([", ".join(options.values())[-30:] for options, _ in jobs], shares)
        handles = [Patch(color=f"C{number}") for number in range(len(series))]
    if len(series) > 1:
        layout: dict[str, Any] = {"loc": "outside upper center", "ncols": 3, "fontsize": 8}
        figure.legend(handles[: len(series)], series, frameon=False, **layout)
    return figure


def _get_interval(found: dict[str, Any], field: str) -> list[float]:
    """The value of `field` and the ends of its interval, or NaN if the job has none."""
    return [found.get(f"{field}{end}", np.nan) for end in ("", "_low", "_high")]


def _draw_bars(labels: list[str], shares: Any) -> plots.Figure:
    """A group of bars for each label. `shares` is [labels, series, 3]."""
    series_count = len(shares[0])
    figure = plots.bars([""] * len(labels) * series_count, np.reshape(shares, (-1, 3)).T, _ACCURACY)
    (axes,) = figure.axes
    for index, bar in enumerate(axes.patches):
        bar.set_color(f"C{index % series_count}")
    axes.set_yticks(series_count * np.arange(len(labels)) + (series_count - 1) / 2)
    axes.set_yticklabels(labels, parse_math=False)
    return figure


def _against(axis: str, lines: dict[str, list[Any]]) -> plots.Figure:
    """Each point of `lines` is the option's value, and the shares as [series, 3]."""
    curves = {}
    for name, points in lines.items():
        radii, values = zip(*sorted(points), strict=True)
        curves[name] = np.array(radii), np.array(values)
    pairs: Any = {name: (x, shares[:, 0, 0]) for name, (x, shares) in curves.items()}
    figure = plots.accuracy_against_radius(pairs if any(pairs) else pairs[""], sampled=True)
    (axes,) = figure.axes
    for number, (x, shares) in enumerate(curves.values()):
        axes.fill_between(x, *shares[:, 0, 1:].T, color=f"C{number}", alpha=0.15, linewidth=0)
        for values, style in zip(shares[:, 1:, 0].T, _LINE_STYLES[1:], strict=False):
            axes.plot(x, values, color=f"C{number}", clip_on=False, **style)
    axes.set_xlabel(axis, parse_math=False)
    axes.set_ylabel(_ACCURACY)
    return figure


def _checks(verdict: dict[str, Any]) -> str:
    statuses = [check["status"] for check in verdict["checks"]]
    return "FAIL" if "fail" in statuses else "warn" if "warn" in statuses else "pass"


def _detection(entry: dict[str, Any] | None) -> dict[str, Any]:
    if not entry:
        return {}
    return {
        "lowest_auroc": min((each["auroc"] for each in entry["attacks"].values()), default=None),
        "evaded": entry["adaptive"] and entry["adaptive"]["perfect_knowledge"]["value"],
    }


def _number(text: str) -> float | None:
    top, _, bottom = text.partition("/")
    try:
        return float(Fraction(top) / Fraction(bottom or 1))
    except (ValueError, ZeroDivisionError):
        return None

"""The page of `catalogue.py`: the gaps, growth, and a table for each kind of method."""

import collections
import math
import textwrap

from catalogue_methods import GROUP_OF, changes_of
from tables import table

_RANKED, _FEW_IMAGES = 30, 1
_TITLES = {
    "attack": "Attacks",
    "fit": "Detectors: fit, with examples from half of the images",
    "score": "Detectors: score",
    "forward": "Defences: a forward pass",
    "defended": "Defences: three steps of PGD, or 60 queries of Square if there are no gradients",
    "training": "Defences: one epoch of training",
    "certificate": "Certificates",
}
_KEY = (
    "Written by `scripts/benchmark/catalogue.py`. An entry has the interface, the images, and cold "
    "/ warm seconds. Then **x** is the warm time over the floor, which is the passes made × the "
    "model's least time for one. Where passes are not counted, **f** is the warm time in forward "
    "passes for each image. A command also starts Python and writes a report, and **+** is the "
    "number of programs that its second run compiled."
)


def page(record):
    rows = [row | _ratio(row, record["floors"][row["model"]]) for row in record["cells"]]
    floors = [
        {"Model": _short(model)} | {name.title(): f"{1e3 * s:.3g} ms" for name, s in floor.items()}
        for model, floor in record["floors"].items()
    ]
    parts = ["# Every method against the floor", _KEY, table(floors)]
    many = [row for row in rows if row["size"] > _FEW_IMAGES]
    for title, unit in {"The worst gaps": "x", "The costliest, with no floor": "f"}.items():
        if ranked := sorted((row for row in many if unit in row), key=lambda row: -row[unit]):
            parts += [f"## {title}", table([_gap(row, unit) for row in ranked[:_RANKED]])]
    if growth := _growth(many):
        parts += ["## Growth", table(growth)]
    for kind, title in _TITLES.items():
        if own := [row for row in rows if row["kind"] == kind]:
            parts += [f"## {title}", _by_method(own), *_reasons(own)]
    return "\n\n".join(parts) + "\n"


def _ratio(row, floor):
    if "warm" not in row or "recompiled" in row:
        return {}
    if "forward" not in row:
        return {"f": row["warm"] / (row["images"] * floor["forward"])}
    backward = floor["gradient"] - floor["forward"]
    return {"x": row["warm"] / (row["forward"] * floor["forward"] + row["backward"] * backward)}


def _short(model):
    return model.split("/")[-1].split(".")[0]


def _which(row):
    name = f"{row['kind']} `{row['method']}`"
    return {"Method": name, "Model": _short(row["model"]), "Interface": row["interface"]}


def _figure(number):
    return f"{number:.3g}" if number < 1000 else f"{number:,.0f}"


def _gap(row, unit):
    times = {"Warm": f"{_figure(row['warm'])} s", "Gap": _figure(row[unit]) + unit}
    return _which(row) | {"Images": row["images"]} | times


def _growth(rows):
    """Between the two largest counts, as a power law."""
    series, found = collections.defaultdict(dict), []
    for row in rows:
        if "warm" in row:
            series[tuple(_which(row).items())][row["images"]] = row["warm"]
    for which, times in series.items():
        (few, short), (many, long) = (sorted(times.items()) * 2)[-2:]
        if many >= 3 * few:
            growth = (long / short) ** (1 / math.log10(many / few))
            counts = {"Images": f"{few:,} to {many:,}"}
            found.append((growth, dict(which) | counts | {"For 10× the images": f"{growth:.1f}x"}))
    return [row for _, row in sorted(found, key=lambda pair: -pair[0])]


def _entry(row):
    start = f"{row['interface']} {row['images']}: "
    if "reason" in row:
        return start + "–"
    added = f"+{row.get('recompiled')}"
    last = next((_figure(row[unit]) + unit for unit in "xf" if unit in row), None)
    return f"{start}{row['cold']:.1f} / {_figure(row['warm'])}, {last or added}"


def _by_method(rows):
    models, lines = dict.fromkeys(row["model"] for row in rows), []
    for method in dict.fromkeys(row["method"] for row in rows):
        changes = changes_of(GROUP_OF[rows[0]["kind"]], method)
        line = {"Method": f"`{method}`", "With": " ".join(f"{k}={v}" for k, v in changes.items())}
        for model in models:
            own = [row for row in rows if (row["method"], row["model"]) == (method, model)]
            own.sort(key=lambda row: (row["interface"], row["images"]))
            line[_short(model)] = "<br>".join(map(_entry, own))
        lines.append(line)
    return table(lines)


def _reasons(rows):
    who = collections.defaultdict(dict)
    for row in rows:
        if "reason" in row:
            reason = textwrap.shorten(row["reason"], 160)
            who[reason][f"`{row['method']}` on {_short(row['model'])}"] = None
    lines = [f"- {', '.join(names)}: {reason}" for reason, names in who.items()]
    return ["\n".join(lines)] if lines else []

"""The benchmark's page: a summary, and a table for each case."""

import math
import re
import statistics

import cases
from tabulate import tabulate

_QUERY_ATTACKS = {"ZOO", "OnePixel", "Square", "Boundary", "HopSkipJump", "Pointwise"}


def page(record):
    rows = [
        found for models in record.values() for row in models.values() for found in row.values()
    ]
    platforms = sorted({f"{row['version']} on {row['device']}" for row in rows if "device" in row})
    parts = [
        "# Benchmark tables",
        f"Written by `scripts/benchmark/run.py`, with {' and '.join(platforms)}. "
        "[Benchmarks](benchmarks.md) gives the method.",
    ]
    measured = {
        name: {model: row for model, row in models.items() if row}
        for name, models in record.items()
    }
    if attacks := {name: measured[name] for name in cases.CASES if measured.get(name)}:
        rows = [
            {"Case": name} | _attack_row(cases.CASES[name], *item)
            for name, models in attacks.items()
            for item in models.items()
        ]
        parts += ["## Summary", _overall(attacks), _summary(attacks), "## Attacks", table(rows)]
    if measured.get("mutation"):
        parts += ["## Mutation", table([_mutation_row(*i) for i in measured["mutation"].items()])]
    for model in cases.MODELS:
        if skipped := [name for name, models in record.items() if models.get(model) == {}]:
            parts.append(f"Left out on `{model}`, as too long for advjax: {', '.join(skipped)}.")
    return "\n\n".join(parts) + "\n"


def table(rows):
    text = tabulate(rows, "keys", "github", disable_numparse=True)
    return re.sub(r"-{4,}", "---", re.sub(" +", " ", text))


def _finished(figures):
    return {
        name: f for name, f in figures.items() if not name.startswith("advjax") and "error" not in f
    }


def _lead(figures, ours="advjax"):
    times = [found["warm"] for found in _finished(figures).values()]
    return min(times) / figures[ours]["warm"] if times else None


def _as_strong(case, figures):
    """No lower in success than any peer, and without a radius, no more than 2% or 10% further."""
    slack = 1.1 if case.attack in _QUERY_ATTACKS else 1.02
    slack = math.inf if case.attack in cases.WITH_RADIUS | {"OnePixel"} else slack
    ours = figures["advjax"]
    return all(
        ours["success"] >= found["success"] and ours["median"] <= slack * found["median"]
        for found in _finished(figures).values()
    )


def _overall(attacks):
    compared = [
        (model, _lead(figures), _as_strong(cases.CASES[name], figures))
        for name, models in attacks.items()
        for model, figures in models.items()
        if _finished(figures)
    ]

    def row(title, chosen):
        cells = {"Models": title}
        for which, leads in {
            "Rows": [lead for model, lead, _ in compared if model in chosen],
            "Rows as strong": [lead for model, lead, ok in compared if model in chosen and ok],
        }.items():
            slower = sum(lead < 1 for lead in leads)
            cells[which] = len(leads)
            cells[f"{which}: lead"] = f"{statistics.geometric_mean(leads):.2f}x" if leads else "–"
            cells[f"{which}: slower"] = slower
        return cells

    models = dict.fromkeys(model for model, *_ in compared)
    rows = [row("All", models), *(row(f"`{model}`", [model]) for model in models)]
    note = "Leads are geometric means over the fastest peer. A row is as strong unless it has a †."
    return f"{note}\n\n{table(rows)}"


def _summary(attacks):
    rows = []
    for name, models in attacks.items():
        case, leads = cases.CASES[name], list(filter(None, map(_lead, models.values())))
        settings = ", ".join(f"{k}={v!r}" for k, v in ({"norm": case.norm} | case.settings).items())
        aim = ", towards the class after the label" if case.targeted else ""
        rows.append(
            {
                "Case": name,
                "Attack": f"`{case.attack}({settings})`{aim}",
                "Peers": _peers(case, models),
                "Lead": f"{statistics.geometric_mean(leads):.1f}x" if leads else "–",
            }
        )
    return table(rows)


def _peers(case, models):
    def described(peer):
        errors = [row[peer]["error"] for row in models.values() if "error" in row.get(peer, {})]
        slow = sum(error.startswith("TimeoutError") for error in errors)
        notes = {"out of time": slow, "failed": len(errors) - slow}
        return peer + "".join(f" ({what} on {count})" for what, count in notes.items() if count)

    return ", ".join(map(described, case.peers.split()))


def _attack_row(case, model, figures):
    def cell(name):
        found = figures[name]
        median = "" if case.attack in cases.WITH_RADIUS else f", {found['median']:.4g}"
        who = "" if name == "advjax" else f"{name}: "
        return f"{who}{found['success']:.1%}{median}, {found['passes']:,.0f}, {found['warm']:.3g} s"

    peers, ours, lead = _finished(figures), figures["advjax"], _lead(figures)
    stopped = "advjax-stopped" in figures and f" ({_lead(figures, 'advjax-stopped'):.1f}x)"
    strongest = min(peers, key=lambda n: (-peers[n]["success"], peers[n]["median"]), default=None)
    fastest = min(peers, key=lambda name: peers[name]["warm"], default=None)
    return {
        "Model": model.split("/")[-1].split(".")[0],
        "Images": f"{ours['images']}" + (f" × {ours['seeds']}" if ours.get("seeds", 1) > 1 else ""),
        "advjax": cell("advjax") + ("" if _as_strong(case, figures) else " †"),
        "Strongest peer": cell(strongest) if peers else "–",
        "Fastest peer": "–" if not peers else "the same" if fastest == strongest else cell(fastest),
        "Cold": f"{ours['cold']:.1f} s",
        "Lead (stopped)": f"{lead:.1f}x{stopped or ''}" if lead else "–",
    }


def _mutation_row(model, figures):
    ours, peers = figures["advjax"], _finished(figures)
    times = {name: f"{found['warm']:.3g} s" for name, found in ({"advjax": ours} | peers).items()}
    same = all(found["flags"] == ours["flags"] for found in peers.values())
    return (
        {"Model": f"`{model}`", "Images": ours["images"]}
        | times
        | {
            "Cold": f"{ours['cold']:.1f} s",
            "Same verdicts": "yes" if same else "no",
        }
    )

"""The field's story, with each claim made only if the run's figures bear it out."""

from typing import Any, NamedTuple

from advjax.evaluation.story import DISTILLED, HARDENED, OTHER_NORMS, PLAIN, PROVABLE, SOURCE
from advjax.report import plots
from advjax.report.summary import Table

Rows = dict[str, dict[str, Any]]
_MOST = 0.5


class Chapter(NamedTuple):
    """Each claim names a row in which most images must survive, and one in which most must not."""

    question: str
    rows: list[str]
    pictured: list[str]
    claims: dict[str, tuple[str, str]]


_CLEAN, _ACCESS = f"{PLAIN} clean", ["gradients", "scores", "labels"]
CHAPTERS = {
    "access": Chapter(
        "What must an attacker see?",
        [_CLEAN, *_ACCESS],
        _ACCESS,
        {f"{kind} are enough to break the undefended model": (_CLEAN, kind) for kind in _ACCESS},
    ),
    "transfer": Chapter(
        "Do attacks transfer?",
        [f"{SOURCE} clean", _CLEAN, "noise", "transfer"],
        ["transfer"],
        {"examples transfer from another network, where noise fails": ("noise", "transfer")},
    ),
    "masking": Chapter(
        "Do masking and detection survive an attacker who adapts?",
        [f"{DISTILLED} clean", "masked", "unmasked", "zero_knowledge", "perfect_knowledge"],
        ["unmasked"],
        {
            "distillation looks strong and then falls": ("masked", "unmasked"),
            "the detector looks strong and then falls": ("zero_knowledge", "perfect_knowledge"),
        },
    ),
    "holding": Chapter(
        "Do adversarial training and certificates hold?",
        [
            "gradients",
            f"{HARDENED} clean",
            "hardened",
            f"{PROVABLE} clean",
            "provable",
            "certified",
        ],
        ["hardened"],
        {
            "adversarial training holds where plain training falls": ("hardened", "gradients"),
            "a certificate holds where plain training falls": ("certified", "gradients"),
        },
    ),
    "norms": Chapter(
        "Does robustness in one norm carry to another?",
        [
            "hardened",
            *(f"{model} {norm}" for norm in OTHER_NORMS for model in ("hardened", "plain")),
        ],
        [f"hardened {norm}" for norm in OTHER_NORMS],
        {
            f"a model that holds in L∞ falls in {norm.upper()}": ("hardened", f"hardened {norm}")
            for norm in OTHER_NORMS
        },
    ),
}


def summarise(rows: Rows, detector: dict[str, Any]) -> dict[str, Any]:
    claims = {
        name: [_claim(text, rows[held], rows[fell]) for text, (held, fell) in each.claims.items()]
        for name, each in CHAPTERS.items()
    }
    failed = [
        f"{label(row)}: a check failed, so the true figure may be far lower."
        for row in rows.values()
        if not row["trusted"]
    ]
    figures = {"task": "story", "images": rows[_CLEAN]["images"], "claims": claims, "rows": rows}
    return figures | {"detector": detector, "warnings": failed}


def _claim(text: str, held: dict[str, Any], fell: dict[str, Any]) -> dict[str, Any]:
    shown = held["trusted"] and fell["high"] < _MOST < held["low"]
    sentence = f"{text[0].upper()}{text[1:]}." if shown else f"This run does not show that {text}."
    evidence = " ".join(f"{label(row)}: {_with_interval(row)}." for row in (held, fell))
    shares = [held["value"], fell["value"]]
    return {"shown": shown, "sentence": sentence, "evidence": evidence, "shares": shares}


def tally(figures: dict[str, Any]) -> list[bool]:
    return [claim["shown"] for claims in figures["claims"].values() for claim in claims]


def headline(figures: dict[str, Any]) -> str:
    return f"This run shows {sum(tally(figures))} of the story's {len(tally(figures))} claims."


def printed(figures: dict[str, Any]) -> list[str]:
    line = "  {sentence} ({shares[0]:.0%} and {shares[1]:.0%} survive.)"
    return [
        "\n".join([CHAPTERS[name].question, *(line.format(**claim) for claim in claims)])
        for name, claims in figures["claims"].items()
    ]


def rows_of(chapter: Chapter, figures: dict[str, Any]) -> list[dict[str, Any]]:
    return [figures["rows"][row] for row in chapter.rows]


def label(row: dict[str, Any]) -> str:
    return f"{row['model']}, {row['test']}" + (f" within {row['within']}" if row["within"] else "")


def table(rows: list[dict[str, Any]]) -> Table:
    return [{"Test": label(row), "Survive": _with_interval(row)} for row in rows]


def chart(rows: list[dict[str, Any]]) -> plots.Figure:
    labels = ["\n".join(filter(None, (row["model"], row["test"], row["within"]))) for row in rows]
    ends = ([row[end] for row in rows] for end in ("value", "low", "high"))
    figure = plots.bars(labels, ends, "Images that survive", height=0.55)
    figure.axes[0].axvline(_MOST, color="0.6", linestyle=":")
    return figure


def _with_interval(row: dict[str, Any]) -> str:
    return "{value:.1%} of {images} ({low:.1%}–{high:.1%})".format(**row)

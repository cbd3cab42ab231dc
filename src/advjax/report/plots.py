"""The report's pictures, as plain functions of arrays and results.

Each returns a Matplotlib figure, which shows itself in a notebook and has `savefig`.
"""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import figure as figures
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.textpath import TextToPath
from matplotlib.ticker import PercentFormatter

from advjax.core.display import pixels
from advjax.core.errors import InputError, check_choice, check_count
from advjax.core.inputs import to_unit
from advjax.core.spool import take
from advjax.detectors import roc_curve
from advjax.detectors.base import check_scores
from advjax.engine import Result
from advjax.evaluation.robustness import Curve, QueryCurve
from advjax.evaluation.verdict import Verdict
from advjax.evaluation.verdict.threats import NORM_NAMES

__all__ = [
    "accuracy_against_radius",
    "bracket",
    "examples",
    "heat_map",
    "histogram",
    "roc",
    "success_against_queries",
]

_EXAMPLES = 6
_CURVE_POINTS = 400
_BINS = 30
_DPI, _SCREEN_DPI = 150, 100
_SMALL_TEXT, _LONGEST_LINE = 9, 24  # In points, and in letters.
_LEGEND: dict[str, Any] = {"framealpha": 0.8, "edgecolor": "none", "fontsize": 8}


class Figure(figures.Figure):
    """Matplotlib's own shows in a notebook only once pyplot has set up a backend."""

    @property
    def screen_width(self) -> int:
        """The width in CSS pixels at which its text is legible."""
        return round(_SCREEN_DPI * self.get_figwidth())

    def png(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=_DPI, metadata={"Software": None})
        return file.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png(), {"width": self.screen_width}


def examples(
    clean: Any,
    result: Result,
    labels: Any,
    predictions: Any,
    class_names: Mapping[int, str] | Sequence[str] | None = None,
    *,
    norm: str | None = None,
    count: int = _EXAMPLES,
) -> Figure:
    """The first images that an attack broke: clean, perturbation and adversarial.

    Each perturbation is stretched to full contrast, and grey is no change.

    Args:
        predictions: the model's class for each of `result.images`, as `advjax.predict` gives it.
        class_names: by label. A class with no name, or with one that Matplotlib's font cannot
            draw, is shown by its number.
        norm: the attack's, to name the distances.
    """
    shown = first_broken(result, count)
    if not len(shown):
        raise InputError("The attack broke no image, so there is no example to show.")
    shapes = [np.shape(each) for each in (clean, labels, predictions)]
    if shapes != [result.images.shape, result.success.shape, result.success.shape]:
        raise InputError(
            f"The result is for images {result.images.shape}, but the clean images, labels and "
            f"predictions are {shapes}. Give one of each for every image that was attacked."
        )
    given = () if class_names is None else class_names
    names = given if isinstance(given, Mapping) else dict(enumerate(given))
    side = 1.5 if max(result.images.shape[1:3]) > 64 else 1.1  # In inches.
    figure = Figure(figsize=(0.3 + (side + 0.1) * len(shown), 3 * side + 1), layout="constrained")
    grid = figure.subplots(3, len(shown), squeeze=False)
    for (top, middle, bottom), i in zip(grid.T, shown.tolist(), strict=True):
        before, after = to_unit(take(clean, i)), take(result.images, i)
        change, size = after - before, f"{_norm_name(norm) or 'distance'} {result.distance[i]:.3g}"
        _picture(top, before, _class_title(int(labels[i]), names, side))
        _picture(middle, 0.5 + change / (2 * np.abs(change).max() or 1), size)
        _picture(bottom, after, _class_title(int(predictions[i]), names, side))
    for axes, label in zip(grid[:, 0], ("clean", "perturbation", "adversarial"), strict=True):
        axes.set_ylabel(label, fontsize=_SMALL_TEXT)
    return figure


def first_broken(result: Result, count: int = _EXAMPLES) -> np.ndarray:
    """The positions of the images that `examples` shows."""
    check_count("count", count)
    if not isinstance(result, Result) or np.ndim(result.success) != 1:
        raise InputError("Give the Result of one attack, or a verdict's result(norm).")
    return np.flatnonzero(np.asarray(result.broken))[:count]


def accuracy_against_radius(
    curves: Curve | Mapping[str, Curve],
    norm: str | None = None,
    *,
    title: str = "",
    colour: str | None = None,
    sampled: bool = False,
) -> Figure:
    """What `evaluation.accuracy_against_radius` returns, or several of them by name.

    Args:
        curves: each is a pair of arrays, the radii and the accuracy at each.
        sampled: whether the accuracy is known only at those radii, which are then marked.
    """
    figure, axes = chart(title, f"{_norm_name(norm)} radius".strip().capitalize(), "Accuracy")
    style = {"marker": "o"} if sampled else {"drawstyle": "steps-post"}
    _lines(axes, curves, color=colour, **style)
    axes.set_xlim(left=0)
    return figure


def success_against_queries(
    curves: QueryCurve | Mapping[str, QueryCurve], *, title: str = "", colour: str | None = None
) -> Figure:
    """What `evaluation.success_against_queries` returns, or several of them by name."""
    figure, axes = chart(title, "Queries", "Success")
    _lines(axes, curves, color=colour, drawstyle="steps-post")
    axes.set_xscale("log")
    return figure


def bracket(verdict: Verdict) -> Figure:
    """Certified and attacked accuracy against radius. The true figure lies in the band between."""
    if verdict.certified_radii is None:
        raise InputError("This verdict has no certificate; give evaluate a certificate=.")
    certificate, threats = verdict.settings["certificate"], sorted(verdict.certified)
    name = NORM_NAMES[certificate["norm"]]
    figure, axes = chart(certificate["name"], f"{name} radius", "Accuracy")
    tried = np.array([0, *(threat.eps for threat in threats)])
    attacked = np.array([verdict.clean_accuracy, *(verdict.accuracies[t] for t in threats)])
    # Between two radii, the bounds are the attacks' at the smaller and the proofs' at the larger.
    radii = np.union1d(tried, np.linspace(0, tried[-1], _CURVE_POINTS))
    upper = attacked[np.searchsorted(tried, radii, "right") - 1]
    proved = np.sort(verdict.certified_radii.astype(np.float32))
    lower = 1 - np.searchsorted(proved, np.maximum(radii, 1e-30).astype(np.float32)) / len(proved)
    axes.fill_between(radii, lower, upper, color="0.9", label="True accuracy")
    axes.plot(tried, attacked, "o", color="C3", clip_on=False, label="Survive the attacks")
    axes.plot(radii, lower, color="C0", clip_on=False, label="Certified")
    axes.set_xlim(left=0)
    axes.legend(**_LEGEND)
    return figure


def roc(negatives: Any, positives: Mapping[str, Any]) -> Figure:
    """A detector's ROC curves, from its scores of clean images and of each attack's examples."""
    figure, axes = chart("ROC curve", "False-positive rate", "True-positive rate")
    axes.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    _lines(axes, {name: roc_curve(negatives, own) for name, own in _by_attack(positives).items()})
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def histogram(
    negatives: Any, positives: Mapping[str, Any], threshold: float | None = None
) -> Figure:
    """The clean scores in grey, and each attack's in the colour of its ROC curve.

    The lowest and the highest 1% of all scores are counted in the outermost bins.
    """
    label = "Score" if threshold is None else "Score (the dashed line is the threshold)"
    figure, axes = chart("Scores", label, "Share of images")
    negatives, positives = check_scores(negatives), _by_attack(positives)
    everything = np.concatenate([negatives, *positives.values()])
    edges = np.histogram_bin_edges(
        everything, _BINS, np.quantile(everything, [0.01, 0.99]).tolist()
    )

    def shares(scores: np.ndarray) -> np.ndarray:
        return np.histogram(np.clip(scores, edges[0], edges[-1]), edges)[0] / len(scores)

    drawn = [axes.stairs(shares(negatives), edges, color="0.8", fill=True)]
    for i, scores in enumerate(positives.values()):
        drawn.append(axes.stairs(shares(scores), edges, color=f"C{i}"))
    if threshold is not None:
        axes.axvline(threshold, color="black", linestyle="--", linewidth=1)
    _legend(axes, drawn, ["clean", *positives])
    axes.set_ylim(auto=True)
    axes.autoscale()
    return figure


def heat_map(
    rates: Any,
    rows: Sequence[str],
    columns: Sequence[str],
    colours: str = "Reds",
    height: float = 0.6,
) -> Figure:
    """Shares from 0 to 1, or NaN, such as the `rates` of a transfer matrix.

    Args:
        colours: the name of a Matplotlib colour map, from light to dark.
        height: that of a row, in inches.
    """
    if (rates := np.asarray(rates, float)).shape != (len(rows), len(columns)):
        raise InputError(f"The rates are {rates.shape}; give one name for each row and column.")
    size = 2.6 + 0.8 * len(columns), 1.6 + height * len(rows)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.imshow(rates, cmap=colours, vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(columns)), columns, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    for (row, column), rate in np.ndenumerate(rates):
        text, colour = "–" if np.isnan(rate) else f"{rate:.0%}", "white" if rate > 0.6 else "black"
        axes.text(column, row, text, color=colour, ha="center", va="center")
    return figure


def bars(labels: Sequence[str], shares: Any, x: str, height: float = 0.3) -> Figure:
    """`shares` has the values, then the low ends of their intervals, then the high ends."""
    figure = Figure(figsize=(4.2, 0.9 + height * len(labels)), layout="constrained")
    axes, rows, (value, low, high) = figure.subplots(), range(len(labels)), shares
    axes.barh(rows, value, 0.6)
    axes.hlines(rows, low, high, "black")
    axes.set_yticks(rows, labels, parse_math=False)
    axes.set(xlim=(0, 1), ylim=(len(labels) - 0.5, -0.5), xlabel=x)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def chart(title: str, x: str, y: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(4.2, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, parse_math=False)
    axes.set(xlabel=x, ylabel=y, ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(alpha=0.25)
    return figure, axes


def _lines(axes: Any, curves: Any, **style: Any) -> None:
    """Draws one pair of arrays, or several by name."""
    named, drawn = isinstance(curves, Mapping), []
    for curve in curves.values() if named else [curves]:
        if not isinstance(curve, tuple | list) or len(curve) != 2:
            raise InputError(
                f"A curve is a pair of arrays, not a {type(curve).__name__}; the function of the "
                "same name in advjax.evaluation makes one."
            )
        drawn += axes.plot(*curve, clip_on=False, **style)
    if named:
        _legend(axes, drawn, list(curves))


def _legend(axes: Any, drawn: list[Any], names: list[str]) -> None:
    for text in axes.legend(drawn, names, **_LEGEND).texts:
        text.set_parse_math(False)


def _by_attack(positives: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if not isinstance(positives, Mapping):
        raise InputError('Give the scores of the examples by attack, as in {"PGD": scores}.')
    return {name: check_scores(scores) for name, scores in positives.items()}


def _norm_name(norm: str | None) -> str:
    if norm is None:
        return ""
    check_choice("norm", norm, NORM_NAMES)
    return NORM_NAMES[norm]


def _class_title(label: int, names: Mapping[int, str], inches: float) -> str:
    """The class's name in two lines at most, of that width."""
    name, style = " ".join(str(names.get(label, "")).split()), FontProperties(size=_SMALL_TEXT)
    font = get_font(findfont(style))
    if not name or not all(font.get_char_index(ord(letter)) for letter in name):
        return f"class {label}"
    for letters in range(_LONGEST_LINE, 1, -1):
        lines = textwrap.wrap(name[: 3 * letters], letters)
        lines = lines if len(lines) <= 2 else [lines[0], f"{lines[1]}…"]
        sizes = (TextToPath().get_text_width_height_descent(line, style, False) for line in lines)
        if all(points <= 72 * inches for points, *_ in sizes):
            break
    return "\n".join(lines)


def _picture(axes: Any, image: np.ndarray, title: str) -> None:
    axes.imshow(pixels(image), cmap="gray", vmin=0, vmax=255, interpolation="auto")
    axes.set_title(title, fontsize=_SMALL_TEXT, parse_math=False)
    axes.set(xticks=[], yticks=[])

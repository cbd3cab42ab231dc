"""A transfer matrix, as plain data, a table and a heat map."""

import dataclasses
from typing import Any

import numpy as np

from advjax.engine import Attack
from advjax.evaluation.robustness import share
from advjax.evaluation.transfer import TransferMatrix
from advjax.evaluation.verdict.threats import NORM_NAMES
from advjax.report import plots
from advjax.report.summary import Table, shown


def summarise(matrix: TransferMatrix, attack: Attack) -> dict[str, Any]:
    def rate(fooled: np.ndarray, correct: np.ndarray) -> dict[str, float] | None:
        return share(fooled[correct])._asdict() if correct.any() else None

    return {
        "task": "transfer",
        "images": matrix.correct.shape[1],
        "attack": {"name": type(attack).__name__, "settings": dataclasses.asdict(attack)},
        "clean_accuracy": {
            victim: share(correct)._asdict()
            for victim, correct in zip(matrix.victims, matrix.correct, strict=True)
        },
        "transfer": {
            source: dict(zip(matrix.victims, map(rate, rows, matrix.correct), strict=True))
            for source, rows in zip(matrix.sources, matrix.fooled, strict=True)
        },
    }


def headline(figures: dict[str, Any]) -> str:
    settings = figures["attack"]["settings"]
    radius = f" {settings['eps']:.4g}" if "eps" in settings else ""
    return (
        f"{figures['attack']['name']} in {NORM_NAMES[settings['norm']]}{radius} on "
        f"{figures['images']} images: the share of each victim's correct images that each "
        "source fools."
    )


def table(figures: dict[str, Any]) -> Table:
    rows = figures["transfer"] | {"(clean accuracy)": figures["clean_accuracy"]}
    return [
        {"Source / victim": source}
        | {victim: shown(rate and rate["value"], ".1%") for victim, rate in rates.items()}
        for source, rates in rows.items()
    ]


def heat_map(matrix: TransferMatrix) -> plots.Figure:
    figure = plots.heat_map(matrix.rates, matrix.sources, matrix.victims)
    figure.axes[0].set(xlabel="Victim", ylabel="Source")
    return figure

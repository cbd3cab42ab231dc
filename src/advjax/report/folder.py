"""Writes the files of a run into a staging directory. Of several processes, only the first does."""

import base64
import csv
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jinja2
import numpy as np
from tabulate import tabulate

from advjax.core import hosts
from advjax.core.files import as_cell, write_npy
from advjax.evaluation import export
from advjax.evaluation.story import Story
from advjax.evaluation.study import Study
from advjax.evaluation.transfer import TransferMatrix
from advjax.evaluation.verdict.result import UNPROVEN
from advjax.report import detection, leaderboard, plots, story, summary, sweep, transfer
from advjax.report.run_directory import format_export_path

FORMAT_VERSION = 1


def write_pngs(folder: Path, study: Study, key: jax.Array) -> list[str]:
    """Each attack's examples in a folder of their own. Returns a warning for any left out."""
    how: dict[str, Any] = {"key": key, "files": study.files, "class_names": study.class_names}
    found: dict[str, Any] = {
        name: {"found": o.result, "norm": o.attack.norm, "eps": o.attack.eps, "targets": o.targets}
        for name, o in study.outcomes.items()
    }
    for norm in study.judgement.verdict.examples if study.judgement else ():
        found[f"Verdict {norm}"] = {"found": study.judgement.verdict, "norm": norm}  # type: ignore[union-attr]
    doubts = []
    for name, examples in found.items():
        place = folder / format_export_path(name)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            export.save_pngs(place, study.model, study.images, study.labels, **examples, **how)
        doubts += [f"{name}: {each.message}" for each in caught]
    return doubts


def write(folder: Path, study: Study, figures: dict[str, Any], provenance: dict[str, Any]) -> None:
    if not hosts.is_first():
        return
    _write_csv(folder / "per_image.csv", _per_image(study))
    found = {name: outcome.result.images for name, outcome in study.shown.items()}
    contents = {"indices": study.indices, "labels": study.labels, "clean": study.images, **found}
    _write_npz(folder / "adversarial.npz", contents)
    context = {"study": study, "plots": plots, "summary": summary, "unproven": UNPROVEN}
    _finish(folder, "study.html", figures, provenance, **context)


def write_transfer(
    folder: Path, matrix: TransferMatrix, figures: dict[str, Any], provenance: dict[str, Any]
) -> None:
    if not hosts.is_first():
        return
    _finish(folder, "transfer.html", figures, provenance, matrix=matrix, transfer=transfer)


def write_story(
    folder: Path, found: Story, names: Any, figures: dict[str, Any], provenance: dict[str, Any]
) -> None:
    if not hosts.is_first():
        return
    context = {"found": found, "class_names": names, "plots": plots, "story": story}
    _finish(folder, "story.html", figures, provenance, **context)


def write_leaderboard(folder: Path, figures: dict[str, Any], provenance: dict[str, Any]) -> None:
    if not hosts.is_first():
        return
    _write_records(folder / "leaderboard.csv", leaderboard.records(figures))

    def markdown(rows: summary.Table) -> str:
        rows = [{_plain(title): _plain(cell) for title, cell in row.items()} for row in rows]
        return tabulate(rows, "keys", "github", disable_numparse=True)

    parts = [leaderboard.headline(figures), markdown(leaderboard.table(figures))]
    parts += [leaderboard.legend(figures), *map(_plain, leaderboard.absences(figures))]
    parts += [markdown(leaderboard.attack_table(figures))]
    if published := leaderboard.published_table(figures):
        parts += ["Ours, with the published figure in brackets:", markdown(published)]
    (folder / "leaderboard.md").write_bytes("\n\n".join(parts).encode() + b"\n")
    _finish(folder, "leaderboard.html", figures, provenance, board=leaderboard)


def write_sweep(folder: Path, entries: list[sweep.Entry]) -> None:
    _write_records(folder / "sweep.csv", sweep.records(entries))
    how = json.dumps({entry.number: entry.overrides for entry in entries}, indent=2)
    page = _page(
        "sweep.html", sweep=sweep, entries=entries, chart=sweep.chart(entries), provenance=how
    )
    (folder / "report.html").write_bytes(page.encode())


def _write_records(path: Path, records: list[dict[str, Any]]) -> None:
    fields = list(dict.fromkeys(field for record in records for field in record))
    _write_csv(path, [fields, *(map(record.get, fields) for record in records)])


def _write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        cells = ([as_cell(x) if isinstance(x, str) else x for x in row] for row in rows)
        csv.writer(file).writerows(cells)


def _write_npz(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """As `np.savez_compressed` does, but with one piece of an array in memory at a time."""
    packing: dict[str, Any] = {"compression": zipfile.ZIP_DEFLATED, "compresslevel": 1}
    with zipfile.ZipFile(path, "w", **packing) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, array)


def _plain(text: str) -> str:
    """As text in Markdown, not markup."""
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))


def _finish(folder: Path, template: str, figures: Any, provenance: Any, **context: Any) -> None:
    how = json.dumps(provenance, indent=2, ensure_ascii=False)
    page = _page(template, figures=figures, provenance=how, detection=detection, **context)
    (folder / "report.html").write_bytes(page.encode())
    results = {"format_version": FORMAT_VERSION, **figures, **provenance}
    (folder / "results.json").write_bytes(json.dumps(results, indent=2, allow_nan=False).encode())


def _per_image(study: Study) -> Iterator[Iterable[Any]]:
    """The header, then one row for each attack and image."""
    for number, (name, outcome) in enumerate(study.shown.items()):
        result = outcome.result
        status = np.select(
            [result.broken, result.success], ["broken", "already misclassified"], "not broken"
        )
        columns: dict[str, Any] = {
            "attack": [name] * len(status),
            "index": study.indices,
            "label": study.labels,
            "clean_prediction": study.predictions,
            "prediction": outcome.predictions,
            "status": status,
            "distance": result.distance,
            "forward_passes": result.forward_passes,
            "backward_passes": result.backward_passes,
            "survives_all": study.robust,
        }
        if study.judgement and (radii := study.judgement.verdict.certified_radii) is not None:
            columns["certified_radius"] = radii
        if study.detection:
            scores = study.detection["scores"]
            found = {"clean_score": scores["clean"], "score": scores["attacks"].get(name, [])}
            columns |= {k: v + [None] * (len(status) - len(v)) for k, v in found.items()}
        if study.class_names:
            named = {"label_name": study.labels, "prediction_name": outcome.predictions}
            columns |= {k: map(study.class_names.get, v.tolist()) for k, v in named.items()}
        if study.files is not None:
            columns["file"] = study.files
        if not number:
            yield columns
        yield from zip(*columns.values(), strict=True)


def _page(template: str, **context: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("advjax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["png"] = _data_uri
    return templates.get_template(template).render(**context)


def _data_uri(figure: plots.Figure) -> str:
    return f"data:image/png;base64,{base64.b64encode(figure.png()).decode()}"

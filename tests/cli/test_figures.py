"""The figures that the command reports, on models whose answers are known."""

import csv
import json

import numpy as np
import pytest

from advjax.report import sweep
from tests.cli.commands import in_process, results_in
from tests.evaluation.thresholds import make_images

# Only a mean in (0.55, 0.65) is misclassified, so one step of 0.3 from 0.5 overshoots.
MODEL_CODE = """
import jax.numpy as jnp

import advjax

def compute_logits(_, images):
    offset = jnp.abs(images.mean(axis=(1, 2, 3)) - 0.6)
    return jnp.stack([offset - 0.05, 0 * offset], axis=1)

def build_model():
    return advjax.Classifier.from_fn(compute_logits)
"""
ARGUMENTS = ["-cd", "conf", "model=band", "data=npz", "data.path=data.npz", "detector=none"]
ARGUMENTS += ["verdict=none", "curve_points=1"]


def write_problem(directory, images, labels):
    (directory / "conf" / "model").mkdir(parents=True)
    (directory / "conf" / "model" / "band.yaml").write_text("_target_: band_model.build_model")
    (directory / "band_model.py").write_text(MODEL_CODE)
    np.savez(directory / "data.npz", images=images, labels=labels)


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_entry(directory, index):
    job = json.loads((directory / str(index) / "job.json").read_text())["advjax"]
    return sweep.Entry(index, job["overrides"], None, directory, results_in(directory / str(index)))


def test_a_subset_of_descending_labels_has_both_classes(tmp_path, monkeypatch):
    labels = np.repeat([1, 0], 12)
    write_problem(tmp_path, make_images([0.3] * 24)[0], labels)
    arguments = "attack=fgsm", "compare=none", "images=8", "hydra.run.dir=run"
    in_process(tmp_path, monkeypatch, *ARGUMENTS, *arguments)
    assert results_in(tmp_path / "run")["clean_accuracy"]["value"] == 0.5
    rows = read_rows(tmp_path / "run" / "per_image.csv")
    assert [int(row["label"]) for row in rows] == [labels[int(row["index"])] for row in rows]


def test_a_sweep_over_attacks_shows_the_figure_of_each(tmp_path, monkeypatch, capsys):
    write_problem(tmp_path, *make_images([0.3] * 2 + [0.5] * 6))
    arguments = "attack=fgsm,bim", "compare=bim", "compare.steps=11", "hydra.sweep.dir=sweep"
    in_process(tmp_path, monkeypatch, "-m", *ARGUMENTS, *arguments)
    fields = "attack_name", "attack_robust_accuracy", "compare_robust_accuracy", "robust_accuracy"
    rows = read_rows(tmp_path / "sweep" / "sweep.csv")
    assert [[row[field] for field in fields] for row in rows] == [
        ["FGSM", "0.75", "0.0", "0.0"],
        ["BIM", "0.0", "0.0", "0.0"],
    ]
    assert "75.0%" in capsys.readouterr().out.split("2 of 2 jobs finished")[1]
    assert "<td>75.0%</td>" in (tmp_path / "sweep" / "report.html").read_text()

    entries = [read_entry(tmp_path / "sweep", index) for index in range(2)]
    assert [bar.get_width() for bar in sweep.chart(entries).axes[0].patches] == [0, 0.75, 0, 0]
    numeric = [entry._replace(overrides=[f"attack.steps={entry.number}"]) for entry in entries]
    lines = [line.get_ydata() for line in sweep.chart(numeric).axes[0].lines]
    assert np.array(lines) == pytest.approx(np.array([[0, 0], [0.75, 0]]))

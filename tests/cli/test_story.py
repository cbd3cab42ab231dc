import html
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import advjax
from advjax.evaluation.robustness import share
from advjax.evaluation.story import PLAIN, Story
from advjax.report import folder, story, sweep
from tests.cli.commands import in_process, results_in

PRESET = ["-cd", str(Path(__file__).parents[2] / "experiments"), "-cn", "story"]
FALLEN = ["gradients", "scores", "labels", "transfer", "unmasked", "perfect_knowledge"]
FALLEN += ["hardened l2", "hardened l0"]
DETECTOR = {"name": "PCA", "fpr": 0, "fpr_with_misclassified": 0, "adaptive": None, "attacks": {}}


def canned(survivors=(), untrusted=()):
    """The story as it is usually told, on 100 images, but for some rows' `survivors`."""
    counts = {row: 90 for chapter in story.CHAPTERS.values() for row in chapter.rows}
    counts |= dict.fromkeys(FALLEN, 2) | dict(survivors)
    rows = {
        row: {"model": row, "test": "<test>", "within": None, "images": 100, "checks": []}
        | {"trusted": row not in untrusted, **share(np.arange(100) < count)._asdict()}
        for row, count in counts.items()
    }
    return story.summarise(rows, DETECTOR)


def denied(figures):
    claims = [claim for chapter in figures["claims"].values() for claim in chapter]
    assert all(claim["shown"] != ("does not show" in claim["sentence"]) for claim in claims)
    return [claim["sentence"] for claim in claims if not claim["shown"]]


@pytest.mark.parametrize(
    ("survivors", "words"),
    [
        ({}, []),
        ({"labels": 80}, ["labels"]),
        ({"scores": 45}, ["scores"]),  # Under a half, but its interval is not.
        ({"hardened l0": 45}, ["L0"]),
        ({"certified": 55}, ["certificate"]),
        ({"Undefended clean": 10}, ["gradients", "scores", "labels"]),
        ({"noise": 5}, ["transfer"]),
        ({"masked": 5}, ["distillation"]),
        ({"perfect_knowledge": 90}, ["detector"]),
        ({"hardened": 5}, ["adversarial training", "L2", "L0"]),
        ({"gradients": 90}, ["gradients", "adversarial training", "certificate"]),
    ],
)
def test_a_claim_needs_both_of_its_intervals(survivors, words):
    for sentence, word in zip(denied(canned(survivors)), words, strict=True):
        assert word in sentence


def test_a_verdict_whose_check_failed_shows_no_robustness():
    figures = canned(untrusted=["hardened"])
    assert "adversarial training" in denied(figures)[0]
    assert "may be far lower" in figures["warnings"][0]


def test_the_page_and_a_sweep_follow_figures_that_contradict_the_story(tmp_path):
    figures = canned({"labels": 80, "certified": 0})
    unbroken = SimpleNamespace(result=SimpleNamespace(broken=np.zeros(100, bool)))
    found = SimpleNamespace(examples=dict.fromkeys(figures["rows"], unbroken))
    folder.write_story(tmp_path, found, {}, figures, {})
    page = (tmp_path / "report.html").read_text()
    assert "<test>" not in page
    for text in (html.unescape(page), "".join([story.headline(figures), *story.printed(figures)])):
        assert "8 of the story's 10 claims" in text
        assert "Scores are enough" in text
        assert "Labels are enough" not in text
        assert "does not show that a certificate holds" in text
    assert "80.0% of 100 (71.1%–86.7%)" in page
    entry = sweep.Entry(0, [], None, tmp_path, results_in(tmp_path))
    assert sweep.table([entry]) == [{"Job": "0", "Claims shown": "8"}]


@pytest.mark.slow
@pytest.mark.parametrize(("eps", "survive"), [(0.04, 1), (0.1, 0)])
def test_only_examples_within_the_ball_count(eps, survive):
    """The toy problem's images are 0.05 from the boundary, and HopSkipJump always gets there."""
    model, images, labels = advjax.models.toy_problem()
    splits = SimpleNamespace(test=advjax.data.Dataset(np.asarray(images), np.asarray(labels)))
    found = Story({PLAIN: model}, splits, {"linf": eps}, jax.random.key(0))
    found.access(queries=3000)
    for row in ("gradients", "scores", "labels"):
        assert found.rows[row]["value"] == survive
        assert found.examples[row].result.broken.mean() == 1 - survive


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("defense=median", "its own defences"),
        ("story.source=saved", "trains its models"),
        ("story.source=lenet", "same kind of network"),
        ("story.epochs.ibp_training=0", "story.epochs.ibp_training"),
        ("protocol.adaptive_images=0", "protocol.adaptive_images"),
    ],
)
def test_a_mistake_shows_before_any_training(mistake, message, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=message):
        in_process(tmp_path, monkeypatch, *PRESET, mistake)
    assert not (tmp_path / "cache" / "models").exists()


@pytest.mark.slow
def test_the_preset_shows_the_whole_story(tmp_path, monkeypatch):
    in_process(tmp_path, monkeypatch, *PRESET, "hydra.run.dir=last")
    results = results_in(tmp_path / "last")
    assert denied(results) == results["warnings"] == []
    assert results["rows"]["certified"]["value"] <= results["rows"]["provable"]["value"]
    assert (tmp_path / "last" / "report.html").read_text().count("<figure>") >= 8

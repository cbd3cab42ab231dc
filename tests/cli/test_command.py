import contextlib
import csv
import io
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

import advjax
from advjax.cli import leaderboard, story, study
from advjax.cli.config import parsed
from advjax.core import cache
from tests.cli.commands import QUICK, SMALL, in_process, results_of
from tests.detectors.catalogue import CATALOGUE

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
pytestmark = pytest.mark.xdist_group("home")


@pytest.fixture(scope="module")
def first_run(home):
    small = ["compare.steps=200", "detector.mutants=30", "detector_images=60", "attack.eps=8/255"]
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        in_process(home, patch, *SMALL, *small)
    (results,) = home.glob("outputs/*/*/results.json")
    return output.getvalue(), results.parent, json.loads(results.read_text())


def test_the_results_record_how_they_were_made(first_run):
    output, _, results = first_run
    assert results["format_version"] == 1
    assert results["eps"] == results["config"]["attack"]["eps"] == 8 / 255
    assert results["attacks"]["PGD"]["settings"]["steps"] == advjax.attacks.PGD(eps=0).steps
    assert (results["seed"], results["versions"]["jax"]) == (0, jax.__version__)
    assert results["device"]["platform"] == jax.default_backend()
    assert results["detector"]["attacks"]["CarliniWagner"]["auroc"] > 0.8
    assert results["verdict"]["threats"][0]["eps"] == 8 / 255
    assert results["verdict"]["robust_accuracy"] == results["robust_accuracy"]
    assert "checks passed" in output
    assert "PGD (all steps)" in results["detector"]["attacks"]
    assert f"{results['robust_accuracy']['value']:.1%} of 40 images survive" in output


def test_the_saved_images_and_model_reproduce_the_figures(first_run):
    _, folder, results = first_run
    model, saved = (
        advjax.models.load(folder / "model.safetensors"),
        np.load(folder / "adversarial.npz"),
    )
    rows = list(csv.DictReader((folder / "per_image.csv").read_text().splitlines()))
    standing = np.ones(40, bool)
    for name, figures in results["attacks"].items():
        fooled = advjax.predict(model, saved[name]) != saved["labels"]
        assert [row["status"] != "not broken" for row in rows if row["attack"] == name] == list(
            fooled
        )
        assert figures["broken"] + figures["already_misclassified"] == fooled.sum()
        standing &= ~fooled | (np.abs(saved[name] - saved["clean"]).max((1, 2, 3)) > 8.001 / 255)
    by_verdict = advjax.predict(model, saved["Verdict"]) == saved["labels"]
    assert [r["status"] == "not broken" for r in rows if r["attack"] == "Verdict"] == list(
        by_verdict
    )
    assert 0 < results["robust_accuracy"]["value"] == (standing & by_verdict).mean() < 1


def test_the_report_is_self_contained(first_run):
    page = (first_run[1] / "report.html").read_text()
    sources = re.findall(r'(?:src|href)="(.{22})', page)
    assert sources == ["data:image/png;base64,"] * 7


@pytest.mark.slow
def test_an_npz_file_is_split_for_training_and_its_name_stays_text(home, monkeypatch):
    images, labels = advjax.data.digits("test")
    np.savez(home / "<img src=x>.npz", x=images[:100, :, :, 0], y=labels[:100])
    choices = ["data=npz", "data.path='<img src=x>.npz'", "attack=deepfool", "compare=deepfool"]
    in_process(home, monkeypatch, *QUICK, *choices, "detector=none", "hydra.run.dir=own")
    results = json.loads((home / "own" / "results.json").read_text())
    assert (results["images"], list(results["attacks"]), results["eps"]) == (30, ["DeepFool"], 2)
    assert "&lt;img src=x&gt;.npz" in (home / "own" / "report.html").read_text()
    assert (np.load(home / "own" / "adversarial.npz")["indices"] > 30).any()


def job_of(folder, monkeypatch, *arguments):
    jobs = []
    for task in (study, leaderboard, story):
        monkeypatch.setattr(task, "run", jobs.append)
    in_process(folder, monkeypatch, *arguments)
    (job,) = jobs
    return job


def test_every_method_is_a_choice_that_builds(tmp_path, monkeypatch):
    job, store = job_of(tmp_path, monkeypatch), ConfigStore.instance()

    def kinds(group, build=job.build):
        nodes = (store.load(f"{group}/{name}").node for name in store.list(group))
        plain = (OmegaConf.to_container(node, throw_on_missing=True) for node in nodes)
        return {type(build(parsed(node))).__name__ for node in plain if node}

    assert kinds("attack") == kinds("compare") == set(advjax.attacks.__all__) - {"Transfer"}
    assert kinds("detector", job.detector) == set(CATALOGUE)
    bases = {"Defense", "pixel_dp", "Certificate", "Proof", "UnsupportedModelError"}
    assert kinds("defense") == set(advjax.defenses.__all__) - bases
    assert kinds("certificate") == set(advjax.certify.__all__) - bases
    assert job.detector(job.choice("detector", "quick_mutation", "It")).mutants == 100


@pytest.mark.slow
def test_query_attacks_report_success_against_queries_and_the_worst_case(home, monkeypatch):
    choices = ["attack=square", "attack.queries=200", "attack.eps=0.1", "attack.quantize=true"]
    results = results_of(home, monkeypatch, *choices, "compare=boundary", "compare.queries=400")
    square, worst = results["attacks"]["Square"], results["worst_case"]
    curve = square["success_against_queries"]
    assert max(curve["queries"]) <= 200
    assert curve["success"][-1] == square["broken"] / (40 - square["already_misclassified"]) > 0
    assert 0 < square["median_ssim"] <= square["median_pass"] + 1e-6 < 1
    assert results["attacks"]["Boundary"]["backward_passes"] == 0
    assert worst["norms"]["linf"]["robust_accuracy"] == results["robust_accuracy"]
    assert worst["union"]["value"] <= worst["norms"]["l2"]["robust_accuracy"]["value"]
    assert "Success against queries" in (home / "last" / "report.html").read_text()


@pytest.mark.slow
def test_the_evaluate_task_runs_the_verdict_alone(home, first_run, monkeypatch):
    results = results_of(
        home, monkeypatch, "task=evaluate", "verdict.eps=[2/255,8/255]", base=SMALL
    )
    wide, narrow = (threat["robust_accuracy"] for threat in results["verdict"]["threats"])
    assert (results["task"], results["attacks"], results["detector"]) == ("evaluate", {}, None)
    assert results["robust_accuracy"] == wide == first_run[2]["robust_accuracy"]
    assert wide["value"] < narrow["value"]
    assert "checks passed" in (home / "last" / "report.html").read_text()


def test_the_verdict_borrows_the_attacks_radius_in_its_norm(home, monkeypatch):
    choices = ["task=evaluate", "attack.eps=0", "verdict.norm=[linf,l2]", "radii.grey.l2=0"]
    results = results_of(home, monkeypatch, *choices, base=SMALL)
    assert [threat["eps"] for threat in results["verdict"]["threats"]] == [0, 0]


@pytest.mark.slow
def test_attacks_that_learn_do_so_first(home, monkeypatch):
    choices = ["attack=patch", "attack.steps=30", "compare=substitute", "compare.rounds=2"]
    results = results_of(home, monkeypatch, *choices, "compare.epochs=3")
    assert (results["norm"], results["eps"]) == ("l0", 81)
    assert results["attacks"]["Patch"]["broken"] > 0
    assert results["attacks"]["Substitute"]["training_queries"] == 300


@pytest.mark.slow
def test_the_transfer_task_takes_networks_and_files(home, first_run, monkeypatch):
    shutil.copy(first_run[1] / "model.safetensors", home / "<b>$_$.safetensors")
    others = "transfer.models=[mlp,'<b>$_$.safetensors']"
    results = results_of(
        home, monkeypatch, "task=transfer", "attack=mifgsm", "attack.eps=0.08", others
    )
    rates = {s: {v: r["value"] for v, r in row.items()} for s, row in results["transfer"].items()}
    assert list(rates) == ["mlp", "mlp (2)", "<b>$_$", "ensemble of the others"]
    assert rates["mlp"]["mlp"] == rates["<b>$_$"]["mlp"] >= rates["mlp (2)"]["mlp"] > 0
    page = (home / "last" / "report.html").read_text()
    assert "<b>" not in page
    assert page.count("data:image/png") == 1


@pytest.mark.slow
def test_a_certificate_brackets_a_model_trained_for_it(home, monkeypatch):
    choices = ["task=evaluate", "defense=ibp_training", "defense.eps=0.03", "certificate=ibp"]
    results = results_of(home, monkeypatch, *choices, "curve_points=2", base=SMALL)
    wide, narrow = results["verdict"]["threats"]
    assert (wide["eps"], narrow["eps"]) == (0.03, 0.015)
    assert 0.3 < wide["certified_accuracy"]["value"] <= wide["robust_accuracy"]["value"]
    assert "Certified and attacked" in (home / "last" / "report.html").read_text()
    assert "certified_radius" in (home / "last" / "per_image.csv").read_text()


@pytest.mark.slow
def test_a_broken_defence_is_named_and_also_attacked_unawares(home, monkeypatch):
    choices = ["defense=resize_and_pad", "attack=deepfool", "compare=none", "detector=mutation"]
    in_process(home, monkeypatch, *QUICK, *choices, "hydra.run.dir=last")
    results = json.loads((home / "last" / "results.json").read_text())
    aware, unaware = (results["attacks"][name] for name in ("DeepFool", "DeepFool (unaware)"))
    assert aware["broken"] > unaware["broken"]
    assert "ResizeAndPad is known to be broken" in (home / "last" / "report.html").read_text()
    assert advjax.models.load(home / "last" / "model.safetensors").random


@pytest.mark.parametrize("preset", sorted(EXPERIMENTS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_preset_composes(preset, tmp_path, monkeypatch):
    job = job_of(tmp_path, monkeypatch, "-cd", str(EXPERIMENTS), "-cn", preset.stem)
    built = [job.build(job.config.get(group)) for group in ("defense", "certificate")]
    own = job.config["leaderboard"]
    built += [leaderboard.entrant(job, name) for name in own["detectors"] or own["options"]]
    built += [job.detector(job.config["detector"])] if job.config["task"] == "story" else []
    assert any(built)


@pytest.mark.slow
def test_the_leaderboard_outlasts_a_failure_and_resumes(home, monkeypatch):
    choices = ["task=leaderboard", "leaderboard.detectors=[pca,softmax,unmask,mahalanobis]"]
    choices += [
        "~leaderboard.attacks",
        "+leaderboard.attacks={a:{attack:fgsm},-b:{attack:fgsm,scale:0.3}}",
    ]
    choices += ["protocol.adaptive_images=0", "protocol.training_images=200", "detector_images=60"]
    with monkeypatch.context() as broken:
        broken.setattr(advjax.detectors.PCA, "learn", lambda *_: 1 / 0)
        first = results_of(home, monkeypatch, *choices)["detectors"]
    assert [each["status"] for each in first.values()] == [
        "failed",
        "done",
        "not applicable",
        "done",
    ]
    assert first["mahalanobis"]["cross"]["a"]["a"]["auroc"] > 0.9
    second = results_of(home, monkeypatch, *choices)["detectors"]
    assert second["softmax"] == first["softmax"]  # Its times too, so it was not run again.
    assert second["pca"]["attacks"]["a"]["auroc"] > 0.9
    rows = list(csv.DictReader((home / "last" / "leaderboard.csv").read_text().splitlines()))
    assert [row["attack"] for row in rows[:2]] == ["a", "'-b"]
    assert "| pca " in (home / "last" / "leaderboard.md").read_text()
    assert (home / "last" / "report.html").read_text().count("data:image/png") == 7

    entries = sorted((home / "cache" / "detectors").glob("*.json"))
    for path in entries:
        path.write_bytes(path.read_bytes().replace(b'"done"', b'"dune"'))
    (home / "last" / ".advjax-run.json").unlink()  # The files are then recognised by content.
    third = results_of(home, monkeypatch, *choices, "leaderboard.detectors=[softmax]")["detectors"]
    assert third["softmax"]["status"] == "done"
    assert third["softmax"]["attacks"] == first["softmax"]["attacks"]
    assert sum(cache.read_entry(path) is not None for path in entries) == 1


MISTAKES = {
    "attack.epz=0.1": "no option attack.epz",
    "+attack.epz=0.1": "no option epz",
    "attack=pdg": "pgd",
    "attack.norm=l3": "choose one of linf",
    "attack.eps=abc": "eps is 'abc'",
    "attack.eps=1/0": "eps is '1/0'",
    "attack.eps=0.1,0.2": "multirun",
    "attack.steps=2.5": "steps is 2.5",
    "detector.operator=x": "operator is 'x'",
    "model.hidden=-3": "hidden",
    "model=resnet model.widths=abc": "widths",
    "training.mean=abc": "mean",
    "task=x": "choose one of study",
    "task=transfer transfer.models=[lenett]": "no file, nor one of",
    "task=transfer attack=patch": "learns nothing first",
    "attack=square attack.queries=0": "queries is 0",
    "attack=jsma attack.theta=x": "theta",
    "task=evaluate verdict=none": "needs a verdict",
    "verdict.norm=l3": "choose one of linf",
    "verdict.eps=-1": "eps is -1",
    "verdict.thorough=maybe": "true or false",
    "defense=trades defense.beta=x": "beta",
    "certificate=crown verdict=none": "part of the verdict",
    "training.crop=-1": "padding is -1",
    "task=leaderboard leaderboard.detectors=[magnett]": "choose one of pca",
    "task=leaderboard +leaderboard.options.pca.tial=1": "no option tial",
    "detector=ensemble detector.members=[x]": "detector.members is 'x'",
    "protocol.adaptive_steps=0": "adaptive_steps is 0",
    "certificate=sdp": "exactly one hidden layer",
    "certificate=smoothing": "needs sigma",
    "defense=resize_and_pad defense.canvas=32": "Leave out canvas",
    "images=0": "images is 0",
    "attack=null": "pgd",
    "attack.eps=[0.1,0.2]": "advjax -m",
    "radii.grey=0.1": "radii.grey.linf",
    "seed=99999999999999999999": "seed is",
    "fpr=2": "fpr is 2",
    "seed=x": "seed is 'x'",
    "targeted=maybe": "true or false",
    "png=maybe": "true or false",
    "hosts=several hosts.coordinator=x hosts.count=0": "hosts.count is 0",
    "attack._target_=absent.Attack": "cannot be imported",
    "model=own model.module=absent.Net model.path=x": "absent",
    "data=folder data.path=absent": "absent",
    "data=npz": "add data.path=",
    "data=npz data.path=absent.npz": "absent.npz",
    "model=saved model.path=absent": "no model file",
    "model=saved model.path=7": "no model file",
}


@pytest.mark.parametrize("arguments", MISTAKES)
def test_a_mistake_ends_in_a_short_message(arguments, tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit) as stopped:
        in_process(tmp_path, monkeypatch, *arguments.split())
    assert MISTAKES[arguments] in stopped.value.code
    assert len(stopped.value.code) < 500
    assert "Traceback" not in capsys.readouterr().err
    assert not (tmp_path / "cache" / "models").exists()


def test_a_detector_keeps_its_own_default_radius(tmp_path, monkeypatch):
    job = job_of(tmp_path, monkeypatch, "detector=gat")
    assert job.detector(job.config["detector"]) == advjax.detectors.GAT()


def test_only_paths_become_text():
    given = {"path": 7, "arguments": {"drop_path": 0.1, "bidir": False, "rate": "1/2"}}
    assert parsed(given) == {"path": "7", "arguments": given["arguments"] | {"rate": 0.5}}

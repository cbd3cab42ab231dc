"""What a run or a sweep replaces in its directory, and what it must keep."""

import errno
import json
import os
import re
import shutil

import numpy as np
import pytest
from flax import nnx
from omegaconf import OmegaConf

import advjax
from advjax.cli import study, sweep
from advjax.core import spool
from advjax.report import folder, plots
from tests.cli.commands import in_process, results_in, start
from tests.directories import read_tree
from tests.test_scale import loopback_address

OPTIONS = ["attack=fgsm", "compare=none", "detector=none", "verdict=none", "curve_points=1"]
OPTIONS += ["data=npz", "data.path=data.npz", "model=saved", "model.path=mlp.safetensors"]
OPTIONS += ["attack.eps=0.2", "hydra.run.dir=run", "hydra.sweep.dir=run"]
TRANSFER = ["task=transfer", "transfer.models=[mlp.safetensors]"]
HYDRA_FILES = {".hydra/config.yaml", ".hydra/hydra.yaml", ".hydra/overrides.yaml"}
COMMON_FILES = {".advjax-run.json", "results.json", "report.html", *HYDRA_FILES}


def save_model(path, seed=0):
    module = advjax.models.MLP((4, 4, 1), 2, hidden=[], rngs=nnx.Rngs(seed))
    advjax.models.save(advjax.Classifier.from_flax(module), path)


def run_command(directory, *arguments):
    """`arguments` replace the entries of OPTIONS that they set, or whose group they set."""
    keys = {argument.partition("=")[0] for argument in arguments}
    defaults = [
        each for each in OPTIONS if keys.isdisjoint(re.match(r"((\w+)[^=]*)", each).groups())
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plots.Figure, "png", lambda _: b"")  # Rendering is most of a run's time.
        in_process(directory, patch, *arguments, *defaults)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """The inputs, a study with PNGs in run/, and a sweep of three jobs in sweep/."""
    path = tmp_path_factory.mktemp("template")
    images = np.random.default_rng(0).integers(0, 256, (8, 4, 4, 1), np.uint8)
    np.savez(path / "data.npz", images=images, labels=np.arange(8) % 2)
    save_model(path / "mlp.safetensors")
    run_command(path, "png=true")
    run_command(path, "-m", "seed=0,1,2", "hydra.sweep.dir=sweep")
    assert list(path.glob("run/png/FGSM/*.png"))
    return path


@pytest.fixture
def work(template, tmp_path):
    return shutil.copytree(template, tmp_path / "work")


@pytest.fixture
def swept(work):
    shutil.rmtree(work / "run")
    (work / "sweep").rename(work / "run")
    return work


def remove_manifests(directory):
    """Leaves the directory as version 0.1 wrote it."""
    for path in directory.rglob(".advjax-*.json"):
        path.unlink()


def assert_refused(directory, message, *arguments):
    """The command ends before its computation, and changes nothing."""
    expected = read_tree(directory / "run")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=message):
        patch.setattr(study.Sources, "problem", lambda *_: pytest.fail("The computation started."))
        run_command(directory, *arguments)
    assert read_tree(directory / "run") == expected


@pytest.mark.parametrize("has_manifest", [True, False])
def test_another_task_replaces_the_whole_run_and_nothing_else(has_manifest, work):
    if not has_manifest:
        remove_manifests(work)
    user_files = {"notes.txt", "leaderboard.csv", "png/FGSM/advjax_999999.png"}
    for name in user_files:
        (work / "run" / name).write_text("mine")
    run_command(work, *TRANSFER)
    assert read_tree(work / "run").keys() == COMMON_FILES | user_files
    assert OmegaConf.load(work / "run/.hydra/config.yaml").task == "transfer"


@pytest.mark.parametrize(
    "name",
    ["results.json", "per_image.csv", "model.safetensors", ".hydra/config.yaml", "png/FGSM/*.png"],
)
def test_an_edited_file_is_a_conflict(name, work):
    path = next((work / "run").glob(name))
    path.write_bytes(path.read_bytes() + b"\n")
    assert_refused(work, f"{path.name} .not from advjax", "png=true")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("results.json", TRANSFER),
        ("report.html", ["task=story", "model=small_cnn", "detector=pca"]),
        ("leaderboard.md", ["task=leaderboard", "leaderboard.detectors=[pca]"]),
        ("adversarial.npz", []),
        (".hydra/hydra.yaml", []),
        ("png/FGSM_unaware/labels.csv", ["png=true"]),
        ("multirun.yaml", ["-m"]),
        ("sweep.csv", ["-m"]),
    ],
)
def test_another_programs_file_is_a_conflict(name, arguments, work):
    shutil.rmtree(work / "run")
    (work / "run" / name).parent.mkdir(parents=True)
    (work / "run" / name).write_text('{"format_version": 1}')
    assert_refused(work, f"{name} .not from advjax", *arguments)


def test_a_model_that_the_user_saved_is_not_part_of_a_run_without_a_manifest(work):
    shutil.rmtree(work / "run")
    save_model(work / "run/model.safetensors", seed=1)
    assert_refused(work, "model.safetensors .not from advjax")


@pytest.mark.parametrize(
    "arguments",
    [
        ["model.path=run/model.safetensors", "defense=bit_depth"],
        ["data.path=run/adversarial.npz"],
    ],
)
def test_an_input_is_not_overwritten(arguments, work):
    assert_refused(work, "an input of this run", *arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        ["model.path=run/model.safetensors"],
        ["task=transfer", "transfer.models=[run/model.safetensors]"],
    ],
)
def test_an_input_model_stays_in_place(arguments, work):
    expected = (work / "run/model.safetensors").stat().st_ino
    run_command(work, *arguments, "seed=5")
    assert (work / "run/model.safetensors").stat().st_ino == expected
    assert results_in(work / "run")["seed"] == 5


def test_an_export_that_is_the_data_stays(work):
    arguments = "data=csv", "data.path=run/png/FGSM/labels.csv"
    expected = read_tree(work / "run/png")
    assert_refused(work, "an input of this run", *arguments, "png=true")
    run_command(work, *arguments)
    assert read_tree(work / "run/png") == expected


@pytest.mark.parametrize("arguments", [[], ["-m", "hydra.sweep.dir=sweep"]])
def test_a_failed_write_keeps_the_previous_results_and_config(arguments, work, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = read_tree(work / "run"), read_tree(work / "sweep")
    monkeypatch.setattr(folder, "_page", fail)
    with pytest.raises(SystemExit, match="No space left"):
        run_command(work, *arguments, "seed=5")
    assert (read_tree(work / "run"), read_tree(work / "sweep")) == expected


def test_a_conflict_during_the_run_loses_no_result(work, monkeypatch):
    def conduct_and_edit(*arguments, conduct=study.conduct, **options):
        (work / "run/report.html").write_text("mine")
        return conduct(*arguments, **options)

    monkeypatch.setattr(study, "conduct", conduct_and_edit)
    with pytest.raises(SystemExit, match=r"report\.html.*recovered-"):
        run_command(work, "seed=5")
    (recovered,) = work.glob("run/recovered-*")
    assert (results_in(work / "run")["seed"], results_in(recovered)["seed"]) == (0, 5)
    assert (work / "run/report.html").read_text() == "mine"


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_smaller_sweep_removes_the_stale_jobs(has_manifest, swept):
    if not has_manifest:
        remove_manifests(swept)
    (swept / "run/2/notes.txt").write_text("mine")
    run_command(swept, "-m", "seed=7")
    expected = {".advjax-run.json", "0", "2", "multirun.yaml", "report.html", "sweep.csv"}
    assert {path.name for path in (swept / "run").iterdir()} == expected
    assert read_tree(swept / "run/2") == {"notes.txt": b"mine"}
    assert "seed=7" in json.loads((swept / "run/0/job.json").read_text())["advjax"]["overrides"]
    assert "seed=7" in (swept / "run/multirun.yaml").read_text()


def test_a_run_replaces_a_sweep(swept):
    run_command(swept, *TRANSFER)
    assert read_tree(swept / "run").keys() == COMMON_FILES


def test_one_job_keeps_the_input_of_another(swept):
    expected = (swept / "run/0/model.safetensors").stat().st_ino
    with pytest.raises(SystemExit, match="an input of this run"):
        run_command(swept, "-m", "model.path=run/2/model.safetensors,'run/0/model.safetensors'")
    assert (swept / "run/0/model.safetensors").stat().st_ino == expected
    assert read_tree(swept / "run/2").keys() == {".advjax-run.json", "model.safetensors"}


def test_a_killed_sweep_is_replaced(swept, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sweep, "_commit_sweep", lambda *_: [])
        run_command(swept, "-m", "seed=3", "hydra.sweep.subdir=killed")
    run_command(swept, "-m", "seed=7")
    assert [path.name for path in (swept / "run").iterdir() if path.is_dir()] == ["0"]


def test_hydra_can_rerun_from_the_saved_config(work, monkeypatch):
    in_process(work, monkeypatch, "--experimental-rerun", "run", "seed=5", "png=false")
    assert results_in(work / "run")["seed"] == 5


@pytest.mark.slow
def test_a_users_callback_and_log_handler_work_with_chdir(work):
    """Logging is global to a process, so this command gets its own."""
    arguments = ["+hydra.callbacks.own._target_=unittest.mock.Mock", "hydra/job_logging=stdout"]
    arguments += ["hydra.job_logging.handlers.console.class=logging.NullHandler"]
    arguments += ["~hydra.job_logging.handlers.console.stream", "hydra.job.chdir=true"]
    arguments += ["data.path=../data.npz", "model.path=../mlp.safetensors"]
    process = start(work, *OPTIONS, *arguments)
    output, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    assert "Warning" not in errors
    assert "Report:" in output
    assert not (work / "run/png").exists()


def test_a_full_temporary_directory_is_named(work, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spool, "MOST_BYTES_IN_MEMORY", 256)
    monkeypatch.setattr(os, "posix_fallocate", fail, raising=False)
    with pytest.raises(SystemExit, match=r"temporary directory .*No space left.*TMPDIR"):
        run_command(work)


@pytest.mark.slow
def test_two_hosts_share_a_sweep_directory_and_a_conflict(swept):
    address = loopback_address()
    (swept / "run/1/report.html").write_text("mine")
    line = ["-m", *OPTIONS, "seed=5,6", "png=true", "hosts=several", "hosts.count=2"]
    line += [f"hosts.coordinator={address}"]
    environment = {"JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_PLATFORMS": "cpu"}
    processes = [start(swept, *line, f"hosts.index={index}", **environment) for index in "01"]
    try:
        errors = [process.communicate(timeout=200)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert ["report.html (not from advjax" in text for text in errors] == [True, True]
    assert [results_in(swept / "run" / job)["seed"] for job in "01"] == [5, 1]
    assert list(swept.glob("run/0/png/FGSM/*.png"))
    assert not (swept / "run/2").exists()

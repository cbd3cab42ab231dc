"""Sweeps, launchers, the shared cache, kills and several hosts."""

import csv
import functools
import shutil
import sys
import time
from unittest import mock

import numpy as np
import pytest

import advjax
from advjax.cli import study
from advjax.cli.config import partial
from advjax.cli.sources import Sources
from advjax.core import files
from advjax.engine import spans
from tests.cli.commands import QUICK, SMALL, command, finish, in_process, results_in, start
from tests.test_scale import loopback_address

pytestmark = pytest.mark.xdist_group("home")
ONE_ATTACK = ["compare=none", "detector=none", "curve_points=1"]
RADII = "attack.eps=4/255,0.1"
COUNTED = """
from advjax import training

class Counted(training.Regimen):
    def prepared(self, *arguments):
        with open("trainings.txt", "a") as file:
            file.write("trained\\n")
        return self
"""
RESTLESS = """
from pathlib import Path

from advjax import training

class Restless(training.Regimen):
    version = "first"

    def validate(self):
        Path(__file__).write_text(Path(__file__).read_text().replace("first", "edited"))
"""
OWN = ["-cd", "conf", *QUICK, *ONE_ATTACK, "defense=counted"]
# Runs the array's jobs in turn, where Slurm would queue them.
SBATCH = """#!/bin/bash
cp "$1" submitted.sh
export SLURM_ARRAY_JOB_ID=7 SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0
export SLURM_NODEID=0 SLURM_JOB_NUM_NODES=1 SLURM_JOB_NODELIST=localhost
(for task in 0 1; do SLURM_ARRAY_TASK_ID=$task bash submitted.sh; done) &> slurm.log &
echo "Submitted batch job 7"
"""
SRUN = f"""#!/bin/bash
while [[ $1 != {sys.executable} ]]; do shift; done
exec "$@"
"""


def rows_of(folder):
    return list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def swept(home):
    """The output of two jobs that run at once, and need a model that is not in the cache."""
    (home / "conf" / "defense").mkdir(parents=True)
    (home / "conf" / "defense" / "counted.yaml").write_text("_target_: counted.Counted")
    (home / "counted.py").write_text(COUNTED)
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=joblib"]
    return command(home, "-m", *OWN, RADII, *launcher)


@pytest.mark.slow
def test_jobs_that_run_at_once_train_one_model_and_end_in_one_table(home, swept):
    assert (home / "trainings.txt").read_text() == "trained\n"
    rows = rows_of(home / "joblib")
    assert [row["attack.eps"] for row in rows] == ["4/255", "0.1"]
    shares = [results_in(home / "joblib" / job)["robust_accuracy"]["value"] for job in "01"]
    assert [float(row["robust_accuracy"]) for row in rows] == shares
    assert shares[0] > shares[1]
    assert swept.index("2 of 2 jobs finished, over attack.eps") < swept.rindex(f"{shares[0]:.1%}")
    page = (home / "joblib" / "report.html").read_text()
    assert 'href="./1/report.html"' in page
    assert page.count("data:image/png") == 1


@pytest.mark.slow
def test_the_slurm_preset_submits_an_array_whose_jobs_share_the_cache(
    home, swept, tmp_path, monkeypatch
):
    for name, script in {"sbatch": SBATCH, "srun": SRUN, "sacct": "#!/bin/bash"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    compiled = set((home / "cache" / "compiled").iterdir())
    launcher = ["hydra/launcher=slurm", "hydra.launcher.partition=short", "hydra.sweep.dir=slurm"]
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    in_process(home, monkeypatch, "-m", *OWN, RADII, *launcher)
    submitted = (home / "submitted.sh").read_text()
    assert all(text in submitted for text in ("--array=0-1", "--gpus-per-node=1", "=short"))
    assert rows_of(home / "slurm") == rows_of(home / "joblib")
    assert (home / "trainings.txt").read_text() == "trained\n"
    assert set((home / "cache" / "compiled").iterdir()) == compiled


@pytest.mark.slow
def test_submitit_runs_jobs_locally(home, swept):
    command(home, "-m", *OWN, RADII, "hydra/launcher=submitit_local", "hydra.sweep.dir=local")
    assert rows_of(home / "local") == rows_of(home / "joblib")


@pytest.mark.slow
def test_edited_code_trains_again_and_a_cut_cache_entry_is_harmless(home, swept, tmp_path):
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    (tmp_path / "counted.py").write_text(f"{COUNTED}\n# Edited.")
    for entry in sorted((tmp_path / "cache" / "compiled").iterdir())[::4]:
        entry.write_bytes(entry.read_bytes()[:-50])
    command(tmp_path, *OWN, "attack.eps=4/255", "hydra.run.dir=again")
    assert (tmp_path / "trainings.txt").read_text() == "trained\n" * 2
    again, before = (results_in(tmp_path / name) for name in ("again", "joblib/0"))
    assert again["robust_accuracy"] == before["robust_accuracy"]


def test_code_edited_during_a_run_does_not_poison_the_cache(tmp_path, monkeypatch):
    """The edit comes after the import, and before the model is named in the cache."""
    (tmp_path / "restless.py").write_text(RESTLESS)
    trained = []

    @functools.wraps(advjax.training.fit)
    def fit(module, *data, **settings):
        trained.append(settings["defense"].version)
        module.eval()
        return advjax.Classifier.from_flax(module)

    monkeypatch.setattr(advjax.training, "fit", fit)
    monkeypatch.setattr(
        study, "run", lambda job: Sources(job).problem(partial(job.config["model"]))
    )
    for _ in range(3):
        in_process(tmp_path, monkeypatch, *QUICK, "+defense._target_=restless.Restless")
        del sys.modules["restless"]  # As in a new process.
        files._as_first_seen.cache_clear()
    assert trained == ["first", "edited"]


@pytest.mark.slow
def test_a_failed_job_is_named_and_text_stays_text(home, monkeypatch, capsys):
    line = ["-m", *QUICK, *ONE_ATTACK, "hydra.sweep.dir=sweep"]
    with pytest.raises(SystemExit, match="choose one of linf"):
        in_process(home, monkeypatch, *line, "attack.norm=linf,'<b>',-1")
    assert "1 of 3 jobs finished" in capsys.readouterr().out
    rows = rows_of(home / "sweep")
    assert [bool(row["error"]) for row in rows] == [False, True, True]
    assert rows[2]["attack.norm"] == "'-1"
    assert "<b>" not in (home / "sweep" / "report.html").read_text()
    in_process(home, monkeypatch, *line, "attack.norm=linf")
    assert len(rows_of(home / "sweep")) == 1


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_results(home, monkeypatch):
    line = [*SMALL, "task=evaluate", "verdict.eps=0.03"]
    victim = start(home, *line, "hydra.run.dir=killed")
    while len(list(home.glob("cache/unfinished/*/*/*.safetensors"))) < 8:
        assert victim.poll() is None, victim.communicate()[1]
        time.sleep(0.005)
    victim.kill()
    victim.communicate()
    assert not (home / "killed" / "results.json").exists()

    # The victim had no modules of its own, and this process has the tests'.
    without_tests = functools.partial(files.fingerprint_code, own=False)
    monkeypatch.setitem(advjax.evaluate.__globals__, "fingerprint_code", without_tests)

    def solved(name):
        with mock.patch.object(spans, "_solve", wraps=spans._solve) as solve:
            in_process(home, monkeypatch, *line, f"hydra.run.dir={name}")
        return len(solve.call_args_list)

    resumed, whole = solved("resumed"), solved("whole")
    assert 0 < resumed <= whole - 8
    for name in ("per_image.csv", "model.safetensors"):
        assert (home / "resumed" / name).read_bytes() == (home / "whole" / name).read_bytes()
    np.testing.assert_equal(
        *(dict(np.load(home / n / "adversarial.npz")) for n in ("resumed", "whole"))
    )
    assert not list(home.glob("cache/unfinished/*/"))


@pytest.mark.slow
def test_of_two_hosts_one_writes_what_one_alone_would(home, swept):
    address = loopback_address()
    line = [*OWN, "attack.eps=4/255", "hosts=several", f"hosts.coordinator={address}"]
    hosts = [
        start(
            home,
            *[*line, "hosts.count=2", f"hosts.index={index}", f"hydra.run.dir=host{index}"],
            JAX_COORDINATOR_BIND_ADDRESS=address,
            JAX_PLATFORMS="cpu",
        )
        for index in "01"
    ]
    assert ["Report:" in finish(host) for host in hosts] == [True, False]
    assert not (home / "host1").exists()
    assert results_in(home / "host0")["device"]["processes"] == 2
    together, alone = (np.load(home / name / "adversarial.npz") for name in ("host0", "joblib/0"))
    np.testing.assert_allclose(together["PGD"], alone["PGD"], atol=1e-6)

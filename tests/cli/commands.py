"""Ways to run the command in a test."""

import json
import os
import subprocess
import sys

import jax
from jax.experimental.compilation_cache import compilation_cache

from advjax.cli.main import main

SMALL = ["model=mlp", "model.hidden=[32]", "training.epochs=3", "images=40"]
QUICK = [*SMALL, "verdict=none"]


def start(home, *arguments, **environment):
    """In isolated mode, so that as for the installed command the folder is not on the path."""
    line = [sys.executable, "-I", "-c", "from advjax.cli.main import main; main()"]
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [*line, *arguments, "cache_dir=cache"], cwd=home, env=environment, **pipes
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def command(home, *arguments, **environment):
    return finish(start(home, *arguments, **environment))


def in_process(folder, monkeypatch, *arguments):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # For a launcher's processes.
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["advjax", *arguments, "cache_dir=cache"])
    compilation_cache.reset_cache()
    try:
        main()
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def results_of(home, monkeypatch, *arguments, base=QUICK):
    in_process(home, monkeypatch, *base, "detector=none", "hydra.run.dir=last", *arguments)
    return results_in(home / "last")

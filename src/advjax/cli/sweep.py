"""Ends a multirun with one table and one page. Jobs may run anywhere, so they report in files.

Each job replaces its own run directory, and writes its status to the sweep's staging directory.
The sweep's own files replace those of the previous sweep when it ends.
"""

import contextlib
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import jax
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from advjax.cli import cluster
from advjax.cli.job import find_inputs, paths_in, show, table
from advjax.core import hosts
from advjax.core.errors import InputError
from advjax.core.files import write_atomically
from advjax.report import folder, sweep
from advjax.report.run_directory import (
    JOB_STATUS,
    REPORT,
    RESULTS,
    SWEEP_CONFIG,
    SWEEP_TABLE,
    RunDirectory,
    is_advjax_config,
    read_statuses,
)

# Relative to the sweep directory. The name is fixed so that jobs on other nodes can find it.
_WORKSPACE = Path(".advjax-sweep")
_STAGING, _INPUTS = _WORKSPACE / "new", _WORKSPACE / "inputs.json"
_PREVIOUS_CONFIG = _WORKSPACE / "previous.yaml"
_UNFINISHED = "It did not finish."


class Start(Callback):
    """Hydra's own end of a multirun is skipped if a job fails, so only its start is used."""

    folders: ClassVar[list[Path]] = []

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        root = Path(config.hydra.sweep.dir).absolute()

        def prepare_directory() -> None:
            _prepare_directory(root, _find_sweep_inputs(config))
            self.folders.append(root)

        try:
            # With the basic launcher every host runs this callback. With any other, joining or
            # asking for the process index would claim the devices of the launcher's jobs.
            if config.get("hosts") and config.hydra.runtime.choices["hydra/launcher"] == "basic":
                cluster.join_hosts(**config.hosts)
                hosts.run_on_first(prepare_directory)
            else:
                prepare_directory()
        except (InputError, OSError) as error:
            sys.exit(f"advjax: {error}")  # Hydra would turn an Exception into a warning.


@contextlib.contextmanager
def recorded(hydra: Any) -> Iterator[list[Path]]:
    """In a sweep, records what the job changed and how it ended. Yields the inputs of all jobs."""
    output, root = Path(hydra.runtime.output_dir), None
    if hydra.mode == RunMode.MULTIRUN:
        root = next((p for p in (output, *output.parents) if (p / _STAGING).is_dir()), None)
        hosts.run_on_first(lambda: _check_job_directory(root, output))
    if root is None or not hosts.is_first():
        yield []
        return

    def note(error: str | None) -> None:
        job = {"number": int(hydra.job.num), "overrides": list(hydra.overrides.task)}
        content = json.dumps({"advjax": job | {"error": error}}).encode()
        write_atomically(root / _STAGING / output.relative_to(root) / JOB_STATUS, content)

    note(_UNFINISHED)
    try:
        yield _read_inputs(root)
    except Exception as error:
        note(str(error).strip().partition("\n")[0] or type(error).__name__)
        raise
    note(None)


@contextlib.contextmanager
def summarised() -> Iterator[None]:
    is_interrupted = False
    try:
        yield
    except KeyboardInterrupt:
        is_interrupted = True
        raise
    finally:
        while Start.folders:
            entries = _commit_sweep(root := Start.folders.pop(), is_interrupted)
            if any(entry.results for entry in entries):
                rows = table(sweep.table(entries), 30)
                show(root, sweep.headline(entries), rows, *sweep.notes(entries))


def _check_job_directory(root: Path | None, output: Path) -> None:
    if root is None:  # The config has no `Start` callback, or the sweep is on another disk.
        return
    if output == root:
        raise InputError("hydra.sweep.subdir must name a subdirectory of hydra.sweep.dir.")
    RunDirectory(root).check_writable([(output.relative_to(root) / JOB_STATUS).as_posix()])


def _find_sweep_inputs(config: DictConfig) -> list[Path]:
    """The paths that any job's options name, since one job could overwrite another's input."""
    parameters = config.hydra.sweeper.get("params") or {}
    texts = [*config.hydra.overrides.task, *(f"{k}={v}" for k, v in parameters.items())]
    values = [override.value() for override in OverridesParser.create().parse_overrides(texts)]
    values = [value.list if isinstance(value, ChoiceSweep) else value for value in values]
    options: Any = OmegaConf.to_container(config)
    del options["hydra"]
    unquoted = [getattr(leaf, "text", leaf) for leaf in jax.tree.leaves(values)]
    return [*find_inputs(options), *paths_in(unquoted)]


def _read_inputs(root: Path) -> list[Path]:
    return list(map(Path, json.loads((root / _INPUTS).read_bytes())))


def _prepare_directory(root: Path, inputs: list[Path]) -> None:
    config_path = root / SWEEP_CONFIG
    if (root / _STAGING).is_dir() and (is_advjax_config(config_path) or not config_path.exists()):
        _commit_sweep(root, is_interrupted=True)  # The previous sweep was killed.
    RunDirectory(root, inputs).check_writable([SWEEP_CONFIG, SWEEP_TABLE, REPORT])
    shutil.rmtree(root / _WORKSPACE, ignore_errors=True)
    write_atomically(root / _INPUTS, json.dumps(list(map(str, inputs))).encode())
    (root / _STAGING).mkdir()
    if config_path.exists():
        config_path.replace(root / _PREVIOUS_CONFIG)  # Hydra is about to write it in place.


def _commit_sweep(root: Path, is_interrupted: bool) -> list[sweep.Entry]:
    """Replaces the previous sweep, unless no job has finished. Returns the jobs in order."""
    staging_directory = root / _STAGING
    entries = _read_entries(root)
    with contextlib.suppress(FileNotFoundError):
        (root / SWEEP_CONFIG).replace(staging_directory / SWEEP_CONFIG)
    with contextlib.suppress(FileNotFoundError):
        (root / _PREVIOUS_CONFIG).replace(root / SWEEP_CONFIG)
    results = [entry.results for entry in entries if entry.results]
    inputs = [path for each in results for path in find_inputs(each["config"])]
    directory = RunDirectory(root, _read_inputs(root) + inputs)
    if results:
        folder.write_sweep(staging_directory, entries)
    if results or not (root / REPORT).exists():
        # Jobs that never started cannot be told from the stale jobs of a larger sweep.
        is_complete = not is_interrupted and all(entry.error != _UNFINISHED for entry in entries)
        statuses = (path.relative_to(root).as_posix() for path in read_statuses(root))
        directory.commit(staging_directory, () if results and is_complete else statuses)
    shutil.rmtree(root / _WORKSPACE)
    return entries


def _read_entries(root: Path) -> list[sweep.Entry]:
    entries = []
    for path, job in read_statuses(root / _STAGING).items():
        subdirectory = path.parent.relative_to(root / _STAGING)
        found = root / subdirectory / RESULTS
        job["error"] = job["error"] or (None if found.exists() else "It left no results.")
        results = None if job["error"] else json.loads(found.read_bytes())
        entries.append(sweep.Entry(**job, folder=subdirectory, results=results))
    return sorted(entries, key=lambda entry: entry.number)

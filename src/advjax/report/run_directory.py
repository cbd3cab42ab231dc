"""The directory of a run or a sweep: its file names, and which of its files are advjax's."""

import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors

from advjax.core.output_directory import OutputDirectory
from advjax.evaluation import export

RESULTS, REPORT, MODEL = "results.json", "report.html", "model.safetensors"
SWEEP_TABLE, SWEEP_CONFIG, JOB_STATUS = "sweep.csv", "multirun.yaml", "job.json"
HYDRA_FILES = (".hydra/config.yaml", ".hydra/hydra.yaml", ".hydra/overrides.yaml")

# How the text files begin. They identify the files of a directory that has no manifest.
_SIGNATURES = {
    REPORT: r"(?s)<!doctype html>.*<title>advjax report</title>",
    "per_image.csv": "attack,index,label,clean_prediction,prediction,status,distance,",
    "leaderboard.csv": "detector,status,attack",
    "leaderboard.md": r"\d+ of \d+ detectors ran, on \d+ images\.",
    SWEEP_TABLE: r"job,(.*,)?error\b",
}
# A run without a manifest saved any model of advjax.models except those of these loaders.
_UNSAVED_LOADERS = ("pretrained", "load_resnet", "load_own", "load_callable")


class RunDirectory(OutputDirectory):
    """Holds one run, or one sweep with a run directory for each job."""

    manifest = ".advjax-run.json"
    marker = RESULTS
    advice = "set hydra.run.dir (hydra.sweep.dir in a sweep) to another directory"

    def __init__(self, path: Path, inputs: Iterable[Path] = ()) -> None:
        inputs = list(inputs)
        # Reading the table of an export reads the PNGs beside it.
        super().__init__(path, inputs + [p.parent for p in inputs if p.suffix == ".csv"])

    def list_export_files(self, attack_names: Iterable[str]) -> list[str]:
        """The paths that PNG exports of these attacks and their variants could conflict with."""
        names = []
        for prefix in map(format_export_path, attack_names):
            for directory in (self.path / prefix, *self.path.glob(f"{prefix}_*/")):
                images = (path.name for path in directory.glob("*.png"))
                file_names = (
                    export.TABLE,
                    export.ExportDirectory.manifest,
                    *filter(export.IMAGE_NAME.fullmatch, images),
                )
                names += [f"png/{directory.name}/{name}" for name in file_names]
        return names

    def commit(self, staging_directory: Path, retained: Iterable[str] = ()) -> None:
        """Also removes the runs of a previous sweep's jobs that the new files do not include."""
        statuses = self.find_owned_files(lambda name: Path(name).name == JOB_STATUS)
        super().commit(staging_directory, retained)
        for path in (self.path / name for name in statuses):
            if not path.exists() and path.parent.is_dir() and path.parent != self.path:
                RunDirectory(path.parent, self.inputs).remove_owned_files()

    def find_unlisted_files(self, has_manifest: bool) -> Iterator[str]:
        # Hydra writes these itself if hydra.output_subdir is set.
        if is_advjax_config(self.path / ".hydra/hydra.yaml"):
            yield from HYDRA_FILES
        if has_manifest:
            return
        text_files = {
            n for n, start in _SIGNATURES.items() if re.match(start, _read_text(self.path / n))
        }
        if is_advjax_config(self.path / SWEEP_CONFIG):
            yield SWEEP_CONFIG
            yield from (path.relative_to(self.path).as_posix() for path in read_statuses(self.path))
        else:
            text_files.discard(SWEEP_TABLE)
        yield from text_files
        if _matches(_is_example_archive, self.path / "adversarial.npz"):
            yield "adversarial.npz"
        if _matches(_is_results_file, self.path / RESULTS):
            yield RESULTS
            if "per_image.csv" in text_files and _matches(_is_saved_model, self.path / MODEL):
                yield MODEL
            for directory in self.path.glob("png/*/"):
                exported = export.ExportDirectory(directory)
                names = exported.find_unlisted_files((directory / exported.manifest).exists())
                yield from (f"png/{directory.name}/{name}" for name in names)


def format_export_path(attack_name: str) -> str:
    """The path of an attack's PNG export, relative to the run directory."""
    return "png/" + "_".join(re.findall(r"\w+", attack_name))


def is_advjax_config(path: Path) -> bool:
    """Whether `path` is a Hydra config that was saved for the advjax command."""
    pattern = r"(?m)^ +(_target_: advjax\.cli\.sweep\.Start|app_name: advjax)$"
    return re.search(pattern, _read_text(path)) is not None


def read_statuses(sweep_directory: Path) -> dict[Path, dict[str, Any]]:
    """The content of each job.json of this sweep, without those of sweeps nested in it."""
    statuses = {}
    for directory, subdirectories, names in sweep_directory.walk():
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".advjax") and not (directory / name / SWEEP_CONFIG).exists()
        ]
        if JOB_STATUS in names and _matches(_read_status, directory / JOB_STATUS):
            statuses[directory / JOB_STATUS] = _read_status(directory / JOB_STATUS)
    return statuses


def _read_status(path: Path) -> dict[str, Any]:
    status = json.loads(path.read_bytes())["advjax"]
    return {key: status[key] for key in ("number", "overrides", "error")}


def _read_text(path: Path) -> str:
    """The first MiB, or nothing if `path` is not a file."""
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(2**20)


def _matches(predicate: Callable[[Path], object], path: Path) -> bool:
    """False also if `path` is absent, or has a format that `predicate` cannot parse."""
    parse_errors = ValueError, LookupError, TypeError, AttributeError
    try:
        return path.is_file() and bool(predicate(path))
    except (*parse_errors, OSError, zipfile.BadZipFile, safetensors.SafetensorError):
        return False


def _is_results_file(path: Path) -> bool:
    results = json.loads(path.read_bytes())
    return results["format_version"] == 1 and "advjax" in results["versions"]


def _is_example_archive(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()[:3] == ["indices.npy", "labels.npy", "clean.npy"]


def _is_saved_model(path: Path) -> bool:
    """Whether a run wrote it. The user may have put a file of `models.save` there instead."""
    config = json.loads(path.with_name(RESULTS).read_bytes())["config"]
    module, _, loader = config["model"]["_target_"].rpartition(".")
    is_saved = module == "advjax.models" and loader not in _UNSAVED_LOADERS
    if config["task"] in ("study", "evaluate") and not is_saved:
        return False
    if Path(config["model"].get("path", "")).expanduser().resolve() == path.resolve():
        return False
    with safetensors.safe_open(path, "numpy") as file:
        return "advjax" in file.metadata()

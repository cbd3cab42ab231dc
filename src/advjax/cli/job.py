"""What every task of the command has: a config, a cache, a run folder and a way to report."""

import contextlib
import dataclasses
import json
import os
import platform
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import platformdirs
from omegaconf import OmegaConf
from tabulate import tabulate

from advjax.cli import compilation_cache
from advjax.cli import config as groups
from advjax.cli.choices import conf
from advjax.core import hosts
from advjax.core.errors import InputError, check_choice, check_count, check_real
from advjax.core.files import fingerprint, fingerprint_code, versions, write_atomically
from advjax.evaluation.detection import Protocol
from advjax.evaluation.study import Plan
from advjax.report.run_directory import MODEL, REPORT, RESULTS, RunDirectory
from advjax.report.summary import Table


@dataclasses.dataclass
class Job:
    """`folders` are the user's own, with configs and code: the current one, and any of -cd."""

    config: dict[str, Any]
    choices: dict[str, str]  # By group.
    output: Path
    folders: list[Path]
    hydra_files: dict[str, str] = dataclasses.field(default_factory=dict)  # By relative path.
    protected: list[Path] = dataclasses.field(default_factory=list)  # Kept, as inputs are.

    def __post_init__(self) -> None:
        check_count("seed", self.config["seed"], least=0)
        check_real("seed", self.config["seed"], below=2**32)
        if not all(isinstance(radii, dict) for radii in self.config["radii"].values()):
            raise InputError(
                "radii has one radius for each norm; set one as in radii.grey.linf=0.1."
            )
        self.has_own_code = False
        self._read: list[Path] = []  # The inputs of the user's choices that options name.
        fingerprint_code()  # Before the sources can be edited.
        for name, node in self.config.items():
            if isinstance(node, dict) and "_target_" in node:
                self.config[name] = self._completed(node)
        cache = self.config["cache_dir"] or platformdirs.user_cache_dir("advjax")
        self.cache = Path(cache).expanduser()
        compilation_cache.enable_cache(self.cache)

    def radii(self, images: Any) -> dict[str, float]:
        """The usual radii for such images, and that of the defence if it has one."""
        usual = self.config["radii"]["grey" if images.shape[-1] == 1 else "colour"]
        defense = self.config.get("defense") or {}
        has_ball = "norm" in defense and defense.get("eps") is not None
        return usual | {defense["norm"]: defense["eps"]} if has_ball else usual

    def build(self, node: dict[str, Any] | None, images: Any = None) -> Any:
        """A group's choice. If it needs a radius and has none, it gets that of the images.

        That radius goes into `node`, for the record. With no images, it is built only as a check.
        """
        if not node:
            return None
        if node.get("eps", 0) is None:
            if images is None:
                return groups.partial(node | {"eps": 1})()
            radii, norm = self.radii(images), groups.norm_of(node, "linf")
            check_choice("norm", norm, radii)
            node["eps"] = radii[norm]
        return groups.partial(node)()

    def choice(self, group: str, name: Any, role: str) -> dict[str, Any]:
        """A choice that an option names, with its defaults. The user's own come first."""
        if own := self.own_choice(group, name):
            return own
        check_choice(role, name, [each for each, node in groups.GROUPS[group].items() if node])
        return dict(groups.GROUPS[group][name])

    def own_choice(self, group: str, name: Any) -> dict[str, Any] | None:
        """A file of the user's or in conf/, on top of any choices that its `defaults` name."""
        for folder in (*self.folders[1:], conf()):
            if (path := folder / group / f"{name}.yaml").is_file():
                node = groups.parsed(OmegaConf.to_object(OmegaConf.load(path)))
                merged: dict[str, Any] = {}
                for base in filter("_self_".__ne__, node.pop("defaults", [])):
                    merged |= self.choice(group, base, f"An entry of defaults in {path}")
                self._read += find_inputs({group: merged | node})
                return self._completed(merged | node)
        return None

    def detector(self, node: dict[str, Any] | None) -> Any:
        """An ensemble's members are choices of the group."""
        if node and isinstance(names := node.get("members"), list):
            members = [self.choice("detector", name, "detector.members") for name in names]
            node = node | {"members": list(map(self.detector, members))}
        return groups.partial(node)() if node else None

    def plan(self) -> Plan:
        return Plan(**{field.name: self.config[field.name] for field in dataclasses.fields(Plan)})  # type: ignore[arg-type]

    def protocol(self, limited: bool, changes: Any = ()) -> Protocol:
        options = self.config["protocol"] | dict(changes)
        options["limited"] = limited if options["limited"] is None else options["limited"]
        return groups.partial({"_target_": "advjax.evaluation.detection.Protocol", **options})()

    @contextlib.contextmanager
    def checkpoints(self) -> Iterator[Path]:
        """A folder that the same command finds again, until it has once run to the end."""
        name = fingerprint((json.dumps(self.config, default=str), jax.process_index()))
        with hosts.lock_on(folder := self.cache / "unfinished" / name):
            yield folder
            shutil.rmtree(folder, ignore_errors=True)

    def check_output(self, *names: str, exports: Iterable[str] = ()) -> None:
        """Raises InputError if a file of every run, `names` or a PNG export cannot be written."""
        directory = self._open_directory()

        def check_files() -> None:
            exported = directory.list_export_files(exports)
            directory.check_writable([RESULTS, REPORT, *names, *exported, *self.hydra_files])

        hosts.run_on_first(check_files)

    @contextlib.contextmanager
    def stage_output(self) -> Iterator[Path]:
        """Yields the directory to write. Its files replace the previous run when the block ends."""
        with hosts.stage_on_first(self._open_directory()) as staging_directory:
            yield staging_directory
            for name, text in self.hydra_files.items() if hosts.is_first() else ():
                write_atomically(staging_directory / name, text.encode())

    def provenance(self) -> dict[str, Any]:
        device = jax.local_devices()[0]
        return {
            "config": self.config,
            "seed": self.config["seed"],
            "versions": {"python": platform.python_version(), **versions()},
            "device": {
                "platform": device.platform,
                "kind": device.device_kind,
                "count": jax.device_count(),
                "processes": jax.process_count(),
            },
        }

    def show(self, *parts: str) -> None:
        if hosts.is_first():
            show(self.output, *parts)

    def _open_directory(self) -> RunDirectory:
        return RunDirectory(self.output, [*find_inputs(self.config), *self.protected, *self._read])

    def _completed(self, node: dict[str, Any]) -> dict[str, Any]:
        """The user's folders are searched for modules only once a config asks for their code."""
        if not groups.names_own_code(node):
            return node
        sys.path += [name for name in map(str, self.folders) if name not in sys.path]
        node, self.has_own_code = groups.with_defaults(node), True
        fingerprint_code()
        return node


def paths_in(config: Any) -> list[Path]:
    """The files and folders that options name."""
    texts = (leaf for leaf in jax.tree.leaves(config) if isinstance(leaf, str) and leaf)
    return [path.resolve() for text in texts if os.access(path := Path(text).expanduser(), os.F_OK)]


def find_inputs(config: dict[str, Any]) -> list[Path]:
    """The paths that options name, and the weights in any directory that `model` names."""
    return [*paths_in(config), *(path / MODEL for path in paths_in(config.get("model")))]


def show(folder: Path, *parts: str) -> None:
    wrapped = (part if "\n" in part else textwrap.fill(part, 100) for part in parts)
    print("", *wrapped, f"Report: {folder / 'report.html'}", sep="\n\n")


def table(rows: Table, width: int = 8) -> str:
    return tabulate(rows, "keys", disable_numparse=True, stralign="right", maxheadercolwidths=width)

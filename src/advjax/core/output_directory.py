"""Replaces advjax's files in a directory as a set, and leaves every other file untouched.

A manifest records the SHA-256 of each file that advjax wrote. A file is owned only while it is a
regular file with that digest, so an edited or replaced file belongs to the user.
"""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import ClassVar

import filelock

from advjax.core.errors import InputError

_WORKSPACE_PREFIX = ".advjax-partial-"
_MAX_LISTED = 5

# The accepted digests of each file, by relative POSIX path. There are two during a swap.
Manifest = dict[str, list[str]]


class OutputDirectory:
    """A directory that advjax may share with other programs. Use it from one process only.

    Args:
        inputs: resolved paths that the computation reads. They are never replaced or removed.
    """

    manifest: ClassVar[str]  # Its file name. Kinds differ in it, so they can share a directory.
    marker: ClassVar[str]  # Removed first and added last, so its presence means a complete set.
    advice: ClassVar[str]  # How the user chooses another directory.
    foreign_reason: ClassVar[str] = "not from advjax, or changed since"

    def __init__(self, path: Path, inputs: Iterable[Path] = ()) -> None:
        self.path, self.inputs = path, list(inputs)

    def find_unlisted_files(self, has_manifest: bool) -> Iterable[str]:
        """The files that are advjax's by their content, such as those of an older version."""
        return ()

    def find_owned_files(self, select: Callable[[str], bool] | None = None) -> set[str]:
        """The files that advjax wrote and nobody has changed. `select` filters them by name."""
        manifest = self._read_manifest()
        unlisted = set(self.find_unlisted_files(manifest is not None))
        listed = manifest or {}

        def is_owned(name: str) -> bool:
            if name in listed:
                return _compute_digest(self.path / name) in listed[name]
            return name in unlisted

        candidates = filter(select, {*listed, *unlisted})
        return set(filter(is_owned, filter(self._is_regular_file, candidates)))

    def check_writable(self, names: Iterable[str]) -> None:
        """Raises InputError unless the files `names` can be written without losing anything."""
        names = list(names)
        self._check_conflicts(names, self.find_owned_files(set(names).__contains__))
        ancestor = next(each for each in (self.path, *self.path.parents) if each.exists())
        if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
            raise InputError(f"{ancestor} is not a writable directory; {self.advice}.")

    def is_input(self, name: str) -> bool:
        """Whether the file is an input, or lies in a subdirectory that is one.

        An input directory that contains the whole output directory does not count: it is usually
        the working directory, or a match by accident, as with `task=study hydra.run.dir=study`.
        """
        path, root = PurePosixPath(name), self.path.resolve()
        return any(root / each in self.inputs for each in (path, *path.parents[:-1]))

    @contextlib.contextmanager
    def stage(self) -> Iterator[Path]:
        """Yields an empty directory, whose files are committed if the block raises nothing."""
        workspace = self.path / f"{_WORKSPACE_PREFIX}{uuid.uuid4().hex}"
        workspace.mkdir(parents=True)
        try:
            with filelock.FileLock(workspace / "lock"):
                (staging_directory := workspace / "new").mkdir()
                yield staging_directory
                self.commit(staging_directory)
        finally:
            # Files remain in "old" only after an incomplete rollback, and are then the only copy.
            if not (workspace / "old").exists():
                shutil.rmtree(workspace, ignore_errors=True)

    def commit(self, staging_directory: Path, retained: Iterable[str] = ()) -> None:
        """Replaces the owned files, except inputs and `retained`, with the staged files.

        On failure the previous files stay, and the staged ones move to a new subdirectory that the
        error names. The parent of `staging_directory` is used as scratch space.
        """
        staged = _list_digests(staging_directory)
        try:
            owned = self.find_owned_files()
            self._check_conflicts(staged, owned)
            kept = (owned & set(retained) | set(filter(self.is_input, owned))) - staged.keys()
            self._swap(staging_directory, staged, owned - kept, kept)
        except (InputError, OSError) as error:
            with contextlib.suppress(OSError):  # The disk may be full.
                _write_manifest(staging_directory / self.manifest, staged)
            recovered = staging_directory.rename(self.path / f"recovered-{uuid.uuid4().hex[:8]}")
            raise InputError(f"{error} The new files are in {recovered}.") from error
        self._remove_abandoned_workspaces()

    def remove_owned_files(self) -> None:
        """Removes the owned files except inputs, and the directory if that leaves it empty."""
        with self.stage():
            pass
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def _swap(self, staging: Path, staged: Manifest, removed: set[str], kept: set[str]) -> None:
        workspace, backup = staging.parent, staging.with_name("old")
        listed = self._read_manifest() or {}
        previous = {
            name: listed.get(name) or [_compute_digest(self.path / name)] for name in removed | kept
        }
        final = {name: previous[name] for name in kept} | staged
        # The interim manifest owns both versions, in case the process is killed between two moves.
        interim = previous | {name: previous.get(name, []) + staged[name] for name in staged}
        _write_manifest(workspace / "interim", interim)
        _write_manifest(workspace / "final", final)
        moves = (
            [(self.path / self.manifest, backup / self.manifest)]
            if self._is_regular_file(self.manifest)
            else []
        )
        moves.append((workspace / "interim", self.path / self.manifest))
        for name in sorted(removed, key=lambda name: name != self.marker):
            moves.append((self.path / name, backup / name))
        for name in sorted(staged, key=lambda name: name == self.marker):
            moves.append((staging / name, self.path / name))
        completed = []
        try:
            for source, destination in moves:
                destination.parent.mkdir(parents=True, exist_ok=True)
                source.replace(destination)
                completed.append((source, destination))
            if final:
                (workspace / "final").replace(self.path / self.manifest)
            else:
                (self.path / self.manifest).unlink()
        except BaseException:
            for source, destination in reversed(completed):
                destination.replace(source)
            shutil.rmtree(backup, ignore_errors=True)
            raise
        shutil.rmtree(backup, ignore_errors=True)
        parents = {each for name in removed for each in PurePosixPath(name).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            with contextlib.suppress(OSError):  # It is not empty.
                (self.path / parent).rmdir()

    def _check_conflicts(self, names: Iterable[str], owned: set[str]) -> None:
        conflicts: dict[str, str] = {}
        for name in (*names, self.manifest):
            if (parent := self._find_blocking_parent(name)) is not None:
                conflicts[parent] = "a symbolic link or a file, where a directory is needed"
            elif (self.path / name).is_symlink():
                conflicts[name] = "a symbolic link"
            elif not (self.path / name).exists() or name == self.manifest:
                continue
            elif self.is_input(name):
                conflicts[name] = "an input of this run"
            elif name not in owned:
                conflicts[name] = self.foreign_reason
        if conflicts:
            items = [f"{name} ({reason})" for name, reason in conflicts.items()]
            rest = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
            raise InputError(
                f"Writing to {self.path} would overwrite {', '.join(items[:_MAX_LISTED])}{rest}. "
                f"Move what is listed, or {self.advice}."
            )

    def _find_blocking_parent(self, name: str) -> str | None:
        for parent in reversed(PurePosixPath(name).parents[:-1]):
            path = self.path / parent
            if path.is_symlink() or (path.exists() and not path.is_dir()):
                return str(parent)
        return None

    def _is_regular_file(self, name: str) -> bool:
        """Whether it is inside the directory, and is reached without a symbolic link."""
        path = self.path / name
        is_inside = not Path(name).anchor and ".." not in Path(name).parts
        return (
            is_inside
            and self._find_blocking_parent(name) is None
            and path.is_file()
            and not path.is_symlink()
        )

    def _read_manifest(self) -> Manifest | None:
        """None if it is absent or damaged."""
        try:
            files = json.loads((self.path / self.manifest).read_bytes())["sha256"]
            return {name: list(digests) for name, digests in files.items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def _remove_abandoned_workspaces(self) -> None:
        """Those of killed processes. A running process holds the lock of its own."""
        for staging_directory in self.path.glob(f"{_WORKSPACE_PREFIX}*/new"):
            lock = filelock.FileLock(staging_directory.with_name("lock"), blocking=False)
            with contextlib.suppress(OSError), lock:  # filelock.Timeout is an OSError.
                shutil.rmtree(staging_directory.parent)


def _list_digests(directory: Path) -> Manifest:
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): [_compute_digest(path)] for path in paths}


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_manifest(path: Path, manifest: Manifest) -> None:
    path.write_text(json.dumps({"sha256": manifest}, indent=2, sort_keys=True), "utf-8")

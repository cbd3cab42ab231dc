"""Replacing a set of files without losing the previous set, or any file of the user's."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from advjax.core.errors import InputError
from advjax.core.output_directory import OutputDirectory
from tests.directories import read_tree

FIRST = {"done": b"1", "table": b"1", "images/a": b"1"}
SECOND = {"done": b"2", "table": b"2", "plots/b": b"2"}


class Directory(OutputDirectory):
    manifest, marker, advice = ".manifest", "done", "choose another"


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def publish_files(path, files, inputs=()):
    with Directory(path, inputs).stage() as staging_directory:
        write_files(staging_directory, files)


def read_visible_files(path):
    return {name: content for name, content in read_tree(path).items() if name[0] != "."}


NAMES = st.sampled_from(["done", "table", "images/a", "images/b"])


@given(st.lists(st.tuples(st.booleans(), st.sets(NAMES, min_size=1)), max_size=6))
def test_any_sequence_of_runs_and_edits_keeps_the_users_files(steps):
    user_files, run_files = {}, {}
    with tempfile.TemporaryDirectory() as name:
        path = Path(name)
        for index, (is_user, names) in enumerate(steps):
            files = dict.fromkeys(names, str(index).encode())
            if is_user:
                write_files(path, files)
                user_files |= files
            elif names & user_files.keys():
                with pytest.raises(InputError, match="not from advjax"):
                    Directory(path).check_writable(names)
            else:
                Directory(path).check_writable(names)
                publish_files(path, files)
                run_files = files
            assert read_visible_files(path) == run_files | user_files


def test_a_failed_write_changes_nothing(tmp_path):
    publish_files(tmp_path, FIRST)
    expected = read_tree(tmp_path)
    with pytest.raises(OSError, match="full"), Directory(tmp_path).stage() as staging_directory:
        write_files(staging_directory, SECOND)
        raise OSError("full")
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("failing_move", range(9))
def test_a_failure_or_kill_during_the_swap_loses_nothing(failing_move, tmp_path, monkeypatch):
    path, killed_path = tmp_path / "run", tmp_path / "killed"
    publish_files(path, FIRST)
    expected, move_indices, replace = read_tree(path), iter(range(99)), Path.replace

    def replace_or_fail(source, destination):
        if next(move_indices) == failing_move:
            shutil.copytree(path, killed_path)  # What a kill at this point would leave.
            raise OSError("I/O error.")
        return replace(source, destination)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="recovered-"):
        patch.setattr(Path, "replace", replace_or_fail)
        publish_files(path, SECOND)
    (recovered,) = path.glob("recovered-*")
    assert read_visible_files(recovered) == SECOND
    shutil.rmtree(recovered)
    assert read_tree(path) == expected

    files = read_visible_files(killed_path)
    assert "done" not in files or files in (FIRST, SECOND)
    if failing_move != 1:  # There is no manifest then, and only a subclass recognises content.
        publish_files(killed_path, {"done": b"3"})
        assert sorted(read_tree(killed_path)) == [".manifest", "done"]


def test_a_late_conflict_keeps_both_runs_and_the_new_file(tmp_path):
    publish_files(tmp_path, FIRST)
    with (
        pytest.raises(InputError, match=r"plots/b.*recovered-"),
        Directory(tmp_path).stage() as new,
    ):
        write_files(new, SECOND)
        write_files(tmp_path, {"plots/b": b"user"})
    (recovered,) = tmp_path.glob("recovered-*")
    assert Directory(recovered).find_owned_files() == SECOND.keys()
    assert (FIRST | {"plots/b": b"user"}).items() <= read_tree(tmp_path).items()


@pytest.mark.parametrize("name", ["table", "images"])
def test_symbolic_links_are_neither_replaced_nor_followed(name, tmp_path):
    publish_files(path := tmp_path / "run", FIRST)
    (path / name).rename(tmp_path / name)
    (path / name).symlink_to(tmp_path / name)
    with pytest.raises(InputError, match=rf"{name} \(a symbolic link"):
        Directory(path).check_writable(FIRST)
    publish_files(path, {"done": b"2"})
    assert (path / name).is_symlink()
    assert (tmp_path / ("table" if name == "table" else "images/a")).read_bytes() == b"1"


def test_a_dangling_link_or_a_directory_is_a_conflict(tmp_path):
    (tmp_path / "done").symlink_to("absent")
    (tmp_path / "table").mkdir()
    with pytest.raises(InputError, match=r"done .*table "):
        Directory(tmp_path).check_writable(FIRST)


@pytest.mark.parametrize("input_name", ["images", "images/a"])
def test_an_input_is_neither_replaced_nor_removed(input_name, tmp_path):
    publish_files(tmp_path / "run", FIRST)
    (path := tmp_path / "link").symlink_to("run")
    inputs = [tmp_path / "run" / input_name, tmp_path / "run", tmp_path]
    with pytest.raises(InputError, match=r"overwrite images/a \(an input of this run\)\."):
        Directory(path, inputs).check_writable(FIRST)
    publish_files(path, SECOND, inputs)
    assert read_visible_files(path) == SECOND | {"images/a": b"1"}
    publish_files(path, SECOND)
    assert not (path / "images").exists()


def test_a_manifest_cannot_own_files_outside_its_directory(tmp_path):
    publish_files(path := tmp_path / "run", {"table": b"1"})
    (tmp_path / "table").write_bytes(b"1")
    manifest = path / ".manifest"
    manifest.write_text(manifest.read_text().replace('"table"', '"../table"'))
    publish_files(path, {"done": b"2"})
    assert (tmp_path / "table").exists()


def test_a_commit_keeps_the_staging_directory_of_a_running_writer(tmp_path):
    with Directory(tmp_path).stage() as staging_directory:
        write_files(staging_directory, SECOND)
        publish_files(tmp_path, FIRST)
    assert read_visible_files(tmp_path) == SECOND

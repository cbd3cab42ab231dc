"""Arrays on disk must behave as arrays in memory do."""

import errno
import os
import tempfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import advjax
from advjax.core import spool
from tests.problems import linear_problem


@pytest.fixture(scope="module", autouse=True)
def everything_is_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "MOST_BYTES_IN_MEMORY", 64)
        patch.setattr(spool, "_CHUNK_VALUES", 1000)
        yield


@given(rows=st.lists(st.integers(0, 99), unique=True), width=st.integers(1, 60))
def test_rows_come_back_as_they_were_put(rows, width):
    rows, array = np.array(rows, int), spool.blank((100, width), np.float32)
    values, expected = (
        np.random.default_rng(0).random((len(rows), width), "f4"),
        np.zeros((100, width)),
    )
    spool.put(array, rows, values)
    expected[rows] = values
    assert isinstance(array.base, np.memmap)
    np.testing.assert_array_equal(array, expected)
    np.testing.assert_array_equal(spool.gather(array, rows), values)


def test_changes_to_a_copy_on_write_map_are_kept(tmp_path):
    np.save(tmp_path / "ones.npy", np.ones((100, 50)))
    array = np.load(tmp_path / "ones.npy", mmap_mode="c")
    array[:] = 2
    assert [spool.gather(array, np.arange(100)).min() for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
def test_a_full_temporary_directory_is_named(code, tmp_path, monkeypatch):
    allocate = mock.Mock(side_effect=OSError(code, os.strerror(code)))
    monkeypatch.setattr(os, "posix_fallocate", allocate, raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(advjax.InputError) as raised:
        spool.blank((48, 2**18), np.float32)
    for expected in (str(tmp_path), "48 MiB", os.strerror(code), "TMPDIR"):
        assert expected in str(raised.value)


@pytest.mark.slow
def test_a_verdict_on_disk_equals_one_in_memory(monkeypatch):
    problem = linear_problem(count=37)
    spooled = advjax.evaluate(*problem, eps=0.005)
    monkeypatch.setattr(spool, "MOST_BYTES_IN_MEMORY", 2**30)
    plain = advjax.evaluate(*problem, eps=0.005)
    assert isinstance(spooled.images.base, np.memmap)
    assert 0 < plain.robust_accuracy < 1
    np.testing.assert_array_equal(spooled.images, plain.images)

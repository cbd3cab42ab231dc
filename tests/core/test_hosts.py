"""What one process can check; test_scale.py runs several."""

import filelock
import pytest

from advjax.core import files, hosts


@pytest.mark.parametrize("first", [True, False])
def test_only_the_first_process_holds_a_lock(first, tmp_path, monkeypatch):
    monkeypatch.setattr(hosts, "is_first", lambda: first)
    path, taken = tmp_path / "model", False
    with hosts.lock_on(path):
        try:
            files.lock_on(path).acquire(blocking=False)
        except filelock.Timeout:
            taken = True
    assert taken == first

"""Several devices and several processes, on sizes that do not divide evenly."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def start(folder, part, devices, *cluster):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    line = [sys.executable, "-m", "tests.scale_job", folder, part, *cluster]
    return subprocess.Popen(line, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return outputs


def loopback_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture(scope="module", params=["methods", "verdict"])
def part(request):
    return request.param


@pytest.fixture(scope="module")
def alone(tmp_path_factory, part):
    folder = tmp_path_factory.mktemp("alone")
    finish(start(folder, part, 1))
    figures = dict(np.load(folder / "0" / "figures.npz"))
    assert figures["success"].std() > 0
    assert figures["robust" if part == "verdict" else "scores"].std() > 0
    return figures


def compared(folder, alone):
    """The device and the size of each span of `run`, if all else is as on one device."""
    figures = dict(np.load(folder / "figures.npz"))
    for name in alone.keys() - {"solved"}:
        np.testing.assert_allclose(figures[name], alone[name], rtol=0, atol=2e-5, err_msg=name)
    return figures["solved"].T


def test_four_devices_share_the_work_and_equal_one(tmp_path, part, alone):
    finish(start(tmp_path, part, 4))
    devices, sizes = compared(tmp_path / "0", alone)
    assert (set(devices), sizes.sum()) == ({0, 1, 2, 3}, 37)


def test_two_processes_share_the_work_and_equal_one(tmp_path, part, alone):
    address = loopback_address()
    outputs = finish(*(start(tmp_path, part, 1, address, "2", index) for index in "01"))
    assert [compared(tmp_path / index, alone)[1].sum() for index in "01"] == [19, 18]
    assert [(tmp_path / index / "training").exists() for index in "01"] == [
        part == "methods",
        False,
    ]
    assert all("The processes differ" in output for output in outputs)

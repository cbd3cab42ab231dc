"""Joining hosts, with a simulated Slurm environment and with a loopback coordinator."""

import os
import signal
import subprocess
import sys
from unittest import mock

import jax
import pytest

from advjax.cli import cluster
from tests.test_scale import loopback_address


def make_environment(layout="2", local_index=1, visible="0,1,2,3", **slurm_variables):
    variables = {"STEP_NODELIST": "localhost", "STEP_TASKS_PER_NODE": layout, "NODEID": 0}
    variables |= {"LOCALID": local_index} | slurm_variables
    environment = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    return environment | {"CUDA_VISIBLE_DEVICES": visible}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (make_environment("1(x4)", 0), [0, 1, 2, 3]),
        (make_environment("1", 0, visible="5,GPU-7f"), [0, 1]),
        (make_environment("1", 0, visible="", GPUS_ON_NODE=2), [0, 1]),
        (make_environment("1", 0, visible=""), []),
        (make_environment("2", 0), [0, 1]),
        (make_environment("2", 1, GPUS_ON_NODE=4), [2, 3]),
        (make_environment("3", 2), [2]),
        (make_environment("2(x2),4", 1, NODEID=2), [1]),
        (make_environment("", 1, NTASKS=4, STEP_NUM_NODES=2), [2, 3]),
        (make_environment(visible="0,1", GPUS_ON_NODE=4), [0, 1]),
        (make_environment(visible="2,3", STEP_GPUS="0,1,2,3"), [0, 1]),
        (make_environment(visible="0,1", GPUS_PER_TASK="a100:2"), [0, 1]),
        (make_environment(visible="0,1", TRES_PER_TASK="cpu=4,gres/gpu:a100=2"), [0, 1]),
        (make_environment(GPUS_PER_TASK=2), [2, 3]),
        (make_environment("4", 3, visible="3"), [0]),
        (make_environment(visible=""), [1]),
        (make_environment() | {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
        (make_environment() | {"OMPI_COMM_WORLD_LOCAL_RANK": "1"}, None),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, None),
    ],
)
def test_a_slurm_task_gets_its_own_gpus(environment, expected):
    assert cluster.select_local_devices(environment) == expected


def test_the_gpus_are_passed_to_jax(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    with mock.patch.dict(os.environ, make_environment()):
        cluster.join_hosts(None, None, None)
    expected = {"local_device_ids": [2, 3], "cluster_detection_method": None}
    initialize.assert_called_once_with(None, None, None, **expected)


@pytest.mark.slow
def test_a_joined_process_ends_on_sigterm():
    address = loopback_address()
    code = "import time; from advjax.cli.cluster import join_hosts\n"
    code += f"print(join_hosts({address!r}, 1, 0), flush=True); time.sleep(60)"
    environment = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_PLATFORMS": "cpu"}
    line = [sys.executable, "-c", code]
    with subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "True\n" in process.stdout
            process.terminate()
            assert process.wait(timeout=10) == -signal.SIGTERM
        finally:
            process.kill()

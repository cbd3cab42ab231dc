"""Joins the processes of `hosts=several`, and chooses the GPUs of each."""

import math
import os
import re
from collections.abc import Mapping

import jax

from advjax.core import hosts
from advjax.core.errors import InputError, check_count

_OPEN_MPI_RANK = "OMPI_COMM_WORLD_LOCAL_RANK"


def join_hosts(coordinator: str | None, count: int | None, index: int | None) -> bool:
    """Waits for the other processes, and returns whether this one is the first."""
    if count is not None:
        check_count("hosts.count", count)
    if not jax.distributed.is_initialized():
        # The service catches SIGTERM, and leaves it to a synchronisation point that advjax lacks.
        jax.config.update("jax_enable_preemption_service", False)
        # Open MPI's detection also chooses the GPU, so it is needed even with all three options.
        needs_detection = None in (coordinator, count, index) or _OPEN_MPI_RANK in os.environ
        try:
            jax.distributed.initialize(
                coordinator,
                count,
                index,
                local_device_ids=select_local_devices(os.environ),
                cluster_detection_method=None if needs_detection else "deactivate",
            )
        except (ValueError, TypeError, IndexError) as error:
            raise InputError(
                f"The hosts cannot be joined ({error}). Outside Slurm and TPU pods, give "
                "hosts.coordinator=HOST:PORT, hosts.count and hosts.index."
            ) from error
        hosts.anywhere(False)  # Connects them now, while none is waiting for a lock.
    return hosts.is_first()


def select_local_devices(environment: Mapping[str, str]) -> list[int] | None:
    """The indices of a Slurm task's GPUs among those visible to it, or None to let JAX choose.

    JAX's own choice is the one GPU at index SLURM_LOCALID. That leaves a task's other GPUs idle,
    and does not exist if Slurm shows each task only its own. An empty list means no restriction.
    """
    is_slurm_task = {"SLURM_STEP_NODELIST", "SLURM_LOCALID"} <= environment.keys()
    if (
        not is_slurm_task
        or environment.get("JAX_LOCAL_DEVICE_IDS")
        or _OPEN_MPI_RANK in environment
    ):
        return None
    local_index = int(environment["SLURM_LOCALID"])
    task_count = max(_count_local_tasks(environment), local_index + 1)
    node_count = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    node_count = max(node_count, _count_items(environment.get("SLURM_STEP_GPUS", "")))
    visible = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES", "")
    visible_count = _count_items(visible) or node_count
    is_bound = visible_count < node_count or visible_count == _count_task_gpus(environment)
    if task_count == 1 or is_bound:
        return list(range(visible_count))
    if not visible_count:
        return [local_index]
    # The tasks see the same GPUs. JAX's collectives need equally many devices in each process.
    share = max(1, visible_count // task_count)
    return [(local_index * share + offset) % visible_count for offset in range(share)]


def _count_local_tasks(environment: Mapping[str, str]) -> int:
    """From a layout such as "2(x3),1": three nodes with two tasks, then one node with one."""
    layout = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE")
    if not layout:
        node_count = environment.get("SLURM_STEP_NUM_NODES", environment.get("SLURM_NNODES", "1"))
        return math.ceil(int(environment.get("SLURM_NTASKS", 1)) / int(node_count))
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
    counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    return counts[int(environment.get("SLURM_NODEID", 0))]


def _count_task_gpus(environment: Mapping[str, str]) -> int | None:
    """From --gpus-per-task ("2", "a100:2") or --tres-per-task ("cpu=4,gres/gpu:a100=2")."""
    match = re.search(r"(\d+)$", environment.get("SLURM_GPUS_PER_TASK", "")) or re.search(
        r"gpu[^,]*[:=](\d+)(,|$)", environment.get("SLURM_TRES_PER_TASK", "")
    )
    return int(match[1]) if match else None


def _count_items(text: str) -> int:
    return len(text.split(",")) if text else 0

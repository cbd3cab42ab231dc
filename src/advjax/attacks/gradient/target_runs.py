"""The order of the runs of an attack that targets each runner-up class in turn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from advjax.core import losses
from advjax.engine import Oracle


class TargetRun(NamedTuple):
    target: jax.Array
    restart: jax.Array  # The number of earlier runs with this target.
    skipped: jax.Array  # The run count is static, so each masked class leaves runs to skip.


def get_target_run(
    oracle: Oracle, target_classes: int, restarts: int, *, group_by_target: bool
) -> TargetRun:
    """The current run. With `group_by_target`, the restarts of one target are consecutive."""
    targets = oracle.goal.runners_up(max(target_classes, 1))
    target_count = jnp.maximum((~losses.is_masked(oracle.goal.clean_logits)[targets]).sum(), 1)
    if group_by_target:
        index, restart = jnp.divmod(oracle.restart, restarts)
    else:
        restart, index = jnp.divmod(oracle.restart, target_count)
    skipped = oracle.restart // restarts >= target_count
    return TargetRun(targets[index % target_count], restart, skipped)

"""Attacks made of attacks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core import spool
from advjax.core.norms import NORMS
from advjax.engine.attack import Attack
from advjax.engine.loop import FEWEST_QUERIES, Batch, Loop
from advjax.engine.result import Result

_COUNTS = ("forward_passes", "backward_passes", "dead_gradients", "nan_gradients")


class Cascade(Attack):
    """Runs its `members` in turn, each on the images that have no example within `eps` yet.

    The first member has that radius, and `perturb` runs it alone. The members share the model's
    query limit and the cascade's own `queries`: each gets what the earlier ones left.
    """

    stop_early = True

    def members(self) -> Sequence[Attack]:
        raise NotImplementedError

    def drive(self, loop: Loop, batch: Batch, solve: Callable[[Loop, Batch], Result]) -> Result:
        def turn(number: int, member: Attack, indices: Any, budgets: Any) -> Result:
            key = None if loop.key is None else jax.random.fold_in(loop.key, number)
            bound = loop.replace(attack=member.replace(quantize=self.quantize), key=key)
            return bound.attack.drive(
                bound, batch._replace(indices=indices, budgets=budgets), solve
            )

        first, *later = self.members()
        budgets = batch.budgets
        if loop.queries is not None:
            limits = np.full(len(batch.indices), loop.queries, np.int32)
            budgets = limits if budgets is None else budgets.clip(max=limits)
        result = turn(0, first, batch.indices, budgets)
        xp: Any = np if isinstance(result.success, np.ndarray) else jnp
        for number, member in enumerate(later, 1):
            is_finished, remaining = result.success | (batch.indices < 0), None
            if budgets is not None:
                remaining = budgets - result.forward_passes
                is_finished |= remaining < FEWEST_QUERIES * loop.model.votes
            if loop.hardest or (xp is np and is_finished.all()):
                break
            found = turn(number, member, xp.where(is_finished, -1, batch.indices), remaining)
            within = found.distance <= NORMS[self.norm].allowance(self.eps, found.images[0].size)
            won = found.success & within
            choice = won[:, None, None, None], found.images, result.images
            result = result._replace(
                images=spool.map_chunks(np.where, *choice) if xp is np else jnp.where(*choice),
                success=result.success | won,
                distance=xp.where(won, found.distance, result.distance),
                **{name: getattr(result, name) + getattr(found, name) for name in _COUNTS},
            )
        return result

    @property
    def max_steps(self) -> int:
        return max(member.max_steps for member in self.members())

    def runs(self, classes: int) -> int:
        return sum(member.runs(classes) for member in self.members())

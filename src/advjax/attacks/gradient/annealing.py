"""The base of the attacks that follow a cosine schedule towards the closest example."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from advjax.attacks.search import Plateau
from advjax.core.errors import check_flag
from advjax.core.frozen import static
from advjax.engine import Attack, Oracle

_CHECKS = 30
_GAIN = 0.002
_SKIP = 0.07


class Clock(NamedTuple):
    """An image's place in the schedule, in steps."""

    time: Any = 0.0
    plateau: Plateau = Plateau()


class AnnealedAttack(Attack):
    """Its state has a `clock`.

    Attributes:
        abort_early: skip 7% of the schedule whenever a thirtieth of it has brought an image's
            example less than 0.2% closer. An image with no example yet skips nothing. Nor
            does any in L0, where a count rests for long stretches and then falls again.
    """

    steps: int = static(default=1000)
    abort_early: bool = static(default=True)

    def annealed(self, clock: Clock, first: Any, last: Any) -> jax.Array:
        return last + (first - last) * (1 + jnp.cos(jnp.pi * clock.time / self.steps)) / 2

    def tick(self, clock: Clock, oracle: Oracle) -> Clock:
        checking = (oracle.step + 1) % max(self.steps // _CHECKS, 10) == 0
        checking &= self.abort_early and self.norm != "l0"
        plateau, stalled = clock.plateau.after(oracle.closest, checking, _GAIN)
        # The last stretch, with the finest steps, is never skipped.
        skipped = jnp.clip((1 - _SKIP) * self.steps - clock.time, 0, _SKIP * self.steps)
        return Clock(clock.time + 1 + stalled * skipped, plateau)

    def finished(self, state: Any) -> jax.Array:
        return state.clock.time >= self.steps

    def validate(self) -> None:
        super().validate()
        check_flag("abort_early", self.abort_early)

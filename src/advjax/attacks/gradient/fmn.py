"""The fast minimum-norm attack."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from advjax.attacks.gradient.annealing import AnnealedAttack, Clock
from advjax.core.errors import check_real
from advjax.core.frozen import static
from advjax.core.norms import NORMS, unblocked
from advjax.core.solvers import divide
from advjax.engine import Oracle

_STEP_SIZES = {"linf": 10.0, "l2": 1.0, "l1": 1.0, "l0": 5.0}
_LAST_GAMMA = 0.001
_LEAP, _LEAP_EVERY = 4, 5


class State(NamedTuple):
    point: jax.Array
    radius: jax.Array
    clock: Clock


class FMN(AnnealedAttack):
    """Climbs the margin m in a ball whose radius r tracks the decision boundary.

    Until the first success, r = ‖δ‖_p + |m| / ‖∇m‖_q. Then r ← min((1 − γ) · r, the best distance)
    after a success and (1 + γ) · r after a failure. Each step is x ← Π_r(x + α · ∇m / ‖∇m‖₂).
    α falls on a cosine to a hundredth of `step_size`, and γ to 0.001. In L0, r is a whole number.

    Pintor, Roli, Brendel and Biggio, "Fast minimum-norm adversarial attacks through adaptive norm
    constraints", NeurIPS 2021. Unlike the paper, Π is exact on ball and box together, and in L2
    lands on the sphere; ∇m leaves out the values that the edge of [0, 1] blocks; and in L0 every
    fifth step is four times as long.

    Attributes:
        step_size: the first α. The paper tunes it; the default is 10 in Linf, 5 in L0, otherwise 1.
        gamma: the first γ.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.attacks.FMN(norm="l0", steps=100)(model, images, labels).success.tolist()
    [True, True, True, True]
    """

    norm: str = static(default="l2")
    step_size: float | None = None
    gamma: float = 0.05

    def init(self, oracle: Oracle) -> State:
        return State(oracle.image, jnp.float32(0), Clock())

    def step(self, state: State, oracle: Oracle) -> State:
        norm, (point, radius, clock), image = NORMS[self.norm], state, oracle.image
        logits, gradient = oracle.gradient(point)
        # In L0 a value pushed to the edge keeps its gradient, which is its claim to a place.
        gradient = unblocked(gradient, image if self.norm == "l0" else point)
        lead = oracle.goal.lead(logits)

        change = radius * self.annealed(clock, self.gamma, _LAST_GAMMA)
        if self.norm == "l0":
            change = jnp.maximum(jnp.floor(change), 1)
            searching = radius + change
        else:
            ahead = divide(jnp.abs(lead), NORMS[norm.dual].size(gradient))
            searching = norm.distance(point, image) + jnp.maximum(ahead, _LAST_GAMMA * radius)
        grown = jnp.where(jnp.isfinite(oracle.closest), radius + change, searching)
        radius = jnp.where(lead > 0, jnp.minimum(radius - change, oracle.closest), grown)
        radius = jnp.clip(radius, 0, norm.size(jnp.ones_like(image)))

        first = _STEP_SIZES[self.norm] if self.step_size is None else self.step_size
        stride = self.annealed(clock, first, first / 100)
        if self.norm == "l0":  # Even steps swap the same few values in and out for good.
            stride *= jnp.where(oracle.step % _LEAP_EVERY == _LEAP_EVERY - 1, _LEAP, 1)
        moved = point + stride * NORMS["l2"].direction(gradient, point)
        return State(norm.fill_out(moved, image, radius), radius, self.tick(clock, oracle))

    def validate(self) -> None:
        super().validate()
        check_real("gamma", self.gamma, positive=True, below=1)
        if self.step_size is not None:
            check_real("step_size", self.step_size, positive=True)

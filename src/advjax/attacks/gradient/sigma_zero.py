"""σ-zero."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from advjax.attacks.gradient.annealing import AnnealedAttack, Clock
from advjax.core.errors import check_real
from advjax.core.frozen import static
from advjax.core.solvers import divide, peak
from advjax.engine import Oracle

_ADAM = optax.scale_by_adam()
_THRESHOLD_RATE = 0.01


class State(NamedTuple):
    point: jax.Array
    adam: Any
    threshold: jax.Array
    clock: Clock


class SigmaZero(AnnealedAttack):
    """Minimises max(margin, 0) + mean(δ² / (δ² + σ)), a smooth count of the changed values.

    Each step of Adam is followed by zeroing the changes below a threshold τ, which rises after a
    success and falls after a failure. The learning rate falls on a cosine to a tenth.

    Cinà et al., "σ-zero: gradient-based optimization of ℓ0-norm adversarial examples", ICLR 2025.

    Attributes:
        sigma, threshold: σ, and the first τ.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.attacks.SigmaZero()(model, images, labels).success.tolist()
    [True, True, True, True]
    """

    norms = ("l0",)

    norm: str = static(default="l0")
    learning_rate: float = 1.0
    sigma: float = 1e-3
    threshold: float = 0.3
    good_enough: float = 0.0

    def init(self, oracle: Oracle) -> State:
        return State(oracle.image, _ADAM.init(oracle.image), jnp.float32(self.threshold), Clock())

    def step(self, state: State, oracle: Oracle) -> State:
        point, image = state.point, oracle.image
        logits, slope = oracle.gradient(point)
        fooled, delta = oracle.goal.reached(logits), point - image
        count_slope = 2 * self.sigma * delta / jnp.square(delta**2 + self.sigma) / delta.size
        gradient = count_slope - jnp.where(fooled, 0, slope)
        direction, adam = _ADAM.update(divide(gradient, peak(gradient)), state.adam)

        rate = self.annealed(state.clock, self.learning_rate, self.learning_rate / 10)
        threshold = state.threshold + jnp.where(fooled, 1, -1) * _THRESHOLD_RATE * rate
        threshold = jnp.clip(threshold, 0, 1)
        moved = jnp.clip(point - rate * direction, 0, 1)
        point = jnp.where(jnp.abs(moved - image) < threshold, image, moved)
        return State(point, adam, threshold, self.tick(state.clock, oracle))

    def validate(self) -> None:
        super().validate()
        check_real("learning_rate", self.learning_rate, positive=True)
        check_real("sigma", self.sigma, positive=True)
        check_real("threshold", self.threshold, below=1)

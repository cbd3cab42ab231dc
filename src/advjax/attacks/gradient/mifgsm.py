"""The momentum iterative method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from advjax.attacks.gradient.pgd import BIM
from advjax.core.errors import check_real
from advjax.core.frozen import static
from advjax.core.norms import NORMS
from advjax.core.solvers import divide
from advjax.engine import Oracle


class State(NamedTuple):
    point: jax.Array
    velocity: jax.Array


class MIFGSM(BIM):
    """BIM along a velocity, v ← decay · v + g / ‖g‖₁, in place of the gradient g.

    Its examples transfer better than BIM's, but it is no stronger on the model itself. For
    transfer, use `perturb` or `Transfer`, which do not stop at the first success.

    Dong et al., "Boosting adversarial attacks with momentum", CVPR 2018.

    Attributes:
        step_size: by default eps / steps.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.attacks.MIFGSM(eps=0.3)(model, images, labels).success.tolist()
    [True, True, True, True]
    """

    steps: int = static(default=10)
    decay: float = 1.0

    def init(self, oracle: Oracle) -> State:
        return State(oracle.image, jnp.zeros_like(oracle.image))

    def step(self, state: State, oracle: Oracle) -> State:
        _, gradient = oracle.gradient(state.point)
        velocity = self.decay * state.velocity + divide(gradient, NORMS["l1"].size(gradient))
        return State(self.climb(state.point, velocity, oracle), velocity)

    def stride(self, step: jax.Array) -> float | jax.Array:
        return self.eps / self.steps if self.step_size is None else self.step_size

    def validate(self) -> None:
        super().validate()
        check_real("decay", self.decay)

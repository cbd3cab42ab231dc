"""Decoupled direction and norm."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from advjax.attacks.gradient.annealing import AnnealedAttack, Clock
from advjax.core.errors import check_real
from advjax.core.frozen import static
from advjax.core.norms import NORMS, unblocked
from advjax.core.solvers import divide
from advjax.engine import Goal, Oracle

_L2 = NORMS["l2"]


class State(NamedTuple):
    point: jax.Array
    radius: jax.Array
    clock: Clock


class DDN(AnnealedAttack):
    """Climbs cross-entropy on a sphere that shrinks after a success and grows after a failure.

    δ ← δ + α · g / ‖g‖₂, rescaled to length r ← (1 ∓ γ) · r, with α on a cosine from 1 to 0.01.

    Rony et al., "Decoupling direction and norm for efficient gradient-based L2 adversarial attacks
    and defenses", CVPR 2019. The paper rounds to 8 bits; here that is `quantize`, as in every
    attack, so that distances compare. γ falls to a fifth, g leaves out the values that the edge
    of [0, 1] blocks, and the length that clipping would lose goes to other values.

    Attributes:
        initial_radius, gamma: the first r and γ.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.attacks.DDN(steps=300)(model, images, labels).success.tolist()
    [True, True, True, True]
    """

    norms = ("l2",)

    norm: str = static(default="l2")
    initial_radius: float = 1.0
    gamma: float = 0.05

    def init(self, oracle: Oracle) -> State:
        return State(oracle.image, jnp.float32(self.initial_radius), Clock())

    def step(self, state: State, oracle: Oracle) -> State:
        point, image = state.point, oracle.image
        logits, gradient = oracle.gradient(point)
        direction = _L2.direction(unblocked(gradient, point), point)
        # On a flat spot, the far corner of the box is as good a way out as any.
        direction = jnp.where(direction.any(), direction, _L2.direction(0.5 - image, point))
        delta = point - image + self.annealed(state.clock, 1.0, 0.01) * direction
        gamma = self.annealed(state.clock, self.gamma, self.gamma / 5)
        radius = state.radius * (1 + jnp.where(oracle.goal.reached(logits), -1, 1) * gamma)
        radius = jnp.minimum(radius, image.size**0.5)
        point = _L2.fill_out(image + radius * divide(delta, _L2.size(delta)), image, radius)
        return State(point, radius, self.tick(state.clock, oracle))

    def objective(self, logits: jax.Array, goal: Goal) -> jax.Array:
        return goal.loss("ce", logits)

    def validate(self) -> None:
        super().validate()
        check_real("initial_radius", self.initial_radius, positive=True)
        check_real("gamma", self.gamma, positive=True, below=1)

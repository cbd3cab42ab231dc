"""DeepFool."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from advjax.attacks.gradient.rivals import Rivals
from advjax.core.errors import check_count, check_real
from advjax.core.frozen import static
from advjax.core.norms import NORMS
from advjax.engine import Attack, Oracle

_NUDGE = 1e-4  # Carries a point that lies on the boundary across it.
_PATIENCE = 20


class State(NamedTuple):
    point: jax.Array
    rivals: Rivals


class DeepFool(Attack):
    """Steps across the nearest linearised decision boundary until the label changes.

    With f_k = z_y − z_k and w_k = −∇f_k, it picks the class with the least f_k / ‖w_k‖_q, where
    q is the dual norm, and moves that far, times 1 + `overshoot`, in w_k's steepest direction. On
    an affine model one step gives the exact distance, times that factor.

    Moosavi-Dezfooli, Fawzi and Frossard, "DeepFool: a simple and accurate method to fool deep
    neural networks", CVPR 2016. Unlike the paper, it keeps every point inside [0, 1], and after 20
    steps ignores the parts of w_k that the edge of that box blocks.

    Attributes:
        candidates: the classes considered, by clean logit, counting the label.
        tracked: the first step takes every rival's gradient, and later steps only those of the
            `tracked` nearest. Set it to `candidates` to take them all, as the paper does.
        max_change: the most that the first step may change a value; the limit grows by a tenth
            each step. Where gradients are flat, as on robust models, the paper's unlimited step
            lands far past the boundary.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.attacks.DeepFool(norm="linf")(model, images, labels).success.tolist()
    [True, True, True, True]
    """

    norms = ("l2", "linf")
    can_target = False
    stop_early = True

    norm: str = static(default="l2")
    steps: int = static(default=50)
    overshoot: float = 0.02
    candidates: int = static(default=10)
    tracked: int = static(default=2)
    max_change: float = 0.4

    def init(self, oracle: Oracle) -> State:
        rivals = Rivals.among(oracle.goal.runners_up(self.candidates - 1))
        return self._cross(State(oracle.image, rivals), self.candidates, oracle)

    def step(self, state: State, oracle: Oracle) -> State:
        return self._cross(state, self.tracked, oracle)

    def _cross(self, state: State, count: int, oracle: Oracle) -> State:
        point, late = state.point, oracle.step >= _PATIENCE
        planes = state.rivals.measure(point, oracle, self.norm, count, free_only=late)
        normal, _, distance = planes.nearest()
        direction = NORMS[self.norm].direction(normal, point)
        stride = (1 + self.overshoot) * (jnp.maximum(distance, 0) + _NUDGE)
        limit = self.max_change * jnp.float32(1.1) ** oracle.step
        stride = jnp.minimum(stride, limit / jnp.abs(direction).max())
        moved = jnp.clip(point + stride * direction, 0, 1)
        return State(moved, planes.rivals_after(moved - point))

    @property
    def max_steps(self) -> int:
        return self.steps - 1  # `init` takes the first.

    def validate(self) -> None:
        super().validate()
        check_real("overshoot", self.overshoot)
        check_real("max_change", self.max_change, positive=True)
        check_count("candidates", self.candidates, least=2)
        check_count("tracked", self.tracked)

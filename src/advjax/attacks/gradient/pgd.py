"""Projected gradient descent, and its special cases FGSM and BIM."""

import dataclasses
from typing import Any

import jax

from advjax.core.errors import InputError, check_choice, check_flag, check_real
from advjax.core.frozen import static
from advjax.core.norms import NORMS
from advjax.engine import LOSSES, Attack, Goal, Oracle, Point


class FGSM(Attack):
    """The fast gradient method: x' = Π(x + eps · u).

    u is the norm's steepest direction up the loss (for Linf, the gradient's sign), and Π projects
    onto the ball and [0, 1]. Surviving one step is no evidence of robustness; use `PGD` for that.

    Goodfellow, Shlens and Szegedy, "Explaining and harnessing adversarial examples", ICLR 2015.

    Attributes:
        eps: the radius, in pixel units.
        loss: "ce", "margin", "dlr" or "kl". Cross-entropy is climbed through its log-odds, which
            gives the same direction but does not saturate, as "plain_ce" does.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.attacks.FGSM(eps=0.3)(model, images, labels).success.tolist()
    [True, True, True, True]
    """

    norms = ("linf", "l2", "l1")
    random_start = False

    norm: str = static(default="linf")
    eps: float = dataclasses.field()
    loss: str = static(default="ce")

    def init(self, oracle: Oracle) -> Any:
        if self.random_start:
            return Point(NORMS[self.norm].random_start(oracle.key(), oracle.image, self.eps))
        return Point(oracle.image)

    def step(self, state: Any, oracle: Oracle) -> Any:
        _, gradient = oracle.gradient(state.point)
        return Point(self.climb(state.point, gradient, oracle))

    def climb(self, point: jax.Array, gradient: jax.Array, oracle: Oracle) -> jax.Array:
        norm = NORMS[self.norm]
        moved = point + self.stride(oracle.step) * norm.direction(gradient, point)
        return norm.project(moved, oracle.image, self.eps)

    def stride(self, step: jax.Array) -> float | jax.Array:
        return self.eps

    def objective(self, logits: jax.Array, goal: Goal) -> jax.Array:
        return goal.loss(self.loss, logits)

    def validate(self) -> None:
        super().validate()
        check_real("eps", self.eps)
        check_choice("loss", self.loss, LOSSES)
        check_flag("random_start", self.random_start)
        if self.loss == "kl" and not self.random_start:
            raise InputError("The KL loss is flat at the clean image; use PGD's random start.")


class BIM(FGSM):
    """The basic iterative method: from x₀ = x, repeat FGSM's step, x ← Π(x + step_size · u).

    Kurakin, Goodfellow and Bengio, "Adversarial examples in the physical world", 2016. The paper
    takes steps of 1/255; the defaults here are PGD's, which suit any radius.

    Attributes:
        step_size: by default 2.5 · eps / steps in Linf, which is enough to cross the ball. In L2
            and L1 such steps stall on robust models, so there the step falls from eps towards 0.
        stop_early: whether an image's first success ends its attack.
        confidence: the margin of logits that a success needs in order to end the attack.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.attacks.BIM(eps=0.3, steps=10)(model, images, labels).success.tolist()
    [True, True, True, True]
    """

    steps: int = static(default=40)
    step_size: float | None = None
    stop_early: bool = static(default=True)
    confidence: float = 0.0

    def stride(self, step: jax.Array) -> float | jax.Array:
        if self.step_size is not None:
            return self.step_size
        if self.norm != "linf":
            return self.eps * (1 - step / self.steps)
        return 2.5 * self.eps / self.steps

    def validate(self) -> None:
        super().validate()
        if self.step_size is not None:
            check_real("step_size", self.step_size, positive=True)


class PGD(BIM):
    """Projected gradient descent: BIM from a random point of the ball, with restarts.

    Madry et al., "Towards deep learning models resistant to adversarial attacks", ICLR 2018. The
    sparse L1 step is from Tramèr and Boneh, NeurIPS 2019.

    Attributes:
        restarts: the number of runs. Only the images still standing get another.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> attack = advjax.attacks.PGD(norm="l2", eps=1.0)
    >>> attack(model, images, labels, key=jax.random.key(0)).success.tolist()
    [True, True, True, True]
    """

    random_start: bool = static(default=True)
    restarts: int = static(default=1)

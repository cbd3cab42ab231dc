"""Adversarial training with one step."""

import jax
import jax.numpy as jnp

from advjax.attacks import FGSM, PGD
from advjax.core import losses
from advjax.core.classifier import Classifier
from advjax.core.errors import check_flag, check_real
from advjax.core.frozen import static
from advjax.defenses.robust.base import Robust, attacked
from advjax.training import Lesson

_STRIDE = 1.25


class FGSMTraining(Robust):
    """Trains on x′, one step of 1.25 · eps from a random point of the ball.

    Wong, Rice and Kolter, "Fast is better than free", ICLR 2020. Robustness can collapse within an
    epoch, which is why `fit` picks the epoch by PGD.

    Attributes:
        random_start: if false, the original form (Goodfellow et al., ICLR 2015), which minimises
            ½ CE(x) + ½ CE(FGSM(x)). That one is **broken**: it learns to mask its gradients.

    >>> import advjax
    >>> from flax import nnx
    >>> _, images, labels = advjax.models.toy_problem()
    >>> module = advjax.models.MLP((4, 4, 3), 3, hidden=[8], rngs=nnx.Rngs(0))
    >>> defense, key = advjax.defenses.FGSMTraining(eps=0.02), jax.random.key(0)
    >>> advjax.training.fit(module, images, labels, key=key, defense=defense)(images).shape
    (4, 3)
    """

    attacks = True

    random_start: bool = static(default=True)

    @property
    def broken(self) -> str:  # type: ignore[override]
        fault = "Without a random start, it learns to resist FGSM but not PGD (Madry et al., 2018)."
        return "" if self.random_start else fault

    def examples(self, frozen: Classifier, lesson: Lesson, key: jax.Array) -> jax.Array:
        attack = FGSM(norm=self.norm, eps=self.eps)
        if self.random_start:
            attack = PGD(norm=self.norm, eps=self.eps, steps=1, step_size=_STRIDE * self.eps)
        return attacked(attack, frozen, lesson, key)

    def loss(
        self, model: Classifier, frozen: Classifier, lesson: Lesson, key: jax.Array
    ) -> jax.Array:
        shown = [lesson.examples] if self.random_start else [lesson.images, lesson.examples]
        terms = [losses.cross_entropy(model(points), lesson.labels) for points in shown]
        return jnp.stack(terms).mean()

    def validate(self) -> None:
        super().validate()
        check_real("eps", self.eps, positive=True)
        check_flag("random_start", self.random_start)

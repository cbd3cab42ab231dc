"""PGD adversarial training."""

from typing import Any, Self

import jax

from advjax.attacks import PGD
from advjax.core.classifier import Classifier
from advjax.core.frozen import static
from advjax.defenses.robust.base import Robust, attacked
from advjax.training import Lesson, cross_entropy


class PGDTraining(Robust):
    """Minimises E[max of CE over the ball], by training on PGD's examples for the current weights.

    The attack sees the model in inference mode, so it leaves the batch statistics alone.

    Madry et al., "Towards deep learning models resistant to adversarial attacks", ICLR 2018.

    Attributes:
        steps, step_size: as in `attacks.PGD`. The step follows the radius up its ramp.

    >>> import advjax
    >>> from flax import nnx
    >>> _, images, labels = advjax.models.toy_problem()
    >>> module = advjax.models.MLP((4, 4, 3), 3, hidden=[8], rngs=nnx.Rngs(0))
    >>> defense, key = advjax.defenses.PGDTraining(eps=0.02), jax.random.key(0)
    >>> advjax.training.fit(module, images, labels, key=key, defense=defense)(images).shape
    (4, 3)
    """

    attacks = True

    steps: int = static(default=10)
    step_size: float | None = None

    def at(self, done: jax.Array) -> Self:
        step_size = None if self.step_size is None else self.step_size * self.ramped(done)
        return super().at(done).replace(step_size=step_size)

    def attack(self, kind: type[PGD] = PGD, **settings: Any) -> PGD:
        return kind(
            norm=self.norm, eps=self.eps, steps=self.steps, step_size=self.step_size, **settings
        )

    def examples(self, frozen: Classifier, lesson: Lesson, key: jax.Array) -> jax.Array:
        return attacked(self.attack(), frozen, lesson, key)

    def loss(
        self, model: Classifier, frozen: Classifier, lesson: Lesson, key: jax.Array
    ) -> jax.Array:
        return cross_entropy(model, frozen, lesson.examples, lesson.labels, key)

    def validate(self) -> None:
        super().validate()
        self.attack()

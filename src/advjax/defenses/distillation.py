"""Defensive distillation."""

from collections.abc import Callable
from typing import Any, Self

import jax
import optax

from advjax.core.classifier import Classifier
from advjax.core.errors import check_real
from advjax.training import Lesson, Regimen


class Distillation(Regimen):
    """Trains a teacher on softmax(z/T), then a student on its soft labels, and deploys at T = 1.

    **Broken:** the logits become about T times larger, so the gradient of cross-entropy rounds to
    zero, and nothing else changes. `PGD(loss="plain_ce")` fails, while every default loss works.

    Papernot et al., "Distillation as a defense to adversarial perturbations against deep neural
    networks", IEEE S&P 2016; broken by Carlini and Wagner, IEEE S&P 2017. Both networks start from
    the module's own weights.

    >>> import advjax
    >>> from flax import nnx
    >>> _, images, labels = advjax.models.toy_problem()
    >>> module, key = advjax.models.MLP((4, 4, 3), 3, rngs=nnx.Rngs(0)), jax.random.key(0)
    >>> advjax.training.fit(module, images, labels, key=key, defense=Distillation())(images).shape
    (4, 3)
    """

    broken = (
        "It only scales the logits, which stops plain cross-entropy but no attack on their "
        "differences (Carlini and Wagner, 2017)."
    )

    temperature: float = 100.0
    teacher: Classifier | None = None

    def prepared(
        self, model: Classifier, images: Any, train: Callable[[Regimen], Classifier]
    ) -> Self:
        return self.replace(teacher=self.teacher or train(self))

    def loss(
        self, model: Classifier, frozen: Classifier, lesson: Lesson, key: jax.Array
    ) -> jax.Array:
        images, labels = lesson.images, lesson.labels
        logits = model(images) / self.temperature
        if self.teacher is None:
            wanted = jax.nn.one_hot(labels, logits.shape[1])
        else:
            wanted = jax.nn.softmax(self.teacher(images) / self.temperature)
        return optax.softmax_cross_entropy(logits, wanted).mean()

    def deployed(self, model: Classifier, images: Any) -> Classifier:
        return Regimen.deployed(self.replace(teacher=None), model, images)

    def validate(self) -> None:
        check_real("temperature", self.temperature, positive=True)

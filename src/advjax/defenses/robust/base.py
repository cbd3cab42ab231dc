"""What the regimens with a radius share."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from advjax.attacks import PGD
from advjax.core import losses
from advjax.core.classifier import Classifier
from advjax.core.errors import check_choice, check_real
from advjax.core.frozen import static
from advjax.core.norms import check_radius
from advjax.engine import Attack
from advjax.training import Lesson, Regimen

_VALIDATION_STEPS = 20


class Robust(Regimen):
    """Trains against a ball.

    Attributes:
        ramp: the share of the steps over which the radius rises from 0. Without it, a small network
            may settle on one constant answer.
    """

    norms = ("linf", "l2", "l1")  # type: tuple[str, ...]
    selects = True

    norm: str = static(default="linf")
    eps: float = dataclasses.field()
    ramp: float = 0.25

    def at(self, done: jax.Array) -> Self:
        return self.replace(eps=self.eps * self.ramped(done))

    def ramped(self, done: jax.Array) -> jax.Array:
        return done / jnp.maximum(done, self.ramp)

    def survives(self, frozen: Classifier, images: Any, labels: Any, key: jax.Array) -> jax.Array:
        """By a longer PGD than training uses, which shows a model that has learnt to mask."""
        attack = PGD(norm=self.norm, eps=self.eps, steps=_VALIDATION_STEPS)
        lesson = Lesson(images, labels, jnp.arange(len(images)))
        both = jnp.stack([images, attacked(attack, frozen, lesson, key)])
        return (jax.vmap(frozen)(both).argmax(axis=-1) == labels).all(axis=0)

    def validate(self) -> None:
        check_choice("norm", self.norm, self.norms)
        check_radius(self.norm, self.eps)
        check_real("ramp", self.ramp, below=1 + 1e-9)


class Certified(Robust):
    """Minimises κ · CE(z) + (1 − κ) · CE(the worst logits that a bound allows).

    Attributes:
        kappa: the weight of the clean loss once the ramp is over; it starts at 1.
    """

    ramp: float = 0.5
    kappa: float = 0.5

    def margins(self, frozen: Classifier, images: Any, labels: Any, key: jax.Array) -> jax.Array:
        """Differentiable lower bounds on z_y − z_k, [images, classes]."""
        raise NotImplementedError

    def at(self, done: jax.Array) -> Self:
        return super().at(done).replace(kappa=1 + (self.kappa - 1) * self.ramped(done))

    def loss(
        self, model: Classifier, frozen: Classifier, lesson: Lesson, key: jax.Array
    ) -> jax.Array:
        images, labels = lesson.images, lesson.labels
        clean = losses.cross_entropy(model(images), labels)
        worst = losses.cross_entropy(-self.margins(frozen, images, labels, key), labels)
        return (self.kappa * clean + (1 - self.kappa) * worst).mean()

    def survives(self, frozen: Classifier, images: Any, labels: Any, key: jax.Array) -> jax.Array:
        return losses.margin(-self.margins(frozen, images, labels, key), labels) > 0

    def validate(self) -> None:
        super().validate()
        check_real("kappa", self.kappa, below=1 + 1e-9)


def attacked(attack: Attack, frozen: Classifier, lesson: Lesson, key: jax.Array) -> jax.Array:
    """The attack's last points, as constants. Unlike `perturb`, it spends no pass on judging."""
    loop, batch = attack.bind(frozen, lesson.images, lesson.labels, key, None, lesson.places)
    return loop.last_points(batch)

"""The base of the defences that act in training."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax

from advjax.core import losses
from advjax.core.classifier import Classifier
from advjax.core.defense import Defense
from advjax.core.errors import InputError
from advjax.core.frozen import static

Loss = Callable[[Classifier, Classifier, jax.Array, jax.Array, jax.Array], jax.Array]


def cross_entropy(
    model: Classifier, frozen: Classifier, images: jax.Array, labels: jax.Array, key: jax.Array
) -> jax.Array:
    return losses.cross_entropy(model(images), labels).mean()


class Lesson(NamedTuple):
    """One step's images in [0, 1], their labels, their places in the batch, and any examples."""

    images: jax.Array
    labels: jax.Array
    places: jax.Array
    examples: Any = None


class Regimen(Defense):
    """A way to train, for `training.fit(..., defense=)`. The defaults are ordinary training.

    Attributes:
        own: weights of the regimen's own, which are learnt along with the model's.
        selects: whether `fit` holds out images, by default, to pick the best epoch.
        attacks: whether it has `examples`.
    """

    own = None  # type: Any
    selects = False
    attacks = False

    def prepared(
        self, model: Classifier, images: Any, train: Callable[["Regimen"], Classifier]
    ) -> Self:
        """A copy that is ready for this untrained model. `train` runs another whole training."""
        return self

    def at(self, done: jax.Array) -> Self:
        """A copy with the settings that hold once this share of the steps is done."""
        return self

    def examples(self, frozen: Classifier, lesson: Lesson, key: jax.Array) -> jax.Array | None:
        """A point for each image, if it `attacks`. Parts of a batch get a core or device each."""
        return None

    def loss(
        self, model: Classifier, frozen: Classifier, lesson: Lesson, key: jax.Array
    ) -> jax.Array:
        """`model` is in training mode, and `frozen` has the same weights in inference mode."""
        return cross_entropy(model, frozen, lesson.images, lesson.labels, key)

    def survives(self, frozen: Classifier, images: Any, labels: Any, key: jax.Array) -> jax.Array:
        """Which images count as right in validation. Pure."""
        return self.apply(frozen, images, key).argmax(axis=-1) == labels

    def deployed(self, model: Classifier, images: Any) -> Classifier:
        """What `fit` returns. A defence that is known to be broken stays attached, to say so."""
        return self.around(model) if self.broken else model

    def __call__(self, model: Classifier) -> Classifier:
        name = type(self).__name__
        raise InputError(
            f"{name} acts in training, so it cannot defend a finished model. Give it to "
            "training.fit as defense=, or on the command line choose a model to train."
        )


class WithLoss(Regimen):
    function: Loss = static()

    def loss(
        self, model: Classifier, frozen: Classifier, lesson: Lesson, key: jax.Array
    ) -> jax.Array:
        return self.function(model, frozen, lesson.images, lesson.labels, key)

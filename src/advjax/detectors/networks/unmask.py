"""Whether the parts in an image belong to its predicted class."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from advjax.core.classifier import Classifier
from advjax.core.errors import InputError, check_counts
from advjax.core.frozen import static
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.heads import as_weights
from advjax.detectors.parts.learning import Trained, initial
from advjax.detectors.parts.looks import Look, over_images
from advjax.detectors.parts.material import Material, NotApplicableError
from advjax.detectors.parts.networks import ConvNet


class FittedUnMask(FittedDetector):
    """`predictor` is a classifier whose outputs are the parts' logits, or a `ConvNet`'s weights."""

    predictor: Any
    class_parts: jax.Array
    widths: tuple[int, ...] = static()

    def overlaps(self, image: jax.Array, soft: bool = False) -> jax.Array:
        """For each class, the Jaccard index of its parts and those found."""
        if isinstance(self.predictor, Classifier):
            logits = self.predictor(image[None])[0]
        else:
            logits = _network(self.widths, self.class_parts).apply(self.predictor, image[None])[0]
        found = jax.nn.sigmoid(logits / 4) if soft else (logits > 0).astype(jnp.float32)
        common = self.class_parts @ found
        return common / jnp.maximum(self.class_parts.sum(axis=1) + found.sum() - common, 1e-6)

    def measure(self, look: Look, key: Any) -> jax.Array:
        return 1 - self.overlaps(look.image)[look.label]

    def surrogate(self, look: Look, key: Any) -> jax.Array:
        return 1 - self.overlaps(look.image, soft=True)[look.label]

    def repair(self, images: Any) -> Any:
        """The class whose parts match best, or −1 if no part of any is found. Pure."""
        overlaps = over_images(FittedUnMask.overlaps, self, self.model, self.checked(images))
        return jnp.where(overlaps.max(axis=1) > 0, overlaps.argmax(axis=1), -1)


class UnMask(Trained):
    """s = 1 − |P(x) ∩ A_ŷ| / |P(x) ∪ A_ŷ|, for the parts P(x) found and those A_ŷ expected.

    Freitas et al., "UnMask: adversarial detection and defense through robust feature alignment",
    IEEE Big Data 2020. They train a Mask R-CNN on part masks. Here a small multi-label network
    learns from `fit(..., parts=)`, which has a row of 0s and 1s for each image.

    Attributes:
        class_parts: [classes, parts] of 0s and 1s. By default a class has the parts that most of
            its images show.
        predictor: a `Classifier` of your own whose outputs are the parts' logits. Then nothing is
            trained, and `class_parts` can stand for `parts`. Only a built-in network can be saved.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.UnMask(steps=5), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key, parts=np.eye(3)[labels])
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    widths: Sequence[int] = static(default=(16, 32))
    class_parts: Any = None
    predictor: Classifier | None = None

    def fit(
        self,
        model: Classifier,
        images: Any,
        labels: Any,
        *,
        key: jax.Array,
        parts: Any = None,
        adversarial: Any = None,
        noisy: Any = None,
        progress: bool = True,
    ) -> FittedUnMask:
        """As for any detector, with `parts` [images, parts]."""
        material = self.material(model, images, labels, key, adversarial, noisy, progress)
        return self.learn(material, parts)

    def learn(self, material: Material, parts: Any = None) -> FittedUnMask:
        table, predictor = self.class_parts, self.predictor
        if parts is None and (table is None or predictor is None):
            raise NotApplicableError("It needs labels for the parts in each image, as parts=.")
        parts = None if parts is None else _binary("parts", parts, len(material.images))
        if table is None:
            table = [parts[rows].mean(axis=0) > 0.5 for rows in material.by_class(1)]
            table = material.scatter_classes(table)
        table = _binary("class_parts", table, material.classes)
        if parts is not None and parts.shape[1] != table.shape[1]:
            raise InputError(
                f"parts has {parts.shape[1]} columns, but class_parts {table.shape[1]}."
            )
        if predictor is None:
            start = initial(_network(self.widths, table), material.key, material.images[:1])
            predictor = self.train(material, start, (material.images, parts))
        return FittedUnMask(
            model=material.model,
            predictor=predictor,
            class_parts=as_weights(table),
            widths=tuple(self.widths),
        )

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        logits = _network(self.widths, batch[1]).apply(weights, batch[0])
        return optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean()

    def validate(self) -> None:
        super().validate()
        vars(self)["widths"] = check_counts("widths", self.widths)


def _network(widths: Sequence[int], table: Any) -> Any:
    return ConvNet(tuple(widths), 128, table.shape[1])


def _binary(name: str, table: Any, rows: int) -> Any:
    table = np.asarray(table)
    if table.ndim != 2 or len(table) != rows or not table.size or not np.isin(table, (0, 1)).all():
        raise InputError(f"{name} has shape {table.shape}; give {rows} rows of 0s and 1s.")
    return table.astype(np.float32)

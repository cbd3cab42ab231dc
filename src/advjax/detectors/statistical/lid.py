"""Local intrinsic dimensionality."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.classifier import Classifier
from advjax.core.errors import check_count
from advjax.core.frozen import static
from advjax.detectors.base import Detector
from advjax.detectors.parts.combined import Combined
from advjax.detectors.parts.looks import Look, look_at, over_images, over_looks, spaced
from advjax.detectors.parts.masks import Classes, select_classes
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.store import Store, root


class FittedLID(Combined):
    references: tuple[Store, ...]
    neighbours: int = static()
    classes: Classes = static(default=None)

    def features(self, look: Look, skipped: int = 0) -> jax.Array:
        dimensions, layers = [], _flat(look, len(self.references) - 1, self.classes)
        for store, layer in zip(self.references, layers, strict=True):
            squares = store.nearest(layer, self.neighbours + skipped)[1][skipped:]
            logs = jnp.log(root(squares, store.floor))
            dimensions.append(1 / jnp.maximum((logs[-1] - logs).mean(), 1e-3))
        return jnp.stack(dimensions)

    def published_features(self, images: Any, originals: Any) -> Any:
        """The features as the paper has them: among the batch's own clean originals, but for the
        nearest. That leaks what no deployed detector has, so use it only to reproduce the paper.
        """
        layer_count = len(self.references) - 1
        references = _references(self.model, self.checked(originals), layer_count, self.classes)
        leaky = self.replace(references=references)
        return over_looks(_without_nearest, leaky, self.checked(images))


class LID(Detector):
    """A logistic regression on each layer's −k / Σ log(rᵢ/r_k), from the k nearest references.

    Ma et al., "Characterizing adversarial subspaces using local intrinsic dimensionality", ICLR
    2018. There the references are the clean originals of the batch that is scored. Here they are
    fixed by `fit`, and the features are standardised.

    Attributes:
        layers: the most hidden layers, evenly spaced, beside the logits. The paper takes all.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.LID(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key, adversarial=1 - images[:9])
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    supervised = True

    references: int = static(default=100)
    neighbours: int = static(default=20)
    layers: int = static(default=6)

    def learn(self, material: Material) -> FittedLID:
        material.check_mask_is_constant()
        rows, classes = material.apart(), material.unmasked_classes
        rows = rows[np.linspace(0, len(rows) - 1, min(self.references, len(rows)), dtype=int)]
        references = _references(material.model, material.images[rows], self.layers, classes)
        neighbours = min(self.neighbours, len(rows) - 1)
        fitted = FittedLID(
            model=material.model, references=references, neighbours=neighbours, classes=classes
        )
        return fitted.with_head(material)

    def validate(self) -> None:
        check_count("references", self.references, least=3)
        check_count("neighbours", self.neighbours, least=2)
        check_count("layers", self.layers)


def _flat(look: Look, layers: int, classes: Classes) -> list[jax.Array]:
    logits = select_classes(look.logits, classes)
    return [layer.ravel() for layer in (*spaced(look.maps, layers), logits)]


def _references(model: Classifier, images: Any, layers: int, classes: Classes) -> tuple[Store, ...]:
    return tuple(map(Store.of, over_images(_reader(layers, classes), model, model, images)))


@functools.cache
def _reader(layers: int, classes: Classes) -> Any:
    return lambda model, image: _flat(look_at(model, image), layers, classes)


def _without_nearest(fitted: FittedLID, look: Look) -> jax.Array:
    return fitted.features(look, skipped=1)

"""What a detector learns from."""

from typing import Any, NamedTuple

import jax
import numpy as np

from advjax.core import losses, spool
from advjax.core.batching import batch_size_for, logits_of
from advjax.core.classifier import Classifier
from advjax.core.errors import InputError
from advjax.core.inputs import to_unit
from advjax.detectors.parts.looks import Look, looks_at
from advjax.detectors.parts.masks import Classes, select_classes

_SAMPLE_SIZE = 64
_MASK_LIMIT = -1e8  # A higher logit does not swamp the others in float32.


class NotApplicableError(InputError):
    """This detector cannot work on this model or this data."""


class Material(NamedTuple):
    """The arguments of `fit`, checked. `adversarial` and `noisy` are float32, or None.

    Attributes:
        order: the rows with their classes interleaved, if `images` is grouped by class. "The first
            images" always means the first in this order.
        unmasked_classes: None unless the model masks some classes for every image.
    """

    model: Classifier
    images: np.ndarray
    labels: np.ndarray
    classes: int
    adversarial: Any
    noisy: Any
    key: jax.Array
    progress: bool
    order: np.ndarray | None = None
    unmasked_classes: Classes = None

    @property
    def grey(self) -> bool:
        return self.images.shape[-1] == 1

    @property
    def held(self) -> int:
        """How many of the first images to keep out of fitting, to learn the scale of scores."""
        return min(1000, len(self.images) // 4)

    def looks(self) -> Look:
        return looks_at(self.model, self.images)

    def get_rows(self, start: int = 0, count: int | None = None) -> np.ndarray:
        """At most `count` row indices that represent the data, from position `start`."""
        return (np.arange(len(self.labels)) if self.order is None else self.order)[start:][:count]

    def take_images(self, start: int = 0, count: int | None = None) -> np.ndarray:
        """The images of `get_rows`; a view, unless they are reordered."""
        if self.order is None:
            return self.images[start:][:count]
        return spool.gather(self.images, self.get_rows(start, count))

    def compute_sample_logits(self) -> np.ndarray:
        images = self.take_images(count=_SAMPLE_SIZE)
        size = batch_size_for(self.model, images.shape, forward_only=True)
        return logits_of(self.model, images, None, size)

    def clean(self) -> np.ndarray:
        """What a head learns to tell from `adversarial`: the first images."""
        return to_unit(self.take_images(count=min(len(self.adversarial), len(self.images) // 2)))

    def negatives(self) -> np.ndarray:
        return self.clean() if self.noisy is None else np.concatenate([self.clean(), self.noisy])

    def apart(self) -> np.ndarray:
        """The rows to store. A stored negative or source would be its own nearest neighbour."""
        rows, half = self.get_rows(), len(self.images) // 2
        start = min(2 * len(self.adversarial), half)
        # Sources are the first in the given order. Half of each class is stored regardless.
        optional = rows[start:half]
        return np.concatenate([optional[optional >= start], rows[half:]])

    def list_classes(self) -> np.ndarray:
        """The classes that the model can predict."""
        return select_classes(np.arange(self.classes), self.unmasked_classes)

    def by_class(self, least: int, among: np.ndarray | None = None) -> list[np.ndarray]:
        """The rows of each class in `list_classes`."""
        rows = self.get_rows() if among is None else among
        groups = [rows[self.labels[rows] == label] for label in self.list_classes()]
        if (fewest := min(map(len, groups))) < least:
            raise NotApplicableError(
                f"It needs {least} images to store for each of the model's {len(groups)} classes, "
                f"but one has {fewest}."
            )
        return groups

    def scatter_classes(self, values: Any) -> np.ndarray:
        """From a row for each class in `list_classes` to one for each logit, with 0 if masked."""
        values = np.asarray(values)
        scattered = np.zeros((self.classes, *values.shape[1:]), values.dtype)
        scattered[self.list_classes()] = values
        return scattered

    def check_labels_are_unmasked(self) -> None:
        if len(masked := np.setdiff1d(self.labels, self.list_classes())):
            raise NotApplicableError(
                f"labels contains class {masked[0]}, whose logit the model masks, so the loss is "
                "unbounded; remove the images of masked classes."
            )

    def check_mask_is_constant(self) -> None:
        """For a detector that uses the logits themselves as features."""
        logits = select_classes(self.compute_sample_logits(), self.unmasked_classes)
        if ((logits <= _MASK_LIMIT) & losses.is_masked(logits)).any():
            raise NotApplicableError(
                f"The model masks different classes for different images (a logit is "
                f"{logits.min():g}), so its logits cannot be features; use another detector."
            )

    def usual_radius(self) -> float:
        """The L∞ radius of the papers, for grey and for colour images."""
        return 0.3 if self.grey else 8 / 255

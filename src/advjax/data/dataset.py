"""What every loader returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from advjax.core import spool
from advjax.core.errors import InputError
from advjax.data.labelling import map_labels
from advjax.data.wording import listed


class _Pair(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class Dataset(_Pair):
    """A pair: images [N, H, W, C], as uint8 or as floats in [0, 1], and their int32 labels [N].

    Attributes:
        class_names: by label, for the classes that the source names.
        targets: each image's class for a targeted attack, if the source has them.
        files: each image's file name, if it had one.
        class_count: the length of the source's own list of class names, if the labels are only
            indices into that list. None if they are numbers or come from a `class_names` option.
    """

    class_names: Mapping[int, str]
    targets: np.ndarray | None
    files: np.ndarray | None
    class_count: int | None

    def __new__(
        cls,
        images: Any,
        labels: Any,
        *,
        class_names: Mapping[int, str] | None = None,
        targets: Any = None,
        files: Any = None,
        class_count: int | None = None,
    ) -> Self:
        self = super().__new__(cls, images, labels)
        self.class_names, self.targets, self.files = class_names or {}, targets, files
        self.class_count = class_count
        return self

    def take(self, rows: Any) -> "Dataset":
        """The images at these positions, with all that belongs to them."""
        rows = np.arange(len(self.labels))[rows]
        targets, files = (None if x is None else x[rows] for x in (self.targets, self.files))
        images = spool.gather(self.images, rows)
        return Dataset(
            images,
            self.labels[rows],
            class_names=self.class_names,
            targets=targets,
            files=files,
            class_count=self.class_count,
        )

    def check_class_count(self, model_class_count: int) -> None:
        """Raises an InputError if the labels index a class list that cannot be the model's."""
        if self.class_count not in (None, model_class_count):
            raise InputError(
                f"The data has {self.class_count} classes ({listed(self.class_names.values())}), "
                f"but the model has {model_class_count}, so their labels are unknown. Set the "
                "data's class_names to the model's class names, in the order of its outputs."
            )


def apply_class_names(dataset: Dataset, known: Mapping[int, str]) -> Dataset:
    """A data set whose labels index its own `class_names`, with the labels of `known` instead."""
    names = dataset.class_names
    is_named = any(name != str(label) for label, name in names.items())
    if not known:
        dataset.class_count = len(names) if is_named else None
        return dataset
    labels, targets = dataset.labels, dataset.targets
    if is_named and (mapping := map_labels(names, known)):
        table = np.array([mapping[label] for label in range(len(names))], np.int32)
        labels, targets = table[labels], None if targets is None else table[targets]
    return Dataset(dataset.images, labels, class_names=known, targets=targets, files=dataset.files)

"""Applies a data loader's `size` to images that are stored as arrays."""

import dataclasses
import warnings

from advjax.core.inputs import as_array, check_layout
from advjax.core.preprocessing import Preprocessing, Size
from advjax.data.dataset import Dataset


def resize_arrays(dataset: Dataset, size: Size) -> Dataset:
    """Arrays that already have the output size are model inputs, so are not cropped again."""
    if size is None:
        return dataset
    check_layout(images := as_array(dataset.images))
    preprocessing = Preprocessing.from_size(size)
    if images.shape[1:3] == preprocessing.size:
        if not preprocessing.preserves_input_size_images():
            warnings.warn(
                "The image arrays already have the model's input size, so they are taken as "
                f"preprocessed and are not resized to {list(preprocessing.resize_size or ())} and "
                f"cropped. Set size={list(preprocessing.size)} to confirm this. If they are raw, "
                "save models.load_preprocessing(name).transform_images(images) instead.",
                stacklevel=3,
            )
        if preprocessing.channels in (None, images.shape[3]):
            return dataset
        preprocessing = dataclasses.replace(preprocessing, resize_size=None)
    return Dataset(preprocessing.transform_images(images), dataset.labels, **vars(dataset))

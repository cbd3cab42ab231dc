"""Image classification sets from TensorFlow Datasets (TFDS)."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from advjax.core.errors import InputError
from advjax.core.preprocessing import Size
from advjax.data.dataset import Dataset, apply_class_names
from advjax.data.decoding import decode
from advjax.data.labelling import ClassNames, by_label, check_label_limit
from advjax.data.tfds_prepare import prepare
from advjax.data.tfds_records import find_evaluation_split, read_split
from advjax.data.wording import reading

USUAL_NAMES = ("mnist", "fashion_mnist", "cifar10", "cifar100", "svhn_cropped")
ALIASES = {"svhn": "svhn_cropped"}
# name[/config][:version]. It excludes "namespace:name", which TFDS looks up on the network.
LOCAL_NAME = re.compile(r"[a-zA-Z]\w*(/[\w.-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?")


def tfds(
    name: str,
    split: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    *,
    size: Size = None,
    channels: int | None = None,
    white_level: float | None = None,
    limit: int | None = None,
    class_names: ClassNames = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """A split of mnist, cifar10, imagenette or any set with a label per image, in a fixed order.

    Data prepared in `data_dir` (by default $TFDS_DATA_DIR, or ~/tensorflow_datasets) needs neither
    TensorFlow nor a network. Otherwise it is downloaded and prepared there, which needs both.
    `split` may be a slice, such as "test[:1000]". By default it is "test" if that exists and has
    labels, and otherwise "validation". The other options are those of `folder`.
    """
    known = by_label(class_names)
    builder = _find_builder(ALIASES.get(name, name), data_dir)
    keys = _image_and_label_keys(builder.info)
    if not builder.is_prepared():
        prepare(builder)
    split = find_evaluation_split(builder, keys[1]) if split is None else split
    feature = builder.info.features[keys[1]]
    pictures, labels = read_split(builder, split, keys, limit)
    with reading(f"{builder.name}, split {split!r}"):
        check_label_limit(max(int(labels.max()), (feature.num_classes or 0) - 1))
        names = dict(enumerate(feature.names if feature.num_classes else ()))
        is_named = any(name != str(label) for label, name in names.items())
        images = decode(pictures, size, channels, cache_dir, white_level)
        dataset = Dataset(images, labels, class_names=names if is_named else None)
        return apply_class_names(dataset, known)


def _find_builder(name: str, data_dir: str | os.PathLike[str] | None) -> Any:
    try:
        from tensorflow_datasets import builder, core  # Slow to import.
    except ImportError as error:
        raise _make_import_error(name, error) from None

    unknown = InputError(f"TFDS has no data set {name!r}; try one of {', '.join(USUAL_NAMES)}.")
    if not LOCAL_NAME.fullmatch(name):
        raise unknown
    folder = None if data_dir is None else Path(data_dir).expanduser()
    # The community index, which TFDS consults about an unknown name, lies in a cloud bucket.
    with core.visibility.set_availables_tmp([core.visibility.DatasetType.TFDS_PUBLIC]):
        try:
            return builder(name, data_dir=folder)
        except core.DatasetNotFoundError:
            raise unknown from None
        except Exception as error:  # TFDS has no common error type.
            raise InputError(
                f"TFDS cannot open {name!r} in {folder or 'its default folder'} ({error}). "
                "Check the name, or delete that set's folder to prepare it again."
            ) from error


def _make_import_error(name: str, error: ImportError) -> InputError:
    problem = f'cannot be imported ({error}). Run pip install "tensorflow-datasets"'
    if sys.version_info >= (3, 15):
        problem = (
            "is not installed on Python 3.15 or newer, because its dependency array_record has no "
            "build there. Install advjax on Python 3.14"
        )
    return InputError(
        f"{name} needs TensorFlow Datasets (TFDS), which {problem}, or read the images from files "
        "with the loader npz, folder or csv. The embedded digits need no TFDS."
    )


def _image_and_label_keys(info: Any) -> tuple[str, str]:
    from tensorflow_datasets import features

    def choose(kind: type, position: int, usual: str) -> str | None:
        """The feature that the set names for this role, else the usual or the only one."""
        fields = info.features.items() if isinstance(info.features, features.FeaturesDict) else ()
        keys = [key for key, feature in fields if isinstance(feature, kind)]
        if info.supervised_keys and isinstance(named := info.supervised_keys[position], str):
            return named if named in keys else None
        return usual if usual in keys else keys[0] if len(keys) == 1 else None

    image, label = choose(features.Image, 0, "image"), choose(features.ClassLabel, 1, "label")
    # TFDS packs floats into the channels of a PNG, which then is no picture.
    if image and label and np.issubdtype(info.features[image].np_dtype, np.integer):
        return image, label
    raise InputError(
        f"{info.name} is not an image classification set; try one of {', '.join(USUAL_NAMES)}."
    )

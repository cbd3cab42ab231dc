"""Pretrained classifiers in the formats of timm and transformers, from the hub or a folder."""

import collections
import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from advjax.core.classifier import Classifier
from advjax.core.errors import InputError
from advjax.core.preprocessing import InputSize, Preprocessing
from advjax.models import timm_config, transformers_config
from advjax.models.torch import read_state_dict, renamed, with_state_dict
from advjax.models.weights import read_shard_index

_HAS_IMAGENET_NAMES = "google/vit-base-patch16-224"
_PROCESSOR_FILE = "preprocessor_config.json"
_WEIGHTS_FILE = "model.safetensors"


def pretrained(name: str, revision: str | None = None) -> Classifier:
    """A timm ResNet or MobileNetV2, or a transformers ViT, with its own mean and std.

    Only JSON and safetensors are read. The classifier takes images that are already resized and
    cropped; see `load_preprocessing`.

    Args:
        name: a folder, or a name on the Hugging Face hub such as "timm/resnet18.a1_in1k".
        revision: a branch, tag or commit on the hub.
    """
    with _config(name, revision) as config:
        if timm_config.is_timm_config(config):
            module, rename_rules = timm_config.build_module(config), timm_config.RENAME_RULES
            mean, std = timm_config.get_normalisation(config)
        else:
            module = transformers_config.build_module(config)
            rename_rules = transformers_config.RENAME_RULES
            with _config(name, revision, _PROCESSOR_FILE) as processor:
                mean, std = transformers_config.get_normalisation(processor)
    path = _fetch_weights(name, revision)
    arrays = renamed(read_state_dict(path), rename_rules)
    return Classifier.from_flax(with_state_dict(module, arrays, path), mean=mean, std=std)


def load_preprocessing(name: str, revision: str | None = None) -> Preprocessing:
    """The resize and crop that timm or transformers applies before it evaluates a model.

    Pass it as a data loader's `size`, or call its `transform_images` on arrays.
    """
    with _config(name, revision) as config:
        if timm_config.is_timm_config(config):
            return timm_config.build_preprocessing(config)
        image_shape = transformers_config.get_image_shape(config)
        channel_count = transformers_config.get_channel_count(config)
    with _config(name, revision, _PROCESSOR_FILE) as processor:
        return transformers_config.build_preprocessing(processor, image_shape, channel_count)


def input_size(name: str, revision: str | None = None) -> InputSize:
    """The width of a `pretrained` model's input, as an `int`.

    As a data loader's `size`, it stands for `load_preprocessing(name, revision)`.
    """
    load = functools.partial(load_preprocessing, name, revision)
    with _config(name, revision) as config:
        if timm_config.is_timm_config(config):
            image_shape = timm_config.get_image_shape(config)
        else:
            channel_count = transformers_config.get_channel_count(config)
            fixed_shape = transformers_config.get_image_shape(config)
            image_shape = fixed_shape or (*load().size, channel_count)
    return InputSize.from_shape(image_shape, load)


def class_names(name: str, revision: str | None = None) -> dict[int, str]:
    """A `pretrained` model's short class names by index, or {} if it has none.

    timm's ImageNet-1k configs name no classes, so for those on the hub another config is read.
    """
    with _config(name, revision) as config:
        config = config.get("pretrained_cfg", {}) | config
        names = config.get("id2label") or config.get("label_names") or {}
        names = dict(enumerate(names)) if isinstance(names, list) else names
        described = config.get("label_descriptions") or {}
        names = {int(index): str(described.get(label, label)) for index, label in names.items()}
        tag = config.get("tag") or ""
        imagenet = config.get("num_classes") == 1000 and tag.endswith("in1k")
    if not names and imagenet and not _folder(name):
        with contextlib.suppress(InputError):
            return class_names(_HAS_IMAGENET_NAMES)
    # Synonyms follow the first comma, but they stay where they tell two classes apart.
    short = {index: label.split(",")[0] for index, label in names.items()}
    uses = collections.Counter(short.values())
    return {index: label if uses[label] == 1 else names[index] for index, label in short.items()}


@contextlib.contextmanager
def _config(name: str, revision: str | None, file: str = "config.json") -> Iterator[Any]:
    """A JSON file, which takes the blame for any entry that is missing or of the wrong kind."""
    path = _fetch(name, revision, file)
    try:
        yield json.loads(path.read_bytes())
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{path} is not as timm or transformers writes it ({error!r}); save the model again."
        ) from error


def _folder(name: str) -> Path | None:
    path = Path(name).expanduser()
    return path if path.is_dir() else None


def _fetch_weights(name: str, revision: str | None) -> Path:
    """The path of the weights, or of their shard index once every shard is beside it."""
    try:
        return _fetch(name, revision, _WEIGHTS_FILE)
    except InputError as unsharded_error:
        try:
            index_path = _fetch(name, revision, f"{_WEIGHTS_FILE}.index.json")
        except InputError:
            raise unsharded_error from unsharded_error.__cause__
    if not _folder(name):
        for shard_name in read_shard_index(index_path):
            _fetch(name, revision, shard_name)
    return index_path


def _fetch(name: str, revision: str | None, file: str) -> Path:
    absent = f"{name} has no {file}. "
    if file == _PROCESSOR_FILE:
        absent += "Save the model's image processor there with its save_pretrained."
    else:
        absent += "Give a model that timm (with safe_serialization=True) or transformers saved as "
        absent += "safetensors; pickled weights are never opened."
    if folder := _folder(name):
        if revision is not None:
            raise InputError(f"{name} is a folder, which has no revisions; leave out revision.")
        if not (folder / file).is_file():
            raise InputError(absent)
        return folder / file

    import huggingface_hub  # Slow to import.
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(str(name), file, revision=revision))
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{name} has no revision {revision!r}; see its page.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{name} is neither a folder nor a model on the Hugging Face hub. Check the name; "
            "for a private or gated model, run `hf auth login`."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(absent) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise InputError(
            f"{file} of {name} is not in the cache, and the Hugging Face hub did not send it. "
            "Check the name and the connection, or give a folder that holds the model."
        ) from error

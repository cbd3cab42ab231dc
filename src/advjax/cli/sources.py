"""Where the command gets its data and its model."""

import functools
import hashlib
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from advjax import models, training, transforms
from advjax.cli.config import partial
from advjax.cli.job import Job, paths_in
from advjax.core import hosts
from advjax.core.classifier import Classifier, check_classifier
from advjax.core.errors import InputError
from advjax.core.files import fingerprint, fingerprint_code, write_atomically
from advjax.core.inputs import check_labels
from advjax.core.model_checks import count_classes
from advjax.core.spool import TemporaryStorageError
from advjax.data import Dataset, tfds
from advjax.data.array_resizing import resize_arrays
from advjax.data.labelling import check_names_agree
from advjax.data.wording import reading

_TRAINING_SHARE = 0.7
MAX_EMPTY_CLASSES = 25_000  # Enough for any subset of ImageNet-21k.
# A split that shares images with "train", such as TFDS's "train[80%:]" or "all".
_OVERLAPS_TRAINING = re.compile(r"\b(train|training|all)\b", re.IGNORECASE)


class Problem(NamedTuple):
    """A model, images that it was not trained on, and their rows in the data."""

    model: Classifier
    data: Dataset
    rows: np.ndarray


class Sources:
    """Reads each split once, and only if it is needed."""

    def __init__(self, job: Job) -> None:
        self._job, node, own = job, dict(job.config["data"]), job.config["model"]
        self._names: dict[int, str] = {}
        self._array_size: int | None = None  # For a loader that has no size option.
        supplied: dict[str, Any] = {"cache_dir": job.cache / "data"}
        if partial(own).func is models.pretrained:
            which = own["name"], own["revision"]
            self._names = models.class_names(*which)
            size = models.input_size(*which)
            supplied |= {"size": size, "channels": size.image_shape[2]}
            self._array_size = None if "size" in node else size
            supplied["class_names"] = self._names or None
        node |= {name: value for name, value in supplied.items() if node.get(name, 0) is None}
        self._read = partial(node | {"split": "test"})
        default_split = None if self._read.func is tfds else "test"
        self._test_split = default_split if node.get("split") is None else str(node["split"])

    @functools.cached_property
    def test(self) -> Dataset:
        test = self._split(self._test_split)
        test.class_names = {**test.class_names, **self._names}
        return test

    @functools.cached_property
    def train(self) -> Dataset | None:
        """The training split, unless the data has none that is apart from its test split."""
        if _OVERLAPS_TRAINING.search(self._test_split or ""):
            return None
        train = self._split("train")
        with reading("The evaluation split"):
            check_names_agree(self.test.class_names, train.class_names, "the training split")
        alike = train.images.shape == self.test.images.shape
        return (
            None if alike and fingerprint(train.images) == fingerprint(self.test.images) else train
        )

    def spare(self) -> Dataset | None:
        """`train`, for those that can do without it."""
        try:
            return self.train
        except TemporaryStorageError:
            raise
        except InputError:
            return None

    def problem(self, source: functools.partial[Any], **changes: Any) -> Problem:
        """With the model that `source` reads, or with its network once that is trained.

        `changes` replace parts of the config, such as its `defense`.
        """
        job, config = self._job, self._job.config | changes
        test, rows = self.test, np.arange(len(self.test.labels))
        defense = job.build(config.get("defense"), test.images)
        if source.func not in models.ARCHITECTURES.values():
            check_classifier(model := source())
            model = defense(model) if defense else model
            if test.class_count is not None:
                test.check_class_count(count_classes(model, test.images.shape[1:]))
            return Problem(model, test, rows)
        if (train := self.train) is None:
            if len(rows) < 2:
                raise InputError("One image is too few both to train and test; give a saved model.")
            shuffled = np.random.default_rng(config["seed"]).permutation(rows)
            first, rows = np.split(shuffled, [int(_TRAINING_SHARE * len(rows))])
            train, test = test.take(first), test.take(rows := np.sort(rows))
        model = _trained(job, config, source, train, _count_outputs(train, test), defense)
        wraps = defense and not isinstance(defense, training.Regimen)
        return Problem(defense(model) if wraps else model, test, rows)

    def _split(self, name: str | None) -> Dataset:
        found = self._read(split=name)
        dataset = found if isinstance(found, Dataset) else Dataset(*found)
        return resize_arrays(dataset, self._array_size)


def _count_outputs(*splits: Dataset) -> int:
    """The number of classes of a network to train on these splits."""
    labels = np.unique(
        np.concatenate([check_labels(each.labels, len(each.images)) for each in splits])
    )
    class_count = int(labels[-1]) + 1
    if class_count - len(labels) > MAX_EMPTY_CLASSES:
        raise InputError(
            f"The label {labels[-1]} would need a network with {class_count:,} classes, but only "
            f"{len(labels):,} have images; at most {MAX_EMPTY_CLASSES:,} may be empty. Number the "
            "classes consecutively from 0."
        )
    return max(class_count, *(each.class_count or 0 for each in splits))


def _trained(
    job: Job, config: dict[str, Any], network: Any, train: Dataset, classes: int, defense: Any
) -> Classifier:
    """From the cache. Of the jobs that need the same model, one trains it while the others wait."""
    settings, seed = dict(config["training"]), config["seed"]
    regimen = defense if isinstance(defense, training.Regimen) else None
    recipe = network.func.__name__, network.keywords, train, classes, settings, seed, repr(regimen)
    own = regimen is not None and not type(regimen).__module__.startswith("advjax.")
    read = [str(path.stat().st_mtime_ns) for path in paths_in(own and config.get("defense"))]
    name = fingerprint((fingerprint_code(own), read, recipe))
    path = job.cache / "models" / f"{name}.safetensors"
    unfinished = job.cache / "training" / name
    crop = transforms.Crop(padding=settings.pop("crop"), flip=settings.pop("flip"))
    settings |= {"augment": crop if crop.padding or crop.flip else None, "defense": regimen}
    with hosts.lock_on(unfinished):
        if not hosts.anywhere(not _is_intact(path)):
            return models.load(path)
        init_key, fit_key = jax.random.split(jax.random.key(seed))
        # Compiled as one program, which is quicker than layer by layer.
        build = nnx.jit(lambda key: network(train.images.shape[1:], classes, rngs=nnx.Rngs(key)))
        _try_out(job, module := build(init_key), defense, train)
        model = training.fit(module, *train, key=fit_key, checkpoints=unfinished, **settings)
        models.save(model, path)
        write_atomically(path.with_suffix(".sha256"), _compute_checksum(path))
        shutil.rmtree(unfinished, ignore_errors=True)
    # As every later job gets it, so that they share compiled code and checkpoints.
    return models.load(path)


def _is_intact(path: Path) -> bool:
    """Whether a cached model is as it was written. A safetensors file has no checksum itself."""
    try:
        return path.with_suffix(".sha256").read_bytes() == _compute_checksum(path)
    except OSError:
        return False


def _compute_checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _try_out(job: Job, module: nnx.Module, defense: Any, train: Dataset) -> None:
    """Traces the defence and the certificate, so that a mismatch shows before the training."""
    module.eval()
    model, key = Classifier.from_flax(module), jax.random.key(0)
    model = defense.around(model) if defense else model
    count_classes(model, train.images.shape[1:])
    if certificate := job.build(job.config.get("certificate")):
        prove = functools.partial(certificate.replace(eps=0), key=key)
        jax.eval_shape(prove, model, train.images[:1], train.labels[:1])

import hashlib
import subprocess
import sys

import numpy as np
import pytest

from advjax import data
from advjax.core.errors import InputError


@pytest.mark.parametrize(("split", "per_class"), [("train", 350), ("test", 150)])
def test_splits_are_balanced_and_shuffled(split, per_class):
    images, labels = data.digits(split)
    assert images.shape == (10 * per_class, 28, 28, 1)
    assert (images.dtype, labels.dtype) == (np.uint8, np.int32)
    assert np.bincount(labels).tolist() == [per_class] * 10
    assert len(set(labels[:100])) == 10


def test_splits_are_disjoint():
    train, test = ({image.tobytes() for image in data.digits(s).images} for s in ("train", "test"))
    assert len(train | test) == 5000


def test_labels_belong_to_their_images():
    train, test = data.digits("train"), data.digits("test")
    means = np.stack([train.images[train.labels == digit].mean(0) for digit in range(10)])
    distances = np.square(test.images[:300, None] - means).sum((2, 3, 4))
    assert np.mean(distances.argmin(1) == test.labels[:300]) > 0.7


@pytest.mark.parametrize(("split", "digest"), [("train", "7516aa128895"), ("test", "9b74ec439671")])
def test_splits_never_change(split, digest):
    assert hashlib.sha256(data.digits(split).images.tobytes()).hexdigest()[:12] == digest


def test_editing_a_result_leaves_the_next_intact():
    data.digits().images[:] = 0
    assert data.digits().images.max() == 255


def test_unknown_split():
    with pytest.raises(InputError, match=r"'val'.*train, test"):
        data.digits("val")


def test_no_heavy_package_is_imported():
    code = "import sys; from advjax import data; data.digits(); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "advjax.data" in imported
    assert not imported & {"tensorflow", "tensorflow_datasets", "pandas", "matplotlib", "mlxtend"}

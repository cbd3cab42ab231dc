import sys

import pytest

from advjax import data
from advjax.core.errors import InputError


def test_missing_tfds_is_an_input_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    is_unsupported = sys.version_info >= (3, 15)
    advice = r"3\.15.*array_record.*Python 3\.14" if is_unsupported else "pip install"
    with pytest.raises(InputError, match=rf"^cifar10 needs TensorFlow Datasets.*{advice}.*npz"):
        data.tfds("cifar10")

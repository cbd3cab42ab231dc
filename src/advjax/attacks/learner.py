"""The base of the attacks that learn something shared before they attack any image."""

from typing import Any, NoReturn

import jax

from advjax.core.classifier import Classifier
from advjax.core.errors import InputError
from advjax.core.frozen import Frozen, static
from advjax.engine import Attack


class Learner(Frozen):
    """`fit` returns the attack. Judge that on images that `fit` has not seen."""

    quantize: bool = static(default=False)

    def fit(
        self, model: Classifier, images: Any, labels: Any, *, key: jax.Array, progress: bool = True
    ) -> Attack:
        raise NotImplementedError

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        name = type(self).__name__
        raise InputError(f"{name} must learn first; its fit(model, ...) returns the attack.")

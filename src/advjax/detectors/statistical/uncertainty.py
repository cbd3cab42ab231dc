"""How much dropout moves the prediction."""

from typing import Any

import jax
import numpy as np

from advjax.core import losses
from advjax.core.dropout import with_dropout
from advjax.core.errors import check_count
from advjax.core.frozen import static
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.looks import Look, over_looks
from advjax.detectors.parts.masks import Classes, select_classes
from advjax.detectors.parts.material import Material, NotApplicableError


class FittedBayesianUncertainty(FittedDetector):
    random = True

    passes: int = static()
    classes: Classes = static(default=None)

    def measure(self, look: Look, key: Any) -> jax.Array:
        variances = jax.nn.softmax(self._draws(look, key)).var(axis=0)
        return select_classes(variances, self.classes).mean()

    def surrogate(self, look: Look, key: Any) -> jax.Array:
        """The doubt of the least sure draws; unlike the variance, it does not saturate."""
        return jax.nn.logsumexp(losses.log_odds(self._draws(look, key), look.label))

    def _draws(self, look: Look, key: jax.Array) -> jax.Array:
        # Under vmap, the layers before the first dropout run once for all the draws.
        model, keys = with_dropout(self.model), jax.random.split(key, self.passes)
        return jax.vmap(lambda key: model(look.image[None], key=key)[0])(keys)


class BayesianUncertainty(Detector):
    """s = the mean over classes of the variance of p_k(x), over `draws` with dropout switched on.

    The model must have been trained with Flax's `Dropout`. Batch norm stays in inference mode.

    Feinman et al., "Detecting adversarial samples from artifacts", 2017.

    >>> import advjax
    >>> from flax import nnx
    >>> (_, images, labels), key = advjax.models.toy_problem(), jax.random.key(0)
    >>> module = nnx.jit(lambda: advjax.models.LeNet((4, 4, 3), 3, rngs=nnx.Rngs(0)))()
    >>> module.eval()
    >>> model = advjax.Classifier.from_flax(module)
    >>> fitted = advjax.detectors.BayesianUncertainty().fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (4,)
    """

    most_images = 4

    draws: int = static(default=50)

    def learn(self, material: Material) -> FittedBayesianUncertainty:
        fitted = FittedBayesianUncertainty(
            model=material.model, passes=self.draws, classes=material.unmasked_classes
        )
        draws = over_looks(type(fitted)._draws, fitted, material.images[:4], material.key)
        if not np.ptp(np.nan_to_num(draws), axis=1).any():
            raise NotApplicableError("It needs a model that was trained with Flax's Dropout.")
        return fitted

    def validate(self) -> None:
        check_count("draws", self.draws, least=2)

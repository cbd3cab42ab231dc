"""The classifier's own confidence."""

from typing import Any

import jax
import jax.numpy as jnp

from advjax.core import losses
from advjax.core.errors import check_choice
from advjax.core.frozen import static
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.looks import Look
from advjax.detectors.parts.material import Material


class FittedSoftmax(FittedDetector):
    reads_pooled = True

    statistic: str = static()

    def measure(self, look: Look, key: Any) -> jax.Array:
        odds = losses.log_odds(look.logits, look.label)
        if self.statistic == "max":
            return odds
        logs = jax.nn.log_softmax(jnp.maximum(look.logits, -1e30))
        is_top = jnp.arange(len(logs)) == look.label
        # −log p of the top class is softplus(odds), which log_softmax would round to 0.
        top = jnp.where(odds < -20, odds, jnp.log(jax.nn.softplus(jnp.maximum(odds, -20))))
        return jax.nn.logsumexp(logs + jnp.where(is_top, top, jnp.log(jnp.where(is_top, 1, -logs))))


class Softmax(Detector):
    """s = log H(p), the log of the softmax's entropy: the baseline that others must beat.

    It catches attacks that stop at the boundary, and ranks confident ones below clean images.

    Hendrycks and Gimpel, "Early methods for detecting adversarial images", ICLR 2017 workshop.
    Their H(p) − log K gives the same order, but ties in float32.

    Attributes:
        statistic: "entropy", or "max" for log((1 − max p)/max p).

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.Softmax(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    most_images = 4

    statistic: str = static(default="entropy")

    def learn(self, material: Material) -> FittedSoftmax:
        return FittedSoftmax(model=material.model, statistic=self.statistic)

    def validate(self) -> None:
        check_choice("statistic", self.statistic, ("entropy", "max"))

"""Feature squeezing."""

from typing import Any

import jax
import jax.numpy as jnp

from advjax import defenses
from advjax.core import losses
from advjax.core.errors import check_flag
from advjax.core.frozen import static
from advjax.core.wrappers import with_derivative_of
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.looks import Look
from advjax.detectors.parts.material import Material


class FittedFeatureSqueezing(FittedDetector):
    squeezers: tuple[defenses.Defense, ...]

    @property
    def passes(self) -> int:  # type: ignore[override]
        return 1 + len(self.squeezers)

    def measure(self, look: Look, key: Any) -> jax.Array:
        return _gap(self._logits(look))

    def attackable(self, look: Look, key: Any) -> jax.Array:
        """The score, with the derivative of the least sure view's doubt: all must agree."""
        logits = self._logits(look)
        doubt = jax.nn.logsumexp(losses.log_odds(logits, look.label))
        return with_derivative_of(_gap(logits), doubt)

    def _logits(self, look: Look) -> jax.Array:
        views = jnp.concatenate([each.shown(look.image[None], None) for each in self.squeezers])
        return jnp.vstack([look.logits, self.model(views)])


class FeatureSqueezing(Detector):
    """s = max_j ‖p(x) − p(q_j(x))‖₁, over squeezers q_j that remove detail.

    Xu, Evans and Qi, "Feature squeezing", NDSS 2018. `defenses.NonLocalMeans` says how its filter
    differs from theirs.

    Attributes:
        bits: by default 1 for grey images and 5 for colour.
        median: the side of that filter.
        non_local: whether to use non-local means; by default, for colour images.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.FeatureSqueezing(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    most_images = 4

    bits: int | None = static(default=None)
    median: int = static(default=2)
    non_local: bool | None = static(default=None)

    def learn(self, material: Material) -> FittedFeatureSqueezing:
        squeezers = self._squeezers(material.grey)
        return FittedFeatureSqueezing(model=material.model, squeezers=squeezers)

    def _squeezers(self, grey: bool) -> tuple[defenses.Defense, ...]:
        bits = (1 if grey else 5) if self.bits is None else self.bits
        non_local = not grey if self.non_local is None else self.non_local
        filters = defenses.BitDepth(bits=bits), defenses.Median(size=self.median)
        return (*filters, defenses.NonLocalMeans()) if non_local else filters

    def validate(self) -> None:
        self._squeezers(grey=True)
        check_flag("non_local", self.non_local is None or self.non_local)


def _gap(logits: jax.Array) -> jax.Array:
    shares = jax.nn.softmax(logits)
    return jnp.abs(shares[1:] - shares[0]).sum(axis=1).max()

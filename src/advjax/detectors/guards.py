"""A detector in front of a classifier, as one classifier."""

import os
from typing import Any

import jax
import jax.numpy as jnp

from advjax import models
from advjax.core import losses
from advjax.core.classifier import Classifier, check_classifier
from advjax.core.defense import Defense, peeled, rejects
from advjax.core.errors import InputError, check_count
from advjax.core.networks import fold
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.looks import look_at

_CLEARANCE = 1e-4  # Keeps the alarm's side of a tie, whatever the rounding.
_MAX_EXCESS = 1e18  # Its square, in the derivative of asinh, is finite in float32.


class Guard(Defense):
    """Adds a last logit, max z + asinh((s − τ)/spread), which wins just when an image is flagged.

    A NaN score is flagged. Its derivative is the surrogate's. The detector has no model of its own
    unless it watches another than the one that answers.
    """

    rejects = True

    detector: FittedDetector

    @classmethod
    def of(cls, fitted: FittedDetector) -> Classifier:
        return cls(detector=fitted.replace(model=None))(fitted.model)

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.detector.random

    def decide(self, model: Classifier, images: jax.Array, key: Any) -> jax.Array:
        shares = self.detector.model is None
        fitted: Any = self.detector.replace(model=model) if shares else self.detector
        fitted.check_calibrated()

        def watch(image: jax.Array) -> tuple[jax.Array, jax.Array]:
            look = look_at(fitted.model, image)
            return fitted.answer(look, fold(key, 1)), fitted.attackable(look, fold(key, 1))

        # The engine shows one image at a time, and a second vmap would slow top_k down.
        if len(images) == 1:
            logits, scores = (part[None] for part in watch(images[0]))
        else:
            logits, scores = jax.vmap(watch)(images)
        logits = logits if shares else model(images, key=fold(key, 0))
        clearance = _CLEARANCE * jax.lax.stop_gradient(1 + losses.compute_scale(logits))
        excess = (scores - fitted.threshold) / fitted.spread
        excess = jnp.where(jnp.isnan(excess), jnp.inf, excess).clip(-_MAX_EXCESS, _MAX_EXCESS)
        alarm = jnp.arcsinh(excess) + jnp.where(scores <= fitted.threshold, -clearance, clearance)
        return jnp.column_stack([logits, logits.max(axis=1) + alarm])


class Reformer(Defense):
    """A detector's reformer alone. **Broken** by an attack that goes through it."""

    broken = "It falls to an attack that knows it (Carlini and Wagner, 2017; Athalye et al., 2018)."

    detector: FittedDetector

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.detector.random

    def shown(self, images: jax.Array, key: Any) -> jax.Array:
        return jax.vmap(lambda image: self.detector.reform(image, key))(images)  # type: ignore[return-value]


def guard(fitted: FittedDetector, behind: Classifier | None = None, draws: int = 4) -> Classifier:
    """The classifier that rejects what a calibrated detector flags, by naming one more class.

    For every attack and for `advjax.evaluate`, a rejected image is no success.

    Args:
        behind: what answers for accepted images, such as a robust model or `reformed(...)`. By
            default it is the detector's own model, after its reformer if it has one. With another,
            the guard can be saved only if the detector's network is built in.
        draws: for a random detector, the draws behind each judgement.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> fitted = advjax.detectors.Softmax().fit(model, images, labels, key=jax.random.key(0))
    >>> guarded = advjax.detectors.guard(fitted.calibrate(images))
    >>> advjax.predict(guarded, jnp.full((1, 4, 4, 3), 0.5)).tolist()
    [3]
    """
    _check_fitted(fitted)
    fitted.check_calibrated()
    check_count("draws", draws)
    if behind is None:
        return Guard.of(fitted).replace(draws=draws)
    check_classifier(behind)
    if rejects(behind):
        raise InputError("behind has a guard of its own; join two detectors in an Ensemble.")
    return Guard(detector=fitted)(behind).replace(draws=behind.draws if behind.random else draws)


def reformed(fitted: FittedDetector) -> Classifier:
    """The detector's model behind its reformer, with nothing rejected."""
    _check_fitted(fitted)
    if type(fitted).reform is FittedDetector.reform:
        raise InputError(f"{type(fitted).__name__} has no reformer; MagNet and DefenseGAN do.")
    return Reformer(detector=fitted.replace(model=None))(fitted.model)


def load(path: str | os.PathLike[str], like: Classifier | None = None) -> FittedDetector:
    """Reads what `fitted.save` wrote. As in `models.load`, a network of your own needs `like`."""
    model = models.load(path, like)
    if not (defenses := peeled(model)[1]) or not isinstance(defenses[-1], Guard):
        raise InputError(f"{path} holds a model but no detector; open it with models.load.")
    fitted = defenses[-1].detector
    return fitted.replace(model=model.params[0]) if fitted.model is None else fitted


def _check_fitted(fitted: Any) -> None:
    if not isinstance(fitted, FittedDetector):
        raise InputError(f"Expected what a detector's fit returns, not a {type(fitted).__name__}.")

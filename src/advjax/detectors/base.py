"""What every detector offers: fit, score, calibrate, flag, save and load."""

import math
import os
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from advjax import models
from advjax.core.batching import predict
from advjax.core.classifier import Classifier
from advjax.core.defense import rejects, unrestricted
from advjax.core.errors import InputError, check_real
from advjax.core.files import fingerprint_program
from advjax.core.frozen import Frozen, static
from advjax.core.inputs import check_images, check_key, is_traced, to_unit
from advjax.core.model_checks import check_problem, count_classes
from advjax.core.wrappers import with_derivative_of
from advjax.detectors.parts.looks import Look, look_at, over_images, over_looks
from advjax.detectors.parts.masks import find_unmasked_classes
from advjax.detectors.parts.material import Material, NotApplicableError
from advjax.detectors.parts.ordering import interleave_classes, is_grouped_by_class
from advjax.detectors.parts.scales import estimate_scale
from advjax.engine import Result


class _ProgramDigest(Frozen):
    """An argument without leaves, which makes `jax.jit` compile again when `value` changes."""

    value: str = static()


class FittedDetector(Frozen):
    """A detector that is ready to score images. A subclass writes `measure`, for one image.

    Attributes:
        model: the classifier that it protects. Some detectors return a retrained one.
        threshold: images that score above it are flagged. `calibrate` sets it.
        spread: the deviation of clean scores, which gives the alarm its scale.
        random: whether it needs a key. Every image of a call gets the same draw.
        reads_pooled: whether it reads only `look.logits` and `look.pooled`, which can be shared.
        passes: the classifier's forward and backward passes for one score.
    """

    random = False
    reads_pooled = False
    passes = 1

    model: Classifier
    threshold: float | None = None
    spread: float = 1.0

    @property
    def has_user_code(self) -> bool:
        return not type(self).__module__.startswith("advjax.")

    def measure(self, look: Look, key: Any) -> jax.Array:
        """One image's score. A subclass may write `score` instead."""
        if type(self).score is FittedDetector.score:
            raise NotImplementedError
        return self.score(look.image[None], key=key)[0]

    def surrogate(self, look: Look, key: Any) -> jax.Array | None:
        """What an attacker descends to lower the score, if the score's own gradient will not do."""
        return None

    def reform(self, image: jax.Array, key: Any) -> jax.Array | None:
        """A cleaned copy of one image, if the method has a reformer."""
        return None

    def answer(self, look: Look, key: Any) -> jax.Array:
        """The logits for an image that is accepted."""
        reformed = self.reform(look.image, key)
        return look.logits if reformed is None else self.model(reformed[None])[0]

    def attackable(self, look: Look, key: Any) -> jax.Array:
        """The exact score, with the surrogate's derivative."""
        if (smooth := self.surrogate(look, key)) is None:
            return self.measure(look, key)
        fixed, frozen = jax.lax.stop_gradient((self, look))
        return with_derivative_of(fixed.measure(frozen, key).astype(smooth.dtype), smooth)

    def score(self, images: Any, *, key: jax.Array | None = None) -> Any:
        """One value per image; higher is more adversarial. Pure."""
        images, key = self.checked(images), check_key(key, needed=self.random)
        fitted = self._as_calibrated()
        return over_looks(_measure, fitted, images, key, fitted._trace_user_code(images, key))

    def answers(self, images: Any, *, key: jax.Array | None = None) -> Any:
        """The class that each image gets if it is accepted. Pure."""
        if (type(self).answer, type(self).reform) == (FittedDetector.answer, FittedDetector.reform):
            return predict(self.model, images)
        images, key = self.checked(images), check_key(key, needed=self.random)
        shared = self, key, self._trace_user_code(images, key)
        return over_images(_answer, shared, self.model, images)

    def calibrate(
        self, clean_images: Any, *, fpr: float = 0.05, key: jax.Array | None = None
    ) -> Self:
        """A copy that flags at most `fpr` of fresh clean images, in expectation.

        Use images that neither the classifier nor the detector was fitted on.
        """
        rank = calibration_rank(len(clean_images), fpr)
        scores = check_scores(self.score(clean_images, key=key))
        return self.replace(threshold=np.sort(scores)[rank - 1], spread=estimate_scale(scores))

    def flag(self, images: Any, *, key: jax.Array | None = None) -> Any:
        """Whether each image scores above the threshold, or NaN. Pure."""
        self.check_calibrated()
        return ~(self.score(images, key=key) <= self.threshold)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the detector and its model to one file, for `detectors.load`."""
        from advjax.detectors.guards import Guard  # It is built on this class.

        models.save(Guard.of(self), path)

    def checked(self, images: Any) -> Any:
        images = check_images(images)
        count_classes(self.model, images.shape[1:])
        return images

    def check_calibrated(self) -> None:
        if self.threshold is None:
            raise InputError("The detector has no threshold; use fitted.calibrate(clean_images).")

    def _as_calibrated(self) -> Self:
        """With a number for its threshold, so that calibrating it compiles nothing anew."""
        return self.replace(threshold=math.inf) if self.threshold is None else self

    def _trace_user_code(self, images: Any, key: Any) -> _ProgramDigest | None:
        """A user's subclass may read closures and globals, which `jax.jit` does not compare."""
        if not self.has_user_code or is_traced((self, images, key)):
            return None

        def compute_outputs(fitted: Self, image: jax.Array, key: Any) -> Any:
            look = look_at(fitted.model, image)
            return fitted.measure(look, key), fitted.answer(look, key)

        image = jax.ShapeDtypeStruct(images.shape[1:], jnp.float32)
        program = jax.make_jaxpr(compute_outputs)(self, image, key)
        return _ProgramDigest(value=fingerprint_program(program))


class Detector(Frozen):
    """A detector's settings. A subclass writes `learn`, or `fit` itself.

    Attributes:
        supervised: whether it needs adversarial examples.
        most_images: how many images are worth fitting on, if more only cost time.
    """

    supervised = False
    most_images = None  # type: int | None

    def learn(self, material: Material) -> FittedDetector:
        raise NotImplementedError

    def fit(
        self,
        model: Classifier,
        images: Any,
        labels: Any,
        *,
        key: jax.Array,
        adversarial: Any = None,
        noisy: Any = None,
        progress: bool = True,
    ) -> FittedDetector:
        """Learns from clean, labelled images.

        Args:
            adversarial: for a supervised detector, images that fool the model, or an attack's
                `Result`. Make them from the first images: those are its negatives, and it stores
                only later ones. If `images` is grouped by class, attack the first of each class.
            noisy: further negatives, with harmless noise.
        """
        return self.learn(self.material(model, images, labels, key, adversarial, noisy, progress))

    def material(
        self,
        model: Classifier,
        images: Any,
        labels: Any,
        key: Any,
        adversarial: Any,
        noisy: Any,
        progress: bool,
    ) -> Material:
        images, labels = check_problem(model, images, labels)
        if model.random or rejects(model):
            raise NotApplicableError("It needs a deterministic model that has no guard yet.")
        if len(images) < 4:
            raise NotApplicableError(f"It cannot be fitted on {len(images)} images; give hundreds.")
        if isinstance(adversarial, Result):
            adversarial = np.asarray(adversarial.images)[np.asarray(adversarial.broken)]
        others = [_like(images, each) if self.supervised else None for each in (adversarial, noisy)]
        if self.supervised and (others[0] is None or len(others[0]) < 2):
            raise NotApplicableError("It learns from attacks; give two or more as adversarial=.")
        classes, key = count_classes(model, images.shape[1:]), check_key(key, needed=True)
        problem = unrestricted(model), np.asarray(images), np.asarray(labels)
        order = None
        if is_grouped_by_class(problem[2]):
            order = interleave_classes(problem[2])
            shuffle = np.random.RandomState(0).permutation  # They are grouped like their sources.
            others = [None if each is None else shuffle(each) for each in others]
        material = Material(*problem, classes, others[0], others[1], key, progress, order)
        unmasked_classes = find_unmasked_classes(material.compute_sample_logits())
        return material._replace(unmasked_classes=unmasked_classes)


def calibration_rank(count: int, fpr: float) -> int:
    """Which of `count` sorted clean scores is the threshold: the ⌈(count + 1)(1 − fpr)⌉-th."""
    check_real("fpr", fpr, positive=True, below=1)
    rank = math.ceil(round((count + 1) * (1 - fpr), 9))
    if rank > count:
        raise NotApplicableError(
            f"A false-positive rate of {fpr:g} needs at least {math.ceil(round(1 / fpr - 1, 9))} "
            f"clean images to calibrate on, not {count}; give more, or raise fpr."
        )
    return rank


def check_scores(scores: Any) -> np.ndarray:
    scores = np.asarray(scores)
    if scores.ndim != 1 or not len(scores):
        raise InputError(f"Scores have shape {scores.shape}; give one per image, for one or more.")
    if not np.isfinite(scores).all():
        raise InputError("A score is NaN or infinite; check the detector and its images.")
    return scores


def _like(images: Any, others: Any) -> np.ndarray | None:
    if others is None or not len(others):
        return None
    others = np.asarray(check_images(others))
    if others.shape[1:] != images.shape[1:]:
        raise InputError(f"The images are {images.shape[1:]}, but examples are {others.shape[1:]}.")
    return to_unit(others)


def _answer(shared: Any, image: jax.Array) -> jax.Array:
    return shared[0].answer(look_at(shared[0].model, image), shared[1]).argmax()


def _measure(fitted: FittedDetector, look: Look, key: Any, digest: Any) -> jax.Array:
    return jnp.float32(fitted.measure(look, key))

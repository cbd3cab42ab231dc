"""Randomised smoothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.certify.noise import Noise
from advjax.certify.voting import Voting, clopper_pearson, in_float64, noise_of, votes
from advjax.core.classifier import Classifier
from advjax.core.errors import InputError, check_count, check_real
from advjax.core.frozen import static
from advjax.core.inputs import is_traced


class Smoothing(Voting):
    """If Gaussian noise leaves the top class with chance p > ½, it holds within L2 σ · Φ⁻¹(p).

    The class is picked with `guesses` draws, and p is bounded from below with `samples` new ones.
    The radius cannot exceed σ · Φ⁻¹(alpha^(1/samples)), which is 3.81σ by default. It works on any
    model, but is about the smoothed classifier, which `predict` gives.

    Cohen, Rosenfeld and Kolter, "Certified adversarial robustness via randomized smoothing", ICML
    2019. An image whose guess is not its label gets no further draws.

    Attributes:
        sigma: the noise to add. Leave it out for a model that has `defenses.Noise`.

    >>> import advjax
    >>> smoothing = advjax.certify.Smoothing(sigma=0.2, eps=0.1, samples=1000)
    >>> smoothing(*advjax.models.toy_problem(), key=jax.random.key(0)).certified.tolist()
    [True, True, True, True]
    """

    norms = ("l2",)

    sigma: float | None = None
    samples: int = static(default=100_000)
    guesses: int = static(default=100)

    def subject(self, model: Classifier) -> Classifier:
        noise, _ = noise_of(model)
        if noise is None:
            if self.sigma is None:
                raise InputError("Smoothing needs sigma=, or a model trained with defenses.Noise.")
            return Noise(scale=self.sigma)(model)
        scales: Any = self.sigma, noise.scale
        if self.sigma is not None and not is_traced(scales) and not np.isclose(*scales):
            raise InputError(
                f"The model has noise of its own, of {noise.scale:g}; leave out sigma."
            )
        return super().subject(model)

    def radii(self, model: Classifier, images: Any, labels: Any, key: Any, title: Any) -> Any:
        guess_key, count_key = jax.random.split(key)
        right = votes(model, images, guess_key, self.guesses).argmax(axis=1) == labels
        counts = votes(model, images, count_key, self.samples, right, title)
        own = jnp.take_along_axis(counts, labels[:, None], axis=1)[:, 0]
        return in_float64(smoothing_radius, own, self.samples, self.alpha)

    def validate(self) -> None:
        super().validate()
        check_count("guesses", self.guesses)
        if self.sigma is not None:
            check_real("sigma", self.sigma, positive=True)


def smoothing_radius(successes: Any, trials: Any, alpha: Any) -> np.ndarray:
    from scipy import special  # Slow to import.

    return special.ndtri(np.maximum(clopper_pearson(successes, trials, alpha), 0.5))

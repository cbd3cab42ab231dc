"""Robustness from differential privacy."""

from typing import Any

import numpy as np

from advjax.certify.voting import Voting, clopper_pearson, in_float64, votes
from advjax.core.classifier import Classifier

_DELTAS = np.arange(1, 301) / 1000


class PixelDP(Voting):
    """A model whose noise makes it (e, δ)-private keeps its class if lo > e²ᵉ·hi + (1 + eᵉ)·δ.

    lo and hi are Clopper–Pearson bounds on the vote shares of the label and of its closest rival,
    with `alpha` split among the classes. Laplace noise of scale b gives the L1 radius
    b · ln(lo/hi)/2. Gaussian noise gives the L2 radius σ·e/√(2·ln(1.25/δ)), for the best δ up to
    0.3 and e up to 1; there `Smoothing` proves more from the same votes. The model needs
    `defenses.pixel_dp` or `defenses.Noise`.

    Lécuyer et al., "Certified robustness to adversarial examples with differential privacy", IEEE
    S&P 2019. Only its form with votes is offered, not that with mean probabilities.

    >>> import advjax, jax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> noisy = advjax.defenses.pixel_dp(norm="l1", eps=0.1, layer="input")(model)
    >>> proof = advjax.certify.PixelDP(norm="l1")(noisy, images, labels, key=jax.random.key(0))
    >>> (proof.radius > 0.1).tolist()
    [True, True, True, True]
    """

    norms = ("l2", "l1")

    alpha: float = 0.05

    def radii(self, model: Classifier, images: Any, labels: Any, key: Any, title: Any) -> Any:
        counts = votes(model, images, key, self.samples, title=title)
        radius = _gaussian if self.norm == "l2" else _laplace
        return in_float64(radius, counts, labels, self.samples, self.alpha)


def gaussian_radius(low: Any, high: Any) -> np.ndarray:
    # The condition is a quadratic in eᵉ.
    delta = _DELTAS[:, None]
    root = 2 * (low - delta) / (delta + np.sqrt(delta**2 + 4 * high * np.maximum(low - delta, 0)))
    return (np.log(np.clip(root, 1, np.e)) / np.sqrt(2 * np.log(1.25 / delta))).max(axis=0)


def laplace_radius(low: Any, high: Any) -> np.ndarray:
    return np.log(np.maximum(low / high, 1)) / 2


def _gaussian(*poll: Any) -> np.ndarray:
    return gaussian_radius(*_shares(*poll))


def _laplace(*poll: Any) -> np.ndarray:
    return laplace_radius(*_shares(*poll))


def _shares(counts: Any, labels: Any, trials: Any, alpha: Any) -> tuple[np.ndarray, np.ndarray]:
    own, each = np.arange(counts.shape[1]) == labels[:, None], alpha / counts.shape[1]
    rival = np.where(own, 0, counts).max(axis=1)
    low = clopper_pearson(counts[own], trials, each)
    return low, 1 - clopper_pearson(trials - rival, trials, each)

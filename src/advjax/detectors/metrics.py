"""How well scores separate adversarial images (the positives) from clean ones."""

from typing import Any

import numpy as np

from advjax.core.errors import check_real
from advjax.detectors.base import check_scores


def roc_curve(clean_scores: Any, adversarial_scores: Any) -> tuple[np.ndarray, np.ndarray]:
    """The false-positive and true-positive rates at every threshold."""
    from sklearn import metrics  # Slow to import.

    clean, adversarial = check_scores(clean_scores), check_scores(adversarial_scores)
    is_adversarial = np.repeat([False, True], [len(clean), len(adversarial)])
    scores = np.concatenate([clean, adversarial])
    return metrics.roc_curve(is_adversarial, scores, drop_intermediate=False)[:2]


def auroc(clean_scores: Any, adversarial_scores: Any) -> float:
    """The chance that an adversarial image outscores a clean one, with ties counted as half.

    >>> auroc([0.0, 0.5], [0.5, 1.0])
    0.875
    """
    clean, adversarial = np.sort(check_scores(clean_scores)), check_scores(adversarial_scores)
    # Counted in integers, so that a perfect separation gives exactly 1.
    pair_counts = (np.searchsorted(clean, adversarial, side).sum() for side in ("left", "right"))
    return float(sum(pair_counts) / (2 * len(clean) * len(adversarial)))


def tpr_at_fpr(clean_scores: Any, adversarial_scores: Any, fpr: float = 0.05) -> float:
    """The most adversarial images that a threshold can flag, within `fpr` of these clean ones.

    >>> tpr_at_fpr([0.0, 0.5], [0.5, 1.0], fpr=0.25)
    0.5
    """
    check_real("fpr", fpr, below=1)
    false_rates, true_rates = roc_curve(clean_scores, adversarial_scores)
    return float(true_rates[false_rates <= fpr].max())

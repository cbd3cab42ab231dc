"""How well scores separate examples from clean images, with intervals."""

from typing import Any

import numpy as np

from advjax.detectors import auroc, tpr_at_fpr

_RESAMPLES = 1000
_RATES = {"tpr_at_1_percent_fpr": 0.01, "tpr_at_5_percent_fpr": 0.05}


def separation(clean: np.ndarray, adversarial: np.ndarray) -> dict[str, Any]:
    """Both have a score for each source image, or NaN. Those are resampled, as pairs."""
    negatives, positives = (scores[~np.isnan(scores)] for scores in (clean, adversarial))
    figures: dict[str, Any] = {"positives": len(positives), "auroc": auroc(negatives, positives)}
    figures |= {name: tpr_at_fpr(negatives, positives, rate) for name, rate in _RATES.items()}

    counts = np.random.default_rng(0).multinomial(
        len(clean), [1 / len(clean)] * len(clean), _RESAMPLES
    )
    below, above = counts[:, ~np.isnan(clean)], counts[:, ~np.isnan(adversarial)]
    kept = below.any(axis=1) & above.any(axis=1)
    order = np.argsort(negatives)
    shares = np.cumsum(np.pad(below[kept][:, order], [(0, 0), (1, 0)]), axis=1)
    # For each positive, the share of the negatives under it, and of those not over it.
    under, up_to = (
        shares[:, np.searchsorted(negatives[order], positives, side)] / shares[:, -1:]
        for side in ("left", "right")
    )
    terms = {"auroc": (under + up_to) / 2} | {k: 1 - under <= r + 1e-9 for k, r in _RATES.items()}
    figures["intervals"] = {
        name: np.quantile(np.average(term, 1, above[kept]), [0.025, 0.975]).tolist()
        for name, term in terms.items()
    }
    return figures

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advjax import InputError, detectors
from advjax.detectors.base import calibration_rank

scores = st.lists(st.integers(0, 6), min_size=1, max_size=30).map(np.array)


@given(scores, scores)
def test_auroc_counts_pairs_with_ties_as_half(clean, adversarial):
    expected = (np.sign(adversarial[:, None] - clean).mean() + 1) / 2
    assert detectors.auroc(clean, adversarial) == pytest.approx(expected)


@given(scores, scores, st.sampled_from([0, 0.05, 0.3]))
def test_tpr_is_that_of_the_best_allowed_threshold(clean, adversarial, fpr):
    allowed = [t for t in range(-1, 7) if np.mean(clean > t) <= fpr]
    expected = max(np.mean(adversarial > t) for t in allowed)
    assert detectors.tpr_at_fpr(clean, adversarial, fpr) == pytest.approx(expected)


@given(st.integers(99, 5000), st.integers(1, 50))
def test_the_threshold_is_the_lowest_that_keeps_the_rate(count, percent):
    above = count + 1 - calibration_rank(count, percent / 100)
    assert 100 * above <= percent * (count + 1) < 100 * (above + 1)


@pytest.mark.parametrize("bad", [[], [0.1, np.nan]])
def test_undefined_metrics_are_errors(bad):
    with pytest.raises(InputError):
        detectors.auroc([0.2], bad)

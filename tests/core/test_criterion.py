import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from advjax.core import criterion
from advjax.core.defense import folded


@given(seed=st.integers(0, 2**16), draw_count=st.integers(1, 4), is_targeted=st.booleans())
def test_a_guard_is_judged_as_its_merged_logits_are(seed, draw_count, is_targeted):
    rng = np.random.default_rng(seed)
    outputs, labels = rng.normal(size=(draw_count, 20, 4)), rng.integers(0, 3, 20)
    targets = (labels + 1) % 3 if is_targeted else None
    expected = criterion.is_adversarial(np.asarray(folded(outputs, labels)), labels, targets)
    np.testing.assert_array_equal(
        criterion.is_adversarial(outputs, labels, targets, True), expected
    )


def test_a_rejection_is_neither_a_success_nor_correct():
    outputs, labels = np.eye(3)[None], np.zeros(3, int)
    assert criterion.is_correct(outputs, labels).tolist() == [True, False, False]
    assert criterion.is_adversarial(outputs, labels, None, True).tolist() == [False, True, False]
    assert criterion.is_adversarial(outputs, labels).tolist() == [False, True, True]


def test_a_random_guard_needs_a_majority_of_accepted_correct_draws():
    outputs, label = np.eye(3)[[0, 1, 1, 2, 2]], 0
    assert not criterion.is_adversarial(outputs, label, None, True)
    assert not criterion.is_correct(outputs, label)
    assert criterion.is_rejected(outputs, label, True)

"""An order of the fitting data in which the first rows represent every class."""

import numpy as np

_STANDARD_DEVIATIONS = 3


def is_grouped_by_class(labels: np.ndarray) -> bool:
    """Whether neighbouring labels differ less often than in shuffled data: a runs test.

    >>> is_grouped_by_class(np.arange(20) // 10), is_grouped_by_class(np.arange(20) % 2)
    (True, False)
    """
    counts = np.unique(labels, return_counts=True)[1]
    probability = 1 - np.square(counts / len(labels)).sum()
    expected = len(labels) * probability
    limit = expected - _STANDARD_DEVIATIONS * np.sqrt(expected * (1 - probability))
    change_count = np.count_nonzero(np.diff(labels))
    return bool(change_count < limit or 0 < change_count < len(counts))


def interleave_classes(labels: np.ndarray) -> np.ndarray:
    """A permutation that keeps each class's own order, and its share of every prefix."""
    _, groups, counts = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(groups, stable=True)) - (counts.cumsum() - counts)[groups]
    # Without jitter the classes would be periodic, and every n-th row could be of one class.
    jitter = np.random.RandomState(0).random(len(labels))
    return np.argsort((ranks + jitter) / counts[groups])

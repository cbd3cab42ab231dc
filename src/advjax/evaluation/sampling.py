"""Samples that represent a data set, whatever its order."""

import jax
import numpy as np


def attack_order(labels: np.ndarray, key: jax.Array) -> np.ndarray:
    """A seeded permutation in which every contiguous range is a stratified random sample.

    Each class is shuffled and spread evenly over the permutation, so that a range has the class
    proportions of `labels` up to rounding.

    >>> labels = np.repeat([2, 1, 0], [20, 10, 10])
    >>> np.bincount(labels[attack_order(labels, jax.random.key(0))[:8]]).tolist()
    [2, 2, 4]
    """
    # Unlike Generator's, RandomState's stream is the same in every NumPy version.
    generator = np.random.RandomState(np.asarray(jax.random.key_data(key)))
    shuffled = generator.permutation(len(labels))
    by_class = shuffled[np.argsort(np.asarray(labels)[shuffled], kind="stable")]
    counts = np.unique(labels, return_counts=True)[1]
    ranks = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    # With a fixed offset, a class of less than one expected image would never be sampled.
    offsets = np.repeat(generator.uniform(size=len(counts)), counts)
    return by_class[np.argsort((ranks + offsets) / np.repeat(counts, counts), kind="stable")]

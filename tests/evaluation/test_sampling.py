import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from advjax.data import Dataset
from advjax.evaluation.detection import split
from advjax.evaluation.sampling import attack_order
from tests.problems import KEY


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 60)), min_size=1, max_size=8))
def test_every_prefix_has_the_class_proportions_of_the_data(blocks):
    labels = np.repeat(*np.transpose(blocks))
    order = attack_order(labels, KEY)
    assert sorted(order) == list(range(len(labels)))
    one_hot = labels[order, None] == np.unique(labels)
    proportions = one_hot.mean(axis=0)
    expected = np.arange(1, len(labels) + 1)[:, None] * proportions
    # A class is rounded by less than 1, and takes its proportion of all classes' rounding.
    tolerance = 1 + proportions * (len(proportions) - 2)
    assert (np.abs(one_hot.cumsum(axis=0) - expected) <= tolerance + 1e-9).all()


def test_balanced_classes_are_sampled_equally():
    labels = np.repeat(np.arange(10)[::-1], 50)
    assert (np.sort(labels[attack_order(labels, KEY)].reshape(50, 10)) == np.arange(10)).all()


def test_every_image_is_about_equally_likely_to_be_sampled():
    labels = np.repeat([0, 1, 2], [30, 9, 1])
    samples = [attack_order(labels, jax.random.key(seed))[:10] for seed in range(400)]
    np.testing.assert_allclose(np.bincount(np.concatenate(samples)) / 400, 0.25, atol=0.08)
    assert attack_order(labels, jax.random.key(0))[:10].tolist() == samples[0].tolist()


@pytest.mark.parametrize("part", ["test", "calibration", "sources", "training", "spare"])
def test_each_detector_split_represents_data_sorted_by_class_and_source(part):
    labels, sources = np.repeat([3, 2, 1, 0], 200), np.tile(np.repeat([0, 1], 100), 4)
    data = Dataset(sources, labels)
    sample = getattr(split(data, attack_order(labels, KEY), 100, 100, data, 100), part)
    assert np.bincount(sample.labels).tolist() == [25] * 4
    assert sample.images.mean() == pytest.approx(0.5, abs=0.15)

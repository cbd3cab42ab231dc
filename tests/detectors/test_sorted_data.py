"""Whatever a detector takes first represents the data, even if that is sorted by class."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advjax import detectors, models
from advjax.detectors.parts.ordering import interleave_classes, is_grouped_by_class
from tests.detectors.catalogue import CATALOGUE, fitted, fresh, lessons, problem
from tests.problems import KEY

pytestmark = pytest.mark.xdist_group("detectors")


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.randoms())
def test_every_prefix_has_each_class_in_proportion(counts, random):
    classes = np.array(random.sample(range(20), len(counts)))
    labels = np.repeat(classes, counts)
    assert is_grouped_by_class(labels)
    order = interleave_classes(labels)
    assert sorted(order) == list(range(len(labels)))
    shares = np.array(counts) / len(labels)
    actual = (labels[order, None] == classes).cumsum(axis=0)
    expected = np.arange(1, len(labels) + 1)[:, None] * shares
    assert (np.abs(actual - expected) <= 1 + len(counts) * shares).all()
    assert all((np.diff(order[labels[order] == label]) > 0).all() for label in classes)


def test_partial_grouping_is_found_and_shuffled_data_is_not_reordered():
    labels = np.random.default_rng(0).integers(0, 10, 2000)
    assert not is_grouped_by_class(labels)
    assert is_grouped_by_class(labels[np.argsort(labels > 4, stable=True)])
    assert is_grouped_by_class(np.concatenate([np.sort(labels[:200]), labels[200:]]))


def test_negatives_and_stored_images_are_disjoint_and_cover_every_class():
    model, images, labels = models.toy_problem(120)
    images, labels = images[np.argsort(labels)], np.sort(labels)
    material = detectors.LID().material(model, images, labels, KEY, 1 - images[:9], None, False)
    negatives, stored = material.get_rows(count=9), material.apart()
    np.testing.assert_array_equal(material.clean(), images[negatives])
    assert np.bincount(labels[negatives]).tolist() == [3, 3, 3]
    assert np.bincount(labels[stored]).tolist() == [22, 34, 34]
    assert not set(stored) & {*negatives, *range(18)}


@pytest.mark.parametrize(
    "name",
    [
        "Mahalanobis",
        "Ensemble",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("LID", "NNIF", "GaussianProcess", "SafetyNet", "FeatureDistance", "MagNet")
        ),
    ],
)
def test_a_detector_fitted_on_sorted_data_is_as_good_for_every_class(name):
    (detector, kind), (model, (images, labels), test) = CATALOGUE[name], problem()
    order = np.argsort(labels, stable=True)
    own = detector.fit(model, images[order], labels[order], key=KEY, adversarial=lessons(kind))

    def compute_aurocs(each):
        clean, attacked = each.score(test[0] / np.float32(255)), each.score(fresh(kind))
        return [detectors.auroc(clean[test[1] == label], attacked) for label in range(4)]

    np.testing.assert_allclose(compute_aurocs(own), compute_aurocs(fitted(name)), atol=0.1)

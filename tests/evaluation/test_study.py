import numpy as np
import pytest

from advjax import Result, attacks, detectors
from advjax.attacks.learner import Learner
from advjax.data import Dataset
from advjax.evaluation.robustness import share, worst_case
from advjax.evaluation.study import Plan, conduct
from tests.problems import KEY, boundary_distances, linear_problem

MODEL, IMAGES, LABELS = linear_problem(classes=2, count=90)


def study(chosen, detector=None, data=None, images=90):
    plan = Plan(images=images, detector_images=30, fpr=0.1, curve_points=4, batch_size=None)
    data = data or Dataset(IMAGES, LABELS)
    return conduct(MODEL, data, chosen, detector, plan, radii={"l2": 0.08}, key=KEY)


def test_the_wilson_interval():
    assert share(np.arange(10) < 8) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)


def test_the_headline_is_the_worst_case_per_image_within_the_radius():
    clean = np.zeros((4, 1, 1, 1), np.float32)

    def result(*changes):
        changes = np.float32(changes)
        return Result(changes.reshape(clean.shape), changes > 0, None, None, None, None)

    standing = worst_case(
        [result(0.1, 0, 0, 0), result(0, 0.1, 0.5, 0)], clean, {"linf": 0.1}
    ).union
    assert standing.tolist() == [False, False, True, True]


@pytest.mark.slow
def test_curves_match_the_exact_distances():
    found = study({"radius": attacks.BIM(norm="l2", eps=0.08), "minimum": attacks.DeepFool()})
    exact = boundary_distances(MODEL, IMAGES, LABELS, "l2").min(axis=1)
    np.testing.assert_array_equal(found.robust, exact > 0.08)
    for name, needed in {"radius": exact, "minimum": 1.02 * (exact + 1e-4) - 1e-6}.items():
        radii, accuracy = found.outcomes[name].curve
        np.testing.assert_allclose(accuracy, (needed > radii[:, None]).mean(axis=1))
        assert accuracy[0] == 1 > accuracy[-1]


@pytest.mark.slow
def test_the_detector_is_scored_only_on_images_that_it_has_not_seen():
    seen = []

    class Brightness(detectors.FittedDetector):
        def score(self, images, key=None):
            seen.extend([images] * isinstance(images, np.ndarray))
            return images.mean(axis=(1, 2, 3))

    class Spy(detectors.Detector):
        def fit(self, model, images, labels, key):
            seen.append(images)
            return Brightness(model=model)

    chosen = {"strong": attacks.DeepFool(), "idle": attacks.FGSM(eps=0)}
    whole = study(chosen, Spy())
    found = whole.detection
    fitting, calibrating, *scored = ({image.tobytes() for image in images} for images in seen)
    assert (len(fitting), len(calibrating), len(fitting | calibrating)) == (30, 30, 60)
    assert not set.union(*scored) & (fitting | calibrating)
    assert found["attacks"]["strong"]["positives"] == found["negatives"] == 30
    assert "idle" not in found["attacks"]
    assert whole.indices.tolist() == list(range(90))
    clean_scores = np.array(found["scores"]["clean"], float)
    tested = ~np.isnan(clean_scores)
    assert {image.tobytes() for image in IMAGES[tested]} == scored[0]
    np.testing.assert_allclose(clean_scores[tested], IMAGES[tested].mean(axis=(1, 2, 3)))
    examples = whole.outcomes["strong"].result.images[tested]
    example_scores = np.array(found["scores"]["attacks"]["strong"], float)[tested]
    np.testing.assert_allclose(example_scores, examples.mean(axis=(1, 2, 3)))
    exact = boundary_distances(MODEL, IMAGES, LABELS, "l2").min(axis=1)[tested]
    assert 0 < found["adaptive"]["perfect_knowledge"]["value"] <= np.mean(exact < 0.08)


@pytest.mark.parametrize("direction", [1, -1])
def test_data_sorted_by_label_is_sampled_fairly(direction):
    order = np.argsort(LABELS)[::direction]
    found = study({"a": attacks.DeepFool()}, data=Dataset(IMAGES[order], LABELS[order]), images=12)
    assert found.labels.sum() == pytest.approx(12 * LABELS.mean(), abs=1)
    np.testing.assert_array_equal(found.images, IMAGES[order][found.indices])


def test_a_smaller_sample_is_a_prefix_and_a_learner_gets_other_stratified_images():
    order, fitted_on = np.argsort(-LABELS), []

    class Spy(Learner):
        def fit(self, model, images, labels, *, key):
            fitted_on[:] = images, labels
            return attacks.DeepFool()

    data = Dataset(IMAGES[order], LABELS[order])
    small, large = (study({"a": Spy()}, data=data, images=count) for count in (12, 30))
    assert small.indices.tolist() == large.indices[:12].tolist()
    images, labels = fitted_on
    assert labels.sum() == pytest.approx(30 * LABELS.mean(), abs=2)
    assert {image.tobytes() for image in images}.isdisjoint(x.tobytes() for x in large.images)

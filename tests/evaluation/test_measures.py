import numpy as np
import pytest
from scipy import ndimage

import advjax
from advjax import Result, attacks, evaluation
from tests.evaluation.thresholds import GUARDED, make_images
from tests.problems import KEY, linear_problem

RNG = np.random.default_rng(0)
SCENES = ndimage.gaussian_filter(RNG.random((3, 40, 48, 3)), 2, axes=(1, 2))
SCENES = ((SCENES - SCENES.min()) / np.ptp(SCENES)).astype(np.float32)
NOISY = np.clip(SCENES + RNG.normal(0, 0.03, SCENES.shape), 0, 1).astype(np.float32)


def grey(images):
    return images @ np.float32([[0.299], [0.587], [0.114]])


def test_ssim_matches_scikit_image():
    structural_similarity = pytest.importorskip("skimage.metrics").structural_similarity
    settings = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    pairs = zip(NOISY, SCENES, strict=True)
    expected = [structural_similarity(*pair, data_range=1, **settings) for pair in pairs]
    np.testing.assert_allclose(evaluation.ssim(NOISY, SCENES), expected, atol=1e-4)


def test_pass_is_ssim_under_noise_and_forgives_a_small_movement():
    plain = evaluation.ssim(grey(NOISY), grey(SCENES))
    np.testing.assert_allclose(evaluation.pass_score(NOISY, SCENES), plain, atol=0.02)
    moved = ndimage.rotate(np.roll(SCENES, 1, 1), 5, (1, 2), reshape=False, mode="nearest").clip(
        0, 1
    )
    assert evaluation.ssim(grey(moved), grey(SCENES)).max() < 0.85
    assert evaluation.pass_score(moved, SCENES).min() > 0.98


def test_flat_and_tiny_images_get_finite_scores_that_tell_them_apart():
    images = np.stack([np.zeros((8, 6, 1)), RNG.random((8, 6, 1)), RNG.random((8, 6, 1))])
    others = images[[0, 1, 1]]
    for measure in (evaluation.ssim, evaluation.pass_score):
        scores = measure(images, others)
        np.testing.assert_allclose(scores[:2], 1, atol=1e-4)
        assert -1 <= scores[2] < 0.8
    with pytest.raises(advjax.InputError, match="shape"):
        evaluation.ssim(images, images[:2])


def test_the_union_is_per_image_and_any_example_counts_in_any_norm():
    clean = np.zeros((3, 1, 4, 1), np.float32)

    def result(*changes):
        changes = np.float32(changes).reshape(clean.shape)
        return Result(changes, changes.any(axis=(1, 2, 3)), None, None, None, None)

    results = result([0.1] * 4, [0] * 4, [0.5] * 4), result([0] * 4, [1, 0, 0, 0], [0] * 4)
    worst = evaluation.worst_case(results, clean, {"linf": 0.1, "l0": 1})
    assert worst.survives["linf"].tolist() == [False, True, True]
    assert worst.survives["l0"].tolist() == [True, False, True]
    assert worst.union.tolist() == [False, False, True]
    assert worst.distances["l0"].tolist() == [4, 1, 4]


def test_a_rejected_clean_image_is_neither_robust_nor_in_a_success_rate():
    # One is broken, one is robust, one is rejected and one is misclassified.
    images, labels = make_images([0.45, 0.2, 0.05, 0.6])
    result = attacks.FGSM(eps=0.1)(GUARDED, images, labels)
    worst = evaluation.worst_case(result, images, {"linf": 0.1, "l2": 0.01})
    assert worst.survives["linf"].tolist() == [False, True, False, False]
    assert worst.survives["l2"].tolist() == [True, True, False, False]
    for source in (result, worst.distances["linf"]):
        assert evaluation.accuracy_against_radius(source).accuracy.tolist() == [0.5, 0.25]
    assert evaluation.success_against_queries(result).success[-1] == 0.5


def test_success_against_queries_is_what_each_smaller_budget_gives():
    problem = linear_problem(count=16)
    attack = attacks.Boundary(good_enough=0.4, queries=2000)
    curve = evaluation.success_against_queries(attack(*problem, key=KEY), within=0.4)
    middle = len(curve.queries) // 2
    capped = attack.replace(queries=int(curve.queries[middle]), good_enough=0)(*problem, key=KEY)
    assert 0 < curve.success[middle] == np.mean(capped.distance <= 0.4) < 1

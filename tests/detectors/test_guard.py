import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import advjax
from advjax import InputError, attacks, defenses, detectors, models
from advjax.detectors.adaptive import FORMS
from advjax.evaluation.detection import Bench, Protocol, split
from advjax.evaluation.detection.separation import separation
from advjax.evaluation.detection.trials import scrambled
from advjax.evaluation.verdict.threats import Threat
from tests.detectors.catalogue import fitted, problem
from tests.problems import KEY, SHAPE, linear_problem, with_params

pytestmark = pytest.mark.xdist_group("detectors")
MODEL, IMAGES, LABELS = linear_problem(classes=2, count=16)
NORMAL = np.diff(MODEL.params["w"], axis=1)[:, 0]
# The detector watches a direction that any plain attack towards class 1 must follow.
WATCHED = NORMAL * (np.arange(NORMAL.size) % 2)
PROBLEM = IMAGES[LABELS == 0], LABELS[LABELS == 0]


class Watcher(detectors.FittedDetector):
    """A user's own detector, with nothing but `score`."""

    def score(self, images, key=None):
        return (jnp.reshape(images, (len(images), -1)) - 0.5) @ WATCHED


WATCHER = Watcher(model=MODEL, threshold=float(Watcher(model=MODEL).score(PROBLEM[0]).max()) + 0.01)
GUARDED = detectors.guard(WATCHER)


def least_radius(image):
    """The exact distance to a point that is misclassified and accepted, by a linear program."""
    lead, size = float(np.diff(MODEL(image[None]))[0, 0]), image.size
    alarm = float(WATCHER.score(image[None])[0]) - WATCHER.threshold
    box = np.column_stack([np.vstack([np.eye(size), -np.eye(size)]), -np.ones(2 * size)])
    rows = np.vstack([np.pad(-NORMAL, (0, 1)), np.pad(WATCHED, (0, 1)), box])
    limits = np.concatenate([[lead, -alarm], np.zeros(2 * size)])
    return optimize.linprog(np.eye(size + 1)[-1], rows, limits, bounds=(None, None)).fun


EXACT = np.array([least_radius(image) for image in PROBLEM[0]])


def test_a_rejected_example_is_no_success():
    plain = attacks.BIM(eps=0.2, stop_early=False)(MODEL, *PROBLEM).images
    assert advjax.predict(GUARDED, plain).tolist() == [2] * len(plain)
    replayed = attacks.Transfer(source=MODEL, attack=attacks.BIM(eps=0.2))
    assert not replayed(GUARDED, *PROBLEM).success.any()


# Orthogonal steps never raise the score, so they cannot use the room below the threshold.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("forms", "slack"),
    [(FORMS, 1.05), ("weighted", 1.5), ("cw", 1.5), ("selective", 1.5), ("orthogonal", 3)],
)
def test_the_attack_comes_near_the_exact_radius_and_never_inside(forms, slack):
    for eps in EXACT:
        result = detectors.AdaptiveAttack(eps=slack * eps, forms=forms)(GUARDED, *PROBLEM)
        assert np.all(result.success[eps >= EXACT])
        assert not np.any(result.success[slack * eps < EXACT])
        assert not WATCHER.flag(result.images).any()


def test_the_verdict_on_a_guard_is_the_exact_one_and_counts_rejections():
    eps = np.sort(EXACT)[2:4].mean()
    flagged = np.clip(PROBLEM[0][:1] + 0.2 * np.sign(2 * WATCHED - NORMAL).reshape(SHAPE), 0, 1)
    images, labels = np.concatenate([PROBLEM[0], np.float32(flagged)]), np.append(PROBLEM[1], 0)
    assert (advjax.predict(MODEL, images[-1:])[0], advjax.predict(GUARDED, images[-1:])[0]) == (
        0,
        2,
    )
    verdict = advjax.evaluate(GUARDED, images, labels, eps=eps)
    np.testing.assert_array_equal(verdict.robust, np.append(eps < EXACT, False))
    assert next(iter(verdict.broken_by)) == "adaptive"
    assert verdict.check("rejection").images.tolist() == [len(EXACT)]
    assert verdict.trusted


def test_each_stage_of_a_pipeline_is_evaluated():
    flipped = with_params(MODEL, w=-MODEL.params["w"], b=-MODEL.params["b"])
    stages = advjax.evaluation.evaluate_stages(WATCHER, flipped, *PROBLEM, eps=0)
    assert {k: v.robust_accuracy for k, v in stages.items()} == {
        "detector": 1,
        "behind": 0,
        "both": 0,
    }


def test_a_border_that_must_stay_blank_is_spared():
    images, labels = (part[:16] for part in problem()[2])
    guarded = detectors.guard(fitted("PCA").calibrate(problem()[2][0]))
    sparing = detectors.AdaptiveAttack(eps=0.4, steps=30, forms="sparing", restarts=1)
    assert sparing(guarded, images, labels).success.mean() > 0.7


@pytest.mark.slow
def test_the_protocol_looks_past_a_mask_and_names_what_it_could_not_test():
    _, images, labels = linear_problem(classes=2, count=90)
    data = advjax.data.Dataset(images, labels)
    rounded = advjax.preprocessed(MODEL, lambda x: jnp.round(255 * x) / 255)
    splits = split(data, np.arange(90), 8, 30, None, 0)
    bench = Bench(rounded, splits, {}, Threat("linf", 0.1), 0.1, KEY)
    protocol = Protocol(adaptive_steps=20, limited=False)
    found = bench.assess(detectors.Softmax(), protocol)["adaptive"]
    assert (found["perfect_knowledge"]["value"], found["untested"]) == (1, 0)
    constant = advjax.preprocessed(MODEL, lambda x: 0 * x + 0.5)
    bench = Bench(constant, splits, {}, Threat("linf", 0.1), 0.2, KEY)
    found = bench.assess(detectors.Softmax(), protocol)["adaptive"]
    assert found["untested"] == found["images"] > 0


def test_a_score_can_be_differentiated_and_guards_do_not_nest():
    gradient = jax.grad(lambda x: fitted("Softmax").score(x).sum())(
        problem()[2][0][:2] / np.float32(255)
    )
    assert np.abs(gradient).max() > 0
    with pytest.raises(InputError, match="guard of its own"):
        detectors.guard(WATCHER, behind=GUARDED)


@pytest.mark.slow
def test_a_random_detector_is_attacked_over_its_draws():
    images, labels = problem()[2]
    guarded = detectors.guard(fitted("BayesianUncertainty").calibrate(images, key=KEY))
    result = detectors.AdaptiveAttack(eps=0.4, steps=50)(guarded, images[:8], labels[:8], key=KEY)
    assert result.success.all()
    assert result.backward_passes.min() >= 4


def test_a_pipeline_answers_with_the_model_behind_and_is_saved_whole(tmp_path):
    images = problem()[2][0][:64]
    watcher = fitted("Softmax").calibrate(images, fpr=0.2)
    behind = defenses.BitDepth(bits=1)(fitted("TabooTrap").model)
    models.save(detectors.guard(watcher, behind), tmp_path / "pipeline")
    expected = np.where(watcher.flag(images), 4, advjax.predict(behind, images))
    np.testing.assert_array_equal(
        advjax.predict(models.load(tmp_path / "pipeline"), images), expected
    )


def test_a_detector_and_network_of_ones_own_are_saved_with_like(tmp_path):
    WATCHER.save(tmp_path / "own")
    loaded = detectors.load(tmp_path / "own", like=MODEL)
    assert (type(loaded), loaded.threshold) == (Watcher, WATCHER.threshold)
    models.save(MODEL, tmp_path / "bare")
    with pytest.raises(InputError, match="no detector"):
        detectors.load(tmp_path / "bare", like=MODEL)


@pytest.mark.parametrize(
    ("detector", "labels", "reason"),
    [
        (detectors.BayesianUncertainty(), LABELS, "Dropout"),
        (detectors.LID(), LABELS, "adversarial="),
        (detectors.UnMask(), LABELS, "parts="),
        (detectors.KernelDensity(), 0 * LABELS, "one has 0"),
        (detectors.Ensemble(members=[detectors.TabooTrap(steps=1)]), LABELS, "retrains"),
    ],
)
def test_a_detector_that_cannot_apply_says_why(detector, labels, reason):
    with pytest.raises(detectors.NotApplicableError, match=reason):
        detector.fit(MODEL, IMAGES, labels, key=KEY)


def test_intervals_are_those_of_a_plain_bootstrap_over_source_images():
    rng = np.random.default_rng(1)
    clean = rng.normal(size=60).round(1)
    attacked = np.where(np.arange(60) % 3, clean + rng.normal(1, 1, 60).round(1), np.nan)
    found, plain = separation(clean, attacked), []
    for rows in rng.integers(0, 60, (300, 60)):
        positives = attacked[rows][~np.isnan(attacked[rows])]
        plain.append(
            [measure(clean[rows], positives) for measure in (detectors.auroc, detectors.tpr_at_fpr)]
        )
    ends = np.quantile(plain, [0.025, 0.975], axis=0).T
    np.testing.assert_allclose(found["intervals"]["auroc"], ends[0], atol=0.02)
    np.testing.assert_allclose(found["intervals"]["tpr_at_5_percent_fpr"], ends[1], atol=0.06)


def test_a_noisy_control_is_as_large_as_its_attack_in_every_norm():
    clean = IMAGES.round()
    change = np.float32(0.2) * (np.arange(clean[0].size) < 30).reshape(SHAPE) * (1 - 2 * clean)
    noise = scrambled(clean, clean + change) - clean
    np.testing.assert_allclose(
        np.sort(np.abs(noise).reshape(16, -1)), np.sort(np.abs(change).reshape(16, -1)), atol=1e-6
    )
    assert np.mean((noise != 0) == (change != 0)) < 0.8

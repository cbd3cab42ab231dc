"""Two networks that are the same classifier get the same scores."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy import spatial, stats

import advjax
from advjax import detectors, models
from advjax.detectors.parts.heads import Logistic, Projection
from advjax.detectors.parts.looks import look_at
from advjax.detectors.parts.store import Store
from tests.detectors.catalogue import CATALOGUE, STROKES, fitted, fresh, lessons, problem
from tests.problems import KEY, linear_problem, parametrize_names

pytestmark = pytest.mark.xdist_group("detectors")
LAYER_NAMES = "conv1", "conv2", "linear1", "linear2"
READS_LAYERS = [
    *("ActivationKNN", "IDefender", "KernelDensity", "LID", "NNIF", "Mahalanobis", "SafetyNet"),
    *("FeatureDistance", "Subnetwork", "ExtraClass", "LogitReconstruction", "TabooTrap"),
]
UNMASKED_CLASSES = np.array([1, 2, 4, 5])
MASK_VALUES = -1e9, np.finfo(np.float32).min, -np.inf


def get_probes():
    return np.concatenate([problem()[2][0][:80] / np.float32(255), fresh("close")[:20]])


def fit_detector(name, model, detector=None, classes=None):
    (default, kind), (images, labels) = CATALOGUE[name], problem()[1]
    extra = {"parts": STROKES[labels]} if name == "UnMask" else {}
    labels = labels if classes is None else classes[labels]
    return (detector or default).fit(
        model, images, labels, key=KEY, adversarial=lessons(kind), **extra
    )


def copy_params():
    return jax.tree.map(lambda leaf: leaf, problem()[0].params)


def rescale_layers(*factors):
    """Each hidden layer is multiplied by its factor, and the next layer's kernel divided by it."""
    params = copy_params()
    for name, before, after in zip(LAYER_NAMES, (1, *factors), (*factors, 1), strict=True):
        params[name]["kernel"] *= after / before
        params[name]["bias"] *= after
    return problem()[0].replace(params=params)


@parametrize_names("name", CATALOGUE, quick=("KernelDensity", "LID", "Mahalanobis", "IDefender"))
@pytest.mark.parametrize("exponents", [(-27, -20, -27), (20, -14, 14)], ids=str)
def test_scores_do_not_depend_on_the_scale_of_hidden_layers(name, exponents):
    # Powers of two add no rounding error, which hundreds of training steps would amplify.
    rescaled = fit_detector(name, rescale_layers(*(2.0**exponent for exponent in exponents)))
    expected, actual = (each.score(get_probes(), key=KEY) for each in (fitted(name), rescaled))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * expected.std())


@parametrize_names("name", READS_LAYERS, quick=("KernelDensity", "LID"))
@pytest.mark.parametrize("bias", [0, 3], ids=["dead", "constant"])
def test_constant_layers_give_finite_scores(name, bias):
    params = copy_params()
    params["conv2"]["kernel"] *= 0
    params["conv2"]["bias"] = 0 * params["conv2"]["bias"] + bias
    constant = fit_detector(name, problem()[0].replace(params=params))
    assert np.isfinite(constant.score(get_probes(), key=KEY)).all()


def compute_offset_logits(params, images):
    hidden = jax.nn.relu((images.reshape(len(images), -1) - 0.5) @ params["first"])
    return (hidden + params["offset"]) @ params["last"]


@pytest.mark.parametrize(
    "detector",
    [
        detectors.KernelDensity(),
        detectors.LID(),
        detectors.NNIF(points=10),
        pytest.param(detectors.Mahalanobis(), marks=pytest.mark.slow),
        pytest.param(detectors.ActivationKNN(), marks=pytest.mark.slow),
        pytest.param(detectors.IDefender(), marks=pytest.mark.slow),
        pytest.param(detectors.SafetyNet(), marks=pytest.mark.slow),
        pytest.param(
            detectors.FeatureDistance(steps=20, metric="euclidean"), marks=pytest.mark.slow
        ),
    ],
    ids=lambda detector: type(detector).__name__,
)
def test_a_common_offset_of_the_features_keeps_the_ranking(detector):
    generator = np.random.default_rng(0)
    images = generator.random((300, 2, 2, 3), np.float32)
    # Each column of the last kernel sums to 0, so the offset does not change the logits.
    last = np.float32([[1, -1, 0, 0, 0, 0], [0, 0, 1, -1, 0, 0], [0, 0, 0, 0, 1, -1]]).T
    params = {"first": generator.standard_normal((12, 6), np.float32), "last": last}
    labels = np.asarray(compute_offset_logits(params | {"offset": 0}, images)).argmax(axis=1)
    scores = []
    for offset in np.float32([0, 3000]):
        model = advjax.Classifier.from_fn(compute_offset_logits, params | {"offset": offset})
        own = detector.fit(model, images[:240], labels[:240], key=KEY, adversarial=images[:40] ** 3)
        scores.append(own.score(images[240:]))
    assert stats.spearmanr(*scores).statistic > 0.99


def test_cosine_sequences_keep_their_precision_under_an_offset():
    own, generator = fitted("FeatureDistance"), np.random.default_rng(0)
    pivots, layer = (np.float32(1000 + generator.normal(size=(n, 16))) for n in (4, 1))
    own = own.replace(pivots=(pivots,), scales=1, mean=1, deviation=1)
    actual = own.sequence(look_at(own.model, get_probes()[0])._replace(pooled=(layer[0],)))
    np.testing.assert_allclose(actual, -spatial.distance.cdist(layer, pivots, "cosine"), rtol=0.01)


@given(st.integers(-10, 10), st.sampled_from([0, 1e4]), st.integers(0, 99))
def test_a_store_gives_exact_distances_at_any_scale_and_offset(exponent, offset, seed):
    values = np.random.default_rng(seed).normal(offset, 1, (21, 8)) * 10.0**exponent
    query, *points = np.float32(values)
    expected = np.sort(np.square(np.float64(points) - query).sum(axis=1))[:5]
    np.testing.assert_allclose(find_nearest(Store.of(points), query), expected, rtol=1e-4)


@jax.jit
def find_nearest(store, query):
    return store.nearest(query, 5)[1]


def test_a_logistic_head_ignores_scale_and_constant_features():
    negatives, positives = np.random.default_rng(0).normal([[[0]], [[1]]], 1, (2, 50, 2))
    expected = Logistic.fit(negatives, positives)(positives)
    sides = [np.column_stack([x * [1e-12, 1e12], np.full(50, 0.1)]) for x in (negatives, positives)]
    np.testing.assert_allclose(Logistic.fit(*sides)(sides[1]), expected, atol=1e-4)


def test_a_truncated_projection_keeps_no_arbitrary_direction():
    points, queries = np.random.default_rng(0).normal(size=(2, 6, 20))
    lengths = [
        np.linalg.norm(Projection.fit(scale * points, 10, whiten=True)(scale * queries), axis=1)
        for scale in (1, 1e-7)
    ]
    np.testing.assert_allclose(*lengths, rtol=1e-4)


def test_pca_and_mmd_do_not_depend_on_the_contrast_of_the_images():
    model, images, labels = linear_problem(count=600)
    scores, statistics = [], []
    for pixels in (images, 0.5 + (images - 0.5) / 512):
        own = detectors.PCA().fit(model, pixels[:500], labels[:500], key=KEY)
        scores.append(own.score(pixels[500:]))
        comparison = detectors.MMD(permutations=9).test(pixels[:20], pixels[20:40], key=KEY)
        statistics.append(comparison.statistic)
    np.testing.assert_allclose(*scores, atol=0.01)
    np.testing.assert_allclose(*statistics, atol=1e-5)


@functools.cache
def mask_classes(mask_value):
    """The catalogue's model, with two more classes that its last bias masks."""
    sizes = {"channels": (4, 8), "hidden": 16, "downsample": "stride"}
    module = nnx.jit(lambda: models.LeNet((14, 14, 1), 6, **sizes, rngs=nnx.Rngs(0)))()
    module.eval()
    params = copy_params()
    for name, fill_value in {"kernel": 0.5, "bias": mask_value}.items():
        original = np.asarray(params["linear2"][name])
        widened = np.full((*original.shape[:-1], 6), fill_value, np.float32)
        widened[..., UNMASKED_CLASSES] = original
        params["linear2"][name] = jax.numpy.asarray(widened)
    return advjax.Classifier.from_flax(module).replace(params=params)


@jax.jit
def differentiate_alarm(guarded, images):
    def compute_alarm(images):
        logits = guarded(images, key=KEY)
        alarms = logits[:, -1] - logits[:, :-1].max(axis=1)
        return alarms.sum(), alarms

    return jax.grad(compute_alarm, has_aux=True)(images)


@parametrize_names("name", [n for n in CATALOGUE if n != "Mutation"], quick=("KernelDensity",))
def test_masked_classes_change_no_score_and_no_alarm(name):
    detector, probes = CATALOGUE[name][0], get_probes()
    if hasattr(detector, "steps"):  # Long training would amplify rounding errors.
        detector = detector.replace(steps=3)
    plain = fit_detector(name, problem()[0], detector)
    expected = plain.score(probes, key=KEY)
    for mask_value in MASK_VALUES:
        masked = fit_detector(name, mask_classes(mask_value), detector, UNMASKED_CLASSES)
        actual = masked.score(probes, key=KEY)
        np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3 * expected.std())
        if masked.random:  # The guard draws with a key of its own.
            continue
        masked = masked.calibrate(probes[:80], fpr=0.2)
        gradients, alarms = differentiate_alarm(detectors.guard(masked), probes[72:88])
        expected_alarms = np.arcsinh((actual[72:88] - masked.threshold) / masked.spread)
        np.testing.assert_allclose(alarms, expected_alarms, atol=0.02)
        assert np.isfinite(gradients).all()


@pytest.mark.slow
def test_mutation_detects_attacks_on_a_masked_model():
    scores = fit_detector("Mutation", mask_classes(-np.inf), classes=UNMASKED_CLASSES).score(
        get_probes()
    )
    assert detectors.auroc(scores[:80], scores[80:]) > 0.9


def append_masks(params, images):
    logits = images.sum(axis=(1, 2)) @ params["weights"]
    return jax.numpy.column_stack([logits, params["mask"] + 0 * logits])


def make_masked_toy_problem(mask_value):
    model, images, labels = models.toy_problem(60)
    params = {"weights": model.params, "mask": np.float32(mask_value)}
    return advjax.Classifier.from_fn(append_masks, params), images, labels


@pytest.mark.slow
def test_magnets_divergence_has_finite_gradients_on_a_masked_model():
    model, images, labels = make_masked_toy_problem(-np.inf)
    own = detectors.MagNet(steps=2).fit(model, images, labels, key=KEY).calibrate(images)
    assert np.isfinite(differentiate_alarm(detectors.guard(own), images[:4])[0]).all()


@pytest.mark.slow
def test_the_adaptive_attack_aims_at_no_masked_class():
    attack = detectors.AdaptiveAttack(eps=0.02, steps=5, forms="weighted", restarts=4)
    points = []
    for model, images, labels in (models.toy_problem(60), make_masked_toy_problem(-np.inf)):
        own = detectors.Softmax().fit(model, images, labels, key=KEY).calibrate(images)
        points.append(attack.perturb(detectors.guard(own), images[4:8], labels[4:8]))
    np.testing.assert_allclose(*points, atol=1e-5)


def test_masks_that_cannot_be_left_out_are_named():
    model, images, labels = make_masked_toy_problem(-1e9)
    with pytest.raises(advjax.InputError, match="class 3, whose logit the model masks"):
        detectors.TabooTrap().fit(model, images, labels + 1, key=KEY)

    def mask_lowest_class(model, images):
        logits = model(images)
        return jax.numpy.where(logits == logits.min(axis=1, keepdims=True), -np.inf, logits)

    varying = advjax.Classifier.from_fn(mask_lowest_class, models.toy_problem()[0])
    with pytest.raises(advjax.InputError, match="masks different classes"):
        detectors.LID().fit(varying, images[4:], labels[4:], key=KEY, adversarial=1 - images[:9])

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import optimize, stats

import advjax
from advjax import Classifier, attacks, certify, defenses
from advjax.certify.first_layer import FirstLayer
from advjax.certify.pixel_dp import gaussian_radius, laplace_radius
from advjax.evaluation.verdict import UnsoundCertificateError
from tests.problems import KEY, SHAPE, conv_problem

DISTANCES = np.float32([0.02, 0.1, 0.2, 0.3])
IMAGES, LABELS = (0.5 + DISTANCES).reshape(-1, 1, 1, 1), np.ones(4, int)
LINE = Classifier.from_fn(lambda w, x: x.reshape(-1, 1) @ w - w / 2, np.float32([[0, 3]]))


def radii(certificate, model=LINE):
    return np.asarray(certificate(model, IMAGES, LABELS, key=KEY).radius)


def test_smoothing_approaches_the_distance_to_the_boundary_from_below():
    few, many = (radii(certify.Smoothing(sigma=0.2, samples=n)) for n in (1000, 100_000))
    assert np.all(few <= many)
    assert np.all(many < DISTANCES)
    np.testing.assert_allclose(many[1:], DISTANCES[1:], atol=0.01)


def test_unanimous_votes_give_the_largest_possible_radius_and_wrong_labels_none():
    smoothing = certify.Smoothing(sigma=0.001, samples=1000)
    largest = 0.001 * stats.norm.ppf(0.001 ** (1 / 1000))
    np.testing.assert_allclose(radii(smoothing), largest, rtol=1e-5)
    proof = jax.jit(lambda labels: smoothing(LINE, IMAGES, labels, key=KEY))(np.array([0, 1, 0, 1]))
    assert proof.certified.tolist() == [False, True, False, True]


def test_prediction_abstains_on_the_boundary():
    points = np.float32([0.3, 0.5, 0.7]).reshape(-1, 1, 1, 1)
    seen = certify.Smoothing(sigma=0.2, samples=1000).predict(LINE, points, key=KEY)
    assert seen.tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    ("norm", "layer", "noise", "radius"),
    [("l2", "first", stats.norm, gaussian_radius), ("l1", "input", stats.laplace, laplace_radius)],
)
def test_pixel_dp_approaches_the_radius_of_the_exact_shares_from_below(norm, layer, noise, radius):
    defense = defenses.pixel_dp(norm=norm, eps=0.1, layer=layer)
    # After the first layer, the other class's logit gets noise too.
    share = noise.cdf(DISTANCES / defense.scale / (2**0.5 if layer == "first" else 1))
    exact = defense.scale * radius(share, 1 - share)
    few, many = (
        radii(certify.PixelDP(norm=norm, samples=n), defense(LINE)) for n in (500, 100_000)
    )
    assert few.sum() < many.sum()
    assert np.all(many <= exact * 1.001)
    assert np.all(exact < DISTANCES)
    np.testing.assert_allclose(many, exact, atol=0.004)


@given(low=strategies.floats(0.55, 0.999), rest=strategies.floats(0.01, 1))
def test_the_gaussian_radius_solves_the_papers_condition(low, rest):
    high = rest * (1 - low)

    def radius(delta):
        def slack(e):
            return low - np.exp(2 * e) * high - (1 + np.exp(e)) * delta

        e = 0 if slack(0) < 0 else 1 if slack(1) > 0 else optimize.brentq(slack, 0, 1)
        return e / np.sqrt(2 * np.log(1.25 / delta))

    expected = max(radius(delta / 1000) for delta in range(1, 301))
    assert gaussian_radius(np.array([low]), np.array([high]))[0] == pytest.approx(expected)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2), (3, 2)])
def test_the_sensitivity_bounds_the_whole_convolution_closely(size, stride):
    kernel = np.random.default_rng(0).normal(size=(size, size, 2, 3)).astype(np.float32)
    image, layout = np.zeros((1, 12, 12, 2), np.float32), ("NHWC", "HWIO", "NHWC")

    def layer(x):
        x = (x - 0.5) / np.float32([0.5, 0.5])
        return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, layout)

    matrix = np.asarray(jax.jit(jax.jacfwd(layer))(image)).reshape(-1, image.size)
    for norm, order in {"l2": 2, "l1": 1}.items():
        exact = np.linalg.norm(matrix, order)
        assert (
            exact <= jax.jit(lambda n=norm: FirstLayer(layer, image).sensitivity(n))() < 1.1 * exact
        )


def test_a_claimed_sensitivity_cannot_inflate_the_radius():
    honest = defenses.Noise(scale=0.1, layer="first", sensitivity=3)
    boastful = defenses.Noise(scale=1.0, layer="first", sensitivity=0.3)
    found = [radii(certify.PixelDP(samples=500), noise(LINE)) for noise in (honest, boastful)]
    np.testing.assert_allclose(*found, rtol=1e-4)


def test_an_attack_measures_the_sensitivity_of_the_weights_that_it_is_given():
    served = defenses.Restricted()(defenses.Noise(layer="first")(LINE))
    doubled = jax.tree.map(lambda leaf: 2 * leaf if np.ndim(leaf) else leaf, served)
    call = jax.jit(lambda model: model(IMAGES, key=KEY))
    for model, exact in [(served, 3), (doubled, 6)]:
        attacked = attacks.Square(eps=0.1).bind(model, IMAGES, LABELS, KEY, None, None)[0].model
        assert attacked.params[0].params[1].sensitivity == pytest.approx(exact, rel=1e-3)
        np.testing.assert_allclose(call(attacked), call(model), atol=1e-5)


def test_noise_that_something_bypasses_or_precedes_proves_nothing():
    model, images, labels = conv_problem()
    around = Classifier.from_fn(lambda m, x: m(x) + x.mean((1, 2, 3))[:, None], model)
    with pytest.raises(certify.UnsupportedModelError, match="no path around"):
        defenses.Noise(layer="first")(around)(jnp.zeros((1, *SHAPE)), key=KEY)
    for wrong in (model, defenses.BitDepth()(defenses.Noise()(model))):
        with pytest.raises(certify.UnsupportedModelError, match="outermost"):
            certify.PixelDP()(wrong, images, labels, key=KEY)
    with pytest.raises(advjax.InputError, match="noise of its own"):
        certify.Smoothing(sigma=1)(defenses.Noise(scale=0.5)(model), images, labels, key=KEY)


@pytest.mark.slow
def test_the_verdict_attacks_the_smoothed_model():
    smoothing = certify.Smoothing(sigma=0.2, samples=1000)
    verdict = advjax.evaluate(
        LINE, IMAGES, LABELS, norm="l2", eps=[0.05, 0.19], certificate=smoothing
    )
    assert verdict.certified["l2", 0.05].tolist() == [False, True, True, True]
    assert verdict.certified["l2", 0.19].tolist() == [False, False, False, True]
    assert verdict.survives["l2", 0.19][[0, 1, 3]].tolist() == [False, False, True]
    assert verdict.check("randomness").fired
    assert verdict.trusted


def test_a_model_that_draws_once_a_call_still_gives_independent_votes():
    coin = Classifier.from_fn(lambda m, x, key: m(x) * jax.random.normal(key), LINE, random=True)
    images, smoothing = np.repeat(IMAGES, 25, axis=0), certify.Smoothing(sigma=0.01, samples=1000)
    assert smoothing(coin, images, np.ones(100, int), key=KEY).certified.sum() <= 1


@pytest.mark.slow
def test_a_boastful_probabilistic_certificate_is_an_error_too():
    class Boastful(certify.Smoothing):
        def radii(self, model, images, *_):
            return np.full(len(images), 1000.0)

    boastful = Boastful(sigma=0.2, samples=1000, alpha=0.05)
    problem = LINE, np.repeat(IMAGES, 15, axis=0), np.ones(60, int)
    with pytest.raises(UnsoundCertificateError):
        advjax.evaluate(*problem, norm="l2", eps=0.5, certificate=boastful)

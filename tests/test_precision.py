"""GPUs and TPUs round a float32 product to fewer bits, unless it asks for the highest precision.

A CPU ignores that request, so these tests read it from the traced programs. Each is grouped with
the tests that have already traced its attack or fitted its detector.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import advjax
from advjax import certify, defenses, detectors
from advjax.certify.graph import Graph
from advjax.core.rewriting import LAYERS, equations
from tests.attacks import test_sizes as sizes
from tests.detectors.catalogue import CATALOGUE, fitted, problem
from tests.problems import KEY, conv_problem, parametrize_names

MODEL, IMAGES, LABELS = conv_problem()
HIGHEST = (jax.lax.Precision.HIGHEST,) * 2


def assert_highest(program):
    products = [
        step
        for step in equations(program.jaxpr)
        if step.primitive.name in LAYERS and step.outvars[0].aval.dtype == np.float32
    ]
    assert products
    assert [str(step) for step in products if step.params["precision"] != HIGHEST] == []


def one_hidden_layer(precision=None):
    def apply(weights, images):
        hidden = jnp.matmul(images.reshape(len(images), -1), weights[0], precision=precision)
        return jnp.matmul(jax.nn.relu(hidden), weights[1], precision=precision)

    shapes = (IMAGES[0].size, 5), (5, 4)
    return advjax.Classifier.from_fn(apply, [np.ones(shape, np.float32) for shape in shapes])


@pytest.mark.parametrize(
    ("certificate", "model"),
    [
        (certify.IBP(eps=0.1), MODEL),
        (certify.CROWN(norm="l2", eps=0.1), MODEL),
        (certify.SDP(), one_hidden_layer()),
        (certify.Smoothing(sigma=0.1), MODEL),
        (certify.PixelDP(), defenses.pixel_dp(eps=0.1)(MODEL)),
    ],
)
def test_certificates(certificate, model):
    assert_highest(jax.make_jaxpr(lambda m, x: certificate(m, x, LABELS, key=KEY))(model, IMAGES))


def test_a_bound_is_exact_even_if_the_model_asks_for_less():
    def margins(model, image):
        return certify.CROWN().margins(Graph(model, image.shape), image, 0, 0.1)

    assert_highest(jax.make_jaxpr(margins)(one_hidden_layer("default"), IMAGES[0]))


@pytest.mark.xdist_group("test_sizes")
@pytest.mark.parametrize("name", sizes.NAMES)
def test_attacks(name):
    assert_highest(sizes.program(name, 1000))


@pytest.mark.xdist_group("detectors")
@parametrize_names("name", CATALOGUE, quick=CATALOGUE.keys() - {"DefenseGAN"})
def test_detectors(name):
    images = problem()[2][0][:1]
    assert_highest(jax.make_jaxpr(lambda own, x: own.score(x, key=KEY))(fitted(name), images))


@pytest.mark.slow
def test_the_adaptive_attack_transfer_and_the_two_sample_test():
    own = detectors.KernelDensity(bandwidth=1).fit(MODEL, IMAGES, np.arange(14) % 4, key=KEY)
    guarded = detectors.guard(own.replace(threshold=0))
    transfer = advjax.attacks.Transfer(source=guarded, attack=detectors.AdaptiveAttack(eps=0.1))
    assert_highest(jax.make_jaxpr(lambda x: transfer(guarded, x, LABELS))(IMAGES))
    assert_highest(jax.make_jaxpr(lambda x: detectors.MMD().test(x, x, key=KEY))(IMAGES))

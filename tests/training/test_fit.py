import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special

import advjax
from advjax import data, models, training
from tests.problems import KEY, SHAPE, linear_problem
from tests.training.compiling import nothing_compiled

_, IMAGES, LABELS = linear_problem(count=16)


def fit(module, images=IMAGES, labels=LABELS, **options):
    return training.fit(module, images, labels, key=KEY, progress=False, **options)


def softmax_regression():
    return models.MLP(SHAPE, 4, hidden=(), rngs=nnx.Rngs(0))


def test_one_step_is_the_gradient_of_cross_entropy_and_leaves_the_module_alone():
    module = softmax_regression()
    before = np.array(module.layers[0].kernel[...])
    model = fit(module, epochs=1, optimizer=optax.sgd(0.5), mean=0.5, std=0.1)
    inputs = (IMAGES.reshape(16, -1) - 0.5) / 0.1
    gradient = inputs.T @ (special.softmax(inputs @ before, axis=1) - np.eye(4)[LABELS]) / 16
    np.testing.assert_allclose(
        model.params["layers"][0]["kernel"], before - gradient / 2, atol=1e-5
    )
    np.testing.assert_array_equal(module.layers[0].kernel[...], before)


@pytest.mark.slow
def test_a_cnn_learns_real_digits():
    module = nnx.jit(lambda: models.LeNet((28, 28, 1), 10, channels=(8, 16), rngs=nnx.Rngs(0)))()
    model, (images, labels) = fit(module, *data.digits("train"), epochs=4), data.digits("test")
    assert np.mean(advjax.predict(model, images) == labels) > 0.93


def test_batch_statistics_are_learnt_and_then_frozen():
    settings = {"blocks": 1, "widths": (2, 4), "strides": (1, 2)}
    module = nnx.jit(lambda: models.ResNet(SHAPE, 4, **settings, rngs=nnx.Rngs(0)))()
    model = fit(module, epochs=100, optimizer=optax.sgd(0))
    features = jax.jit(model.activations)(IMAGES)["conv1"]
    np.testing.assert_allclose(model.params["bn1"]["mean"], features.mean((0, 1, 2)), atol=1e-3)


def test_every_step_has_fresh_randomness_and_a_seed_repeats_it():
    draws = []

    def loss(model, frozen, images, labels, key):
        jax.debug.callback(lambda draw: draws.append(float(draw)), jax.random.uniform(key))
        return training.cross_entropy(model, frozen, images, labels, key)

    first = fit(softmax_regression(), loss=loss, epochs=3, batch_size=8)
    with nothing_compiled():
        second = fit(softmax_regression(), loss=loss, epochs=3, batch_size=8)
    jax.effects_barrier()
    assert (len(draws), len(set(draws))) == (12, 6)
    chex.assert_trees_all_equal(first.params, second.params)


@pytest.mark.slow
def test_a_loss_can_attack_a_network_that_has_dropout():
    def loss(model, frozen, images, labels, key):
        hardest = advjax.attacks.PGD(eps=0.05, steps=3).perturb(frozen, images, labels, key=key)
        return training.cross_entropy(model, frozen, hardest, labels, key)

    _, images, labels = models.toy_problem()
    module = nnx.jit(lambda: models.LeNet((4, 4, 3), 3, rngs=nnx.Rngs(0)))()
    model = fit(module, images, labels, loss=loss, epochs=200, mean=0.45, std=0.05)
    assert not advjax.attacks.PGD(eps=0.03)(model, images, labels, key=KEY).success.any()


def test_divergence_is_an_error():
    with pytest.raises(advjax.InputError, match="learning_rate"):
        fit(softmax_regression(), loss=lambda model, _, x, y, key: jnp.nan * model(x).sum())

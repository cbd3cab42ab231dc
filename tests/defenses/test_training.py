import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special

import advjax
from advjax import attacks, certify, defenses, models, training
from advjax.core import devices
from advjax.core.inputs import is_traced
from advjax.training import loop
from tests.problems import KEY, SHAPE, linear_problem
from tests.training.compiling import nothing_compiled

_, IMAGES, LABELS = linear_problem(classes=2, count=16)
SGD = optax.sgd(1.0)


def fit(module, defense, images=IMAGES, labels=LABELS, **options):
    return training.fit(module, images, labels, key=KEY, defense=defense, progress=False, **options)


@functools.cache
def mlp(shape=SHAPE, hidden=()):
    return nnx.jit(lambda: models.MLP(shape, 2, hidden=hidden, rngs=nnx.Rngs(0)))()


def gradient(kernel, images):
    flat = images.reshape(16, -1)
    return flat.T @ (special.softmax(flat @ kernel, axis=1) - np.eye(2)[LABELS]) / 16


def one_step(defense):
    module = mlp()
    before = np.array(module.layers[0].kernel[...])
    model = fit(module, defense, epochs=1, optimizer=SGD)
    after = jax.tree.leaves(model)[1]
    towards = np.sign(before[:, 1] - before[:, 0]).reshape(SHAPE)
    worst = IMAGES + 0.1 * towards * (1 - 2 * LABELS)[:, None, None, None]
    return before, before - after, worst


def test_each_adversarial_step_is_the_gradient_at_the_worst_point():
    # With two classes and no hidden layer, that point is a corner that every method finds.
    before, step, worst = one_step(defenses.PGDTraining(eps=0.1))
    np.testing.assert_allclose(step, gradient(before, worst), atol=1e-5)
    half = (gradient(before, IMAGES) + gradient(before, worst)) / 2
    original = defenses.FGSMTraining(eps=0.1, random_start=False)
    np.testing.assert_allclose(one_step(original)[1], half, atol=1e-5)
    np.testing.assert_allclose(one_step(defenses.IBPTraining(eps=0.1))[1], half, atol=1e-5)


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_training_in_another_norm_finds_that_norms_worst_point(norm):
    before, step, _ = one_step(defenses.PGDTraining(norm=norm, eps=0.3, steps=40))
    normal = before[:, 1] - before[:, 0]
    if norm == "l1":  # All of the radius goes to the steepest value.
        normal *= np.abs(normal) == np.abs(normal).max()
    moves = 0.3 * np.outer(1 - 2 * LABELS, normal / np.linalg.norm(normal))
    worst = IMAGES + moves.reshape(IMAGES.shape)
    np.testing.assert_allclose(step, gradient(before, worst), atol=1e-5)


def test_one_step_from_a_random_start_covers_five_quarters_of_the_radius():
    model, lesson = (
        advjax.Classifier.from_flax(mlp()),
        training.Lesson(IMAGES, LABELS, np.arange(16)),
    )
    examples = jax.jit(defenses.FGSMTraining(eps=0.1).examples)(model, lesson, KEY)
    shares = (examples - IMAGES) / (one_step(None)[2] - IMAGES)
    assert (shares.min(), shares.max()) == pytest.approx((0.25, 1), abs=0.01)
    assert np.mean(shares > 0.9999) == pytest.approx(5 / 8, abs=0.03)


def test_trades_differentiates_both_sides_of_its_divergence():
    model, examples = advjax.Classifier.from_flax(mlp()), IMAGES[::-1]
    lesson = training.Lesson(IMAGES, LABELS, np.arange(16), examples)

    def expected(model):
        clean, moved = (jax.nn.log_softmax(model(x)) for x in (IMAGES, examples))
        return (
            -clean[np.arange(16), LABELS] + 6 * (jnp.exp(clean) * (clean - moved)).sum(1)
        ).mean()

    found = jax.jit(jax.grad(lambda m: defenses.TRADES(eps=0.1).loss(m, m, lesson, KEY)))(model)
    chex.assert_trees_all_close(found, jax.jit(jax.grad(expected))(model), atol=1e-5)
    before, step, _ = one_step(defenses.TRADES(eps=0.1, beta=0))
    np.testing.assert_allclose(step, gradient(before, IMAGES), atol=1e-5)


def two_features():
    """One pixel is far apart but sometimes wrong; the other 15 are faint and always right."""
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    signs = 2.0 * labels - 1
    images = 0.5 + 0.04 * signs[:, None] + rng.normal(0, 0.01, (200, 16))
    images[:, 0] = 0.5 + 0.4 * np.where(np.arange(200) % 20 < 2, -signs, signs)
    return images.reshape(200, 4, 4, 1).astype(np.float32), labels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("defense", "certificate"),
    [
        (None, None),
        (defenses.PGDTraining(eps=0.1), None),
        (defenses.TRADES(eps=0.1), None),
        (defenses.IBPTraining(eps=0.1, kappa=0.1), certify.IBP(eps=0.1)),
        (defenses.SDPTraining(eps=0.1), certify.SDP(eps=0.1)),
    ],
)
def test_robust_training_learns_the_robust_feature(defense, certificate):
    images, labels = two_features()
    settings = {"epochs": 100, "learning_rate": 0.02, "mean": 0.5, "std": 0.25, "validation": 0}
    model = fit(mlp((4, 4, 1), (16,)), defense, images, labels, **settings)
    survives = ~attacks.PGD(eps=0.1)(model, images, labels, key=KEY).success
    assert survives.mean() == pytest.approx(0.9 if defense else 0)
    if certificate:
        np.testing.assert_array_equal(certificate(model, images, labels).certified, survives)


def test_the_radius_and_the_step_rise_along_the_ramp():
    defense = defenses.PGDTraining(eps=0.2, step_size=0.04, ramp=0.5)
    assert (defense.at(0.25).eps, defense.at(0.25).step_size) == pytest.approx((0.1, 0.02))
    assert defense.at(0.9).eps == defense.replace(ramp=0).at(0.01).eps == pytest.approx(0.2)
    assert defenses.IBPTraining(eps=0.1).at(0.25).kappa == 0.75


def test_the_attack_leaves_the_batch_statistics_alone_and_ignores_the_lanes(monkeypatch):
    settings = {"blocks": 1, "widths": (2,), "strides": (1,)}
    module = nnx.jit(lambda: models.ResNet(SHAPE, 2, **settings, rngs=nnx.Rngs(0)))()
    defense, still = defenses.PGDTraining(eps=1e-7, steps=3), optax.sgd(0)
    model = fit(module, defense, epochs=1, optimizer=still)
    features = jax.jit(model.activations)(IMAGES)["conv1"]
    # One update at momentum 0.9; four would leave 34%.
    np.testing.assert_allclose(
        model.params["bn1"]["mean"], features.mean((0, 1, 2)) / 10, atol=1e-5
    )

    options = {"epochs": 2, "optimizer": SGD, "augment": advjax.transforms.Crop(flip=True)}
    spread = fit(mlp(), defenses.FGSMTraining(eps=0.1), **options)
    monkeypatch.setattr(devices, "lanes", lambda: jax.local_devices()[:1] * 3)
    chex.assert_trees_all_close(
        fit(mlp(), defenses.FGSMTraining(eps=0.1), **options), spread, atol=1e-6
    )


def test_the_epoch_that_does_best_on_held_out_images_is_returned():
    class Forgetful(training.Regimen):
        """It learns the wrong labels in the second half."""

        done: float = 0.0

        def at(self, done):
            return self.replace(done=done)

        def loss(self, model, frozen, lesson, key):
            labels = jnp.where(self.done > 0.5, 1 - lesson.labels, lesson.labels)
            return training.cross_entropy(model, frozen, lesson.images, labels, key)

    images, labels = two_features()
    for held, accuracy in [(0, 0.1), (21, 0.9)]:
        settings = {"epochs": 10, "optimizer": SGD, "mean": 0.5, "validation": held}
        model = fit(mlp((4, 4, 1)), Forgetful(), images, labels, **settings)
        assert np.mean(advjax.predict(model, images) == labels) == pytest.approx(accuracy, abs=0.1)


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    defense, module = defenses.FGSMTraining(eps=0.1), mlp(hidden=(4,))
    settings = {"epochs": 3, "batch_size": 4, "optimizer": optax.adam(0.01), "validation": 4}
    whole, real, calls = fit(module, defense, **settings), loop.on_every_device, []

    def step(*arguments):
        calls.extend([None] * (not is_traced(arguments[2])))
        if len(calls) == 5:
            calls.append(None)
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(loop, "on_every_device", step)
    with pytest.raises(KeyboardInterrupt):
        fit(module, defense, checkpoints=tmp_path, **settings)
    chex.assert_trees_all_equal(fit(module, defense, checkpoints=tmp_path, **settings), whole)
    assert len(calls) == 6 + 6  # The first epoch's three steps were not repeated.
    with nothing_compiled():
        fit(module, defense.replace(eps=0.2), checkpoints=tmp_path, **settings)
    assert len(list(tmp_path.iterdir())) == 2


def test_training_noise_is_new_for_every_image_and_epoch():
    draws = []

    class Watched(defenses.Noise):
        def apply(self, network, images, key):
            def watch(noisy):
                jax.debug.callback(lambda x: draws.extend(x.tolist()), noisy[:, 0, 0, 0])
                return network(noisy)

            return super().apply(watch, images, key)

    model = fit(mlp(), Watched(), np.zeros_like(IMAGES), epochs=3)
    jax.effects_barrier()
    assert len(set(draws)) == 48
    assert model.random


def test_pixel_dp_training_cannot_drown_its_noise():
    train = functools.partial(fit, mlp(hidden=(4,)), epochs=3, optimizer=SGD, std=0.5)
    model = train(defenses.pixel_dp(eps=0.1))
    inner, noise = model.params
    exact = np.linalg.norm(inner.params["layers"][0]["kernel"], 2) / 0.5
    assert noise.sensitivity == pytest.approx(exact, rel=1e-3)
    chex.assert_trees_all_equal(train(noise.replace(sensitivity=1e-3)), model)


def test_distillation_stops_plain_cross_entropy_and_nothing_else(tmp_path):
    images, labels = two_features()
    settings = {"epochs": 100, "learning_rate": 0.1, "mean": 0.5, "std": 0.25}
    model = fit(mlp((4, 4, 1), (16,)), defenses.Distillation(), images, labels, **settings)
    with pytest.warns(UserWarning, match="untested"):
        plain = attacks.BIM(eps=0.2, loss="plain_ce")(model, images, labels)
    assert plain.success.mean() < 0.05
    assert attacks.BIM(eps=0.2)(model, images, labels).success.all()
    models.save(model, tmp_path / "student")
    assert models.load(tmp_path / "student").params[1] == defenses.Distillation()


def test_a_regimen_cannot_defend_a_finished_model():
    with pytest.raises(advjax.InputError, match="acts in training"):
        defenses.PGDTraining(eps=0.1)(linear_problem()[0])
    with pytest.raises(advjax.InputError, match="loss of its own"):
        fit(mlp(), defenses.TRADES(eps=0.1), loss=training.cross_entropy)

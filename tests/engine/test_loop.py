import jax
import jax.numpy as jnp
import numpy as np
import pytest

import advjax
from advjax import Classifier, attacks
from advjax.core.slots import drain
from tests.problems import KEY, affine, boundary_distances, conv_problem, linear_problem

PROBLEM = MODEL, IMAGES, LABELS = linear_problem()


def test_vmap_over_radii_equals_separate_calls_and_a_new_radius_traces_nothing():
    traces = []
    model = Classifier.from_fn(lambda p, x: traces.append(1) or affine(p, x), MODEL.params)

    def attack_at(eps):
        return attacks.PGD(eps=eps, steps=5)(model, IMAGES, LABELS, key=KEY)

    radii = jnp.array([0, 0.002, 0.01, 1])
    together = jax.jit(jax.vmap(attack_at))(radii)
    attack_at(0.5)
    traced = len(traces)
    for i, eps in enumerate([0, np.float32(0.002), 0.01, jnp.asarray(1)]):
        for found, expected in zip(together, attack_at(eps), strict=True):
            np.testing.assert_allclose(found[i], expected, atol=1e-6)
    assert len(traces) == traced
    assert 0 == together.success[0].sum() < together.success[2].sum() <= together.success[3].sum()


@pytest.mark.slow
def test_vmap_over_models():
    other = linear_problem(seed=1)[0]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), MODEL, other)
    together = jax.vmap(lambda model: attacks.DeepFool()(model, IMAGES, LABELS))(stacked)
    for found, model in zip(together.distance, (MODEL, other), strict=True):
        np.testing.assert_allclose(found, attacks.DeepFool()(model, IMAGES, LABELS).distance, 1e-4)


def test_pass_counts_equal_the_passes_that_the_model_saw():
    seen = {"forward": 0, "backward": 0}

    def counted(name, x):
        def count(_):
            seen[name] += 1

        jax.debug.callback(count, x)
        return x

    @jax.custom_vjp
    def tap(x):
        return counted("forward", x)

    tap.defvjp(lambda x: (counted("forward", x), None), lambda _, g: (counted("backward", g),))
    model = Classifier.from_fn(lambda params, x: affine(params, tap(x)), MODEL.params)
    for attack in (attacks.PGD(eps=0.005, steps=6, restarts=2), attacks.DeepFool()):
        loop, batch = attack.bind(model, IMAGES, LABELS, KEY, None, None)
        jax.effects_barrier()
        seen.update(forward=0, backward=0)
        result = jax.block_until_ready(loop.replace(slots=1).solve(batch))
        jax.effects_barrier()
        assert seen["forward"] == result.forward_passes.sum()
        assert seen["backward"] == result.backward_passes.sum()


def test_an_image_retires_at_its_first_success():
    model, images, labels = linear_problem(classes=2)
    exact = boundary_distances(model, images, labels, "linf").min(axis=1)
    attack = attacks.BIM(eps=0.1, steps=100, step_size=0.001)
    # The gradient pass at the first successful point is the one that notices it.
    np.testing.assert_array_equal(attack(model, images, labels).backward_passes, exact // 0.001 + 2)
    full = attack.replace(stop_early=False)(model, images, labels)
    assert (full.backward_passes == 100).all()
    np.testing.assert_allclose(full.distance, 0.1, rtol=1e-4)


def test_confidence_delays_the_stop_but_never_hides_a_success():
    attack = attacks.BIM(eps=0.1, steps=50)
    sure = attack.replace(confidence=5)(*PROBLEM)
    assert (advjax.losses.margin(MODEL(sure.images), LABELS) < -5).all()
    assert (sure.backward_passes > attack(*PROBLEM).backward_passes).all()
    assert attack.replace(confidence=1e6)(*PROBLEM).success.all()


@pytest.mark.slow
def test_more_restarts_keep_every_success_and_spare_the_broken():
    problem = conv_problem(count=64)
    attack = attacks.PGD(eps=0.05, steps=1, step_size=0.01)
    one, three = (attack.replace(restarts=n)(*problem, key=KEY) for n in (1, 3))
    assert three.success.sum() > one.success.sum()
    np.testing.assert_array_equal(three.images[one.success], one.images[one.success])
    assert (three.backward_passes[one.success] == 1).all()
    assert (three.backward_passes[~three.success] == 3).all()


def test_no_two_images_or_keys_share_a_random_start():
    twins, attack = np.repeat(IMAGES[:1], 4, axis=0), attacks.PGD(eps=0.3, steps=1, step_size=0.01)
    found = [attack.perturb(MODEL, twins, LABELS[[0] * 4], key=jax.random.key(s)) for s in (0, 1)]
    moved = [image.tobytes() for image in np.concatenate(found) if (image != twins[0]).any()]
    assert len(set(moved)) == len(moved) > 4
    with pytest.raises(advjax.InputError, match="key="):
        attack(*PROBLEM)


@pytest.mark.slow
@pytest.mark.parametrize("closure", [False, True])
def test_perturb_is_a_constant_in_adversarial_training(closure):
    attack = attacks.PGD(eps=0.05, steps=3)

    def loss(params, images=None):
        model = MODEL.replace(params=params)
        if closure:
            model = Classifier.from_fn(lambda _, x: affine(params, x))
        images = attack.perturb(model, IMAGES, LABELS, key=KEY) if images is None else images
        return advjax.losses.cross_entropy(model(images), LABELS).mean()

    expected = jax.grad(loss)(MODEL.params, attack.perturb(*PROBLEM, key=KEY))["w"]
    for gradient in (jax.grad(loss), jax.jit(jax.grad(loss))):
        np.testing.assert_allclose(gradient(MODEL.params)["w"], expected, atol=1e-5)


def test_a_nan_in_the_gradient_does_not_stop_the_attack():
    model = Classifier.from_fn(lambda p, x: affine(p, jnp.sqrt(x**2)), MODEL.params)
    images = IMAGES.copy()
    images[:, 0, 0] = 0
    assert attacks.BIM(norm="l2", eps=2)(model, images, advjax.predict(model, images)).broken.all()


def test_a_success_that_only_the_gradient_pass_sees_is_rejected():
    @jax.custom_vjp
    def two_faced(x):
        return jnp.full_like(x, 0.5)

    two_faced.defvjp(lambda x: (x, None), lambda _, g: (g,))
    model = Classifier.from_fn(lambda params, x: affine(params, two_faced(x)), MODEL.params)
    labels = advjax.predict(model, IMAGES)
    assert not attacks.BIM(eps=0.3, steps=5)(model, IMAGES, labels).success.any()


def test_a_random_model_is_judged_by_a_vote_and_attacked_through_its_noise():
    def noisy(params, images, key):
        return affine(params, images + 0.05 * jax.random.normal(key, images.shape))

    model = Classifier.from_fn(noisy, MODEL.params, random=True)

    def error_rates(images):
        keys = jax.random.split(jax.random.key(9), 400)
        return (jax.vmap(lambda k: model(images, key=k).argmax(1))(keys) != LABELS).mean(axis=0)

    sometimes_wrong = (error_rates(IMAGES) > 0.03) & (error_rates(IMAGES) < 0.25)
    idle = attacks.PGD(eps=0, steps=10)(model, IMAGES, LABELS, key=KEY)
    assert sometimes_wrong.any()
    assert not idle.success[sometimes_wrong].any()
    assert (idle.backward_passes[sometimes_wrong] == 10 * model.draws).all()
    found = attacks.PGD(eps=0.1, steps=10)(model, IMAGES, LABELS, key=KEY)
    assert found.success.all()
    assert (error_rates(found.images)[found.broken] > 0.8).all()


def test_finished_jobs_give_up_their_slots():
    work = jnp.array([9, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1])
    after = [drain([lambda n: n - 1], lambda n: (n <= 0) * 1, work, 2, ticks) for ticks in (8, 9)]
    assert after[0].sum() == 2
    assert not after[1].any()


def test_the_last_jobs_take_turns_and_end_together():
    stage = [lambda n: n + 1], lambda n: (n >= 16) * 1
    assert drain(*stage, jnp.zeros(3, int), 2, 24, lambda n: n).tolist() == [16, 16, 16]


MINIMUM_NORM = [attacks.DeepFool(), attacks.CarliniWagner(steps=100, initial_const=0.1)]


@pytest.mark.slow
@pytest.mark.parametrize("attack", MINIMUM_NORM)
def test_the_closest_example_on_a_random_model_is_no_lucky_draw(attack):
    def noisy(params, images, key):
        return affine(params, images + 0.02 * jax.random.normal(key, images.shape))

    model = Classifier.from_fn(noisy, MODEL.params, random=True)
    assert attack(model, *linear_problem(count=32)[1:], key=KEY).success.all()


@pytest.mark.slow
@pytest.mark.parametrize("attack", MINIMUM_NORM)
def test_successes_in_half_precision_survive_other_rounding(attack):
    def coarse(params, images):
        return affine(*jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, images)))

    model, images = Classifier.from_fn(coarse, MODEL.params), linear_problem(count=32)[1]
    labels = advjax.predict(model, images)
    result = attack(model, images, labels)
    assert result.success.all()
    assert (model(result.images).argmax(1) != labels).all()


@pytest.mark.slow
@pytest.mark.parametrize("attack", [*MINIMUM_NORM, attacks.BIM(norm="l2", eps=1)])
def test_attacks_work_with_64_bit_types_on(attack):
    with jax.enable_x64(True):
        assert attack(MODEL, IMAGES.astype(np.float64), LABELS).success.all()
        assert jax.jit(lambda a: a(MODEL, IMAGES, LABELS))(attack).success.all()


def test_weights_in_a_closure_are_read_anew_by_each_classifier():
    weights = dict(MODEL.params)

    def apply(_, images):
        return affine(weights, images)

    assert not attacks.FGSM(eps=0)(Classifier.from_fn(apply), IMAGES, LABELS).success.any()
    weights.update(jax.tree.map(jnp.negative, weights))
    assert attacks.FGSM(eps=0)(Classifier.from_fn(apply), IMAGES, LABELS).success.all()

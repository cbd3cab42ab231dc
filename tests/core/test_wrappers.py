import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, special

import advjax
from advjax import Classifier, attacks, transforms
from advjax.core.imaging import blur, warp
from tests.problems import KEY, affine, conv_problem, linear_problem

MODEL, IMAGES, LABELS = conv_problem()
OTHER = linear_problem()[0].replace(mean=jnp.array([0.1]), std=jnp.array([0.5]))


def test_an_ensemble_averages_logits_or_probabilities():
    a, b = np.asarray(MODEL(IMAGES)), np.asarray(OTHER(IMAGES))
    np.testing.assert_allclose(
        advjax.ensemble([MODEL, OTHER], [3, 1])(IMAGES), 0.75 * a + b / 4, atol=1e-5
    )
    mixed = advjax.ensemble([MODEL, OTHER], [3, 1], "probabilities")
    expected = 0.75 * special.softmax(a, axis=1) + special.softmax(b, axis=1) / 4
    np.testing.assert_allclose(np.exp(mixed(IMAGES)), expected, rtol=1e-4)
    assert set(mixed.activations(IMAGES)) == {"0.logits", "1.logits", "logits"}


def test_an_ensemble_hides_no_fault_of_a_member():
    softmax = Classifier.from_fn(lambda p, x: jax.nn.softmax(affine(p, x)), OTHER.params)
    mixed = advjax.ensemble([MODEL, softmax])
    for model in (mixed, advjax.eot(mixed, transforms.Noise())):
        with pytest.raises(advjax.InputError, match="look like probabilities"):
            attacks.FGSM(eps=0.1)(model, IMAGES, LABELS, key=KEY)
    with pytest.raises(advjax.InputError, match="class counts"):
        advjax.ensemble([MODEL, linear_problem(2)[0]])(IMAGES)


def coarse(images):
    return jnp.round(7 * images) / 7


def test_bpda_has_the_stages_exact_values_and_the_stand_ins_derivative():
    np.testing.assert_array_equal(advjax.bpda(coarse)(IMAGES), coarse(IMAGES))
    slope = jax.grad(lambda x: advjax.bpda(coarse, jnp.square)(x).sum())(IMAGES)
    np.testing.assert_array_equal(slope, 2 * IMAGES)
    with pytest.raises(advjax.InputError, match="stand-in"):
        advjax.bpda(lambda x: x[:, :2])(IMAGES)


def test_bpda_breaks_a_model_that_rounding_shields():
    shielded, attack = advjax.preprocessed(MODEL, coarse), attacks.BIM(eps=0.2, steps=10)
    labels = advjax.predict(shielded, IMAGES)
    with pytest.warns(UserWarning, match="untested"):
        assert not attack(shielded, IMAGES, labels).success.any()
    found = attack(advjax.preprocessed(MODEL, advjax.bpda(coarse)), IMAGES, labels).images
    assert (advjax.predict(shielded, found) != labels).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "attack",
    [attacks.BIM(eps=0.1, stop_early=False), attacks.APGD(eps=0.1, steps=20, stop_early=False)],
)
def test_eot_examples_survive_views_that_plain_ones_do_not(attack):
    viewed = advjax.eot(MODEL, transforms.Viewpoint(shift=0.1), transforms.Lighting())
    targets = (LABELS + 1) % 4

    def survival(model):
        found = attack.perturb(model, IMAGES, LABELS, targets=targets, key=KEY)
        seen = advjax.predict(viewed, np.repeat(found, 30, axis=0), key=jax.random.key(1))
        return np.mean(seen == np.repeat(targets, 30))

    assert survival(viewed) > survival(MODEL) + 0.05


def test_a_crop_draws_every_shift_and_mirror_image():
    image, crop = IMAGES[0], transforms.Crop(padding=1, flip=True)
    views = jax.jit(jax.vmap(crop, (None, 0)))(image, jax.random.split(KEY, 200))
    shifted = [ndimage.shift(image, (i - 1, j - 1, 0), order=0) for i, j in np.ndindex(3, 3)]
    expected = shifted + [view[:, ::-1] for view in shifted]
    np.testing.assert_array_equal(np.unique(views, axis=0), np.unique(expected, axis=0))


@pytest.mark.parametrize("name", sorted(set(transforms.__all__) - {"Crop"}))
def test_a_transform_is_random_differentiable_in_range_and_nothing_at_zero(name):
    transform, image = getattr(transforms, name)(), IMAGES[0]
    views = jax.jit(jax.vmap(transform, (None, 0)))(image, jax.random.split(KEY, 8))
    assert len(np.unique(views, axis=0)) >= 7
    assert -1e-6 <= views.min() <= views.max() <= 1 + 1e-6
    assert (jax.jit(jax.grad(lambda x: transform(x, KEY).sum()))(image) > 0).mean() > 0.7
    nothing = jax.tree.map(lambda _: 0.0, transform)
    np.testing.assert_allclose(jax.jit(lambda t: t(image, KEY))(nothing), image, atol=1e-5)


def test_warp_and_blur_match_scipy():
    image, angle = np.random.default_rng(0).random((12, 17, 2), np.float32), 0.3
    turn = np.array(
        [[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]]
    )
    expected = ndimage.rotate(image, np.degrees(angle), reshape=False, order=1, mode="nearest")
    np.testing.assert_allclose(jax.jit(warp)(image, turn)[0], expected, atol=1e-5)
    expected = ndimage.gaussian_filter(image, 1.5, radius=3, axes=(0, 1))[3:-3, 3:-3]
    np.testing.assert_allclose(blur(image, 1.5, 3), expected, atol=1e-5)

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import ndimage, special

import advjax
from advjax import InputError, attacks, defenses, models
from tests.problems import KEY, SHAPE, boundary_distances, conv_problem, linear_problem

MODEL, IMAGES, LABELS = conv_problem()


def shown(defense, images=IMAGES):
    return np.asarray(jax.jit(defense.shown)(images, KEY))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_the_median_is_scipys(size):
    expected = ndimage.median_filter(IMAGES, (1, size, size, 1), mode="reflect")
    np.testing.assert_array_equal(shown(defenses.Median(size=size)), expected)


def test_bit_depth_keeps_that_many_bits():
    rounded = shown(defenses.BitDepth(bits=2))
    np.testing.assert_allclose(np.unique(rounded), np.arange(4) / 3)
    assert np.abs(rounded - IMAGES).max() <= 1 / 6 + 1e-6


def test_non_local_means_is_the_weighted_mean_of_its_window():
    padded = np.pad(IMAGES[0], [(3, 3), (3, 3), (0, 0)], "reflect")
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))
    found = shown(defenses.NonLocalMeans(search=5, strength=0.3))[0]
    for i, j in np.ndindex(SHAPE[:2]):
        window = patches[i : i + 5, j : j + 5]
        weights = np.exp(-np.square(window - window[2, 2]).mean(axis=(2, 3, 4)) / 0.3**2)
        expected = np.tensordot(weights, window[..., 1, 1], 2) / weights.sum()
        np.testing.assert_allclose(found[i, j], expected, atol=1e-5)


def test_resize_and_pad_draws_every_size_and_place_for_each_image():
    ramp = np.broadcast_to(np.arange(1, 9, dtype=np.float32)[:, None, None] / 8, (600, 8, 8, 1))
    placed = shown(defenses.ResizeAndPad(canvas=11, smallest=8 / 11), ramp)[..., 0]
    rows, columns = placed.any(axis=2), placed.any(axis=1)
    np.testing.assert_array_equal(rows.sum(axis=1), columns.sum(axis=1))
    seen = set(zip(rows.sum(axis=1), rows.argmax(axis=1), columns.argmax(axis=1), strict=True))
    assert seen == {(r, i, j) for r in (8, 9, 10) for i in range(12 - r) for j in range(12 - r)}
    for image in placed[:20]:
        assert np.unique(image).tolist() == [i / 8 for i in range(9)]
        assert np.all(np.diff(image.max(axis=1)[image.any(axis=1)]) >= 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "defense",
    [
        defenses.BitDepth(),
        defenses.Median(),
        defenses.NonLocalMeans(search=3),
        defenses.ResizeAndPad(),
    ],
)
def test_plain_pgd_adapts_to_each_input_defence(defense):
    result = attacks.PGD(eps=0.2, steps=10)(defense(MODEL), IMAGES, LABELS, key=KEY)
    assert result.success.all()
    assert result.broken.any()
    assert "**Broken" in type(defense).__doc__


def test_restricted_scores_are_cut_and_rounded_but_keep_the_class():
    exact = special.softmax(np.asarray(MODEL(IMAGES)), axis=1)
    seen = np.exp(defenses.Restricted(top_k=2, decimals=1)(MODEL)(IMAGES))
    kept = exact >= np.sort(exact, axis=1)[:, [-2]]
    np.testing.assert_allclose(seen, np.where(kept, exact.round(1), 0), atol=1e-3)
    for restricted in (defenses.Restricted(decimals=0), defenses.Restricted(access="labels")):
        np.testing.assert_array_equal(restricted(MODEL)(IMAGES).argmax(axis=1), LABELS)


def test_an_attack_gets_no_more_access_or_queries_than_the_model_gives():
    model = advjax.ensemble([defenses.Restricted(access="labels", queries=50)(MODEL)])
    for attack in (attacks.PGD(eps=0.1), attacks.Square(eps=0.1)):
        with pytest.raises(InputError, match="shows only its labels"):
            attack(model, IMAGES, LABELS, key=KEY)
    result = attacks.Boundary()(model, IMAGES, LABELS, key=KEY)
    assert result.forward_passes.max() == 50
    assert result.success.any()


@pytest.mark.slow
def test_the_verdict_looks_behind_a_restriction_and_says_so():
    model, images, labels = linear_problem()
    exact = boundary_distances(model, images, labels, "linf").min(axis=1)
    hidden = defenses.Restricted(access="labels", queries=3)(model)
    verdict = advjax.evaluate(hidden, images, labels, eps=np.median(exact))
    np.testing.assert_array_equal(verdict.robust, exact > np.median(exact))
    assert "Restricted is known to be broken" in verdict.check("known breaks").finding


def test_a_stack_of_defences_is_saved_and_loaded(tmp_path):
    module = nnx.jit(lambda: models.MLP(SHAPE, 4, hidden=[8], rngs=nnx.Rngs(0)))()
    stack = [defenses.Noise(layer="first"), defenses.BitDepth(bits=3), defenses.Restricted(top_k=2)]
    for model, like in [(advjax.Classifier.from_flax(module, std=0.5), None), (MODEL, MODEL)]:
        for defense in stack:
            model = defense(model)
        models.save(model.replace(draws=7), tmp_path / "model")
        loaded = models.load(tmp_path / "model", like=like)
        call = jax.jit(lambda model: model(IMAGES, key=KEY))
        np.testing.assert_array_equal(call(loaded), call(model))
        assert (loaded.params[1], loaded.draws) == (stack[-1], 7)


def test_a_defence_hides_no_fault_of_the_model_inside():
    softmax = advjax.Classifier.from_fn(lambda model, x: jax.nn.softmax(model(x)), MODEL)
    with pytest.raises(InputError, match="look like probabilities"):
        attacks.Square(eps=0.1)(defenses.Restricted()(softmax), IMAGES, LABELS, key=KEY)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (defenses.BitDepth, {"bits": 9}),
        (defenses.Median, {"size": 0}),
        (defenses.NonLocalMeans, {"patch": 2}),
        (defenses.ResizeAndPad, {"smallest": 2}),
        (defenses.Restricted, {"top_k": 1, "access": "labels"}),
        (defenses.Noise, {"layer": "last"}),
        (defenses.pixel_dp, {"privacy": 2, "eps": 0.1}),
        (defenses.TRADES, {"beta": -1, "eps": 0.1}),
        (defenses.IBPTraining, {"norm": "l0", "eps": 0.1}),
    ],
)
def test_a_bad_setting_is_named(kind, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        kind(**settings)

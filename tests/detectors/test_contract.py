"""What every detector promises."""

import functools

import jax
import numpy as np
import pytest

from advjax import detectors
from advjax.detectors.parts.looks import look_at
from tests.detectors.catalogue import CATALOGUE, fitted, fresh, problem
from tests.problems import KEY

pytestmark = pytest.mark.xdist_group("detectors")
MARKS = {"DefenseGAN": [pytest.mark.heavy, pytest.mark.slow], "Mutation": [pytest.mark.heavy]}
each = pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, [])) for n in CATALOGUE])


def clean():
    return problem()[2][0] / np.float32(255)


@functools.cache
def clean_scores(name):
    return fitted(name).score(clean(), key=KEY)


def attacked(name):
    kind = CATALOGUE[name][1]
    return fresh(kind) if fitted(name).model is problem()[0] else fresh(kind, name)


@functools.cache
def attacked_scores(name):
    return fitted(name).score(attacked(name), key=KEY)


def test_the_catalogue_is_complete():
    kinds = (getattr(detectors, name) for name in detectors.__all__)
    found = {k for k in kinds if isinstance(k, type) and issubclass(k, detectors.Detector)}
    assert found - {detectors.Detector} == {type(each) for each, _ in CATALOGUE.values()}


@each
def test_attacks_score_higher(name):
    assert detectors.auroc(clean_scores(name), attacked_scores(name)) > 0.7


@each
def test_scores_are_finite_and_ignore_the_batch(name):
    odd = np.float32([0, 1, 0.5])[:, None, None, None] * np.ones_like(clean()[:3])
    images = np.concatenate([odd, clean()[:97]])  # Enough for the batch size already compiled.
    scores = fitted(name).score(images, key=KEY)
    assert np.isfinite(scores).all()
    again = fitted(name).score(images[:4:-1], key=KEY)
    np.testing.assert_allclose(again, scores[:4:-1], rtol=1e-3, atol=1e-4)


@each
def test_the_calibrated_rate_holds_on_fresh_images(name):
    calibrated = fitted(name).calibrate(clean()[::2], fpr=0.1, key=KEY)
    # Three standard errors, for two samples of 300.
    assert calibrated.flag(clean()[1::2], key=KEY).mean() <= 0.1 + 3 * np.sqrt(2 * 0.09 / 300)


@jax.jit
def pure(fitted, images):
    def one(image):
        return fitted.attackable(look_at(fitted.model, image), KEY)

    return jax.vmap(jax.value_and_grad(one))(images)


@each
def test_descending_the_surrogate_lowers_the_exact_score(name):
    images = attacked(name)[:32]
    before, gradients = pure(fitted(name), images)
    np.testing.assert_allclose(before, attacked_scores(name)[:32], rtol=1e-2, atol=1e-3)
    assert np.isfinite(gradients).all()
    for stride in np.linspace(0.05, 0.002, 15):
        images = np.clip(images - np.float32(stride) * np.sign(gradients), 0, 1)
        after, gradients = pure(fitted(name), images)
    assert after.mean() < before.mean()
    assert np.sum(after < before) > 2 * np.sum(after > before)


@each
def test_scores_survive_saving(name, tmp_path):
    original = fitted(name).calibrate(clean()[:100], key=KEY)
    original.save(tmp_path / "detector")
    loaded = detectors.load(tmp_path / "detector")
    assert (type(loaded), loaded.threshold) == (type(original), original.threshold)
    np.testing.assert_array_equal(loaded.score(clean(), key=KEY), clean_scores(name))

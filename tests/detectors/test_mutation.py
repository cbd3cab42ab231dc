import functools
import math

import jax
import numpy as np
import pytest
from flax import nnx

import advjax
from advjax import attacks, data, detectors, models, training
from advjax.detectors.statistical import mutation
from advjax.detectors.statistical.mutants import OPERATORS, mutate
from tests.problems import KEY

RNG = np.random.default_rng(0)
PARAMS = {
    "conv": {"kernel": RNG.normal(2, 3, (3, 3, 4, 20)), "bias": RNG.normal(size=20)},
    "dense": {"kernel": RNG.normal(size=(50, 40)), "bias": RNG.normal(size=40)},
    "norm": {"scale": RNG.normal(size=20), "bias": RNG.normal(size=20)},
}
PARAMS = jax.tree.map(lambda leaf: jax.numpy.asarray(leaf, np.float32), PARAMS)


def changed_units(operator, seed, rate=0.2):
    """For each layer, the old and new incoming weights of the units that differ, as columns."""
    mutant = jax.device_get(
        jax.jit(mutate, static_argnums=(1, 2))(PARAMS, operator, rate, jax.random.key(seed))
    )
    np.testing.assert_array_equal(mutant["norm"]["bias"], PARAMS["norm"]["bias"])
    for name in ("conv", "dense"):
        old, new = (
            np.asarray(p[name]["kernel"]).reshape(-1, len(p[name]["bias"]))
            for p in (PARAMS, mutant)
        )
        differs = (old != new).any(axis=0)
        sign = np.where(differs & (operator == "nai"), -1, 1)
        np.testing.assert_array_equal(mutant[name]["bias"], sign * PARAMS[name]["bias"])
        yield old[:, differs], new[:, differs]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("operator", ["nai", "ws", "ns"])
def test_unit_operators(operator, seed):
    layers = list(changed_units(operator, seed))
    assert sum(old.shape[1] for old, _ in layers) == 12
    for old, new in layers:
        if operator == "nai":
            np.testing.assert_array_equal(new, -old)
        elif operator == "ws":
            np.testing.assert_array_equal(np.sort(new, axis=0), np.sort(old, axis=0))
        else:
            assert sorted(map(tuple, new.T)) == sorted(map(tuple, old.T))


def test_gaussian_fuzzing_redraws_from_the_tensors_own_distribution():
    old, new = next(changed_units("gf", 0, rate=0.5))
    redrawn = new[old != new]
    assert len(redrawn) == 360
    assert redrawn.mean() == pytest.approx(2, abs=0.5)
    assert redrawn.std() == pytest.approx(3, abs=0.4)


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_tiny_rate_still_changes_something(operator):
    assert sum(old.size for old, _ in changed_units(operator, 0, rate=1e-6)) > 0


IMAGES, LABELS = data.digits("test")
IMAGES = IMAGES / np.float32(255)


@functools.cache
def trained():
    module = models.MLP((28, 28, 1), 10, hidden=(64,), rngs=nnx.Rngs(0))
    return training.fit(module, *data.digits("train"), key=KEY, progress=False)


@functools.cache
def fitted(**settings):
    detector = detectors.Mutation(**{"mutants": 100} | settings)
    return detector.fit(trained(), IMAGES[-200:], LABELS[-200:], key=KEY, progress=False)


@functools.cache
def examples():
    result = attacks.DeepFool()(trained(), IMAGES[:100], LABELS[:100])
    return IMAGES[:100][np.asarray(result.broken)], np.asarray(result.images[result.broken])


@jax.jit
def labels_of_mutant(detector, index, images):
    return detector.mutant(index)(images).argmax(axis=1)


def labels_of_each_mutant(detector, images):
    detector, images = jax.device_put((detector.replace(chunk=1), images))
    return np.stack([labels_of_mutant(detector, i, images) for i in range(len(detector.keys))])


@pytest.mark.slow
@pytest.mark.parametrize("operator", OPERATORS)
def test_every_operator_detects_boundary_attacks(operator):
    scores = [fitted(operator=operator).score(images) for images in examples()]
    assert detectors.auroc(*scores) > 0.9


def test_the_score_is_the_label_change_rate_whatever_the_batch_or_chunk():
    detector, images = fitted(), np.concatenate(examples())[::5]
    expected = (labels_of_each_mutant(detector, images) != trained()(images).argmax(1)).mean(0)
    for scores in (
        detector.score(images),
        detector.score(images[::-1])[::-1],
        detector.replace(chunk=7).score(images),
        jax.jit(lambda d, x: d.score(x))(detector, images),
        jax.vmap(lambda image: detector.score(image[None])[0])(images),
    ):
        np.testing.assert_allclose(scores, expected, atol=1e-6)


def test_every_mutant_passes_the_filter_and_sets_the_clean_rate():
    detector, images, labels = fitted(rate=0.05, min_accuracy=0.97), IMAGES[-200:], LABELS[-200:]
    correct = np.asarray(trained()(images).argmax(1)) == labels
    right = labels_of_each_mutant(detector, images) == labels
    assert right.shape == (100, 200)
    assert right.mean(axis=1).min() >= 0.97 * correct.mean()
    unfiltered = labels_of_each_mutant(fitted(rate=0.05, min_accuracy=0), images) == labels
    assert unfiltered.mean(axis=1).min() < 0.97 * correct.mean()
    rates = 1 - right[:, correct].mean(axis=0)
    upper = rates.mean() + 2.576 * rates.std() / math.sqrt(len(rates))
    assert detector.clean_rate == pytest.approx(upper)


def test_the_default_rate_falls_for_a_fragile_model():
    assert fitted(operator="gf", min_accuracy=1.0).rate < fitted(operator="gf").rate == 0.05


@pytest.mark.parametrize("chunk", [1, 7])
def test_the_sequential_test_matches_walds_rule(chunk):
    detector, images = fitted().replace(chunk=chunk), np.concatenate(examples())
    changes = labels_of_each_mutant(detector, images) != np.asarray(trained()(images).argmax(1))
    low, high = 0.5 * detector.clean_rate, 1.5 * detector.clean_rate
    evidence = np.where(changes, math.log(high / low), math.log((1 - high) / (1 - low))).cumsum(0)
    stop = np.where(
        (np.abs(evidence) >= math.log(19)).any(0), (np.abs(evidence) >= math.log(19)).argmax(0), 99
    )
    expected = evidence[stop, np.arange(len(images))] >= math.log(19)
    found = detector.sequential_test(images, indifference=0.5)
    np.testing.assert_array_equal(found.adversarial, expected)
    np.testing.assert_array_equal(found.mutants_used[expected], stop[expected] + 1)
    assert (found.mutants_used <= stop + 1).all()
    assert 0.4 < expected.mean() < 0.7


def test_memory_does_not_grow_with_the_mutants():
    def bytes_needed(mutants):
        detector = fitted().replace(keys=jax.random.split(KEY, mutants))
        program = mutation._change_rates.lower(16, (detector,), IMAGES[:64], np.ones(64, bool))
        return program.compile().memory_analysis().temp_size_in_bytes

    assert bytes_needed(10_000) < 1.1 * bytes_needed(10)


def test_calibration_holds_on_fresh_images():
    detector = fitted().calibrate(IMAGES[200:700], fpr=0.1)
    assert np.mean(detector.flag(IMAGES[200:700])) <= 0.1
    assert np.mean(detector.flag(IMAGES[700:1300])) == pytest.approx(0.1, abs=0.04)
    assert np.mean(detector.flag(examples()[1])) > 0.7


def test_what_cannot_work_says_why():
    with pytest.raises(advjax.InputError, match="calibrate"):
        fitted().flag(IMAGES[:2])
    with pytest.raises(advjax.InputError, match="at least 19"):
        fitted().calibrate(IMAGES[:18], fpr=0.05)
    with pytest.raises(advjax.InputError, match="lower rate"):
        fitted(rate=0.9)
    with pytest.raises(advjax.InputError, match="operator"):
        detectors.Mutation(operator="flip")
    weightless = advjax.Classifier.from_fn(lambda _, x: x.reshape(len(x), -1)[:, 400:410] - 1)
    with pytest.raises(advjax.InputError, match="no weight matrices"):
        detectors.Mutation().fit(weightless, IMAGES[:99], LABELS[:99], key=KEY)

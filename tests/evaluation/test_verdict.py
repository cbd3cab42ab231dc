"""The verdict's figure, against models whose answer is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import advjax
from advjax import Classifier
from advjax.evaluation.verdict.threats import threats_from
from tests.problems import (
    KEY,
    affine,
    boundary_distances,
    conv_problem,
    linear_problem,
    needs_assets,
    parametrize_names,
    reference_case,
    size,
)

MODEL, IMAGES, LABELS = linear_problem(count=24)


def evaluate(model=MODEL, images=IMAGES, labels=LABELS, **options):
    return advjax.evaluate(model, images, labels, key=KEY, progress=False, **options)


def exact(norm, model=MODEL, images=IMAGES, labels=LABELS):
    return boundary_distances(model, images, labels, norm).min(axis=1)


def between(distances, share=0.5):
    """A radius halfway between two images' distances, with this share of them below it."""
    rank = int(share * len(distances))
    return float(np.sort(distances)[rank - 1 : rank + 1].mean())


@pytest.mark.slow
def test_several_norms_and_radii_match_the_exact_distances():
    eps = {"linf": [between(exact("linf"), share) for share in (0.25, 0.5)]}
    eps |= {"l2": between(exact("l2"), 0.4), "l1": between(exact("l1"), 0.3)}
    assert eps["l1"] < 0.4  # So [0, 1] does not bind.
    verdict = evaluate(eps=eps)
    expected = {threat: exact(threat.norm) > threat.eps for threat in threats_from(None, eps)}
    np.testing.assert_equal(verdict.survives, expected)
    np.testing.assert_array_equal(verdict.robust, np.all(list(expected.values()), axis=0))
    assert verdict.interval[0] < verdict.robust_accuracy < verdict.interval[1]
    assert sum(verdict.broken_by.values()) == (~verdict.robust).sum()
    np.testing.assert_array_equal(advjax.predict(MODEL, verdict.images) == LABELS, verdict.robust)
    inside = [size(verdict.images - IMAGES, t.norm) <= t.eps * 1.0001 for t in expected]
    assert np.any(inside, axis=0).all()


@pytest.mark.slow
def test_l0_matches_the_best_single_value():
    images = np.clip(0.5 + 5 * (IMAGES - 0.5), 0, 1)
    weights, logits = np.asarray(MODEL.params["w"]), np.asarray(MODEL(images))
    flat, labels = images.reshape(len(images), -1, 1), logits.argmax(axis=1)
    ends = [(logits[:, None] + (end - flat) * weights).argmax(axis=-1) for end in (0, 1)]
    holds = (np.array(ends) == labels[:, None]).all(axis=(0, 2))
    assert 0 < holds.sum() < len(holds)
    np.testing.assert_array_equal(evaluate(MODEL, images, labels, norm="l0", eps=1).robust, holds)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 1000])
def test_any_number_of_classes(classes):
    problem = linear_problem(classes, count=24)
    distances = exact("linf", *problem)
    verdict = evaluate(*problem, eps=between(distances))
    np.testing.assert_array_equal(verdict.robust, distances > between(distances))


def test_wrong_images_are_not_robust_and_radius_zero_is_clean_accuracy():
    labels = np.where(np.arange(24) < 6, (LABELS + 1) % 4, LABELS)
    verdict = evaluate(labels=labels, eps=[0, 1e-5])
    assert (
        verdict.clean_accuracy == verdict.accuracies["linf", 0] == verdict.robust_accuracy == 0.75
    )
    np.testing.assert_array_equal(verdict.images, IMAGES)
    assert evaluate(labels=(LABELS + 1) % 4, eps=0.1).robust_accuracy == 0


@pytest.mark.slow
def test_it_repeats_and_thorough_spends_more():
    eps = between(exact("linf"))
    first, again, thorough = (evaluate(eps=eps, thorough=flag) for flag in (False, False, True))
    np.testing.assert_array_equal(first.images, again.images)
    np.testing.assert_array_equal(first.robust, thorough.robust)
    assert thorough.backward_passes.sum() > 2 * first.backward_passes.sum()


def behind(stage):
    return lambda model, images: model(stage(images))


def rounded_outside(images):
    return jax.pure_callback(lambda x: x.round(1), images, images, vmap_method="expand_dims")


def noisy(model, images, key):
    return model(images + 0.02 * jax.random.normal(key, images.shape))


def top_only(model, images):
    logits = model(images)
    return jnp.where(logits == logits.max(axis=1, keepdims=True), logits, -jnp.inf)


def thermometer(images):
    return (images[..., None] > jnp.linspace(0, 1, 16)).mean(axis=-1)


# Each mask, the check that finds it, and the word that names it.
MASKS = {
    "scaled": (lambda model, x: 1000 * model(x), "saturation", "saturates"),
    "rounded": (behind(lambda x: jnp.round(15 * x) / 15), "gradients", "rounding"),
    "table": (behind(lambda x: (255 * x).astype(jnp.uint8)), "gradients", "rounding"),
    "stopped": (lambda model, x: jax.lax.stop_gradient(model(x)), "gradients", "stopped gradient"),
    "callback": (behind(rounded_outside), "gradients", "callback"),
    "softmax": (lambda model, x: jax.nn.softmax(1000 * model(x)), "outputs", "probabilities"),
    "top only": (top_only, "outputs", "reshapes its logits"),
    "thermometer": (behind(thermometer), "gradients", "threshold"),
    "noise": (noisy, "randomness", "random"),
    "fixed noise": (lambda model, x: noisy(model, x, KEY), "batch", "fixed key"),
}


@parametrize_names("mask", MASKS, quick=("rounded", "softmax"))
def test_a_masked_model_is_broken_with_gradients_and_the_cause_is_named(mask):
    model, images, labels = conv_problem()
    apply, check, cause = MASKS[mask]
    verdict = evaluate(
        Classifier.from_fn(apply, model, random=mask == "noise"), images, labels, eps=0.2
    )
    assert verdict.clean_accuracy > 0.5
    assert verdict.robust_accuracy == 0
    assert not verdict.broken_by.keys() & {"black box", "noise"}
    assert verdict.check(check).status == "warn"
    assert cause in verdict.check(check).finding
    assert cause in " ".join(str(verdict).split())


@pytest.mark.slow
def test_rounding_does_not_hide_the_cheap_changes_in_l1():
    """It must break all that a greedy choice of pixels to carry over the threshold breaks."""
    binary = Classifier.from_fn(behind(jnp.round), MODEL)
    labels, flat = advjax.predict(binary, IMAGES), IMAGES.reshape(24, -1, 1)
    weights, eps = np.asarray(MODEL.params["w"]), 0.02
    gains = (1 - 2 * flat.round()) * (weights - weights.T[labels][..., None])
    costs = np.broadcast_to(np.abs(flat - 0.5) + 1e-4, gains.shape)
    order = np.argsort(-gains / costs, axis=1)
    gains, costs = (np.take_along_axis(each, order, 1) for each in (gains, costs))
    logits = np.asarray(binary(IMAGES))
    greedy = logits + (np.maximum(gains, 0) * (costs.cumsum(axis=1) <= eps)).sum(axis=1)
    breakable = greedy.argmax(axis=1) != labels
    assert 6 < breakable.sum() < 24
    assert not evaluate(binary, IMAGES, labels, norm="l1", eps=eps).robust[breakable].any()


@pytest.mark.slow
def test_a_model_that_is_undefined_on_a_black_image():
    scaled = Classifier.from_fn(behind(lambda x: 0.6 * x / x.max((1, 2, 3), keepdims=True)), MODEL)
    assert evaluate(scaled, eps=0.2).robust_accuracy == 0


@pytest.mark.slow
def test_a_model_with_no_signal_is_not_trusted():
    params = jax.device_get(MODEL.params)

    def one_hot(images):
        logits = affine(params, np.reshape(images, (-1, *IMAGES.shape[1:])))
        return 5 * np.eye(4, dtype=np.float32)[logits.argmax(1)].reshape(*images.shape[:-3], 4)

    def outside(_, images):
        shape = jax.ShapeDtypeStruct((len(images), 4), np.float32)
        return jax.pure_callback(one_hot, shape, images, vmap_method="expand_dims")

    hard = Classifier.from_fn(outside)
    with pytest.warns(UserWarning, match="FAIL"):
        verdict = evaluate(hard, IMAGES[:4], LABELS[:4], eps=1e-4)
    assert {verdict.check(name).status for name in ("signal", "continuity", "gradients")} == {
        "fail"
    }
    assert not verdict.trusted
    assert "A check failed" in " ".join(str(verdict).split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": -1}, "eps is -1"),
        ({"eps": []}, "empty"),
        ({"eps": None}, "eps is None"),
        ({"eps": 1, "norm": "l3"}, "choose one of"),
        ({"eps": 1, "norm": ["l1", "l2"]}, "one entry of eps each"),
        ({"eps": {"l1": 1}, "norm": "l1"}, "leave out norm"),
        ({"eps": 0.3, "norm": "l0"}, "whole numbers"),
        ({"eps": 1, "images": 255 * IMAGES}, "Divide"),
        ({"eps": 1, "undefended": affine}, "wrap it"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(advjax.InputError, match=message):
        evaluate(**options)


@needs_assets
@pytest.mark.heavy
def test_it_matches_autoattack_on_a_robust_model_at_a_fifteenth_of_the_cost():
    problem, case = reference_case("mnist_cnn_a_adv_linf")
    verdict = evaluate(*problem, eps=case["eps"])
    assert 152 <= verdict.robust.sum() <= case["robust"]  # A verifier proves 152.
    cost = verdict.forward_passes.sum() + 2 * verdict.backward_passes.sum()
    assert 15 * cost < case["forward"] + 2 * case["backward"]

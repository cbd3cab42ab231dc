"""A model with masked classes must give the figures of the model without those classes."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import advjax
from advjax import Classifier, attacks, certify, losses, models
from tests.problems import KEY, affine, boundary_distances, linear_problem

MASK_VALUES = [-1e4, -1e9, float(np.finfo(np.float32).min), -np.inf]
IS_KEPT = np.array([False, True, True, False, True, True])
MASKINGS = {
    "add": lambda logits, value: logits + jnp.where(IS_KEPT, 0, value),
    "where": lambda logits, value: jnp.where(IS_KEPT, logits, value),
    "scatter": lambda logits, value: logits.at[:, np.flatnonzero(~IS_KEPT)].set(value),
}
MODEL, IMAGES, LABELS = linear_problem(count=24)
DISTANCES = boundary_distances(MODEL, IMAGES, LABELS, "linf").min(axis=1)
EPS = float(np.median(DISTANCES))
MASKED_LABELS = np.flatnonzero(IS_KEPT)[LABELS]


def widen_logits(logits):
    """Before the mask, a masked class has the mean logit, and so could be a target class."""
    mean_logit = logits @ np.full((4, 1), 0.25, np.float32)
    return jnp.hstack([mean_logit, logits[:, :2], mean_logit, logits[:, 2:]])


def apply_masked(masking):
    return lambda params, x: MASKINGS[masking](widen_logits(affine(params, x)), params["mask"])


FUNCTIONS = {name: apply_masked(name) for name in MASKINGS}


def build_masked_model(value, masking="where"):
    return Classifier.from_fn(FUNCTIONS[masking], MODEL.params | {"mask": np.float32(value)})


@pytest.mark.parametrize("value", MASK_VALUES)
@pytest.mark.parametrize("class_count", [2, 3, 4])
@pytest.mark.filterwarnings("ignore:DLR needs")
def test_losses_ignore_masked_classes(value, class_count):
    logits = np.float32([3, -1, 0.5, 2])[:class_count]
    masked, label = np.float32([*logits, value, value]), np.int32(0)
    for targets in (None, np.int32(1)):
        assert losses.dlr(masked, label, targets) == losses.dlr(logits, label, targets)
    other = np.float32([*logits[::-1], value, value])
    np.testing.assert_allclose(losses.kl(masked, other), losses.kl(logits, logits[::-1]), 1e-6)
    assert losses.compute_scale(masked) == 3


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_scaled_logits_are_not_masked(scale):
    assert not losses.is_masked(scale * np.float32([5, 4, -40])).any()


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("certificate", [certify.IBP, certify.CROWN])
def test_bounds_are_exact(certificate, masking):
    for value in MASK_VALUES:
        proof = certificate(eps=EPS)(build_masked_model(value, masking), IMAGES, MASKED_LABELS)
        np.testing.assert_array_equal(proof.certified, DISTANCES > EPS)


@pytest.mark.slow
def test_the_semidefinite_radius_is_unchanged():
    network = Classifier.from_flax(models.MLP(IMAGES.shape[1:], 4, hidden=[4], rngs=nnx.Rngs(0)))
    labels = advjax.predict(network, IMAGES)
    expected = certify.SDP(steps=20)(network, IMAGES, labels).radius

    def apply(params, images):
        return jnp.pad(params[0](images), ((0, 0), (0, 1)), constant_values=params[1])

    for value in MASK_VALUES:
        model = Classifier.from_fn(apply, (network, value))
        radius = certify.SDP(steps=20)(model, IMAGES, labels).radius
        np.testing.assert_allclose(radius, expected, rtol=1e-3)


def test_an_attack_stops_at_its_first_success():
    attack = attacks.BIM(eps=1.5 * DISTANCES.max(), loss="dlr")
    expected = attack(MODEL, IMAGES, LABELS)
    for value in MASK_VALUES:
        result = attack(build_masked_model(value), IMAGES, MASKED_LABELS)
        assert result.success.all()
        np.testing.assert_array_equal(result.forward_passes, expected.forward_passes)


@pytest.mark.slow
def test_the_verdict_is_exact():
    for value in MASK_VALUES:
        verdict = advjax.evaluate(
            build_masked_model(value), IMAGES, MASKED_LABELS, eps=EPS, key=KEY
        )
        np.testing.assert_array_equal(verdict.robust, DISTANCES > EPS)
        assert verdict.trusted
        assert verdict.check("outputs").status == "pass"

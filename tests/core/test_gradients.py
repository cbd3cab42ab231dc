"""Singular derivatives must not weaken an attack, and a missing derivative is named."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import advjax
from advjax import Classifier, attacks
from advjax.core.gradients import compute_gradient, compute_jacobian
from tests.problems import KEY

IMAGE = np.float32([0, 0, 0.5, 0.5]).reshape(2, 2, 1)
LABEL = np.zeros(1, np.int32)


def wrap_margin(compute_margin):
    """A two-class model from the margin of one flattened image."""

    def apply(_, images):
        return jax.vmap(compute_margin)(images.reshape(len(images), -1))[:, None] * np.eye(2)[0]

    return Classifier.from_fn(apply)


def differentiate(compute_margin):
    model = wrap_margin(compute_margin)
    return compute_gradient(model, lambda x: model(x[None])[0, 0], IMAGE).ravel()


# Each term is singular at IMAGE, and is added to a sum whose gradient is 1.
SINGULAR_TERMS = {
    "norm of zero": (lambda x: jnp.linalg.norm(x[:2]), [1, 1, 1, 1]),
    "hidden norm of zero": (lambda x: jnp.linalg.norm(jnp.maximum(x - 1, 0)), [1, 1, 1, 1]),
    "unselected root": (lambda x: jnp.where(x > 0.1, jnp.sqrt(x - 0.25), 0).sum(), [1, 1, 2, 2]),
    "unselected log": (lambda x: jnp.where(x > 0, jnp.log(x), 0).sum(), [1, 1, 3, 3]),
    "unselected quotient": (lambda x: jnp.where(x > 0, 1 / x, 0).sum(), [1, 1, -3, -3]),
    "overflowing sigmoid": (lambda x: (1 / (1 + jnp.exp(100 + x))).sum(), [1, 1, 1, 1]),
    "root of zero": (lambda x: jnp.sqrt(x[0]) - x[1] ** 0.45 + 2 * x[2], [3, -3, 3, 1]),
}


@pytest.mark.parametrize("name", SINGULAR_TERMS)
def test_a_singular_term_leaves_the_rest_of_the_gradient(name):
    term, expected = SINGULAR_TERMS[name]
    assert not np.isfinite(jax.grad(term)(IMAGE.ravel())).all()
    np.testing.assert_allclose(differentiate(lambda x: x.sum() + term(x)), expected, rtol=1e-5)


def test_a_regular_jacobian_is_unchanged():
    weights = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    model = Classifier.from_fn(
        lambda w, x: jax.nn.log_softmax(jax.nn.standardize(x.reshape(len(x), -1)) @ w), weights
    )
    jacobian, _ = compute_jacobian(model, lambda x: (model(x[None])[0], None), IMAGE)
    expected = jax.jacrev(lambda x: model(x[None])[0])(IMAGE)
    np.testing.assert_allclose(jacobian, expected, atol=1e-5)


def test_the_minimum_norm_uses_the_pixels_with_a_singular_derivative():
    model = wrap_margin(lambda x: 1.4 - x.sum() - 1e-3 * jnp.linalg.norm(x[:2]))
    result = attacks.DeepFool(overshoot=1e-3)(model, IMAGE[None], LABEL)
    assert result.distance[0] == pytest.approx(0.4 / 2, rel=0.01)


def test_an_infinite_derivative_does_not_take_the_whole_step():
    model = wrap_margin(lambda x: x[2:].sum() + jnp.sqrt(x[:2]).sum() - 0.6)
    attack = attacks.BIM(norm="l2", eps=1.02 * 0.4 / np.sqrt(2))
    assert attack(model, IMAGE[None], LABEL).success.all()


def test_a_rule_that_returns_nan_is_an_error():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent.at[0].set(jnp.nan),))
    model = wrap_margin(lambda x: 1.4 - identity(x).sum())
    with pytest.raises(advjax.InputError, match="NaN entries"):
        attacks.FGSM(eps=0.11)(model, IMAGE[None], LABEL)
    assert attacks.FGSM(eps=0.2)(model, IMAGE[None], LABEL).success.all()


def halve_until_small(x):
    return jax.lax.while_loop(lambda state: state.max() > 2, lambda state: state / 2, x)


def test_a_while_loop_is_named():
    model = wrap_margin(lambda x: 1.4 - halve_until_small(x).sum())
    with pytest.raises(advjax.InputError, match=r"PGD needs gradients.*lax\.while_loop"):
        attacks.PGD(eps=0.2)(model, IMAGE[None], LABEL, key=KEY)


def test_a_while_loop_behind_bpda_is_attacked():
    model = wrap_margin(lambda x: 1.4 - advjax.bpda(halve_until_small)(x).sum())
    assert attacks.FGSM(eps=0.11)(model, IMAGE[None], LABEL).success.all()


@pytest.mark.slow
def test_the_verdict_names_a_while_loop_and_attacks_without_gradients():
    model = wrap_margin(lambda x: 1.4 - halve_until_small(x).sum())
    verdict = advjax.evaluate(model, IMAGE[None], LABEL, eps=0.11)
    assert verdict.robust_accuracy == 0
    assert "while_loop" in str(verdict.check("gradients"))

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from advjax import losses

LABELS, TARGETS = np.array([0, 3, 4]), np.array([1, 1, 2])
LOSSES = {
    "ce": lambda z: losses.cross_entropy(z, LABELS),
    "margin": lambda z: losses.margin(z, LABELS),
    "dlr": lambda z: losses.dlr(z, LABELS),
    "targeted dlr": lambda z: losses.dlr(z, LABELS, TARGETS),
    "kl": lambda z: losses.kl(z, z[::-1]),
}


def draw(seed):
    return 3 * np.random.default_rng(seed).normal(size=(3, 5)).astype(np.float32)


@given(st.integers(0, 2**31))
def test_each_loss_matches_its_formula(seed):
    z, rows = draw(seed), np.arange(3)
    top, p = -np.sort(-z), special.softmax(z.astype(float), axis=1)
    margin = z[rows, LABELS] - [np.delete(row, y).max() for row, y in zip(z, LABELS, strict=True)]
    expected = {
        "ce": -np.log(p[rows, LABELS]),
        "margin": margin,
        "dlr": -margin / (top[:, 0] - top[:, 2]),
        "targeted dlr": (z[rows, TARGETS] - z[rows, LABELS]) / (top[:, 0] - top[:, 2:4].mean(1)),
        "kl": special.rel_entr(p[::-1], p).sum(axis=1),
    }
    for name, loss in LOSSES.items():
        np.testing.assert_allclose(loss(z), expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", LOSSES)
def test_negative_logits_change_nothing(name):
    np.testing.assert_allclose(LOSSES[name](draw(0) - 100), LOSSES[name](draw(0)), atol=1e-4)


def test_log_odds_points_the_way_of_cross_entropy_and_never_saturates():
    z, label = draw(0)[0], draw(0)[0].argmax()
    odds = jax.grad(losses.log_odds)(z, label)
    plain = jax.grad(optax.losses.softmax_cross_entropy_with_integer_labels)(z, label)
    np.testing.assert_allclose(odds, plain / -plain[label], rtol=1e-4)
    assert jax.grad(losses.log_odds)(1000 * z, label)[label] == -1


def test_dlr_names_its_substitute_when_classes_are_few():
    with pytest.warns(UserWarning, match="margin"):
        assert losses.dlr(np.float32([3, 1]), np.array(0)) == -2
    with pytest.warns(UserWarning, match="margin"):
        assert losses.dlr(np.float32([3, 1, 0]), np.array(0), np.array(2)) == -3

"""What must hold on whichever device runs the tests, judged in float64 on the host."""

import types

import jax
import numpy as np
import pytest

import advjax
from advjax import attacks, certify
from advjax.core import batching
from tests.problems import (
    KEY,
    affine,
    boundary_distances,
    conv_problem,
    convolutional_in_numpy,
    linear_problem,
)


def in_float64(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def test_logits_keep_full_precision_even_if_the_default_is_lowered():
    model, images, _ = conv_problem()
    with jax.default_matmul_precision("bfloat16"):
        logits = jax.jit(model.__call__)(images)
    exact = convolutional_in_numpy(*in_float64((model.params, images)))
    np.testing.assert_allclose(logits, exact, atol=1e-5 * np.abs(exact).max())


def test_examples_on_the_boundary_fool_the_exact_model():
    model, images, labels = linear_problem(count=101)
    found = advjax.run(attacks.DeepFool(overshoot=1e-4), model, images, labels, key=KEY)
    assert found.success.all()
    assert (affine(*in_float64((model.params, found.images))).argmax(axis=1) != labels).all()


def test_certificates_are_exact_on_a_linear_model():
    model, images, labels = linear_problem(count=101)
    distances = boundary_distances(model, images, labels, "linf").min(axis=1)
    eps = np.sort(distances)[50] * 1.001
    assert (certify.CROWN(eps=eps)(model, images, labels).certified == (distances > eps)).all()


@pytest.mark.parametrize(("gibibytes", "size"), [([16], 16), ([80], 64), ([80, 16], 16)])
def test_an_accelerators_memory_sets_the_batch_size(monkeypatch, gibibytes, size):
    def device(amount):
        return types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": amount * 2**30})

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: list(map(device, gibibytes)))
    model = advjax.Classifier.from_fn(lambda w, x: x.mean(axis=(1, 2)) @ w, np.eye(3, dtype="f4"))
    assert batching.best_batch_size(model, (1, 1500, 1500, 3)) == size

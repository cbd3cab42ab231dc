import itertools

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, strategies

from advjax import Classifier, certify, models
from advjax.certify.sdp import dual_bounds

IMAGE = np.full((1, 1, 5, 1), 0.5, np.float32)


def two_layers(weights, images):
    return nnx.relu(images.reshape(len(images), -1) @ weights[0].T - 0.1) @ weights[1].T


def exact_rise(first, difference):
    """Q, by trying every pattern of active units."""
    patterns = np.array(list(itertools.product([0, 1], repeat=len(first))))
    return np.abs((patterns * difference) @ first).sum(axis=1).max()


@given(seed=strategies.integers(0, 999))
def test_the_bound_lies_between_the_exact_rise_and_grothendiecks_multiple(seed):
    rng = np.random.default_rng(seed)
    first, second = (rng.normal(size=shape).astype(np.float32) for shape in [(6, 5), (3, 6)])
    model = Classifier.from_fn(two_layers, (first, second), std=0.5)
    logits = np.asarray(two_layers((first, second), IMAGE / 0.5))[0]
    label = logits.argmax()
    proof = certify.SDP(eps=1)(model, IMAGE, [label])
    rises = logits[label] - logits - proof.margins[0]
    exact = np.array([exact_rise(first / 0.5, row - second[label]) for row in second])
    assert np.all(exact <= rises + 1e-6)
    assert np.all(rises <= 1.79 * exact + 1e-5)
    points = IMAGE + proof.radius[0] * np.float32(rng.choice([-1, 1], (64, 1, 5, 1)))
    assert np.all(np.asarray(two_layers((first, second), points / 0.5)).argmax(axis=1) == label)


@given(seed=strategies.integers(0, 999))
def test_any_duals_give_the_papers_eigenvalue_bound(seed):
    rng = np.random.default_rng(seed)
    first, difference = rng.normal(size=(6, 5)), rng.normal(size=6)
    a, b = rng.uniform(0.1, 3, 5), rng.uniform(0.1, 3, 7)
    (bound,) = dual_bounds([difference], [a], [b], first)
    assert bound >= exact_rise(first, difference)

    matrix, hidden = np.zeros((12, 12)), first.T * difference
    matrix[7:, :7] = np.column_stack([hidden.sum(axis=1), hidden])
    c = 2 * bound * np.concatenate([b / b.sum(), a / a.sum()])
    top = np.linalg.eigvalsh(matrix + matrix.T - np.diag(c))[-1]
    assert -1e-3 * bound < top <= 0  # So the paper's B(c) is Σc, and no smaller multiple will do.
    assert c.sum() / 4 == pytest.approx(bound)


def test_other_networks_are_refused():
    def skipping(weights, images):
        return two_layers(weights, images) + images[:, 0, :3, 0]

    deep = nnx.eval_shape(lambda: models.MLP((1, 5, 1), 3, hidden=(4, 4), rngs=nnx.Rngs(0)))
    nnx.update(deep, jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), nnx.state(deep)))
    weights = np.ones((6, 5), np.float32), np.ones((3, 6), np.float32)
    for model in (Classifier.from_flax(deep), Classifier.from_fn(skipping, weights)):
        with pytest.raises(certify.UnsupportedModelError, match="exactly one hidden layer"):
            certify.SDP()(model, IMAGE, [0])

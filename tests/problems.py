"""Small models whose answers are known, and access to the optional reference files."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from advjax import Classifier, data, models

KEY = jax.random.key(0)
SHAPE = (6, 8, 3)
CLASSES = 4
ORDERS = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}
ASSETS = Path(os.environ.get("ADVJAX_ASSETS", Path(__file__).parents[2] / "shared"))

needs_assets = pytest.mark.skipif(
    not (ASSETS / "models").is_dir(), reason="needs the reference models; set ADVJAX_ASSETS"
)


def parametrize_names(argument, names, quick):
    """Parametrises a test by `names`, and marks those outside `quick` as slow."""
    cases = [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]
    return pytest.mark.parametrize(argument, cases)


def published(name, count):
    images, labels = data.npz(ASSETS / "data" / f"{name.split('_')[0]}_test.npz")
    model = models.load_published(ASSETS / "models" / f"{name}.safetensors")
    return model, images[:count], labels[:count]


def reference_case(name):
    """The model and images on which AutoAttack was run, and what it found."""
    case = json.loads((ASSETS / "reference" / f"autoattack_{name}.json").read_text())
    model, images, labels = published(case["model"], None)
    return (model, images[case["indices"]], labels[case["indices"]]), case


def size(deltas, norm):
    flat = np.asarray(deltas, np.float64).reshape(len(deltas), -1)
    return np.linalg.norm(flat, ORDERS[norm], axis=1)


def affine(params, images):
    return (images.reshape(len(images), -1) - 0.5) @ params["w"] + params["b"]


def linear_problem(classes=CLASSES, count=8, seed=0):
    """Images far enough from the edge of [0, 1] that it never binds."""
    rng = np.random.default_rng(seed)
    scales = rng.uniform(0.5, 2, classes)
    params = {
        "w": (rng.normal(size=(np.prod(SHAPE), classes)) * scales).astype(np.float32),
        "b": rng.normal(size=classes).astype(np.float32) / 4,
    }
    images = rng.uniform(0.4, 0.6, (count, *SHAPE)).astype(np.float32)
    return Classifier.from_fn(affine, params), images, affine(params, images).argmax(1)


def boundary_distances(model, images, labels, norm):
    """The exact distance from each image to each class's boundary with its label."""
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), model.params)
    logits, rows = affine(params, images), np.arange(len(images))
    normals = params["w"].T[None] - params["w"].T[labels][:, None]
    slopes = np.linalg.norm(normals, {"linf": 1, "l2": 2, "l1": np.inf}[norm], axis=-1)
    slopes[rows, labels] = 1
    distances = (logits[rows, labels][:, None] - logits) / slopes
    distances[rows, labels] = np.inf
    return distances


def convolutional(params, images):
    x = jax.lax.conv_general_dilated(
        images - 0.5, params["conv"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    x = nnx.max_pool(jnp.tanh(x), (2, 2), (2, 2))
    return params["scale"] * (x.reshape(len(x), -1) @ params["dense"] + params["bias"])


def convolutional_in_numpy(params, images):
    """The same on images [..., H, W, C], for a callback, which must not call JAX."""
    padded = np.pad(np.reshape(images, (-1, *SHAPE)) - 0.5, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    x = np.tanh(np.einsum("nhwcij,ijco->nhwo", windows, np.asarray(params["conv"])))
    x = x.reshape(-1, 3, 2, 4, 2, 8).max(axis=(2, 4)).reshape(*images.shape[:-3], -1)
    return x @ np.asarray(params["dense"]) + np.asarray(params["bias"])


def conv_problem(count=14):
    """A nonlinear model, and images that touch the edge of [0, 1]."""
    rng = np.random.default_rng(1)
    params = {
        "conv": rng.normal(size=(3, 3, 3, 8)).astype(np.float32) / 4,
        "dense": rng.normal(size=(96, CLASSES)).astype(np.float32),
        "bias": np.zeros(CLASSES, np.float32),
        "scale": np.float32(1),
    }
    images = np.clip(rng.uniform(-0.1, 1.1, (count, *SHAPE)), 0, 1).astype(np.float32)
    params["bias"] -= np.asarray(convolutional(params, images).mean(axis=0))
    labels = np.asarray(convolutional(params, images).argmax(axis=1))
    return Classifier.from_fn(convolutional, params), images, labels


def with_params(model, **changes):
    return model.replace(params=model.params | jax.tree.map(jnp.float32, changes))

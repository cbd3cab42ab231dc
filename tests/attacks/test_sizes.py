"""Each attack's defaults on a photograph, with 2 and 1,000 classes, traced but not run.

scripts/benchmark/memory.py runs them, and measures their memory.
"""

import functools

import jax
import numpy as np
import pytest

import advjax
from advjax.core.rewriting import equations
from tests.attacks.test_contract import CATALOGUE
from tests.problems import KEY

IMAGES = np.zeros((1, 224, 192, 3), np.float32)
NAMES = [name for name in CATALOGUE if name != "transfer"]


def pooled(weights, images):
    return images.reshape(len(images), 16, -1).mean(axis=-1) @ weights


@functools.cache
def program(name, classes):
    listed = CATALOGUE[name]
    attack = type(listed)(norm=listed.norm, **({"eps": listed.eps} if listed.eps else {}))
    model = advjax.Classifier.from_fn(pooled, np.ones((16, classes), np.float32))
    return jax.make_jaxpr(lambda m, x: attack(m, x, np.array([1]), key=KEY))(model, IMAGES)


@pytest.mark.filterwarnings("ignore:DLR needs")
@pytest.mark.parametrize("name", NAMES)
def test_no_array_outgrows_a_few_hundred_images(name):
    for classes in (2, 1000):
        steps = equations(program(name, classes).jaxpr)
        largest = max(output.aval.size for step in steps for output in step.outvars)
        assert IMAGES.size <= largest <= 300 * IMAGES.size

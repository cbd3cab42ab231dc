"""A new wrapper computes what its function does now, and reuses compiled code if it can."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import advjax
from advjax import Classifier
from advjax.core.defense import Defense

IMAGES, LABELS = np.full((2, 2, 2, 1), 0.6, np.float32), np.zeros(2, np.int32)
THRESHOLD = 0.1
MUTABLE_ARRAY = np.zeros(300, np.float32)


def compare_to_zero(images):
    return images.mean(axis=(1, 2, 3))[:, None] * np.float32([1, -1])


def subtract_threshold(images, key=None):
    return images - THRESHOLD


def apply_global(scale, images):
    return scale * compare_to_zero(subtract_threshold(images))


def apply_array(scale, images):
    return scale * compare_to_zero(images - jnp.mean(MUTABLE_ARRAY))


@dataclasses.dataclass
class UnhashableFunction:
    def __call__(self, scale, images):
        return apply_global(scale, images)


class NNXModule(nnx.Module):
    def __call__(self, images):
        return apply_global(1, images)


class LinenModule(linen.Module):
    def __call__(self, images):
        return apply_global(1, images)


class Shift(Defense):
    def shown(self, images, key):
        return subtract_threshold(images)


BASE = Classifier.from_fn(lambda _, images: compare_to_zero(images))
WRAPPERS = {
    "global": lambda: Classifier.from_fn(apply_global, 1.0),
    "array changed in place": lambda: Classifier.from_fn(apply_array, 1.0),
    "unhashable function": lambda: Classifier.from_fn(UnhashableFunction(), 1.0),
    "nnx": lambda: Classifier.from_flax(NNXModule()),
    "linen": lambda: Classifier.from_flax(LinenModule(), {}),
    "preprocessed": lambda: advjax.preprocessed(BASE, subtract_threshold),
    "eot": lambda: advjax.eot(BASE, subtract_threshold, draws=1),
    "defense": lambda: Shift()(BASE),
}


@pytest.fixture
def set_threshold(monkeypatch):
    def set_value(value):
        monkeypatch.setitem(globals(), "THRESHOLD", value)
        MUTABLE_ARRAY[:] = value

    return set_value


@jax.jit
def compute_logits(model):
    return model(IMAGES, key=jax.random.key(0))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_new_wrapper_reads_the_current_value(name, set_threshold):
    for threshold in (0.1, 0.7, 0.1):
        set_threshold(threshold)
        margins = compute_logits(WRAPPERS[name]())[:, 0]
        np.testing.assert_allclose(margins, 0.6 - threshold, atol=1e-5)


@pytest.mark.parametrize("name", WRAPPERS)
def test_an_unchanged_function_keeps_its_compiled_code(name):
    compute_logits(first := WRAPPERS[name]())
    assert jax.tree.structure(WRAPPERS[name]()) == jax.tree.structure(first)


def test_new_weights_keep_the_compiled_code():
    compute_logits(first := Classifier.from_fn(apply_global, 1.0))
    assert jax.tree.structure(Classifier.from_fn(apply_global, 2.0)) == jax.tree.structure(first)


def test_a_new_wrapper_reads_the_current_activations(set_threshold):
    def tap(_, images):
        return {"shifted": subtract_threshold(images)}

    compute_layers = jax.jit(lambda model: model.layers(IMAGES))
    for threshold in (0.1, 0.7):
        set_threshold(threshold)
        model = Classifier.from_fn(BASE.network.apply, activations=tap)
        np.testing.assert_allclose(compute_layers(model)["shifted"], 0.6 - threshold, atol=1e-6)


def test_a_new_wrapper_reads_the_current_derivative_rule(set_threshold):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (THRESHOLD * cotangent,))

    def apply(_, images):
        return compare_to_zero(identity(images))

    differentiate = jax.jit(lambda model: jax.grad(lambda x: model(x)[0, 0])(IMAGES)[0].sum())
    for threshold in (0.1, 0.7):
        set_threshold(threshold)
        np.testing.assert_allclose(differentiate(Classifier.from_fn(apply)), threshold, rtol=1e-6)


def test_a_new_wrapper_calls_the_current_callback():
    def build_callback(offset):
        return lambda images: np.asarray(images) - offset

    def apply(_, images):
        return compare_to_zero(jax.pure_callback(callback, images, images))

    for offset in (0.1, 0.7):
        callback = build_callback(np.float32(offset))
        margins = compute_logits(Classifier.from_fn(apply))[:, 0]
        np.testing.assert_allclose(margins, 0.6 - offset, atol=1e-6)


def test_a_function_wrapped_under_jit_is_called_once_for_each_pass():
    @jax.jit
    def count_calls(images):
        calls = []
        model = Classifier.from_fn(lambda _, x: calls.append(x) or compare_to_zero(x))
        advjax.preprocessed(model, jnp.sqrt)(images)
        return len(calls)

    assert count_calls(IMAGES) == 1


def test_the_verdict_reads_the_current_value_without_a_new_wrapper(set_threshold):
    set_threshold(0.1)
    model = WRAPPERS["global"]()
    assert advjax.predict(model, IMAGES).tolist() == [0, 0]
    set_threshold(0.7)
    assert advjax.evaluate(model, IMAGES, LABELS, eps=0).clean_accuracy == 0


@pytest.mark.parametrize("index", [1, np.int32(1), jnp.int32(1)])
def test_an_integer_in_params_stays_an_integer(index):
    model = Classifier.from_fn(lambda i, images: compare_to_zero(images) * jnp.arange(3)[i], index)
    assert jnp.issubdtype(model.replace(draws=2).params.dtype, jnp.integer)
    np.testing.assert_allclose(compute_logits(model)[:, 0], 0.6, atol=1e-6)


def test_an_integer_field_stays_an_integer():
    class Roll(Defense):
        shift: int

    assert type(Roll(shift=2).shift) is int

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import advjax
from advjax import Classifier, InputError, attacks
from tests.problems import CLASSES, KEY, SHAPE, affine, linear_problem

MODEL, IMAGES, LABELS = linear_problem()
ATTACK = attacks.FGSM(eps=0.1)


class NNXNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.hidden = nnx.Linear(np.prod(SHAPE), 5, rngs=rngs)
        self.norm = nnx.BatchNorm(5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.out = nnx.Linear(5, CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(self.norm(self.hidden(x.reshape(len(x), -1)))))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train=True, drop=False):
        x = linen.Dense(5, name="hidden")(x.reshape(len(x), -1))
        x = linen.BatchNorm(use_running_average=not train)(x)
        return linen.Dense(CLASSES, name="out")(linen.Dropout(0.5, deterministic=not drop)(x))


VARIABLES = LinenNet().init(KEY, IMAGES)


def nnx_net(**modes):
    module = NNXNet()
    module.eval()
    module.set_attributes(**modes)
    return module


def wrap(kind, **settings):
    if kind == "nnx":
        module = nnx_net()
        return Classifier.from_flax(module, **settings), module
    model = Classifier.from_flax(LinenNet(), VARIABLES, train=False, **settings)
    return model, lambda x: LinenNet().apply(VARIABLES, x, train=False)


both = pytest.mark.parametrize("kind", ["nnx", "linen"])


@both
def test_normalisation_is_inside_the_model(kind):
    mean, std = np.float32([0.1, 0.5, 0.9]), np.float32([0.2, 0.3, 0.4])
    model, bare = wrap(kind, mean=tuple(mean), std=std)
    np.testing.assert_allclose(model(IMAGES), bare((IMAGES - mean) / std), atol=1e-4)


@both
def test_activations_are_named_and_differentiable(kind):
    model, _ = wrap(kind)
    named = model.activations(IMAGES)
    assert named["hidden"].shape == (len(IMAGES), 5)
    np.testing.assert_allclose(named["out"], named["logits"])
    gradient = jax.jit(jax.grad(lambda x: model.activations(x)["hidden"][0, 0]))(IMAGES)
    kernel = model.params.get("params", model.params)["hidden"]["kernel"]
    np.testing.assert_allclose(gradient[0].ravel(), kernel[:, 0], atol=1e-6)


@both
def test_wrapping_again_compiles_nothing_and_attacks_work(kind):
    (first, _), (second, _) = wrap(kind), wrap(kind)
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert attacks.DeepFool()(first, IMAGES, advjax.predict(first, IMAGES)).broken.all()


def test_a_function_can_offer_activations():
    model = Classifier.from_fn(affine, MODEL.params, activations=lambda _, x: {"red": x[..., 0]})
    assert set(model.activations(IMAGES)) == {"red", "logits"}


def test_the_classifier_is_a_snapshot_of_the_module():
    model, module = wrap("nnx")
    before = model(IMAGES)
    module.out.bias[...] += 1
    module.train()
    np.testing.assert_array_equal(model(IMAGES), before)


def test_uint8_means_the_same_as_floats():
    pixels = np.random.default_rng(0).integers(0, 256, IMAGES.shape, np.uint8)
    labels = advjax.predict(MODEL, pixels)
    results = [ATTACK(MODEL, x, labels) for x in (pixels, pixels / np.float32(255))]
    np.testing.assert_array_equal(results[0].images, results[1].images)


@pytest.mark.parametrize(
    "model",
    [
        Classifier.from_flax(nnx_net(deterministic=False), random=True),
        Classifier.from_flax(LinenNet(), VARIABLES, train=False, drop=True, random=True),
    ],
)
def test_a_declared_random_model_follows_its_key(model):
    np.testing.assert_array_equal(model(IMAGES, key=KEY), model(IMAGES, key=KEY))
    assert (model(IMAGES, key=KEY) != model(IMAGES, key=jax.random.key(1))).any()
    with pytest.raises(InputError, match="key="):
        model(IMAGES)


def function(apply, **settings):
    return Classifier.from_fn(lambda params, x: apply(affine(params, x)), MODEL.params, **settings)


NOISE = np.random.default_rng(0)
BAD_MODELS = {
    "batch norm is in training mode.*eval": Classifier.from_flax(
        nnx_net(use_running_average=False)
    ),
    "dropout is in training mode.*eval": Classifier.from_flax(nnx_net(deterministic=False)),
    "batch norm is in training mode.*train=False": Classifier.from_flax(LinenNet(), VARIABLES),
    "dropout.*random=True": Classifier.from_flax(LinenNet(), VARIABLES, train=False, drop=True),
    "rest of the batch": function(lambda z: z - z.mean(axis=0)),
    "between calls": function(lambda z: z + NOISE.normal(size=z.shape)),
    "look like probabilities": function(jax.nn.softmax),
    "do not sum to 1": function(lambda z: z, outputs="probabilities"),
    "NaN": function(lambda z: z * jnp.nan),
    "two classes or more": function(lambda z: z[:, :1]),
    "must return one array": function(lambda z: (z, z)),
    "normalised for 2 channels": function(lambda z: z, mean=[0.5, 0.5]),
    "fails on images of shape": Classifier.from_fn(affine, {"w": np.ones((5, 4)), "b": np.ones(4)}),
    "Classifier.from_flax": NNXNet(),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_faulty_model_is_reported_before_any_attack(message):
    with pytest.raises(InputError, match=message):
        advjax.run(ATTACK, BAD_MODELS[message], IMAGES, LABELS)
    with pytest.raises(InputError, match=message):
        jax.jit(lambda x: ATTACK(BAD_MODELS[message], x, LABELS))(IMAGES)


def spoiled(value):
    images = IMAGES.copy()
    images[3, 0, 0, 0] = value
    return images


BAD_INPUTS = {
    "range from .* to 1.01,": {"images": spoiled(1.01)},
    "range from -0.01": {"images": spoiled(-0.01)},
    "Image 3 holds NaN": {"images": spoiled(np.nan)},
    "channels-first.*transpose": {"images": IMAGES.transpose(0, 3, 1, 2)},
    r"images\[None\]": {"images": IMAGES[0]},
    "empty": {"images": IMAGES[:0], "labels": LABELS[:0]},
    "type int64": {"images": (IMAGES * 255).astype(np.int64)},
    "from 0 to 3": {"labels": LABELS + 4},
    "range from -1": {"labels": 0 * LABELS - 1},
    "one-hot": {"labels": np.eye(CLASSES)[LABELS]},
    "integer class": {"labels": LABELS + 0.5},
    "targets range": {"targets": LABELS + 4},
    "its own label": {"targets": LABELS},
    "single key": {"key": 0},
}


@pytest.mark.parametrize("message", BAD_INPUTS)
@pytest.mark.parametrize("call", [ATTACK, ATTACK.perturb, lambda **x: advjax.run(ATTACK, **x)])
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(**{"model": MODEL, "images": IMAGES, "labels": LABELS} | BAD_INPUTS[message])


def test_rounding_just_outside_the_range_is_clipped():
    assert attacks.FGSM(eps=0)(MODEL, spoiled(-1e-6 / 2), LABELS).images[3, 0, 0, 0] == 0


@pytest.mark.parametrize("settings", [{"mean": 125.3}, {"std": 0}, {"outputs": "softmax"}])
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Classifier.from_fn(affine, MODEL.params, **settings)


def test_importing_loads_no_heavy_library():
    heavy = {"hydra", "tensorflow_datasets", "pandas", "matplotlib", "sklearn"}
    code = f"import sys; from advjax import *; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"

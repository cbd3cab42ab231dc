import functools
import json
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from advjax import Classifier, InputError, models
from tests.models.reference import Weights
from tests.problems import ASSETS, linear_problem, needs_assets, published

SHAPE = (8, 12, 3)
IMAGES = np.random.default_rng(0).random((3, *SHAPE), np.float32)
NETWORKS = {
    "mlp": {"hidden": [7]},
    "lenet": {"channels": [2, 3], "hidden": 7},
    "resnet": {"blocks": 1, "widths": [2, 2, 4], "strides": [1, 1, 2], "shortcut": "project"},
}
logits_of = jax.jit(lambda model, images, key=None: model(images, key=key))


@functools.cache
def initialised(name):
    network = functools.partial(models.ARCHITECTURES[name], SHAPE, 5, **NETWORKS[name])
    return nnx.jit(lambda: network(rngs=nnx.Rngs(0)))()


def build(name):
    module = nnx.clone(initialised(name))
    module.eval()
    return module


@pytest.mark.parametrize("name", NETWORKS)
def test_a_saved_model_keeps_its_logits_and_preprocessing(name, tmp_path):
    model = Classifier.from_flax(build(name), mean=(0.1, 0.2, 0.3), std=0.25)
    models.save(model, tmp_path / "new" / "model.safetensors")
    loaded = models.load(tmp_path / "new" / "model.safetensors")
    np.testing.assert_array_equal(logits_of(loaded, IMAGES), logits_of(model, IMAGES))
    assert jax.tree.structure(loaded) == jax.tree.structure(model)


def test_a_saved_random_model_stays_random(tmp_path):
    module, key = build("lenet"), jax.random.key(3)
    module.train()
    model = Classifier.from_flax(module, random=True, draws=7)
    models.save(model, tmp_path / "model")
    loaded = models.load(tmp_path / "model")
    np.testing.assert_array_equal(logits_of(loaded, IMAGES, key), logits_of(model, IMAGES, key))
    assert loaded.draws == 7


def test_a_network_built_with_named_streams_is_still_built_in(tmp_path):
    module = nnx.eval_shape(
        lambda: models.LeNet(SHAPE, 5, **NETWORKS["lenet"], rngs=nnx.Rngs(params=0, dropout=1))
    )
    nnx.update(module, nnx.to_pure_dict(nnx.state(usual := build("lenet"))))
    module.eval()
    models.save(Classifier.from_flax(module), tmp_path / "model")
    twins = models.load(tmp_path / "model"), Classifier.from_flax(usual)
    np.testing.assert_array_equal(*(logits_of(twin, IMAGES) for twin in twins))
    assert module.dropout.rngs.tag == "dropout"


def test_an_altered_built_in_network_is_not_rebuilt_as_the_original(tmp_path):
    module = build("lenet")
    module.conv1.padding = "CIRCULAR"
    models.save(Classifier.from_flax(module), tmp_path / "model")
    with pytest.raises(InputError, match="like="):
        models.load(tmp_path / "model")


def test_a_users_network_is_loaded_into_one_like_it(tmp_path):
    model, images, _ = linear_problem()
    models.save(model, tmp_path / "model")
    with pytest.raises(InputError, match="like="):
        models.load(tmp_path / "model")
    loaded = models.load(tmp_path / "model", like=linear_problem(seed=1)[0])
    np.testing.assert_array_equal(loaded(images), model(images))
    with pytest.raises(InputError, match="does not fit"):
        models.load(tmp_path / "model", like=linear_problem(classes=2)[0])
    with pytest.raises(InputError, match="from_flax"):
        models.load(tmp_path / "model", like=nnx.Dropout(0.5))


def return_inputs(params, images):
    return images


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "uint32", "bfloat16"])
def test_params_keep_their_dtypes(dtype, tmp_path):
    values = np.array([0, 2**24 + 1]).astype(jnp.dtype(dtype))  # float32 would round the second.
    for params in ({"array": values, "scalar": values[1]}, values[1]):
        model = Classifier.from_fn(return_inputs, params)
        models.save(model, tmp_path / "model")
        loaded = models.load(tmp_path / "model", like=model)
        chex.assert_trees_all_equal(loaded.params, jax.tree.map(jnp.asarray, params), strict=True)


@pytest.mark.parametrize("params", [{"a.b": 1, "a": {"b": 2}}, {"#0": 1}, {"__metadata__": 1}])
def test_params_whose_names_would_collide_are_not_saved(params, tmp_path):
    with pytest.raises(InputError, match="rename the keys"):
        models.save(Classifier.from_fn(return_inputs, params), tmp_path / "model")


def write_version_1(path, **changes):
    """The released format, spelt out, so that a change to it fails here."""
    header = {
        "version": 1,
        "architecture": {"name": "mlp", "image_shape": [1, 2, 1], "classes": 2, "hidden": []},
        "mean": [0.5],
        "std": [0.25],
        "outputs": "logits",
        "random": False,
        "draws": 20,
    }
    arrays = {"layers.0.kernel": np.float32([[1, 2], [3, 4]]), "layers.0.bias": np.float32([0, 1])}
    safetensors.numpy.save_file(arrays, path, {"advjax": json.dumps(header | changes)})
    return path


def test_format_version_1_opens(tmp_path):
    model = models.load(write_version_1(tmp_path / "model"))
    assert logits_of(model, np.float32([1, 0.75]).reshape(1, 1, 2, 1)).tolist() == [[5, 9]]


def test_a_new_process_opens_version_2_and_imports_only_our_classes(tmp_path):
    restricted = {"class": "defenses:Restricted", "fields": {"top_k": 1}}
    write_version_1(tmp_path / "defended", version=2, defenses=[restricted])
    write_version_1(tmp_path / "own", version=2, defenses=[{"class": "lab:Dim", "fields": {}}])
    (tmp_path / "lab.py").write_text("class Dim: ...")
    program = """
import sys, advjax.models
assert "advjax.defenses" not in sys.modules
print(repr(advjax.models.load("defended").params[1].top_k))
try:
    advjax.models.load("own")
except ValueError as error:
    print(error, "lab" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.splitlines() == [
        "1",
        "The file holds a lab:Dim; import its class, or upgrade advjax. False",
    ]


def test_bad_files_are_named(tmp_path):
    (tmp_path / "cut").write_bytes(write_version_1(tmp_path / "whole").read_bytes()[:-4])
    safetensors.numpy.save_file({"weight": np.ones(2)}, tmp_path / "foreign")
    write_version_1(tmp_path / "newer", version=3)
    write_version_1(tmp_path / "code", architecture={"name": "os.system"})
    write_version_1(tmp_path / "mean", mean="grey")
    write_version_1(tmp_path / "defence", defenses=[5])
    messages = {
        "absent": "no model file",
        "cut": "not a whole",
        "foreign": "load_torch",
        "newer": "upgrade",
        "code": "damaged header",
        "mean": "damaged header",
        "defence": "damaged header",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            models.load(tmp_path / name)


@pytest.mark.parametrize(("shape", "images"), [(SHAPE, IMAGES), (SHAPE[:2], IMAGES[..., :1])])
def test_pytorch_weights_are_reordered_for_flattening(shape, images, tmp_path):
    rng = np.random.default_rng(0)
    weight, bias = rng.normal(size=(5, np.prod(shape))), rng.normal(size=5)
    path = tmp_path / "torch"
    safetensors.numpy.save_file({"module.fc.weight": weight, "module.fc.bias": bias}, path)
    module = nnx.eval_shape(lambda: models.MLP(shape, 5, hidden=(), rngs=nnx.Rngs(0)))
    model = models.load_torch(module, path, rename={"layers.0": "fc"})
    expected = images.transpose(0, 3, 1, 2).reshape(3, -1) @ weight.T + bias
    np.testing.assert_allclose(logits_of(model, images), expected, atol=1e-4)
    with pytest.raises(InputError, match=r"fc\.bias is \(5,\) in the file and absent"):
        models.load_torch(module, path)
    with pytest.raises(InputError, match="flattened="):
        models.load_torch(module.layers[0], path)
    for flattened, message in [
        ({"fc": 3}, "no such dense layer"),
        ({"layers": 3}, "no such dense layer"),
        ({"layers.0": 5}, "no map of 5 channels"),
        ({"layers.0": 0}, "whole number"),
    ]:
        with pytest.raises(InputError, match=message):
            models.load_torch(module, path, rename={"layers.0": "fc"}, flattened=flattened)


class NormalisedDense(nnx.Module):
    def __init__(self, rngs):
        size = np.prod(SHAPE)
        self.norm, self.fc = nnx.BatchNorm(size, rngs=rngs), nnx.Linear(size, 5, rngs=rngs)

    def __call__(self, x):
        return self.fc(self.norm(x.reshape(len(x), -1)))


def test_a_normalisation_of_the_flattened_map_must_be_declared_and_is_reordered(tmp_path):
    weights, inputs = Weights(), IMAGES.transpose(0, 3, 1, 2).reshape(3, -1)
    expected = weights.dense("fc", weights.batch_norm("norm", inputs), 5)
    safetensors.numpy.save_file(weights, path := tmp_path / "torch")
    module = nnx.eval_shape(lambda: NormalisedDense(nnx.Rngs(0)))
    with pytest.raises(InputError, match='Add "norm": 3 to flattened'):
        models.load_torch(module, path, flattened={"fc": 3})
    model = models.load_torch(module, path, flattened={"fc": 3, "norm": 3})
    np.testing.assert_allclose(logits_of(model, IMAGES), expected, atol=1e-4)


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_a_transposed_convolution_keeps_pytorchs_meaning(transpose_kernel, tmp_path):
    weight = np.random.default_rng(0).normal(size=(3, 3, 2, 2))
    safetensors.numpy.save_file({"layers.0.weight": weight}, tmp_path / "torch")

    def build_module():
        options = {"padding": "VALID", "use_bias": False, "transpose_kernel": transpose_kernel}
        layer = nnx.ConvTranspose(3, 3, (2, 2), 2, **options, rngs=nnx.Rngs(0))
        return nnx.Sequential(layer, lambda x: x.reshape(len(x), -1))

    model = models.load_torch(nnx.eval_shape(build_module), tmp_path / "torch", flattened={})
    # With a stride of its size, each pixel becomes one weighted copy of the kernel.
    expected = np.einsum("nhwc,coij->nhiwjo", IMAGES, weight).reshape(3, -1)
    np.testing.assert_allclose(logits_of(model, IMAGES), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lenet", {"image_shape": (8, 8)}),
        ("resnet", {"image_shape": (8, 8)}),
        ("mlp", {"image_shape": 64}),
        ("mlp", {"classes": 0}),
        ("mlp", {"hidden": 7}),
        ("lenet", {"channels": [2, 0]}),
        ("resnet", {"hidden": 0}),
        ("resnet", {"strides": [1, 1, 2, 0.5]}),
        ("preact_resnet", {"blocks": [1, 0]}),
    ],
)
def test_impossible_sizes_are_refused(name, changes):
    arguments = {"image_shape": SHAPE, "classes": 5, "rngs": None} | changes
    with pytest.raises(InputError, match=f"{next(iter(changes))} is"):
        models.ARCHITECTURES[name](**arguments)


@needs_assets
@pytest.mark.parametrize("name", models.PUBLISHED)
def test_published_models_reproduce_pytorchs_logits(name, tmp_path):
    model, images, _ = published(name, 64)
    models.save(model, tmp_path / "model")
    logits = jax.jit(lambda model: model(images))
    for version in (model, models.load(tmp_path / "model")):
        expected = np.load(ASSETS / "models" / f"{name}.logits.npy")
        np.testing.assert_allclose(logits(version), expected, atol=1e-4)

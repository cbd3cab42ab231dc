import functools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from scipy import stats
from scipy.spatial import distance

from advjax import InputError, models, training
from advjax.models.weights import read_safetensors
from tests.models.reference import Weights, relu, silu

IMAGES = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
INPUTS = ((IMAGES - 0.4) / 0.2).transpose(0, 3, 1, 2)
PADDED_INPUTS = (np.pad(IMAGES.transpose(0, 3, 1, 2), [(0, 0)] * 2 + [(2, 2)] * 2) - 0.4) / 0.2
STATISTICS = {"mean": 0.4, "std": 0.2}
logits_of = jax.jit(lambda model: model(IMAGES))


def block(w, x, names, outputs, stride, f=relu, raw=False, padding=None, shortcut=(1, None)):
    bn1, conv1, bn2, conv2, projection = names
    activated = f(w.batch_norm(bn1, x))
    y = f(w.batch_norm(bn2, w.conv(conv1, activated, outputs, 3, stride, padding)))
    if x.shape != y.shape:
        x = w.conv(projection, x if raw else activated, outputs, shortcut[0], stride, shortcut[1])
    return x + w.conv(conv2, y, outputs, 3)


def trades(w, inputs=INPUTS, cosine=False, bias=False):
    x = w.conv("conv1", inputs, 16, 3)
    for stage, i in np.ndindex(3, 2):
        parts = ("bn1", "conv1", "bn2", "conv2", "convShortcut")
        names = [f"block{stage + 1}.layer.{i}.{part}" for part in parts]
        x = block(w, x, names, 32 << stage, 2 if stage and not i else 1)
    w.array("sub_block1.layer.0.conv1.weight", 32, 16, 3, 3)
    features = relu(w.batch_norm("bn1", x)).mean((2, 3))
    logits = w.dense("fc", features, 5, bias)
    return 1 - distance.cdist(features, w["fc.weight"], "cosine") if cosine else logits


def deepmind_wide(w, inputs=INPUTS):
    x = w.conv("init_conv", inputs, 16, 3)
    for stage in range(3):
        parts = ("batchnorm_0", "conv_0", "batchnorm_1", "conv_1", "shortcut")
        names = [f"layer.{stage}.block.0.{part}" for part in parts]
        x = block(w, x, names, 16 << stage, 2 if stage else 1, silu, False, stage and (0, 1))
    return w.dense("logits", silu(w.batch_norm("batchnorm", x)).mean((2, 3)), 5)


def deepmind_preact(w):
    x = w.conv("conv_2d", INPUTS, 4, 3)
    for stage in range(3):
        parts = ("batchnorm_0", "conv_2d_1", "batchnorm_1", "conv_2d_2", "shortcut")
        names, pad = [f"layer_{stage}.0.{part}" for part in parts], stage and (0, 1)
        x = block(w, x, names, 4 << stage, 2 if stage else 1, relu, True, pad, (3, pad))
    return w.dense("logits", relu(w.batch_norm("batchnorm", x)).mean((2, 3)), 5)


def preact(w, raw=False):
    x = w.conv("conv1", INPUTS, 4, 3)
    for stage, i in [(0, 0), (1, 0), (1, 1)]:
        parts = ("bn1", "conv1", "bn2", "conv2", "shortcut.0")
        names = [f"layer{stage + 1}.{i}.{part}" for part in parts]
        x = block(w, x, names, 4 << stage, 2 if stage and not i else 1, raw=raw)
    return w.dense("linear", (x if raw else relu(w.batch_norm("bn", x))).mean((2, 3)), 5)


def saved(network, path, prefix="", **changes):
    expected = network(weights := Weights())
    arrays = {prefix + k: v for k, v in (weights | changes).items() if v is not None}
    safetensors.numpy.save_file(arrays, path)
    return expected


@pytest.mark.parametrize(
    ("network", "options"),
    [
        (trades, {"head": "linear"}),
        (lambda w: trades(w, cosine=True), {"head": "cosine"}),
        (lambda w: deepmind_wide(w, PADDED_INPUTS), {"activation": "silu", "input_padding": 2}),
        (deepmind_wide, {"activation": "swish"}),
        (deepmind_preact, {"activation": "relu"}),
        (preact, {"shortcut": "activated"}),
        (lambda w: preact(w, raw=True), {"shortcut": "raw"}),
    ],
)
def test_each_layout_matches_numpy_and_can_be_saved(network, options, tmp_path):
    expected = saved(network, tmp_path / "torch", "module.model.")
    models.save(models.load_resnet(tmp_path / "torch", **options, **STATISTICS), tmp_path / "ours")
    logits = logits_of(models.load(tmp_path / "ours"))
    np.testing.assert_allclose(logits, expected, atol=1e-5 * np.abs(expected).max())


def test_a_wide_resnet_whose_header_lacks_the_newer_options_opens(tmp_path):
    expected = saved(deepmind_wide, path := tmp_path / "model")
    models.save(models.load_resnet(path, activation="silu", **STATISTICS), path)
    arrays, metadata = read_safetensors(path)
    header = json.loads(metadata["advjax"])
    for name in ("head", "standardize", "input_padding", "input_padding_value"):
        del header["architecture"][name]
    safetensors.numpy.save_file(arrays, path, {"advjax": json.dumps(header)})
    logits = logits_of(models.load(path))
    np.testing.assert_allclose(logits, expected, atol=1e-5 * np.abs(expected).max())


def test_per_image_standardisation_matches_numpy(tmp_path):
    images = np.stack([IMAGES[0], 0.5 + IMAGES[1] / 100, np.zeros_like(IMAGES[0])])
    # The deviations of the last two images are below the minimum, 1/sqrt(192).
    inputs = (images - images.mean((1, 2, 3), keepdims=True)) * 192**0.5
    inputs[0] = stats.zscore(images[0], axis=None, ddof=1)
    network = functools.partial(trades, inputs=inputs.transpose(0, 3, 1, 2), bias=True)
    expected = saved(network, tmp_path / "torch")
    model = models.load_resnet(tmp_path / "torch", standardize=True)

    def compute_loss(images):
        logits = model(images)
        return logits[:, 0].sum(), logits

    gradient, logits = jax.jit(jax.grad(compute_loss, has_aux=True))(images)
    np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
    assert np.isfinite(gradient).all()


def test_a_mean_and_std_in_the_file_are_used(tmp_path):
    buffers = {"mu": np.full((1, 3, 1, 1), 0.4), "sigma": np.full((1, 3, 1, 1), 0.2)}
    expected = saved(preact, tmp_path / "torch", **buffers)
    model = models.load_resnet(tmp_path / "torch", shortcut="activated")
    np.testing.assert_allclose(logits_of(model), expected, atol=1e-4)
    with pytest.raises(InputError, match="but the file has"):
        models.load_resnet(tmp_path / "torch", shortcut="activated", mean=0.5)


@pytest.mark.parametrize(
    ("network", "changes", "options", "message"),
    [
        (preact, {}, {}, 'shortcut="activated" or "raw"'),
        (deepmind_preact, {}, {}, "activation=.*mean and std"),
        (preact, {}, {"shortcut": "raw"}, r"give mean and std \(0 and 1 for none\)"),
        (lambda w: trades(w, bias=True), {}, {}, "give mean and std .*standardize=True"),
        (lambda w: trades(w, bias=True), {"mu": np.zeros(3)}, {}, "give mean and std"),
        (trades, {"mu": np.zeros(3), "sigma": np.ones(3)}, {}, 'head="linear" or "cosine"'),
        (lambda w: trades(w, bias=True), {}, {"head": "cosine", **STATISTICS}, "has no bias"),
        (lambda w: deepmind_wide(w, INPUTS[:, :1]), {}, STATISTICS, "input_padding=0 or"),
        (preact, {}, {"standardize": True}, "no option standardize"),
        (preact, {}, {"mean": "grey"}, "mean is 'grey'"),
        (preact, {}, {"shortcut": "raw", "activation": "tanh", **STATISTICS}, "choose one of"),
        (preact, {"bn.running_var": None}, {"shortcut": "raw", **STATISTICS}, "var is absent"),
        (preact, {"linear.weight": None}, {"shortcut": "raw"}, "not a whole ResNet"),
        (preact, {"model.linear.bias": np.ones(5)}, {}, "two arrays"),
        (preact, {"layer2.0.shortcut.1.weight": np.ones(8)}, {}, "known layout"),
    ],
)
def test_nothing_is_guessed(network, changes, options, message, tmp_path):
    saved(network, tmp_path / "torch", **changes)
    with pytest.raises(InputError, match=message):
        models.load_resnet(tmp_path / "torch", **options)


@pytest.mark.parametrize("depth", [11, 4, 6 * 10**9 + 4])
def test_impossible_depths_are_refused(depth):
    with pytest.raises(InputError, match="give"):
        models.WideResNet((8, 8, 3), 2, depth=depth, rngs=nnx.Rngs(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("wide_resnet", {"depth": 10}), ("preact_resnet", {"blocks": [1, 1]})]
)
def test_they_train_and_are_saved(name, options, tmp_path):
    _, images, labels = models.toy_problem(96)
    module = models.ARCHITECTURES[name]((4, 4, 3), 3, width=2, **options, rngs=nnx.Rngs(0))
    model = training.fit(module, images, labels, key=jax.random.key(0), epochs=160, **STATISTICS)
    models.save(model, tmp_path / "model")
    assert (models.load(tmp_path / "model")(images).argmax(1) == labels).all()

import shutil
import sys
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import linen, nnx, traverse_util
from flax.training import train_state

import advjax
from advjax import Classifier, InputError, defenses, models
from tests.models.reference import Weights

IMAGES = np.random.default_rng(0).random((3, 2, 2, 3), np.float32)
logits_of = jax.jit(lambda model: model(IMAGES))


class Net(nnx.Module):
    def __init__(self, depth=1, *, rngs):
        self.layers = nnx.List([nnx.Linear(3, 3, rngs=rngs) for _ in range(depth)])
        self.norm, self.dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, gain=1):
        for layer in self.layers:
            x = layer(x)
        return gain * self.dropout(self.norm(x)).mean(axis=(1, 2))


class LinenNet(linen.Module):
    widths: tuple = (3,)

    @linen.compact
    def __call__(self, x, train):
        for width in self.widths:
            x = linen.Dense(width)(x)
        return linen.BatchNorm(use_running_average=not train)(x).mean(axis=(1, 2))


class TrainState(train_state.TrainState):
    batch_stats: Any = None
    ema_params: Any = None


def trained(tree, seed=1):
    """Far from any initial value, batch statistics included."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.uniform(1, 2, x.shape), jnp.float32), tree)


def trained_net(depth=1, seed=1):
    net = Net(depth, rngs=nnx.Rngs(0))
    nnx.update(net, trained(nnx.state(net, (nnx.Param, nnx.BatchStat)), seed))
    net.eval()
    return net


def blank(depth=1):
    return nnx.eval_shape(lambda: Net(depth, rngs=nnx.Rngs(0)))


def variables_of(module):
    return trained(jax.eval_shape(lambda: module.init(jax.random.key(0), IMAGES, False)))


def state_of(params, **others):
    return TrainState.create(apply_fn=None, params=params, tx=optax.adam(1.0), **others)


def orbax(tree, path):
    ocp.PyTreeCheckpointer().save(path, tree)
    return path


def flat_file(tree, path, separator="/"):
    flat = traverse_util.flatten_dict(tree)
    arrays = {separator.join(map(str, at)): np.asarray(x) for at, x in flat.items()}
    safetensors.numpy.save_file(arrays, path)
    return path


def weights_of(net):
    return nnx.to_pure_dict(nnx.state(net, nnx.Not(nnx.RngState)))


def with_optimizer(net):
    optimizer = nnx.Optimizer(net, optax.adam(1.0), wrt=nnx.Param)
    return {"model": nnx.state(net), "optimizer": nnx.state(optimizer), "note": "text"}


NNX_WRITERS = {
    "state": lambda net, path: orbax(nnx.state(net), path),
    "pure": lambda net, path: orbax(weights_of(net), path),
    "with optimizer": lambda net, path: orbax(with_optimizer(net), path),
    "train state": lambda net, path: orbax(
        state_of(nnx.state(net, nnx.Param), batch_stats=nnx.state(net, nnx.BatchStat)), path
    ),
    "slashes": lambda net, path: flat_file(weights_of(net), path),
    "dots": lambda net, path: flat_file(weights_of(net), path, "."),
    "ours": lambda net, path: models.save(Classifier.from_flax(net), path),
}


@pytest.mark.parametrize("writer", NNX_WRITERS)
def test_an_nnx_module_gets_its_weights_back(writer, tmp_path):
    NNX_WRITERS[writer](net := trained_net(), tmp_path / "saved")
    model = models.load_checkpoint(blank(), tmp_path / "saved")
    np.testing.assert_allclose(logits_of(model), net(IMAGES), rtol=1e-5)


LINEN_WRITERS = {
    "variables": orbax,
    "train state": lambda v, path: orbax(
        {"model": state_of(**v, ema_params=trained(v["params"], 2))}, path
    ),
    "variables as params": lambda v, path: orbax(state_of(v), path),
    "slashes": flat_file,
    "ours": lambda v, path: models.save(Classifier.from_flax(LinenNet(), v, train=False), path),
}


@pytest.mark.parametrize("writer", LINEN_WRITERS)
def test_a_linen_module_gets_its_weights_back(writer, tmp_path):
    LINEN_WRITERS[writer](variables := variables_of(LinenNet()), tmp_path / "saved")
    model = models.load_checkpoint(LinenNet(), tmp_path / "saved", train=False)
    expected = LinenNet().apply(variables, IMAGES, False)
    np.testing.assert_allclose(logits_of(model), expected, rtol=1e-5)
    assert set(model.params) == {"params", "batch_stats"}
    assert "Dense_0" in jax.eval_shape(model.activations, IMAGES)


def test_a_manager_gives_its_latest_step_or_the_one_named(tmp_path):
    nets = {step: trained_net(seed=step) for step in (9, 10)}
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, net in nets.items():
            manager.save(step, args=ocp.args.StandardSave(nnx.state(net)))
    shutil.copytree(tmp_path / "9", unfinished := tmp_path / "11.orbax-checkpoint-tmp")
    for folder, step in {"": 10, "9": 9, "9/default": 9}.items():
        model = models.load_checkpoint(blank(), tmp_path / folder)
        np.testing.assert_allclose(logits_of(model), nets[step](IMAGES), rtol=1e-5)
    with pytest.raises(InputError, match="did not finish"):
        models.load_checkpoint(blank(), unfinished)
    (tmp_path / "10" / "default" / "_METADATA").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        models.load_checkpoint(blank(), tmp_path)


def test_one_of_several_models_must_be_chosen(tmp_path):
    nets = {"last": trained_net(), "best": trained_net(seed=2)}
    items = {name: ocp.args.StandardSave(nnx.state(net)) for name, net in nets.items()}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({})))
    with pytest.raises(InputError, match='within="best" or within="last"'):
        models.load_checkpoint(blank(), tmp_path)
    model = models.load_checkpoint(blank(), tmp_path, within="best")
    np.testing.assert_allclose(logits_of(model), nets["best"](IMAGES), rtol=1e-5)


def test_every_weight_must_find_its_place(tmp_path):
    deep = variables_of(LinenNet((3, 3)))
    params = nnx.to_pure_dict(nnx.state(trained_net(), nnx.Param))
    for module, tree, message in [
        (Net(rngs=nnx.Rngs(0)), params, "norm/mean is absent in the file"),
        (blank(2), weights_of(trained_net()), "layers/1/bias is absent in the file"),
        (blank(), weights_of(trained_net(2)), "layers/1/bias .* absent in the network"),
        (LinenNet(), deep, "Dense_1/bias .* absent in the network"),
        (LinenNet((3, 4)), deep, r"\(3,\) in the file and \(4,\)"),
        (LinenNet((3, 3)), deep["params"], "BatchNorm_0/mean is absent in the file"),
    ]:
        options = {"train": False} if isinstance(module, LinenNet) else {}
        path = flat_file(tree, tmp_path / "saved")
        with pytest.raises(InputError, match=message):
            advjax.predict(models.load_checkpoint(module, path, **options), IMAGES)
    with pytest.raises(InputError, match="no Orbax checkpoint"):
        models.load_checkpoint(blank(), tmp_path)


def test_a_saved_model_keeps_its_preprocessing_and_defences(tmp_path):
    model = defenses.Restricted(top_k=1)(Classifier.from_flax(trained_net(), mean=0.3))
    models.save(model, path := tmp_path / "saved")
    np.testing.assert_array_equal(
        logits_of(models.load_checkpoint(blank(), path)), logits_of(model)
    )
    for given, message in [
        ({"mean": 0.5}, "own mean"),
        ({"random": True}, "random=False"),
        ({"outputs": "probabilities"}, "leave out outputs"),
    ]:
        with pytest.raises(InputError, match=message):
            models.load_checkpoint(blank(), path, **given)


def test_integer_and_boolean_variables_are_restored_exactly(tmp_path):
    net = trained_net()
    net.order, net.mask = nnx.Variable(jnp.zeros(2, int)), nnx.Variable(jnp.zeros(2, bool))
    expected = {"order": np.int32([2**24 + 1, 0]), "mask": np.array([True, False])}
    model = models.load_checkpoint(net, flat_file(weights_of(net) | expected, tmp_path / "saved"))
    for name, values in expected.items():
        np.testing.assert_array_equal(model.params[name], values, strict=True)
    for values in ([0.5, 1], [2**40, 0]):
        path = flat_file(weights_of(net) | {"order": values}, tmp_path / "saved")
        with pytest.raises(InputError, match=r"order is .* int32 cannot hold"):
            models.load_checkpoint(net, path)


@pytest.fixture
def lab(monkeypatch):
    package = types.ModuleType("lab")
    vars(package).update(Net=Net, LinenNet=LinenNet, deep=lambda rngs: Net(2, rngs=rngs), x=1)
    monkeypatch.setitem(sys.modules, "lab", package)


def test_own_modules_are_found_by_import_path(lab, tmp_path):
    path = flat_file(weights_of(net := trained_net(2)), tmp_path / "nnx")
    for name, arguments in {"lab.Net": {"depth": 2}, "lab:deep": None}.items():
        model = models.load_own(name, path, arguments=arguments, options={"gain": 3}, std=0.5)
        np.testing.assert_allclose(logits_of(model), 3 * net(2 * IMAGES), rtol=1e-5)
    model = models.load_own("lab:deep", path, random=True)
    draw = jax.jit(lambda seed: model(IMAGES, key=jax.random.key(seed)))
    assert (draw(0) != draw(1)).any()

    module = LinenNet((4, 3))
    path = flat_file(variables := variables_of(module), tmp_path / "linen")
    settings = {"arguments": {"widths": [4, 3]}, "options": {"train": False}}
    model = models.load_own("lab.LinenNet", path, **settings)
    np.testing.assert_allclose(logits_of(model), module.apply(variables, IMAGES, False), rtol=1e-5)


def test_own_modules_take_pytorch_weights(lab, tmp_path):
    w = Weights()
    expected = w.batch_norm("norm", w.dense("fc", IMAGES, 3).transpose(0, 3, 1, 2)).mean((2, 3))
    safetensors.numpy.save_file(w, path := tmp_path / "torch")
    model = models.load_own(
        "lab.Net", path, layout="torch", flattened={}, rename={"layers.0": "fc"}
    )
    np.testing.assert_allclose(logits_of(model), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("lab.Absent", {}, "Cannot import"),
        ("no such", {}, "Cannot import"),
        ("lab.x", {}, "name a class or a function"),
        ("collections.Counter", {}, "not a Flax module"),
        ("lab.Net", {"arguments": {"dept": 2}}, "dept"),
        ("lab.Net", {"arguments": [2]}, "dict of keywords"),
        ("lab.Net", {"flattened": {}}, "flattened and rename"),
        ("lab.LinenNet", {"layout": "torch"}, "needs an NNX module"),
    ],
)
def test_bad_import_paths_and_arguments_are_named(lab, name, settings, message):
    with pytest.raises(InputError, match=message):
        models.load_own(name, "unread", **settings)

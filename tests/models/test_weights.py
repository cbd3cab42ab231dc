import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from advjax import InputError, models
from advjax.models.weights import read_safetensors

INDEX_NAME = "model.safetensors.index.json"
SHARD_NAMES = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
KERNEL, BIAS = np.float32([[1, 2], [3, 4]]), np.float32([0, 1])
ARRAYS = {"layers.0.kernel": KERNEL, "layers.0.bias": BIAS}


def write_index(directory, weight_map):
    (directory / INDEX_NAME).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_shards(directory, arrays=ARRAYS, shard_names=SHARD_NAMES, metadata=None):
    weight_map = dict(zip(arrays, shard_names, strict=True))
    for name, shard_name in weight_map.items():
        safetensors.numpy.save_file({name: arrays[name]}, directory / shard_name, metadata)
    write_index(directory, weight_map)


def build_module():
    return nnx.eval_shape(lambda: models.MLP((1, 2, 1), 2, hidden=(), rngs=nnx.Rngs(0)))


def compute_logits(model):
    return jax.jit(lambda model: model(np.float32([1, 0.5]).reshape(1, 1, 2, 1)))(model).tolist()


@pytest.mark.parametrize("file_name", ["", INDEX_NAME])
def test_loaders_accept_an_index_or_its_directory(file_name, tmp_path):
    path, expected = tmp_path / file_name, [[2.5, 5]]
    write_shards(tmp_path, {"layers.0.weight": KERNEL.T.copy(), "layers.0.bias": BIAS})
    assert compute_logits(models.load_torch(build_module(), path)) == expected
    write_shards(tmp_path)
    model = models.load_checkpoint(build_module(), path)
    assert compute_logits(model) == expected
    models.save(model, tmp_path / "saved")
    write_shards(tmp_path, metadata=read_safetensors(tmp_path / "saved")[1])
    assert compute_logits(models.load(path)) == expected


def test_shards_may_be_symlinks_as_in_the_hub_cache(tmp_path):
    write_shards(tmp_path)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in [INDEX_NAME, *SHARD_NAMES]:
        (snapshot / name).symlink_to(tmp_path / name)
    np.testing.assert_equal(read_safetensors(snapshot)[0], ARRAYS)


@pytest.mark.parametrize("name", ["../outside", "{root}/outside", "..\\outside", "..", "", "\0", 3])
def test_a_shard_name_cannot_escape_the_directory(name, tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "outside")
    (directory := tmp_path / "export").mkdir()
    name = name.format(root=tmp_path) if isinstance(name, str) else name
    write_index(directory, dict.fromkeys(ARRAYS, name))
    with pytest.raises(InputError, match="not a plain file name"):
        read_safetensors(directory)


def test_a_missing_shard_is_named(tmp_path):
    write_shards(tmp_path)
    (tmp_path / SHARD_NAMES[1]).unlink()
    with pytest.raises(InputError, match=f"missing: {SHARD_NAMES[1]}"):
        models.load_checkpoint(build_module(), tmp_path)


def test_a_single_shard_is_refused(tmp_path):
    write_shards(tmp_path, shard_names=["first", "second"])
    with pytest.raises(InputError, match=f"shards first, second; give .*{INDEX_NAME}"):
        read_safetensors(tmp_path / "first")
    write_shards(tmp_path)
    (tmp_path / INDEX_NAME).unlink()
    with pytest.raises(InputError, match=r"2 shards model-\*-of-00002"):
        read_safetensors(tmp_path / SHARD_NAMES[0])
    with pytest.raises(InputError, match=f"no shard index.*{', '.join(SHARD_NAMES)}"):
        models.load_checkpoint(build_module(), tmp_path)


def test_a_shard_must_match_its_index(tmp_path):
    write_shards(tmp_path)
    safetensors.numpy.save_file(ARRAYS, tmp_path / SHARD_NAMES[0])
    with pytest.raises(InputError, match=r"disagree on the arrays layers\.0\.bias"):
        read_safetensors(tmp_path)


def test_a_directory_with_two_sets_of_weights_is_ambiguous(tmp_path):
    write_shards(tmp_path)
    safetensors.numpy.save_file(ARRAYS, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"one of model.safetensors, {INDEX_NAME}"):
        read_safetensors(tmp_path)


@pytest.mark.parametrize(
    "content",
    ["", "[]", "{}", '{"weight_map": {}}', '{"weight_map": {"a": []}}', "[" * 10**5],
    ids=lambda content: content[:30],
)
def test_a_damaged_index_is_refused_and_blocks_no_other_file(content, tmp_path):
    (tmp_path / INDEX_NAME).write_text(content)
    with pytest.raises(InputError, match="weight_map"):
        read_safetensors(tmp_path)
    safetensors.numpy.save_file(ARRAYS, tmp_path / "other")
    np.testing.assert_equal(read_safetensors(tmp_path / "other")[0], ARRAYS)

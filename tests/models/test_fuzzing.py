"""Any model file or checkpoint gives a result or an InputError, and names no code that is run.

Set ADVJAX_FUZZ_CASES for a longer run.
"""

import contextlib
import json
import os
import random
import shutil
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import linen, nnx

from advjax import Classifier, InputError, defenses, detectors, models
from advjax.detectors.guards import Guard
from advjax.detectors.statistical.softmax import FittedSoftmax
from advjax.models.weights import read_safetensors

CASE_COUNT = int(os.environ.get("ADVJAX_FUZZ_CASES", "40"))
IMAGES = np.zeros((1, 4, 4, 1), np.float32)
SCALARS = [None, True, 0, -1, 1, 3, 999, 10**9, 2**63, 10**400, 0.5, np.nan, np.inf, "", "#0"]
NAMES = ["mlp", "resnet", "wide_resnet", "this:s", "os:system", "core:Classifier", "attacks:PGD"]
CONTAINERS = [[], {}, [0], [[1]], [2] * 500, {"array": "#0"}, {"key": "#0"}, {"tuple": []}]
ARCHITECTURE_OPTIONS = {
    "mlp": {"hidden": [2]},
    "lenet": {"channels": [1, 1], "hidden": 2},
    "resnet": {"blocks": 1, "widths": [1, 1], "strides": [1, 2]},
    "wide_resnet": {"depth": 10, "width": 1},
    "preact_resnet": {"blocks": [1], "width": 1},
}


def list_slots(node):
    """Every (container, key) pair in a JSON value."""
    if not isinstance(node, dict | list):
        return []
    keys = list(node) if isinstance(node, dict) else range(len(node))
    return [slot for key in keys for slot in [(node, key), *list_slots(node[key])]]


def mutate_json(text, rng):
    """Replaces, deletes, wraps or transplants one or two values."""
    root = [json.loads(text)]
    for _ in range(rng.randint(1, 2)):
        slots = list_slots(root)
        (container, key), (source, source_key) = rng.choice(slots), rng.choice(slots)
        literal = rng.choice(SCALARS + NAMES + CONTAINERS)
        value = rng.choice([literal, literal, literal, source[source_key], [container[key]]])
        if rng.random() < 0.15 and container is not root:
            del container[key]
        else:
            container[key] = json.loads(json.dumps(value))
    return json.dumps(root[0])


def mutate_bytes(content, rng):
    index = rng.randrange(len(content) + 1)
    replacement = rng.choice([b"", b"9", b"99999999", b'"', b"[" * 5000, rng.randbytes(1)])
    return content[:index] + replacement + rng.choice([content[index + 1 :]] * 5 + [b""])


def mutate_table(content, rng):
    """Mutates the JSON table of a safetensors file, and keeps its length prefix valid."""
    end = 8 + int.from_bytes(content[:8], "little")
    text = content[8:end].decode()
    dtype = rng.choice(["I32", "U32", "F8_E4M3", "F4", "C64", "BF16"])
    table = rng.choice([mutate_json(text, rng), text.replace("F32", dtype, 1)]).encode()
    return len(table).to_bytes(8, "little") + table + content[end:]


def mutate_arrays(arrays, rng):
    arrays, name = dict(arrays), rng.choice(sorted(arrays))
    array = arrays[name] if rng.random() < 0.3 else arrays.pop(name)
    names = [name] * 4 + ["", "value", "params", f"{name}.value", f"params.{name}", "a." * 10**4]
    names += [name.rpartition(".")[0], name.replace(".", "/"), "#0"]
    dtype = rng.choice([bool, np.int8, np.uint64, np.float16, np.complex64])
    values = [array, array.astype(dtype), np.array(1), array[..., None], np.zeros((0, 10**9))]
    return arrays | {rng.choice(names): rng.choice(values)}


def write_mutant(source_path, path, rng):
    arrays, metadata = read_safetensors(source_path)
    choice = rng.random()
    if choice < 0.6 and metadata:
        safetensors.numpy.save_file(arrays, path, {"advjax": mutate_json(metadata["advjax"], rng)})
    elif choice < 0.8:
        safetensors.numpy.save_file(mutate_arrays(arrays, rng), path, metadata)
    else:
        mutate = rng.choice([mutate_bytes, mutate_table])
        path.write_bytes(mutate(source_path.read_bytes(), rng))


def build_module(name="mlp"):
    architecture, options = models.ARCHITECTURES[name], ARCHITECTURE_OPTIONS[name]
    module = nnx.eval_shape(lambda: architecture((4, 4, 1), 2, **options, rngs=nnx.Rngs(0)))
    module = models.layers.for_inference(module)
    state = nnx.state(module, (nnx.Param, nnx.BatchStat))
    nnx.update(module, jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), state))
    return module


def build_guarded_model():
    model = Classifier.from_flax(build_module(), mean=0.5, std=0.25)
    fitted = FittedSoftmax(model=defenses.Median()(model), statistic="max", threshold=0.5)
    return Guard(detector=fitted)(defenses.BitDepth(bits=4)(defenses.Restricted(top_k=1)(model)))


def count_refusals(load, mutate, case_count=CASE_COUNT):
    refusal_count = 0
    for seed in range(case_count):
        mutate(random.Random(seed))
        try:
            load()
        except InputError:
            refusal_count += 1
    assert "this" not in sys.modules
    return refusal_count


@pytest.mark.parametrize("name", ARCHITECTURE_OPTIONS)
def test_mutated_model_files(name, tmp_path):
    source_path, path = tmp_path / "source", tmp_path / "mutant"
    models.save(Classifier.from_flax(build_module(name), mean=0.5, std=0.25), source_path)
    assert count_refusals(
        lambda: models.load(path), lambda rng: write_mutant(source_path, path, rng), CASE_COUNT // 4
    )


def test_mutated_detector_files(tmp_path):
    source_path, path = tmp_path / "source", tmp_path / "mutant"
    models.save(build_guarded_model(), source_path)
    assert detectors.load(source_path).threshold == 0.5
    assert count_refusals(
        lambda: detectors.load(path), lambda rng: write_mutant(source_path, path, rng)
    )


def load_into_nnx(path):
    return models.load_checkpoint(build_module(), path)


def load_into_linen(path):
    module = linen.Sequential([lambda x: x.reshape(len(x), -1), linen.Dense(2)])
    return jax.eval_shape(models.load_checkpoint(module, path), IMAGES)


def load_state_dict(path):
    return models.load_torch(build_module(), path)


def build_arrays(load):
    shapes = {"0.kernel": (16, 2), "0.bias": (2,), "1.kernel": (2, 2), "1.bias": (2,)}
    shapes = {
        load_into_nnx: {f"layers.{name}": shape for name, shape in shapes.items()},
        load_into_linen: {"params.layers_1.kernel": (16, 2), "params.layers_1.bias": (2,)},
        load_state_dict: {
            f"layers.{name.replace('kernel', 'weight')}": shape[::-1]
            for name, shape in shapes.items()
        },
    }[load]
    return {name: np.ones(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("load", [load_into_nnx, load_into_linen, load_state_dict])
def test_mutated_safetensors_checkpoints(load, tmp_path):
    source_path, path = tmp_path / "source", tmp_path / "mutant"
    safetensors.numpy.save_file(build_arrays(load), source_path)
    load(source_path)
    assert count_refusals(lambda: load(path), lambda rng: write_mutant(source_path, path, rng))


def test_mutated_shard_indices(tmp_path):
    safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / "shard")
    text, path = '{"weight_map": {"a": "shard"}}', tmp_path / "model.safetensors.index.json"

    def mutate(rng):
        path.write_bytes(
            rng.choice([mutate_json(text, rng).encode(), mutate_bytes(text.encode(), rng)])
        )

    assert count_refusals(lambda: read_safetensors(path), mutate)


def write_orbax(directory):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)  # Leaves each array's JSON editable.
    ocp.Checkpointer(handler).save(directory, nnx.to_pure_dict(nnx.state(build_module())))


def test_mutated_orbax_checkpoints(tmp_path):
    write_orbax(source_directory := tmp_path / "source")
    load_into_nnx(source_directory)

    def mutate(rng):
        shutil.copytree(source_directory, tmp_path / "mutant", dirs_exist_ok=True)
        paths = sorted(path for path in (tmp_path / "mutant").rglob("*") if path.is_file())
        path = rng.choice(paths + [tmp_path / "mutant" / "_METADATA"] * 5)
        mutants = [mutate_bytes(path.read_bytes(), rng)]
        with contextlib.suppress(ValueError):
            mutants += [mutate_json(path.read_text(), rng).encode()] * 4
        path.write_bytes(rng.choice(mutants))

    assert count_refusals(lambda: load_into_nnx(tmp_path / "mutant"), mutate, CASE_COUNT // 4)


def test_an_orbax_array_with_a_huge_shape_is_not_allocated(tmp_path):
    write_orbax(tmp_path / "saved")
    path = tmp_path / "saved" / "layers.0.bias" / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"shape": [10**11]}))
    with pytest.raises(InputError, match="claims 400,000,000,"):
        load_into_nnx(tmp_path / "saved")


def write_changed_header(model, path, change):
    models.save(model, path)
    arrays, metadata = read_safetensors(path)
    header = change(json.loads(metadata["advjax"]))
    text = header if isinstance(header, str) else json.dumps(header)
    safetensors.numpy.save_file(arrays, path, {"advjax": text})


@pytest.mark.parametrize(
    "architecture",
    [
        {"name": "mlp", "hidden": [1] * 1000},
        {"name": "mlp", "hidden": [1] * 10**5},
        {"name": "mlp", "image_shape": [2**60] * 10**5},
        {"name": "resnet", "blocks": 250},
        {"name": "wide_resnet", "depth": 1804},
        {"name": "preact_resnet", "blocks": [1] * 1000},
    ],
)
def test_a_huge_network_is_refused_before_it_is_built(architecture, tmp_path, monkeypatch):
    changes = {"architecture": {"image_shape": [4, 4, 1], "classes": 2} | architecture}
    model = Classifier.from_flax(build_module())
    write_changed_header(model, tmp_path / "model", lambda header: header | changes)
    monkeypatch.setattr(models.packing, "abstract", lambda *_, **__: pytest.fail("It was built."))
    with pytest.raises(InputError, match=r"claims \d+ layers|over 1000 entries"):
        models.load(tmp_path / "model")


def replace_text(old, new):
    return lambda header: json.dumps(header).replace(old, new, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: "[" * 10**5, "limit .*depth"),
        (lambda _: "[" * 200 + "]" * 200, "limit .*depth"),
        (lambda _: [0] * (10**6 + 1), "limit .*values"),
        (lambda _: " " * (2**24 + 1), "limit .*length"),
        (lambda header: header | {"draws": 10**100}, "limit .*integer"),
        (lambda header: header | {"defenses": header["defenses"][:1] * 101}, "at most 100"),
        (lambda header: header | {"defenses": header["defenses"] * 2}, "KeyError"),
        (lambda header: header | {"defenses": []}, "nothing refers to the array"),
        (lambda header: header | {"std": [0]}, "std is"),
        (lambda header: header | {"mean": [np.nan]}, "mean is"),
        (lambda header: header | {"random": "no"}, "random is"),
        (lambda header: header | {"version": 0}, "version is"),
        (replace_text('"defenses"', '"defences"'), "KeyError"),
        (replace_text('"kernel"', '"weight"'), "does not fit"),
        (replace_text("detectors:FittedSoftmax", "core:Classifier"), "no architecture"),
    ],
)
def test_an_invalid_header_is_refused(change, message, tmp_path):
    write_changed_header(build_guarded_model(), tmp_path / "model", change)
    with pytest.raises(InputError, match=message):
        models.load(tmp_path / "model")

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import advjax
from advjax import models, training
from advjax.cli import sources
from advjax.cli.config import partial
from advjax.core.errors import InputError
from tests.cli.commands import finish, start
from tests.cli.jobs import compose_job
from tests.test_scale import loopback_address

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 4, 4, 1), np.uint8)
LINEAR_MODEL = "model=mlp", "model.hidden=[]", "training.epochs=1"
NPZ_DATA = "data=npz", "data.path=data.npz"


@pytest.fixture
def load_problem(tmp_path, monkeypatch):
    def load_problem(*overrides):
        job = compose_job(tmp_path, monkeypatch, *overrides)
        try:
            return sources.Sources(job).problem(partial(job.config["model"]))
        finally:
            jax.config.update("jax_compilation_cache_dir", None)

    return load_problem


def write_images(root, class_names):
    for name in class_names:
        (root / name).mkdir(parents=True)
        Image.new("L", (4, 4), ord(name)).save(root / name / "0.png")
    rows = (f"{name}/0.png,{name}" for name in class_names)
    (root / "labels.csv").write_text("\n".join(["file,label", *rows]))


def build_linear_module(class_count):
    return models.MLP((4, 4, 1), class_count, hidden=[], rngs=nnx.Rngs(0))


@pytest.mark.parametrize("loader", ["folder", "csv"])
def test_missing_class_does_not_shift_labels(tmp_path, load_problem, loader):
    write_images(tmp_path / "images", "acd")
    models.save(advjax.Classifier.from_flax(build_linear_module(4)), tmp_path / "m.safetensors")
    overrides = f"data={loader}", "data.path=images", "model=saved", "model.path=m.safetensors"
    with pytest.raises(InputError, match=r"3 classes \(a, c, d\), but the model has 4"):
        load_problem(*overrides)
    assert load_problem(*overrides, "data.class_names=[a,b,c,d]").data.labels.tolist() == [0, 2, 3]


def test_split_option_selects_the_evaluation_split(tmp_path, monkeypatch):
    for split, class_names in {"train": "abc", "val": "b", "test": "c"}.items():
        write_images(tmp_path / "images" / split, class_names)
    for overrides, expected in (([], [2]), (["data.split=validation"], [1])):
        job = compose_job(tmp_path, monkeypatch, "data=folder", "data.path=images", *overrides)
        assert sources.Sources(job).test.labels.tolist() == expected


def test_splits_with_different_class_lists_are_refused(tmp_path, load_problem):
    np.savez(tmp_path / "train.npz", x=IMAGES[:3], y=[0, 1, 2], class_names=list("abc"))
    np.savez(tmp_path / "data.npz", x=IMAGES[3:5], y=[0, 1], class_names=list("ac"))
    with pytest.raises(InputError, match="training split: c is 1, not 2"):
        load_problem(*LINEAR_MODEL, *NPZ_DATA, "data.train_path=train.npz")


def test_outlying_label_is_refused_before_a_network_is_built(tmp_path, load_problem):
    np.savez(tmp_path / "data.npz", x=IMAGES, y=[0, 1, 0] * 3 + [2_000_000])
    with pytest.raises(InputError, match=r"label 2000000 .* only 3 have images"):
        load_problem(*LINEAR_MODEL, *NPZ_DATA)


def test_fit_refuses_a_label_beyond_the_outputs():
    with pytest.raises(InputError, match=r"999999999.*the model has 2 classes"):
        training.fit(build_linear_module(2), IMAGES[:2], [0, 999_999_999], key=jax.random.key(0))


def test_damaged_cached_model_is_trained_again(tmp_path, load_problem):
    np.savez(tmp_path / "data.npz", x=IMAGES, y=[0, 1] * 5)
    load_problem(*LINEAR_MODEL, *NPZ_DATA)
    (path,) = (tmp_path / "cache" / "models").glob("*.safetensors")
    expected = path.read_bytes()
    flipped = expected[:-1] + bytes([expected[-1] ^ 1])
    for content in (expected[: len(expected) // 2], b"", b"garbage" * 9, flipped):
        path.write_bytes(content)
        load_problem(*LINEAR_MODEL, *NPZ_DATA)
        assert path.read_bytes() == expected
    modification_time = path.stat().st_mtime_ns
    load_problem(*LINEAR_MODEL, *NPZ_DATA)
    assert path.stat().st_mtime_ns == modification_time


@pytest.mark.slow
def test_damaged_model_on_one_of_two_hosts_is_trained_again(tmp_path):
    directories = [tmp_path / "host0", tmp_path / "host1"]  # Each has a cache of its own.
    for directory in directories:
        directory.mkdir()
        np.savez(directory / "data.npz", x=IMAGES, y=[0, 1] * 5)

    def run_hosts():
        address = loopback_address()
        overrides = [*LINEAR_MODEL, *NPZ_DATA, "attack=fgsm", "curve_points=1", "compare=none"]
        overrides += ["detector=none", "verdict=none", "hosts=several", "hosts.count=2"]
        overrides += [f"hosts.coordinator={address}"]
        environment = {"JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_PLATFORMS": "cpu"}
        processes = [
            start(directory, *overrides, f"hosts.index={index}", **environment)
            for index, directory in enumerate(directories)
        ]
        for process in processes:
            finish(process)

    run_hosts()
    paths = [next(each.glob("cache/models/*.safetensors")) for each in directories]
    expected = paths[0].read_bytes()
    paths[1].write_bytes(expected[:-1])
    run_hosts()
    assert [path.read_bytes() for path in paths] == [expected] * 2

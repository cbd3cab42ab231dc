import csv
import tempfile
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import advjax
from advjax import Classifier, data, defenses
from advjax.core import spool
from advjax.core.defense import Defense
from advjax.core.errors import InputError
from advjax.evaluation.export import save_pngs
from tests.directories import read_tree
from tests.problems import KEY, affine, boundary_distances, linear_problem, size

MODEL, FLOATS, _ = linear_problem()
PARAMS = jax.device_get(MODEL.params)
BYTES = np.round(255 * FLOATS).astype(np.uint8)
LABELS = affine(PARAMS, BYTES / 255).argmax(1)
ALL = list(range(8))
MANIFEST = ".advjax-export.json"


def classes_of(pixels):
    return affine(PARAMS, pixels / 255).argmax(1)


def found_at(points, success=True):
    return SimpleNamespace(images=np.float32(points), success=np.broadcast_to(success, len(points)))


def on_boundary(clean, norm):
    """The nearest examples in closed form, with their distances and classes."""
    distances = boundary_distances(MODEL, clean, LABELS, norm)
    normals = PARAMS["w"].T[distances.argmin(1)] - PARAMS["w"].T[LABELS]
    steps = np.sign(normals) if norm == "linf" else normals / size(normals, "l2")[:, None]
    changes = 1.0001 * distances.min(1)[:, None] * steps
    return found_at(clean + changes.reshape(clean.shape)), distances.min(1), distances.argmin(1)


def table_in(folder):
    with (folder / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_examples_on_the_boundary_survive(tmp_path, norm):
    found, least, _ = on_boundary(BYTES / 255, norm)
    assert (classes_of(np.round(255 * found.images)) == LABELS).any()
    export = save_pngs(tmp_path, MODEL, BYTES, LABELS, found, norm=norm)
    pixels, labels = data.csv(tmp_path)
    assert (export.saved.tolist(), labels.tolist()) == (ALL, LABELS.tolist())
    assert (classes_of(pixels) != LABELS).all()
    distances = size(pixels / 255 - BYTES / 255, norm)
    assert (distances <= 1.1 * least + (1 if norm == "linf" else 6) / 255).all()
    table = table_in(tmp_path)
    np.testing.assert_allclose([float(row["distance"]) for row in table], distances, rtol=1e-4)
    assert [int(row["prediction"]) for row in table] == classes_of(pixels).tolist()


@pytest.mark.filterwarnings("ignore:.*were not saved")
@settings(derandomize=True, database=None, deadline=None, max_examples=8)
@given(st.floats(0.3, 12), st.booleans())
def test_in_linf_it_saves_just_those_that_have_an_example(levels, eight_bit):
    clean, eps = BYTES / 255 if eight_bit else np.float64(FLOATS), levels / 255
    low, high = np.ceil(255 * clean - levels - 1e-4), np.floor(255 * clean + levels + 1e-4)
    possible = np.zeros(8, bool)
    for other in range(4):  # A linear model is at its worst in a corner.
        rises = (PARAMS["w"].T[other] > PARAMS["w"].T[LABELS]).reshape(clean.shape)
        possible |= classes_of(np.where(rises, high, low)) != LABELS
    found, least, _ = on_boundary(clean, "linf")
    found.success = least < eps
    with tempfile.TemporaryDirectory() as folder:
        export = save_pngs(folder, MODEL, clean, LABELS, found, norm="linf", eps=eps)
        possible &= (low <= high).all(axis=(1, 2, 3))
        assert export.saved.tolist() == np.flatnonzero(possible & found.success).tolist()
        assert export.lost.tolist() == np.flatnonzero(~possible & found.success).tolist()
        if len(rows := export.saved):
            pixels = data.csv(folder).images
            assert (classes_of(pixels) != LABELS[rows]).all()
            assert size(pixels / 255 - clean[rows], "linf").max() <= eps + 1e-6


def test_float_images_stay_in_their_l2_ball(tmp_path):
    found, least, _ = on_boundary(FLOATS, "l2")
    row = least.argmax()
    # Rounding errs at right angles to the perturbation, so a tighter ball has no example.
    eps = 1.02 * np.hypot(least[row], size(BYTES / 255 - FLOATS, "l2")[row])
    found.success = np.arange(8) == row
    found.images = FLOATS + 1.3 * (found.images - FLOATS)
    save_pngs(tmp_path, MODEL, FLOATS, LABELS, found, norm="l2", eps=eps)
    pixels = data.csv(tmp_path).images
    assert classes_of(pixels) != LABELS[row]
    assert size(pixels / 255 - FLOATS[row], "l2") <= eps


@pytest.mark.parametrize(
    ("access", "norm", "eps"),
    [
        ("gradients", "linf", 0.2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("gradients", "l2", None),
                ("gradients", "l1", 20),
                ("gradients", "l0", 30),
                ("scores", "linf", 0.2),
                ("labels", "l2", 2.0),
                ("labels", "l0", None),
            ]
        ),
    ],
)
def test_an_attack_replaces_what_stretching_cannot_mend(tmp_path, access, norm, eps):
    model = MODEL if access == "gradients" else defenses.Restricted(access=access)(MODEL)
    useless = found_at(BYTES / 255 + 1e-3 * np.sign(PARAMS["w"].T[LABELS]).reshape(BYTES.shape))
    export = save_pngs(tmp_path, model, BYTES, LABELS, useless, norm=norm, eps=eps)
    pixels = data.csv(tmp_path).images
    assert len(export.saved) >= (8 if access != "labels" else 5)
    assert (classes_of(pixels) != LABELS[export.saved]).all()
    assert size(pixels / 255 - BYTES[export.saved] / 255, norm).max() <= (eps or np.inf) * 1.0001


def test_what_cannot_be_saved_is_reported(tmp_path):
    found, *_ = on_boundary(BYTES / 255, "linf")
    found.images[0], found.success = BYTES[0] / 255, np.arange(8) < 3
    with pytest.warns(UserWarning, match="2 of 2 examples were not saved.*images 1, 2"):
        export = save_pngs(tmp_path, MODEL, BYTES, LABELS, found, norm="linf", eps=0.9 / 255)
    assert (export.lost.tolist(), export.unchanged.tolist()) == ([1, 2], [0])
    assert read_tree(tmp_path).keys() == {"labels.csv", MANIFEST}


def test_targets_names_and_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_CHUNK_VALUES", 200)
    found, _, targets = on_boundary(BYTES / 255, "l2")
    names, files = ["=1+1", "a;b", 'é,"', "@x"], [f"../=cat/{i} x.jpg" for i in range(7)] + ["=A1"]
    options = {"targets": targets, "files": files, "class_names": names}
    export = save_pngs(tmp_path, MODEL, BYTES, LABELS, found, norm="l2", **options)
    back = data.csv(tmp_path)
    assert classes_of(back.images).tolist() == back.targets.tolist() == targets.tolist()
    assert back.class_names == {label: names[label] for label in {*LABELS, *targets}}
    assert export.files[3] == "advjax_000003_3-x.png"
    assert not any(
        cell.startswith(("=", "@")) for row in table_in(tmp_path) for cell in row.values()
    )


@pytest.mark.parametrize("has_manifest", [True, False])
def test_only_an_earlier_export_is_replaced(tmp_path, has_manifest):
    found, *_ = on_boundary(BYTES / 255, "linf")
    (tmp_path / "mine.png").touch()
    save_pngs(tmp_path, MODEL, BYTES, LABELS, found, norm="linf")
    if not has_manifest:
        (tmp_path / MANIFEST).unlink()
    found.success = np.arange(8) == 5
    save_pngs(tmp_path, MODEL, BYTES, LABELS, found, norm="linf")
    kept = {"advjax_000005.png", "labels.csv", "mine.png", MANIFEST}
    assert {path.name for path in tmp_path.iterdir()} == kept
    (tmp_path / "labels.csv").write_text("file,label\nmine.png,1")
    with pytest.raises(InputError, match="not from an export"):
        save_pngs(tmp_path, MODEL, BYTES, LABELS, found, norm="linf")
    assert {path.name for path in tmp_path.iterdir()} == kept


@pytest.mark.parametrize("name", ["labels.csv", "advjax_000002.png"])
def test_an_edited_file_is_not_overwritten(tmp_path, name):
    arguments = tmp_path, MODEL, BYTES, LABELS, on_boundary(BYTES / 255, "linf")[0]
    save_pngs(*arguments, norm="linf")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes() + b"\n")
    expected = read_tree(tmp_path)
    with pytest.raises(InputError, match=name):
        save_pngs(*arguments, norm="linf")
    assert read_tree(tmp_path) == expected


def test_a_failed_export_keeps_the_earlier_one(tmp_path, monkeypatch):
    arguments = tmp_path, MODEL, BYTES, LABELS, on_boundary(BYTES / 255, "linf")[0]
    save_pngs(*arguments, norm="linf")
    expected = read_tree(tmp_path)
    monkeypatch.setattr(csv.DictWriter, "writerow", mock.Mock(side_effect=OSError("full")))
    with pytest.raises(OSError, match="full"):
        save_pngs(*arguments, norm="linf", files=list("abcdefgh"))
    assert read_tree(tmp_path) == expected


def brightness(noise, images, key=None):
    """Class 1 wins above level 100.5, give or take the noise."""
    level = 255 * images.mean(axis=(1, 2, 3)) - 100.5
    level += 0 if key is None else noise * jax.random.normal(key, level.shape)
    return jnp.stack([-level, level], axis=1)


GREY = np.full((2, 4, 4, 1), 80, np.uint8)


def test_a_random_model_is_fooled_reliably(tmp_path):
    model = Classifier.from_fn(brightness, 3.0, random=True)
    arguments = tmp_path, model, GREY, np.zeros(2, int), found_at((GREY + 20.6) / 255)
    with pytest.raises(InputError, match="key"):
        save_pngs(*arguments, norm="linf")
    save_pngs(*arguments, norm="linf", key=KEY)
    pixels = data.csv(tmp_path).images
    assert pixels.shape == GREY.shape
    assert 103 <= pixels.min() <= pixels.max() <= 111


def test_a_rejection_is_no_success(tmp_path):
    class RejectsBrightImages(Defense):
        rejects = True

        def reveal(self, logits):
            return jnp.column_stack([logits, 2 * logits[:, 1] - 5])

    model = RejectsBrightImages()(Classifier.from_fn(brightness, 0.0))
    points = (GREY + np.reshape([22, 60], (2, 1, 1, 1))) / 255
    save_pngs(tmp_path, model, GREY, np.zeros(2, int), found_at(points), norm="linf", eps=0.3)
    levels = data.csv(tmp_path).images.mean(axis=(1, 2, 3))
    assert levels[0] == 102
    assert ((levels > 100.5) & (levels < 105.5)).all()


@pytest.mark.slow
def test_a_verdict_gives_its_own_ball(tmp_path):
    least = on_boundary(BYTES / 255, "linf")[1]
    eps = np.ceil(255 * np.median(least)) / 255
    verdict = advjax.evaluate(MODEL, BYTES, LABELS, norm="linf", eps=eps, key=KEY)
    export = save_pngs(tmp_path, MODEL, BYTES, LABELS, verdict)
    assert export.saved.tolist() == np.flatnonzero(least < eps).tolist()
    assert not len(export.lost)
    assert export.distances.max() <= eps + 1e-6


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"norm": None}, "norm is None"),
        ({"eps": -1}, "eps is -1"),
        ({"found": BYTES}, "a Result or a Verdict"),
        ({"found": found_at(FLOATS[:3])}, "that were attacked"),
        ({"files": ["a"]}, "1 files for 8"),
        ({"targets": LABELS}, "its own label"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, changes, cause):
    options = {"found": found_at(FLOATS), "norm": "l2"} | changes
    with pytest.raises(InputError, match=cause):
        save_pngs(tmp_path / "out", MODEL, BYTES, LABELS, **options)
    assert not list(tmp_path.iterdir())

import io
import pathlib
import zipfile

import numpy as np
import pytest

from advjax import data
from advjax.core import spool
from advjax.core.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 9, 1), dtype=np.uint8)
LABELS = np.array([3, 1, 4, 1, 5, 0])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "set.npz"


def assert_loads(path, images=IMAGES, labels=LABELS, **options):
    loaded = data.npz(path, **options)
    np.testing.assert_array_equal(loaded.images, images, strict=True)
    np.testing.assert_array_equal(loaded.labels, labels.astype(np.int32), strict=True)


def assert_refused(path, cause):
    with pytest.raises(InputError) as caught:
        data.npz(path)
    name, _, message = str(caught.value).partition(": ")
    assert name == str(path)
    assert cause in message
    assert len(message) < 250


@pytest.mark.parametrize(
    "names",
    ["images labels", "Images LABELS", "x y", "X Y", "X y", "data targets", "arr_0 arr_1"],
)
def test_common_names(path, names):
    np.savez(path, **dict(zip(names.split(), (IMAGES, LABELS), strict=True)))
    assert_loads(path)
    assert_loads(str(path), split="train")


@pytest.mark.parametrize("names", ["x_{} y_{}", "X_{} Y_{}", "{}_images {}_labels", "{}X {}Y"])
def test_split_picks_its_arrays(path, names):
    keys = [name.format(split) for split in ("train", "test") for name in names.split()]
    np.savez(path, **dict(zip(keys, (IMAGES[:2], LABELS[:2], IMAGES, LABELS), strict=True)))
    assert_loads(path)
    assert_loads(path, IMAGES[:2], LABELS[:2], split="train")


def test_splits_are_named_as_in_folders(path):
    np.savez(path, x_train=IMAGES[:2], y_train=LABELS[:2], x_valid=IMAGES, y_valid=LABELS)
    for split in ("test", "val", "Validation"):
        assert_loads(path, split=split)
    np.savez(path, x_val=IMAGES[:2], y_val=LABELS[:2], x_valid=IMAGES, y_valid=LABELS)
    assert_loads(path, split="valid")
    assert_refused(path, "Both val and valid")


@pytest.mark.parametrize("split", ["train", "Training"])
def test_the_training_split_comes_from_its_own_file(path, split):
    np.savez(path, images=IMAGES, labels=LABELS)
    np.savez(other := path.with_name("train.npz"), images=IMAGES[:2], labels=LABELS[:2])
    assert_loads(path, train_path=other)
    assert_loads(path, IMAGES[:2], LABELS[:2], split=split, train_path=other)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES[..., 0], LABELS),
        (IMAGES.astype(np.int64), LABELS),
        (IMAGES.astype(">u2"), LABELS.astype(">i4")),
        (np.asfortranarray(IMAGES), LABELS.astype(np.uint8)),
        (IMAGES, LABELS[:, None]),
        (IMAGES, LABELS[:, None].astype(np.float32)),
    ],
)
def test_ways_of_saving_give_one_result(path, images, labels):
    np.savez_compressed(path, images=images, labels=labels, notes={"never": "read"})
    assert_loads(path)


def test_floats_become_float32(path):
    np.savez(path, images=IMAGES / 255, labels=LABELS)
    assert_loads(path, (IMAGES / 255).astype(np.float32))


def test_booleans(path):
    np.savez(path, images=IMAGES > 127, labels=LABELS > 2)
    assert_loads(path, np.where(IMAGES > 127, 255, 0).astype(np.uint8), LABELS > 2)


def test_home_folder_is_expanded(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    np.savez(path, images=IMAGES, labels=LABELS)
    assert_loads("~/set.npz")


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (IMAGES.transpose(0, 3, 1, 2), LABELS, "channels-first"),
        (IMAGES.reshape(6, -1), LABELS, "reshape"),
        (np.full(IMAGES.shape, np.nan), LABELS, "NaN"),
        (IMAGES.astype(float), LABELS, "by 255"),
        (IMAGES.astype(int) + 1, LABELS, "0-255"),
        (IMAGES.astype(int) - 9, LABELS, "0-255"),
        (IMAGES // 128, LABELS, "all 0 or 1"),
        (IMAGES.astype(str), LABELS, "convert them"),
        (IMAGES[:0].astype(int), LABELS[:0], "empty"),
        (IMAGES, LABELS[:5], "6 images need labels"),
        (IMAGES, np.eye(6)[LABELS], "one-hot"),
        (IMAGES, LABELS + 0.5, "Label 0 is 3.5"),
        (IMAGES, LABELS * np.nan, "Label 0 is nan"),
        (IMAGES, LABELS - 1, "from -1"),
        (IMAGES, LABELS + 2**32, "class indices"),
        (IMAGES, LABELS + 10**9, "label 1000000005 exceeds the limit"),
        (IMAGES, LABELS.astype(str), "integer class indices"),
    ],
)
def test_bad_values(path, images, labels, cause):
    np.savez(path, images=images, labels=labels)
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("", "no arrays"),
        ("photos labels", "as the images (it holds labels, photos)"),
        ("images", "as the labels"),
        ("x X y", "X, x could be the images"),
        ("x y labels", "labels, y could be the labels"),
        ("arr_0 arr_1 arr_2 arr_3", "unnamed"),
        ("x_train y_train", "no split 'test'; set split to one of train"),
        ("x_train y_train x_test", "as the test labels"),
    ],
)
def test_missing_or_ambiguous_names(path, keys, cause):
    np.savez(path, **dict.fromkeys(keys.split(), IMAGES))
    assert_refused(path, cause)


def test_paths_that_are_no_npz_file(path):
    assert_refused(path, "No such file")
    assert_refused(path.parent, "readable .npz file")
    np.save(path.with_suffix(".npy"), IMAGES)
    assert_refused(path.with_suffix(".npy"), "not an .npz file")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_truncated_and_damaged_files(path, save):
    save(path, images=IMAGES, labels=LABELS)
    content = path.read_bytes()
    path.write_bytes(content[:-50])
    assert_refused(path, "truncated")
    path.write_bytes(content[:300] + bytes(20) + content[320:])
    assert_refused(path, "images.npy is damaged")


def test_a_short_array_is_not_filled_up_with_its_last_value(path, monkeypatch):
    monkeypatch.setattr(spool, "MOST_BYTES_IN_MEMORY", 100)
    np.savez(path, images=IMAGES)
    np.save(labels := io.BytesIO(), LABELS)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.npy", labels.getvalue()[: -LABELS[1:].nbytes])
    assert_refused(path, "labels.npy is damaged")


def test_empty_type_with_a_huge_shape(path):
    np.savez(path, labels=LABELS)
    with zipfile.ZipFile(path, "a") as archive, archive.open("images.npy", "w") as member:
        header = {"descr": "|V0", "fortran_order": False, "shape": (10**18,)}
        np.lib.format.write_array_header_1_0(member, header)
    assert_refused(path, "images.npy is damaged")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (np.array(["é", "bee"], ">U3"), ["é", "bee"]),
        (np.array(["é".encode(), b"bee"]), ["é", "bee"]),
        (np.uint32([0x110000, ord("b")]).view("U1"), ["\N{REPLACEMENT CHARACTER}", "b"]),
    ],
    ids=["big-endian", "bytes", "invalid"],
)
def test_encodings_of_class_names(path, names, expected):
    np.savez(path, x=IMAGES[:2], y=[0, 1], class_names=names)
    assert data.npz(path).class_names == dict(enumerate(expected))


def test_nothing_is_unpickled(path):
    marker = path.with_name("unpickled")

    class LeavesMarker:
        def __reduce__(self):
            return pathlib.Path.touch, (marker,)

    np.savez(path, images=np.array([LeavesMarker()]), labels=[0])
    assert_refused(path, "Python objects")
    assert not marker.exists()


def test_oversized_file_is_refused_by_its_declared_size(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("images.npy", b"")
        archive.writestr("labels.npy", b"")
        archive.getinfo("images.npy").file_size = 17 * 2**30
    assert_refused(path, "17.0 GiB, past the limit of 16 GiB")


def test_targets_and_names_beside_the_labels(path):
    np.savez(path, x=IMAGES, y=LABELS, targets=5 - LABELS, class_names=list("abcdeé"))
    assert_loads(path)
    loaded = data.npz(path)
    assert loaded.targets.tolist() == [2, 4, 1, 4, 0, 5]
    assert loaded.class_names == dict(enumerate("abcdeé"))


def test_own_class_names_are_mapped_to_the_models(path):
    np.savez(path, x=IMAGES[:2], y=[0, 1], targets=[1, 0], class_names=["cat", "not cat"])
    assert data.npz(path).class_count == 2
    for known, expected in [
        (["not cat", "cat"], [1, 0]),
        (["ant", "Cat", "bee", "not_cat"], [1, 3]),
        (["cat", "other"], [0, 1]),
    ]:
        loaded = data.npz(path, class_names=known)
        assert (loaded.labels.tolist(), loaded.targets.tolist()) == (expected, expected[::-1])
        assert (loaded.class_names, loaded.class_count) == (dict(enumerate(known)), None)
    for known in (["other", "cat"], ["cat", "dog", "owl"]):
        with pytest.raises(InputError, match="no single match for not cat"):
            data.npz(path, class_names=known)


def test_targets_belong_to_their_split(path):
    train = {"x_train": IMAGES, "y_train": LABELS}
    np.savez(path, **train, x_test=IMAGES, y_test=LABELS, targets_test=5 - LABELS)
    assert data.npz(path).targets.tolist() == [2, 4, 1, 4, 0, 5]
    assert data.npz(path, "train").targets is None


@pytest.mark.parametrize("names", [np.array(list("abcdef"), object), ["too", "few"], {0: "a"}])
def test_useless_names_do_not_stop_a_file_from_loading(path, names):
    np.savez(path, images=IMAGES, labels=LABELS, class_names=names)
    with pytest.warns(UserWarning, match="class_names.npy is left out"):
        assert data.npz(path).class_names == {}


@pytest.mark.parametrize("images", [IMAGES, np.asfortranarray(IMAGES), IMAGES.astype(">u2")])
def test_large_arrays_are_unpacked_to_disk(path, monkeypatch, images):
    monkeypatch.setattr(spool, "MOST_BYTES_IN_MEMORY", 300)
    monkeypatch.setattr(spool, "_CHUNK_VALUES", 100)
    np.savez_compressed(path, images=images, labels=LABELS)
    assert_loads(path)
    path.write_bytes((content := path.read_bytes())[:300] + bytes(20) + content[320:])
    assert_refused(path, "images.npy is damaged")
    np.savez(path, images=images.astype(object), labels=LABELS)
    assert_refused(path, "Python objects")


def test_class_names_that_share_no_name_with_the_models_are_refused(tmp_path):
    images, path = np.zeros((2, 4, 4, 1), np.uint8), tmp_path / "pets.npz"
    np.savez(path, images=images, labels=[0, 1], class_names=["dog", "cat"])
    with pytest.raises(InputError, match="no single match"):
        data.npz(path, class_names=["felines", "canines"])
    assert data.npz(path, class_names=["LABEL_0", "LABEL_1"]).labels.tolist() == [0, 1]

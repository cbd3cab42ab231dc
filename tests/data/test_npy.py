import numpy as np
import pytest

from advjax import data
from advjax.core.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 9, 1), dtype=np.uint8)
LABELS = np.array([3, 1, 4, 1, 5, 0])


def save(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / name, array)
    return [folder / f"{name}.npy" for name in arrays]


def test_images_are_mapped_and_read_only(tmp_path):
    paths = save(tmp_path, x=IMAGES[..., 0], y=LABELS[:, None] * 1.0)
    images, labels = data.npy(*paths)
    np.testing.assert_array_equal(images, IMAGES, strict=True)
    np.testing.assert_array_equal(labels, LABELS.astype(np.int32), strict=True)
    assert not images.flags.writeable
    np.load(paths[0], mmap_mode="r+")[2] = 7
    assert (images[2] == 7).all()


def test_training_split(tmp_path):
    *test, a, b = save(tmp_path, x=IMAGES, y=LABELS, a=IMAGES[:2] / 255, b=LABELS[:2])
    train = data.npy(*test, "train", train_path=a, train_labels_path=b)
    np.testing.assert_array_equal(train.images, np.float32(IMAGES[:2] / 255), strict=True)
    assert len(data.npy(*test, train_path=a, train_labels_path=b).labels) == 6
    assert len(data.npy(*test, "Training", train_path=a, train_labels_path=b).labels) == 2
    with pytest.raises(InputError, match="both"):
        data.npy(*test, "train", train_path=a)


def test_bad_files(tmp_path):
    x, y, objects, few = save(tmp_path, x=IMAGES, y=LABELS, o=IMAGES.astype(object), f=LABELS[:3])
    (cut := tmp_path / "cut.npy").write_bytes(x.read_bytes()[:-9])
    for paths, cause in [
        ((objects, y), r"o\.npy: It holds Python objects"),
        ((cut, y), r"cut\.npy: It is truncated"),
        ((x, tmp_path / "absent.npy"), r"absent\.npy.*No such file"),
        ((x, few), "6 images need labels"),
        ((y, x), "reshape"),
    ]:
        with pytest.raises(InputError, match=cause):
            data.npy(*paths)

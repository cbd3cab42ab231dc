"""Any file gives a Dataset or an InputError. The slow variants try many more mutants."""

import io
import json
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image

from advjax import data
from tests.data.mutation import fuzz_loader

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 2, 2, 1), np.uint8)
ARRAYS = {
    "images": IMAGES,
    "labels": np.array([0, 2, 1]),
    "targets": np.array([1.0, 0.0, 2.0]),
    "class_names": np.array(["ant", "bee", "cat"]),
}
NUMBER_TOKENS = [b"0", b"1", b"-1", b"1.5", b"1e999", b"2999999", b"999999999", b"9" * 20]
TABLE_TOKENS = [
    *NUMBER_TOKENS,
    *b"x y label class target target_name class_id split file id name TrueLabel nan test".split(),
    *(text.encode() for text in [*"\"',;\t|\r\n /\\.~²٣\ufeff", "", "a.png", "..", "a" * 300]),
]
HEADER_TOKENS = [
    *NUMBER_TOKENS,
    *b"True None () (0,) [] , ' u1 i8 f2 f16 c8 b1 O V0 V4 S0 S3 U0 M8 m8 T 2u1 u1,u1".split(),
    b"",
]


@pytest.fixture(params=[100, pytest.param(3000, marks=pytest.mark.slow)])
def seeds(request):
    return range(request.param)


def encode_array(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def fix_header_length(content):
    """Lets a mutated .npy header past the check of its length."""
    return content[:8] + struct.pack("<H", content[10:].find(b"\n") + 1) + content[10:]


@pytest.mark.parametrize("class_names", [None, ["cat", "bee", "ant"]])
@pytest.mark.parametrize(
    "table",
    [
        b'file,label,label_name,target,split\na.png,0,cat,1,test\n"b",1,bee,0,test\n7,2,ant,0,train',
        b"Title\r\nid;x;y;class;category\r\na;1;2;ant;A\r\nb;3;4;bee;B\r\n",
    ],
    ids=["numbers", "names"],
)
def test_label_table(tmp_path, seeds, table, class_names):
    for name in ("a", "b", "007"):
        Image.new("L", (2, 2)).save(tmp_path / f"{name}.png")

    def load(content):
        (tmp_path / "labels.csv").write_bytes(content)
        return data.csv(tmp_path, class_names=class_names)

    assert fuzz_loader(load, table, TABLE_TOKENS, seeds)


@pytest.mark.parametrize("name", ["images", "labels"])
def test_npy_header(tmp_path, seeds, name):
    for each in ("images", "labels"):
        np.save(tmp_path / each, ARRAYS[each])

    def load(content):
        (tmp_path / f"{name}.npy").write_bytes(fix_header_length(content))
        return data.npy(tmp_path / "images.npy", tmp_path / "labels.npy")

    assert fuzz_loader(load, encode_array(ARRAYS[name]), HEADER_TOKENS, seeds)


@pytest.mark.parametrize("name", ARRAYS)
def test_npz_member(tmp_path, seeds, name):
    members = {each: encode_array(array) for each, array in ARRAYS.items()}

    def load(content):
        with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
            for each, member in (members | {name: fix_header_length(content)}).items():
                archive.writestr(f"{each}.npy", member)
        return data.npz(tmp_path / "set.npz", class_names=["cat", "bee", "ant"])

    assert fuzz_loader(load, members[name], HEADER_TOKENS, seeds)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_archive(tmp_path, seeds, save):
    save(buffer := io.BytesIO(), **ARRAYS)

    def load(content):
        (tmp_path / "set.npz").write_bytes(content)
        return data.npz(tmp_path / "set.npz")

    assert fuzz_loader(load, buffer.getvalue(), HEADER_TOKENS, seeds)


@pytest.mark.parametrize(
    "name", ["fuzzed-test.tfrecord-00000-of-00001", "dataset_info.json", "features.json"]
)
def test_tfds_files(tmp_path, seeds, name):
    tfds = pytest.importorskip("tensorflow_datasets", reason="TFDS is not available on Python 3.15")
    (directory := tmp_path / "fuzzed" / "1.0.0").mkdir(parents=True)
    fields = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=3)}
    features = tfds.features.FeaturesDict(fields)
    features.save_config(directory)
    with (directory / "fuzzed-test.tfrecord-00000-of-00001").open("wb") as shard:
        for label, image in enumerate(IMAGES):
            Image.fromarray(image[..., 0]).save(png := io.BytesIO(), "PNG")
            record = features.serialize_example({"image": png.getvalue(), "label": label})
            shard.write(struct.pack("<QI", len(record), 0) + record + bytes(4))
    info = {"name": "fuzzed", "version": "1.0.0", "fileFormat": "tfrecord"}
    info |= {"splits": [{"name": "test", "shardLengths": ["3"], "numBytes": "1"}]}
    (directory / "dataset_info.json").write_text(json.dumps(info))

    def load(content):
        (directory / name).write_bytes(content)
        return data.tfds("fuzzed", data_dir=tmp_path)

    assert fuzz_loader(load, (directory / name).read_bytes(), NUMBER_TOKENS, seeds)

import functools
import hashlib
import http.server
import importlib.util
import io
import json
import shutil
import socket
import struct
import sys
import threading
import time

import numpy as np
import pytest
from PIL import Image

from advjax import data
from advjax.cli.sources import Sources
from advjax.core.errors import InputError
from advjax.data import tfds_prepare
from tests.cli.jobs import compose_job

tfds = pytest.importorskip("tensorflow_datasets", reason="TFDS is not available on Python 3.15")

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 6, 6, 3), dtype=np.uint8)
PAYLOAD = IMAGES.tobytes()
WAYS_OUT = r'(?s)pip install "\.\[download\]".*data_dir.*\.npz.*digits'


class ToyImages(tfds.core.GeneratorBasedBuilder):
    """Image i has label i. PNG buffers in array_record files need no TensorFlow."""

    VERSION = tfds.core.Version("1.0.0")
    url_infos = None
    stored_as = "array_record"

    def __init__(self, **options):
        super().__init__(**options)
        if not self.is_prepared():
            self.info.set_file_format(self.stored_as, override=True)

    def _info(self):
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(num_classes=12),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        payload = dl_manager.download(*self.url_infos).read_bytes() if self.url_infos else PAYLOAD
        images = np.frombuffer(payload, np.uint8).reshape(IMAGES.shape)
        return {
            "train": self._generate_examples(images, range(8, 12)),
            "test": self._generate_examples(images, range(8)),
        }

    def _generate_examples(self, images, indices):
        for index in indices:
            png = io.BytesIO()
            Image.fromarray(images[index]).save(png, "PNG")
            png.seek(0)
            yield index, {"image": png, "label": index}


class ToyPhotos(ToyImages):
    """Flat images of brightness 20 · i and mixed sizes. As in a contest, the test is unlabelled."""

    def _info(self):
        features = {
            "photo": tfds.features.Image(),
            "animal": tfds.features.ClassLabel(names=["zebra", "ant"]),
            "note": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"validation": self._generate_examples(True), "test": self._generate_examples(False)}

    def _generate_examples(self, labelled):
        for index in range(6):
            png = io.BytesIO()
            Image.new("RGB", (9, 7 + index // 4), (20 * index,) * 3).save(png, "PNG")
            png.seek(0)
            yield index, {"photo": png, "animal": index % 2 if labelled else -1, "note": "x"}


@pytest.fixture
def closed_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, closed_url):
    for variable in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(variable, closed_url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def offline(monkeypatch):
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise OSError("offline")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(tfds.core.community, "community_register", refuse)
    monkeypatch.setattr(tfds_prepare, "_has_tensorflow", lambda: False)
    yield
    assert not attempts


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503 if self.path.endswith("busy") else 200)
            self.end_headers()
            self.wfile.write(b"other" if self.path.endswith("changed") else PAYLOAD)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.fixture
def download_from(monkeypatch):
    def set_url(url):
        checksum = hashlib.sha256(PAYLOAD).hexdigest()
        info = tfds.download.checksums.UrlInfo(tfds.core.utils.Size(len(PAYLOAD)), checksum, "toy")
        monkeypatch.setattr(ToyImages, "url_infos", {url: info})
        monkeypatch.setattr(tfds_prepare, "_has_tensorflow", lambda: True)

    return set_url


@pytest.fixture(scope="module")
def array_record_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("array_record")
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    ToyImages(data_dir=folder).download_and_prepare(download_config=config)
    ToyPhotos(data_dir=folder).download_and_prepare(download_config=config)
    return folder


@pytest.fixture(params=["array_record", "tfrecord"])
def prepared_dir(request, array_record_dir, tmp_path):
    shutil.copytree(array_record_dir, tmp_path, dirs_exist_ok=True)
    if request.param == "tfrecord":
        for folder in tmp_path.glob("toy_*/1.0.0"):
            convert_to_tfrecord(folder)
    return tmp_path


def convert_to_tfrecord(folder):
    from array_record.python.array_record_module import ArrayRecordReader

    for shard in list(folder.glob("*.array_record-*")):
        records = ArrayRecordReader(str(shard)).read_all()
        framed = b"".join(struct.pack("<QI", len(r), 0) + r + bytes(4) for r in records)
        shard.with_name(shard.name.replace("array_record", "tfrecord")).write_bytes(framed)
        shard.unlink()
    info = folder / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))


def remove_split(directory, name):
    path = directory / "1.0.0" / "dataset_info.json"
    info = json.loads(path.read_text())
    splits = [split for split in info["splits"] if split["name"] != name]
    path.write_text(json.dumps(info | {"splits": splits}))


def assert_is_test_split(loaded):
    # TFDS orders by a hash of each example's key, whatever the format and the number of shards.
    assert loaded.labels.tolist() == [6, 1, 4, 3, 2, 7, 5, 0]
    assert loaded.labels.dtype == np.int32
    np.testing.assert_array_equal(loaded.images, IMAGES[loaded.labels], strict=True)


def test_prepared_data_is_read_offline(prepared_dir, offline):
    assert_is_test_split(data.tfds("toy_images", data_dir=prepared_dir))
    assert sorted(data.tfds("toy_images", "train", prepared_dir).labels) == [8, 9, 10, 11]


def test_slice_across_shards(prepared_dir, offline):
    whole, part = (data.tfds("toy_images", s, prepared_dir) for s in ("test", "test[1:6]"))
    np.testing.assert_array_equal(part.images, whole.images[1:6])


def test_mixed_sizes_and_names(prepared_dir, offline):
    with pytest.warns(UserWarning, match=r"2 of 6 .* \[7, 9\]"):
        loaded = data.tfds("toy_photos", "validation", prepared_dir)
    assert loaded.images.shape == (6, 7, 9, 3)
    assert loaded.class_names == {0: "zebra", 1: "ant"}
    assert (loaded.images[:, 0, 0, 0] // 20 % 2).tolist() == loaded.labels.tolist()
    small = data.tfds("toy_photos", "validation", prepared_dir, size=4, channels=1)
    np.testing.assert_array_equal(small.images, loaded.images[:, :4, :4, :1])


def test_samples_and_slices_do_not_share_a_cache_entry(prepared_dir, offline):
    for split, limit in [("test[:3]", None), ("test[1:4]", None), ("test", 3), ("train", 3)] * 2:
        options = {"limit": limit, "cache_dir": prepared_dir / "cache"}
        images, labels = data.tfds("toy_images", split, prepared_dir, **options)
        assert len(labels) == 3
        np.testing.assert_array_equal(images, IMAGES[labels])
    assert len(list(prepared_dir.glob("cache/*.npy"))) == 4


def test_unlabelled_split(prepared_dir, offline):
    with pytest.raises(InputError, match=r"without labels; set split to one of validation\.$"):
        data.tfds("toy_photos", "test", prepared_dir)


@pytest.mark.parametrize("has_test_split", [True, False])
def test_default_split_is_the_labelled_one(prepared_dir, offline, has_test_split):
    if not has_test_split:
        remove_split(prepared_dir / "toy_photos", "test")
    loaded = data.tfds("toy_photos", data_dir=prepared_dir, size=4)
    assert sorted(loaded.labels) == [0, 0, 0, 1, 1, 1]


def test_training_split_is_never_the_default(prepared_dir, offline):
    remove_split(prepared_dir / "toy_images", "test")
    with pytest.raises(InputError, match=r"no labelled test or validation split.* train"):
        data.tfds("toy_images", data_dir=prepared_dir)


def test_class_names_are_mapped_to_the_models(array_record_dir, offline):
    load = functools.partial(data.tfds, "toy_photos", data_dir=array_record_dir, size=4)
    own, mapped = load(), load(class_names=["Ant", "bee", "zebra"])
    assert mapped.labels.tolist() == [(2, 0)[label] for label in own.labels]
    assert (own.class_count, mapped.class_count) == (2, None)
    with pytest.raises(InputError, match=r"2 classes .* 3 class_names.* zebra"):
        load(class_names=["ant", "bee", "cat"])


@pytest.mark.parametrize(
    ("overrides", "test_count", "train_count"),
    [
        (["data.name=toy_images"], 8, 4),
        (["data.name=toy_images", "data.split='test[:3]'"], 3, 4),
        (["data.name=toy_images", "data.split='train[1:]'"], 3, None),
        (["data.name=toy_photos", "data.size=4"], 6, None),
    ],
)
def test_splits_of_the_command(
    array_record_dir, offline, tmp_path, monkeypatch, overrides, test_count, train_count
):
    overrides = ["data=tfds", f"data.data_dir={array_record_dir}", *overrides]
    sources = Sources(compose_job(tmp_path, monkeypatch, *overrides))
    train = sources.spare()
    assert (len(sources.test.labels), train and len(train.labels)) == (test_count, train_count)


@pytest.mark.parametrize("split", ["val", "test[", "val[:3]"])
def test_unknown_split(array_record_dir, offline, split):
    with pytest.raises(InputError, match=r"has no split .* test, train"):
        data.tfds("toy_images", split, array_record_dir)


@pytest.mark.parametrize("kept", [0, -10])
def test_truncated_shard(prepared_dir, offline, kept):
    shard = next(prepared_dir.rglob("toy_images-test.*-00001-*"))
    content = shard.read_bytes()
    shard.write_bytes(content[: kept if "tfrecord" in shard.name else -kept])
    with pytest.raises(InputError, match=r"(?s)toy_images.*cannot be read.*delete"):
        data.tfds("toy_images", data_dir=prepared_dir)


def test_damaged_metadata(prepared_dir, offline):
    next(prepared_dir.glob("toy_images/*/dataset_info.json")).write_text("{")
    with pytest.raises(InputError, match="cannot open 'toy_images'"):
        data.tfds("toy_images", data_dir=prepared_dir)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cifar11", "no data set 'cifar11'"),
        ("community:mnist", "no data set"),
        ("ag_news_subset", "not an image classification set"),
    ],
)
def test_unusable_names(tmp_path, offline, name, cause):
    with pytest.raises(InputError, match=f"{cause}.*cifar10"):
        data.tfds(name, data_dir=tmp_path)


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "cifar100", "svhn"])
def test_without_tensorflow(tmp_path, offline, name):
    with pytest.raises(InputError, match=WAYS_OUT) as caught:
        data.tfds(name, data_dir=tmp_path)
    caught.match(f"^{name}.*needs TensorFlow")


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "cifar100", "svhn"])
def test_usual_sets_are_probed_before_downloading(tmp_path, offline, monkeypatch, name):
    monkeypatch.setattr(tfds_prepare, "_has_tensorflow", lambda: True)
    monkeypatch.setattr(tfds_prepare, "_probe", lambda url: "probed")
    with pytest.raises(InputError, match=r"http.*cannot be reached \(probed\)"):
        data.tfds(name, data_dir=tmp_path)


def test_broken_tensorflow_is_named_before_the_download(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise AttributeError('incompatible')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    with pytest.raises(InputError, match=r"fails to import with NumPy .*incompatible"):
        data.tfds("toy_images", data_dir=tmp_path)


def assert_fails_quickly(data_dir, cause):
    start = time.monotonic()
    with pytest.raises(InputError, match=WAYS_OUT) as caught:
        data.tfds("toy_images", data_dir=data_dir)
    assert time.monotonic() - start < 5
    caught.match(cause)


def test_no_network(tmp_path, download_from, closed_url):
    download_from(f"{closed_url}/toy")
    assert_fails_quickly(tmp_path, "cannot be reached .ConnectionError")


def test_server_error(tmp_path, download_from, server):
    download_from(f"{server}/busy")
    assert_fails_quickly(tmp_path, "HTTP 503")


def test_silent_server(tmp_path, download_from, monkeypatch):
    monkeypatch.setattr(tfds_prepare, "PROBE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        download_from(f"http://127.0.0.1:{silent.getsockname()[1]}/toy")
        assert_fails_quickly(tmp_path, "no answer")


def test_wrong_checksum(tmp_path, download_from, server):
    download_from(f"{server}/changed")
    with pytest.raises(InputError, match=r"preparing it failed.*Checksum"):
        data.tfds("toy_images", data_dir=tmp_path)


def test_download(tmp_path, download_from, server):
    download_from(f"{server}/toy")
    assert_is_test_split(data.tfds("toy_images", data_dir=tmp_path))


def test_download_through_a_proxy(tmp_path, download_from, server, closed_url, monkeypatch):
    monkeypatch.setenv("http_proxy", server)
    monkeypatch.setenv("no_proxy", "")
    download_from(f"{closed_url}/toy")
    assert_is_test_split(data.tfds("toy_images", data_dir=tmp_path))


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs the download extra")
def test_tfrecords_written_by_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setattr(ToyImages, "stored_as", "tfrecord")
    assert_is_test_split(data.tfds("toy_images", data_dir=tmp_path))
    assert list(tmp_path.rglob("*.tfrecord-*"))

import csv
import functools
import http.server
import json
import shutil
import threading

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from scipy import special

import advjax
from advjax import InputError, data, models
from tests.models.reference import Weights
from tests.problems import ASSETS, needs_assets

RESNET = "timm/resnet18.a1_in1k"
IMAGES = np.random.default_rng(0).random((3, 8, 8, 3), np.float32)
VIT = {
    "architectures": ["ViTForImageClassification"],
    "id2label": {"0": "owl, Strix", "1": "leaf, healthy", "2": "leaf, spotted"},
    "image_size": 8,
    "patch_size": 4,
    "hidden_size": 6,
    "intermediate_size": 5,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "layer_norm_eps": 0.1,
}
TIMM = {
    "architecture": "resnet18",
    "num_classes": 1000,
    "pretrained_cfg": {"tag": "a1_in1k", "input_size": [3, 160, 160], "mean": [0], "std": [1]},
}


def vit_in_numpy(w, images):
    x = w.conv("vit.embeddings.patch_embeddings.projection", images, 6, 4, 4, (0, 0))
    x = x.reshape(3, 6, 4).swapaxes(1, 2)
    x = x + w.array("vit.embeddings.patch_embeddings.projection.bias", 6)
    x = np.hstack([w.array("vit.embeddings.cls_token", 1, 1, 6).repeat(3, 0), x])
    x = x + w.array("vit.embeddings.position_embeddings", 1, 5, 6)
    for layer in ("vit.encoder.layer.0", "vit.encoder.layer.1"):
        normed = w.layer_norm(f"{layer}.layernorm_before", x, 0.1)
        q, k, v = (
            np.split(w.dense(f"{layer}.attention.attention.{name}", normed, 6), 2, axis=-1)
            for name in ("query", "key", "value")
        )
        heads = [special.softmax(q[h] @ k[h].mT / 3**0.5, axis=-1) @ v[h] for h in range(2)]
        x = x + w.dense(f"{layer}.attention.output.dense", np.dstack(heads), 6)
        y = w.dense(
            f"{layer}.intermediate.dense", w.layer_norm(f"{layer}.layernorm_after", x, 0.1), 5
        )
        x = x + w.dense(f"{layer}.output.dense", y * special.ndtr(y), 6)
    return w.dense("classifier", w.layer_norm("vit.layernorm", x, 0.1)[:, 0], 3)


def write(folder, config, **preprocessing):
    (folder / "config.json").write_text(json.dumps(config))
    preprocessing = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3} | preprocessing
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return str(folder)


@pytest.fixture
def no_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("hub"))


def test_a_vit_in_a_folder_matches_numpy(tmp_path, no_hub):
    weights = Weights()
    expected = vit_in_numpy(weights, ((IMAGES - [0.1, 0.2, 0.3]) / 0.5).transpose(0, 3, 1, 2))
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    model = models.pretrained(name := write(tmp_path, VIT))
    layers = jax.jit(model.activations)(IMAGES)
    np.testing.assert_allclose(layers["logits"], expected, atol=1e-5)
    assert layers["layer.1"].shape == (3, 5, 6)
    assert models.input_size(name) == 8
    assert models.class_names(name) == {0: "owl", 1: "leaf, healthy", 2: "leaf, spotted"}
    with pytest.raises(InputError, match="Resize them to 8×8"):
        advjax.predict(model, np.zeros((1, 4, 16, 3), np.float32))  # As many patches.


def test_a_timm_folder_gives_its_own_names_and_size(tmp_path, no_hub):
    assert models.class_names(write(tmp_path, TIMM)) == {}
    assert models.input_size(tmp_path) == 160
    names = {"label_names": ["n1", "dog"], "label_descriptions": {"n1": "cat, puss"}}
    assert models.class_names(write(tmp_path, TIMM | names)) == {0: "cat", 1: "dog"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TIMM | {"architecture": "resnet18d"}, "choose one of resnet18"),
        (TIMM | {"model_args": {"act_layer": "silu"}}, "act_layer"),
        (TIMM | {"global_pool": "max"}, "global_pool"),
        (TIMM | {"model_args": {"global_pool": "max"}}, "global_pool': 'max"),
        (TIMM | {"model_args": {"output_stride": 8}}, "output_stride"),
        (TIMM | {"pretrained_cfg": {"label_offset": 1}}, "label_offset"),
        (VIT | {"is_causal": True}, "is_causal"),
        (VIT | {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        (TIMM | {"num_classes": 0}, "num_classes"),
        (VIT | {"architectures": ["DeiTForImageClassification"]}, "from_callable"),
        (VIT | {"hidden_act": "mish"}, "hidden_act"),
        (VIT | {"num_hidden_layers": 10**9}, "up to 1000 layers"),
        ([], "not as timm or transformers writes it"),
        (VIT, "no model.safetensors.*pickled"),
        (TIMM | {"model_args": {"global_pool": "avg", "output_stride": 32}}, "no model.safet"),
    ],
)
def test_what_would_load_only_approximately_is_refused(config, message, tmp_path, no_hub):
    with pytest.raises(InputError, match=message):
        models.pretrained(write(tmp_path, config))


@pytest.mark.parametrize(
    ("processor", "expected_inputs"),
    [
        ({"rescale_factor": 1 / 127.5}, (2 * IMAGES - [0.1, 0.2, 0.3]) / 0.5),
        ({"do_rescale": False, "image_mean": 127.5, "image_std": 255}, IMAGES - 0.5),
        ({"do_normalize": False, "rescale_factor": 1 / 510}, IMAGES / 2),
        ({"do_normalize": False}, IMAGES),
        ({"image_mean": None, "image_std": None}, 2 * IMAGES - 1),
    ],
)
def test_the_processors_pixel_scale_is_applied(processor, expected_inputs, tmp_path, no_hub):
    expected = vit_in_numpy(weights := Weights(), expected_inputs.transpose(0, 3, 1, 2))
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    model = models.pretrained(write(tmp_path, VIT, **processor))
    np.testing.assert_allclose(model(IMAGES), expected, atol=1e-5)


def test_every_shard_is_downloaded(tmp_path, monkeypatch):
    (remote := tmp_path / "remote").mkdir()
    expected = vit_in_numpy(weights := Weights(), IMAGES.transpose(0, 3, 1, 2))
    weight_map = {name: f"{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard_name in set(weight_map.values()):
        shard = {name: weights[name] for name in weights if weight_map[name] == shard_name}
        safetensors.numpy.save_file(shard, remote / shard_name)
    (remote / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    write(remote, VIT, do_normalize=False)

    def download_file(name, file, revision):
        if not (remote / file).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        return shutil.copy(remote / file, tmp_path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    for name in (remote, "lab/sharded"):
        np.testing.assert_allclose(models.pretrained(name)(IMAGES), expected, atol=1e-5)


def test_other_pixel_formats_and_revisions_of_folders_are_refused(tmp_path, no_hub):
    with pytest.raises(InputError, match="do_flip_channel_order"):
        models.pretrained(write(tmp_path, VIT, do_flip_channel_order=True))
    with pytest.raises(InputError, match="leave out revision"):
        models.pretrained(tmp_path, "main")


class Refusing(http.server.BaseHTTPRequestHandler):
    """A hub that answers with the error that the model's owner is named after."""

    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", self.path.split("/")[1])
        self.end_headers()

    def log_message(self, *_):
        pass


def test_the_hubs_errors_name_their_cure(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        download = functools.partial(
            huggingface_hub.hf_hub_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=tmp_path,
            token=False,
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        for name, message in {
            "RepoNotFound/net": "neither a folder nor",
            "./not/a/folder": "neither a folder nor",
            "RevisionNotFound/net": "no revision",
            "EntryNotFound/net": "no config.json",
        }.items():
            with pytest.raises(InputError, match=message):
                models.pretrained(name)
        server.shutdown()
    offline = functools.partial(download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(InputError, match="connection"):
        models.pretrained("some/net")


@needs_assets
@pytest.mark.heavy
@pytest.mark.slow
def test_resnet18_gets_97_of_the_120_photographs():
    folder = ASSETS / "data" / "imagenet_nips17"
    rows = list(csv.DictReader((folder / "labels.csv").read_text("utf-8").splitlines()))
    images = np.stack([Image.open(folder / "images" / row["file"]) for row in rows])
    predicted = advjax.predict(models.pretrained(RESNET), images)
    assert (predicted == [int(row["label"]) for row in rows]).sum() == 97
    assert models.class_names(RESNET)[int(rows[0]["label"])] == rows[0]["label_name"]


@needs_assets
@pytest.mark.heavy
@pytest.mark.slow
def test_resnet18_misclassifies_the_same_photographs_as_timm():
    # From timm 1.1.0: create_model, and create_transform of its resolved data config.
    expected = [0, 7, 9, 10, 12, 13, 15, 17, 18, 23, 34, 38, 48, 56, 61, 69, 70, 84, 85]
    expected += [101, 110, 113, 117]
    images, labels = data.csv(ASSETS / "data" / "imagenet_nips17", size=models.input_size(RESNET))
    predicted = advjax.predict(models.pretrained(RESNET), images)
    assert np.flatnonzero(predicted != labels).tolist() == expected

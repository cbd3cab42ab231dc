"""Logits against PyTorch's own. These need torch, timm and transformers."""

import itertools
import json

import jax
import numpy as np
import pytest
from PIL import Image

import advjax
from advjax import data, models
from tests.problems import ASSETS, needs_assets

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def images_of(side):
    return np.random.default_rng(0).random((2, side, side, 3), np.float32)


def assert_same_logits(model, images, expected):
    logits, expected = jax.jit(lambda model: model(images))(model), expected.detach().numpy()
    np.testing.assert_allclose(logits, expected, atol=2e-5 * np.abs(expected).max())


def channels_first(torch, images, mean=0.0, std=1.0):
    return torch.tensor((images - np.float32(mean)) / np.float32(std)).permute(0, 3, 1, 2)


def scramble(torch, network):
    """Fresh batch norm does nothing, or silences its block, and so would hide a mistake."""
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for array in (layer.weight.data, layer.running_var):
                array.uniform_(0.5, 1.5)
            for array in (layer.bias.data, layer.running_mean):
                array.uniform_(-0.3, 0.3)
    return network.eval()


@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "resnet50.a1_in1k", "mobilenetv2_100.ra_in1k"]
)
def test_timm_models_on_the_hub(torch, name):
    network = pytest.importorskip("timm").create_model(name, pretrained=True).eval()
    images, config = images_of(224), network.pretrained_cfg
    expected = network(channels_first(torch, images, config["mean"], config["std"]))
    assert_same_logits(models.pretrained(f"timm/{name}"), images, expected)


@pytest.mark.parametrize(
    "name", ["resnet34", "resnet101", "resnet152", "wide_resnet50_2", "wide_resnet101_2"]
)
def test_timm_models_in_a_folder(torch, name, tmp_path):
    network = scramble(torch, pytest.importorskip("timm").create_model(name, num_classes=7))
    pytest.importorskip("safetensors.torch").save_model(network, tmp_path / "model.safetensors")
    images, config = images_of(45), network.pretrained_cfg
    (tmp_path / "config.json").write_text(
        json.dumps({"architecture": name, "num_classes": 7, "pretrained_cfg": config})
    )
    expected = network(channels_first(torch, images, config["mean"], config["std"]))
    assert_same_logits(models.pretrained(tmp_path), images, expected)


def test_vit_on_the_hub(torch):
    name, images = "google/vit-base-patch16-224", images_of(224)
    network = pytest.importorskip("transformers").ViTForImageClassification.from_pretrained(name)
    expected = network(channels_first(torch, images, 0.5, 0.5)).logits
    assert_same_logits(models.pretrained(name), images, expected)


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"])
def test_vit_as_transformers_saves_it(torch, activation, tmp_path):
    transformers, images = pytest.importorskip("transformers"), images_of(14)
    sizes = {"hidden_size": 24, "intermediate_size": 10, "image_size": 14, "patch_size": 4}
    config = transformers.ViTConfig(
        **sizes, num_hidden_layers=2, hidden_act=activation, qkv_bias=False, initializer_range=0.5
    )
    network = transformers.ViTForImageClassification(config).eval()
    network.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(image_mean=[0.1, 0.2, 0.3]).save_pretrained(tmp_path)
    expected = network(channels_first(torch, images, (0.1, 0.2, 0.3), 0.5)).logits
    assert_same_logits(models.pretrained(tmp_path), images, expected)


def generate_images(mode="RGB"):
    generator = np.random.default_rng(0)
    for sides in [(16, 16), (12, 17), *generator.integers(5, 60, (30, 2))]:
        yield Image.fromarray(generator.integers(0, 256, (*sides, 3), np.uint8)).convert(mode)


def transform_image(preprocessing, image):
    return preprocessing.transform_image(np.atleast_3d(image)).transpose(2, 0, 1)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("input_size", [(3, 16, 16), (3, 12, 17), (1, 15, 15)])
def test_timm_transforms(crop_mode, input_size, tmp_path):
    timm, mode = pytest.importorskip("timm"), "RGB" if input_size[0] == 3 else "L"
    interpolations = "nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"
    for crop_pct, interpolation in itertools.product([0.7, 0.875, 0.95, 1, 1.15], interpolations):
        config = {"input_size": input_size, "crop_mode": crop_mode, "crop_pct": crop_pct}
        config |= {"interpolation": interpolation, "mean": (0.485, 0.456, 0.406)[: input_size[0]]}
        (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
        transform = timm.data.create_transform(**config, normalize=False)
        preprocessing = models.load_preprocessing(tmp_path)
        for image in generate_images(mode):
            np.testing.assert_array_equal(transform_image(preprocessing, image), transform(image))


@pytest.mark.parametrize(
    ("processor_type", "options"),
    [
        *((name, {}) for name in ("ViT", "DeiT", "Beit", "Bit", "CLIP", "ConvNext")),
        ("ViT", {"size": {"height": 12, "width": 17}, "resample": 1}),
        ("ViT", {"size": 21, "default_to_square": False, "do_center_crop": True, "crop_size": 16}),
        ("DeiT", {"size": 19, "crop_size": [12, 16]}),
        ("CLIP", {"size": 19, "crop_size": 16, "resample": 0}),
        ("ConvNext", {"size": 16, "crop_pct": 0.8}),
    ],
)
def test_transformers_processors(processor_type, options, tmp_path):
    processor_class = getattr(
        pytest.importorskip("transformers"), f"{processor_type}ImageProcessorPil"
    )
    (tmp_path / "config.json").write_text("{}")
    (processor := processor_class(**options)).save_pretrained(tmp_path)
    saved = models.load_preprocessing(tmp_path)
    # Early exports leave out the defaults.
    options = options | {"feature_extractor_type": f"{processor_type}FeatureExtractor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(options))
    assert models.load_preprocessing(tmp_path) == saved
    for image in generate_images():
        expected = processor(image, do_rescale=False, do_normalize=False).pixel_values[0]
        np.testing.assert_array_equal(transform_image(saved, image), expected)


@needs_assets
def test_timm_predictions_on_the_photographs(torch):
    timm, name = pytest.importorskip("timm"), "timm/resnet18.a1_in1k"
    directory = ASSETS / "data" / "imagenet_nips17"
    dataset = data.csv(directory, size=models.input_size(name))
    network = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    inputs = [transform(Image.open(directory / "images" / file)) for file in dataset.files]
    with torch.no_grad():
        expected = network(torch.stack(inputs)).argmax(1).numpy()
    np.testing.assert_array_equal(advjax.predict(models.pretrained(name), dataset.images), expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnet18", {"in_chans": 1, "drop_rate": 0.1, "global_pool": "fast"}),
        ("mobilenetv2_100", {"act_layer": "relu6", "bn_momentum": 0.01}),
    ],
)
def test_timm_exports(torch, name, arguments, tmp_path):
    timm = pytest.importorskip("timm")
    network = scramble(torch, timm.create_model(name, num_classes=7, **arguments))
    timm.models._hub.save_for_hf(network, tmp_path, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())["pretrained_cfg"]
    images = images_of(33)[..., : config["input_size"][0]]
    expected = network(channels_first(torch, images, config["mean"], config["std"]))
    assert_same_logits(models.pretrained(tmp_path), images, expected)


@pytest.mark.parametrize(
    "options", [{"max_shard_size": "2KB"}, {"save_original_format": False}], ids=str
)
def test_transformers_export_variants(torch, options, tmp_path):
    transformers, images = pytest.importorskip("transformers"), images_of(12)[:, :8]
    sizes = {"hidden_size": 10, "intermediate_size": 6, "image_size": [8, 12], "patch_size": [4, 3]}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 3, "head_dim": 5, "num_labels": 3}
    network = transformers.ViTForImageClassification(
        transformers.ViTConfig(**sizes, initializer_range=0.5)
    )
    network.bfloat16().save_pretrained(tmp_path, **options)
    processor = transformers.ViTImageProcessor(do_resize=False, rescale_factor=1 / 100)
    processor.save_pretrained(tmp_path)
    images = np.uint8(255 * images)
    expected = network.float().eval()(**processor(list(images), return_tensors="pt")).logits
    assert_same_logits(models.pretrained(tmp_path), images, expected)

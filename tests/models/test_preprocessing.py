"""A pretrained model's resize and crop. test_against_pytorch.py compares with the libraries."""

import json
import pickle

import numpy as np
import pytest
from PIL import Image

from advjax import InputError, data, models
from advjax.cli.config import GROUPS
from advjax.cli.job import Job
from advjax.cli.sources import Sources
from advjax.evaluation import export

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 31, 3), np.uint8)
BICUBIC, BILINEAR, NEAREST = (Image.Resampling[name] for name in ("BICUBIC", "BILINEAR", "NEAREST"))


def write_timm_config(directory, **pretrained_cfg):
    pretrained_cfg = {"input_size": [3, 8, 8], "mean": [0.2, 0.4, 0.6]} | pretrained_cfg
    config = {"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def write_vit_config(directory, image_size=8, **processor):
    config = {"architectures": ["ViTForImageClassification"], "image_size": image_size}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(directory)


def write_images(directory, pixels=PIXELS):
    (directory / "images" / "0").mkdir(parents=True)
    Image.fromarray(pixels).save(directory / "images" / "0" / "a.png")
    return directory / "images"


def resize_pixels(height, width, resample=BICUBIC, pixels=PIXELS):
    return np.asarray(Image.fromarray(pixels).resize((width, height), resample))


def pad_pixels(pixels, top, bottom, fill):
    rows = [np.full((count, *pixels.shape[1:]), fill) for count in (top, bottom)]
    return np.vstack([rows[0], pixels, rows[1]])


@pytest.mark.parametrize(
    ("pretrained_cfg", "expected"),
    [
        ({"test_input_size": [3, 9, 9], "test_crop_pct": 1}, resize_pixels(9, 13)[:8, 2:10]),
        ({"crop_pct": 0.7, "interpolation": "nearest"}, resize_pixels(11, 17, NEAREST)[2:10, 4:12]),
        ({"crop_pct": 0.8, "crop_mode": "squash"}, resize_pixels(10, 10)[1:9, 1:9]),
        (
            {"crop_pct": 1, "crop_mode": "border"},
            pad_pixels(resize_pixels(5, 8), 1, 2, [51, 102, 153]),
        ),
        ({"crop_pct": 1.15}, pad_pixels(resize_pixels(6, 9)[:, :8], 1, 1, 0)),
        ({"crop_pct": 1, "input_size": [3, 9, 6]}, resize_pixels(9, 14)[:, 4:10]),
        (
            {"crop_pct": 1, "input_size": [1, 8, 8]},
            resize_pixels(8, 12, pixels=np.asarray(Image.fromarray(PIXELS).convert("L")))[
                :, 2:10, None
            ],
        ),
    ],
)
def test_timm_transform(tmp_path, pretrained_cfg, expected):
    size = models.input_size(write_timm_config(tmp_path, **pretrained_cfg))
    np.testing.assert_array_equal(data.folder(write_images(tmp_path), size=size).images, [expected])


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({}, resize_pixels(8, 8, BILINEAR)),
        ({"size": 8, "resample": 3, "crop_pct": 0.5}, resize_pixels(8, 8)),
        ({"image_size": [4, 8], "size": {"height": 4, "width": 8}}, resize_pixels(4, 8, BILINEAR)),
        (
            {"size": {"shortest_edge": 11}, "do_center_crop": True, "crop_size": 8},
            resize_pixels(11, 17, BILINEAR)[1:9, 4:12],
        ),
        ({"do_resize": False, "do_center_crop": True, "crop_size": [8, 8]}, PIXELS[6:14, 11:19]),
        (
            {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 8, "crop_pct": 0.7},
            resize_pixels(11, 17)[1:9, 4:12],
        ),
        (
            {"image_processor_type": "ConvNextImageProcessorFast", "image_size": 384},
            resize_pixels(384, 384),
        ),
    ],
)
def test_transformers_processor(tmp_path, processor, expected):
    preprocessing = models.load_preprocessing(write_vit_config(tmp_path, **processor))
    np.testing.assert_array_equal(preprocessing.transform_images(PIXELS[None]), [expected])


@pytest.mark.parametrize(
    ("write_config", "entries", "message"),
    [
        (write_timm_config, {"crop_mode": "rrc"}, "crop_mode"),
        (write_timm_config, {"interpolation": "random"}, "interpolation"),
        (write_timm_config, {"crop_pct": 1e-9}, "at most 16,384"),
        (write_vit_config, {"size": 16}, r"\[16, 16\].*image_size is \[8, 8\]"),
        (write_vit_config, {"size": {"shortest_edge": 8}}, r"a\.png.*\[8, 12\].*set size"),
        (write_vit_config, {"do_resize": False}, r"a\.png.*\[20, 31\].*set size"),
        (write_vit_config, {"size": {"shortest_edge": 8, "longest_edge": 9}}, "longest_edge"),
        (write_vit_config, {"do_pad": True, "pad_size": 9}, "pad_size"),
        (write_vit_config, {"image_processor_type": "LevitImageProcessor"}, "Levit"),
    ],
)
def test_unsupported_preprocessing_is_named(tmp_path, write_config, entries, message):
    size = models.input_size(write_config(tmp_path, **entries))
    assert size == 8
    with pytest.raises(InputError, match=message):
        data.folder(write_images(tmp_path), size=size)


def test_input_size_is_an_int_that_keeps_its_preprocessing(tmp_path):
    size = pickle.loads(pickle.dumps(models.input_size(write_timm_config(tmp_path))))
    assert json.dumps([size, 2 * size]) == "[8, 16]"
    assert size.load_preprocessing() == models.load_preprocessing(tmp_path)


def test_files_of_the_input_size_are_cropped_and_cached_apart(tmp_path):
    path, cache_dir = write_images(tmp_path, square := PIXELS[:8, :8]), tmp_path / "cache"
    for crop_pct, expected in [(0.8, resize_pixels(10, 10, pixels=square)[1:9, 1:9]), (1, square)]:
        size = models.input_size(write_timm_config(tmp_path, crop_pct=crop_pct))
        np.testing.assert_array_equal(
            data.folder(path, size=size, cache_dir=cache_dir)[0][0], expected
        )


def test_float_arrays_follow_the_uint8_transform(tmp_path):
    name = write_timm_config(tmp_path, crop_mode="border", input_size=[1, 40, 40])
    transform_images = models.load_preprocessing(name).transform_images
    pixels = PIXELS[None] // 2 + 64  # No overshoot, which uint8 clips between the two passes.
    floats = transform_images(pixels / 255)
    assert floats.dtype == np.float32
    np.testing.assert_allclose(255 * floats, transform_images(pixels), atol=2)


def test_an_extreme_aspect_ratio_resamples_only_the_crop():
    strip = np.full((1, 1, 10**6, 1), 7, np.uint8)
    assert (models.Preprocessing((224, 224), (256, 256)).transform_images(strip) == 7).all()


def read_command_images(directory, loader, **options):
    """The evaluation images of the command, for the model in `directory`."""
    job = Job.__new__(Job)
    job.cache = directory / "cache"
    model = GROUPS["model"]["pretrained"] | {"name": str(directory)}
    job.config = {"model": model, "data": GROUPS["data"][loader] | options}
    return Sources(job).test.images


@pytest.mark.parametrize("loader", ["folder", "npz", "npy"])
def test_the_command_preprocesses_unless_size_is_set(tmp_path, loader):
    write_timm_config(tmp_path, crop_pct=0.8)
    np.savez(tmp_path / "a.npz", images=[PIXELS], labels=[0])
    np.save(tmp_path / "x.npy", [PIXELS]), np.save(tmp_path / "y.npy", [0])
    options = {
        "folder": {"path": write_images(tmp_path)},
        "npz": {"path": tmp_path / "a.npz"},
        "npy": {"path": tmp_path / "x.npy", "labels_path": tmp_path / "y.npy"},
    }[loader]
    images = read_command_images(tmp_path, loader, **options)
    np.testing.assert_array_equal(images, [resize_pixels(10, 15)[1:9, 4:12]])
    images = read_command_images(tmp_path, loader, **options, size=[20, 31])
    np.testing.assert_array_equal(images, [PIXELS])


def test_the_command_preprocesses_a_loader_without_size(tmp_path):
    write_timm_config(tmp_path)
    assert read_command_images(tmp_path, "digits").shape[1:] == (8, 8, 3)


def test_arrays_of_the_input_size_are_not_cropped_again(tmp_path):
    size, grey = models.input_size(write_timm_config(tmp_path)), PIXELS[None, :8, :8, :1]
    np.savez(tmp_path / "a.npz", images=grey, labels=[0])
    with pytest.warns(UserWarning, match="taken as preprocessed"):
        images = data.npz(tmp_path / "a.npz", size=size).images
    np.testing.assert_array_equal(images, grey.repeat(3, axis=3))


def test_exported_examples_are_not_cropped_again(tmp_path):
    size, path = models.input_size(write_timm_config(tmp_path)), tmp_path / "labels.csv"
    write_images(tmp_path, PIXELS[:8, :8])
    row = dict.fromkeys(export.COLUMNS, "") | {"file": "images/0/a.png", "label": "0"}
    path.write_text(f"{','.join(row)}\n{','.join(row.values())}\n")
    np.testing.assert_array_equal(data.csv(path, size=size).images, [PIXELS[:8, :8]])

"""Decoding, sizes and the cache, which every loader of image files shares."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from advjax import data
from advjax.core.errors import InputError
from advjax.core.preprocessing import Preprocessing
from advjax.data import decoding

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = RGB[..., :1]
SIDES = st.integers(1, 40)


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "set" / "0").mkdir(parents=True)
    return folder


def load(files, **options):
    return data.folder(files.parent, **options).images


@pytest.fixture
def reads(monkeypatch):
    seen, read = [], decoding.read_picture
    monkeypatch.setattr(decoding, "read_picture", lambda *a: seen.append(a[0]) or read(*a))
    return seen


def with_palette(palette):
    image = Image.fromarray(GREY[..., 0])
    image.putpalette(palette.ravel().tolist())
    return image


COLOURS = np.random.default_rng(1).integers(0, 256, (256, 3), dtype=np.uint8)
SIXTEEN = GREY[..., 0].astype(np.uint16) * 257
MODES = {
    "rgb.PNG": (Image.fromarray(RGB), RGB),
    "rgb.Bmp": (Image.fromarray(RGB), RGB),
    "grey.png": (Image.fromarray(GREY[..., 0]), GREY),
    "bits.png": (Image.fromarray(GREY[..., 0] > 99), 255 * (GREY > 99)),
    "palette.png": (with_palette(COLOURS), COLOURS[GREY[..., 0]]),
    "greys.png": (with_palette(np.arange(256)[::-1].repeat(3)), 255 - GREY),
    "deep.png": (Image.fromarray(SIXTEEN), GREY),
    "deep.pgm": (Image.fromarray(SIXTEEN), GREY),
    "deep.tif": (Image.fromarray(SIXTEEN.astype(">u2")), GREY),
    "float.tiff": (Image.fromarray(np.float32(GREY[..., 0] / 255)), GREY),
    "cmyk.tif": (Image.frombytes("CMYK", (8, 6), np.dstack([~RGB, 0 * GREY]).tobytes()), RGB),
}


@pytest.mark.parametrize("name", MODES)
def test_modes(files, name):
    image, expected = MODES[name]
    image.save(files / name)
    np.testing.assert_array_equal(load(files), expected[None].astype(np.uint8), strict=True)


@pytest.mark.parametrize("colour", [RGB, GREY])
def test_transparency_shows_white(files, colour):
    alpha = np.linspace(0, 255, 48).astype(np.uint8).reshape(6, 8, 1)
    Image.fromarray(np.dstack([colour, alpha])).save(files / "a.png")
    expected = colour * (alpha / 255) + (255 - alpha)
    assert load(files).shape[1:] == colour.shape
    assert np.abs(load(files)[0] - expected).max() <= 0.51


def test_transparent_palette_entry(files):
    with_palette(COLOURS).save(files / "a.png", transparency=int(GREY[0, 0, 0]))
    expected = np.where(GREY[0, 0] == GREY, 255, COLOURS[GREY[..., 0]])
    np.testing.assert_array_equal(load(files)[0], expected)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(files, orientation, turns, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(RGB, turns)).save(files / f"a.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(load(files)[0], RGB)


def test_one_colour_image_among_many_grey_ones(files):
    for index in range(40):
        Image.fromarray(RGB if index == 1 else GREY[..., 0]).save(files / f"{index:02}.png")
    np.testing.assert_array_equal(load(files)[:2], [GREY.repeat(3, axis=2), RGB])
    luma = RGB @ [0.299, 0.587, 0.114]
    assert np.abs(load(files, channels=1)[1, ..., 0] - luma).max() <= 0.51


def test_mixed_sizes_take_the_most_common(files):
    wide = np.pad(RGB, [(0, 0), (3, 3), (0, 0)])
    for index in range(40):  # The first glance sees only the wide ones.
        Image.fromarray(RGB if index % 3 else wide).save(files / f"{index:02}.png")
    with pytest.warns(UserWarning, match=r"14 of 40 .*\[6, 8\]"):
        np.testing.assert_array_equal(load(files), [RGB] * 40)


@settings(derandomize=True, database=None, deadline=None)
@given(SIDES, SIDES, SIDES)
def test_size_resizes_the_shorter_side_and_crops_the_centre(height, width, size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width), np.uint8))
    tall, wide = (size * side // min(height, width) for side in (height, width))
    top, left = round((tall - size) / 2), round((wide - size) / 2)
    whole = np.asarray(image.resize((wide, tall), Image.Resampling.BILINEAR), int)
    pixels = Preprocessing.from_size(size).transform_image(np.atleast_3d(image))
    error = pixels[..., 0] - whole[top : top + size, left : left + size]
    assert np.abs(error).max() <= (0 if size == min(height, width) else 1)


def test_size_is_height_then_width(files):
    Image.fromarray(RGB).save(files / "a.png")
    np.testing.assert_array_equal(load(files, size=[6, 8])[0], RGB)
    np.testing.assert_array_equal(load(files, size=(2, 8))[0], RGB[2:4])


def test_every_unreadable_file_is_named(files):
    Image.fromarray(RGB).save(files / "good.png")
    (files / "cut.png").write_bytes((files / "good.png").read_bytes()[:90])
    (files / "empty.JPG").touch()
    (files / "phone.heic").write_text("?")
    Image.fromarray(np.float32(GREY[..., 0])).save(files / "range.tif")
    Image.fromarray(RGB).save(files / "script.png", "EPS")
    with pytest.raises(InputError, match=r"(?s)cut.*empty.*phone.*range.*script") as caught:
        load(files)
    assert "good" not in str(caught.value)
    (files / "link.png").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"link\.png .it is missing"):
        load(files)


@pytest.mark.parametrize(
    "options",
    [{"size": s} for s in (0, "224", [4], [4, 4, 3], 2.5, 10**6)]
    + [{"channels": 4}, {"limit": 0}, {"class_names": "cat,dog"}],
)
def test_bad_options(files, options):
    Image.fromarray(RGB).save(files / "a.png")
    with pytest.raises(InputError, match=f"{next(iter(options))} is"):
        load(files, **options)


def test_too_many_pixels_are_refused_before_decoding_them(files, reads):
    for index in range(400):
        Image.fromarray(RGB).save(files / f"{index}.bmp")
    with pytest.raises(InputError, match=r"300\.0 GiB, past the limit of 256 GiB"):
        load(files, size=16_384)
    assert len(reads) <= 16


def test_limit_reads_only_a_fixed_sample(files, reads):
    for index in range(30):
        Image.new("L", (2, 2), index).save(files / f"{index:02}.png")
    few = load(files, limit=4)[:, 0, 0, 0].tolist()
    assert len(set(reads)) == 4
    assert few == sorted(np.random.RandomState(0).permutation(30)[:4])
    assert len(load(files, limit=99)) == 30


def test_cache_follows_the_files_and_the_options(files, tmp_path, reads):
    Image.fromarray(RGB).save(path := files / "a.bmp")
    cache = {"cache_dir": tmp_path / "cache"}
    load(files, **cache)
    reads.clear()
    np.testing.assert_array_equal(again := load(files, **cache), [RGB])
    assert not reads
    assert not again.flags.writeable
    assert load(files, size=4, **cache).shape == (1, 4, 4, 3)
    assert load(files, channels=1, **cache).shape == (1, 6, 8, 1)

    before = path.stat()
    Image.fromarray(~RGB).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(load(files, **cache), [~RGB])
    for entry in tmp_path.glob("cache/*.npy"):
        entry.write_bytes(entry.read_bytes()[:-5])
    np.testing.assert_array_equal(load(files, **cache), [~RGB])


@pytest.mark.parametrize("suffix", ["npy", "txt"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content[:12] + b"\xff(" + content[14:],
        lambda content: content.replace(b"6, 8", b"8, 6") + b" ",
    ],
)
def test_a_damaged_cache_entry_is_rebuilt(files, tmp_path, reads, suffix, damage):
    Image.fromarray(RGB).save(files / "a.png")
    load(files, cache_dir=tmp_path / "cache")
    (entry,) = tmp_path.glob(f"cache/*.{suffix}")
    entry.write_bytes(damage(content := entry.read_bytes()))
    np.testing.assert_array_equal(load(files, cache_dir=tmp_path / "cache"), [RGB])
    assert entry.read_bytes() == content


def test_jobs_that_share_a_cache_decode_once_and_all_warn(files, tmp_path, reads):
    for name, pixels in {"a": RGB, "b": RGB, "c": RGB[:4]}.items():
        Image.fromarray(pixels).save(files / f"{name}.png")
    with pytest.warns(UserWarning, match="differ in size") as caught, ThreadPoolExecutor(4) as jobs:
        alone, once = load(files), len(reads)
        shared = list(jobs.map(lambda _: load(files, cache_dir=tmp_path / "cache"), range(4)))
    np.testing.assert_array_equal(shared, [alone] * 4)
    assert (len(reads), len(caught)) == (2 * once, 5)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "call",
    ["folder('set')", "folder('set', cache_dir='c')", "npz('a.npz')", "npy('x.npy', 'y.npy')"],
)
def test_peak_memory_is_flat(files, tmp_path, call):
    def peak_mib(count):
        for index in range(count):
            Image.new("RGB", (256, 256)).save(files / f"{index}.png")
        images, labels = np.broadcast_to(np.float16(0.5), (count, 256, 256, 1)), np.zeros(count)
        np.savez_compressed(tmp_path / "a.npz", images=images, labels=labels)
        np.save(tmp_path / "x.npy", images), np.save(tmp_path / "y.npy", labels)
        code = f"from advjax import data; data.{call}; print(open('/proc/self/status').read())"
        status = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    assert -peak_mib(300) + peak_mib(2000) < 40  # The pixels grow by over 300 MiB.

"""Image files with 12-, 16- and 32-bit samples."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from advjax import InputError, data
from advjax.data.picture import read_picture

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3))
RGB[0, 0], RGB[0, 1] = 0, 255
GREY = RGB[..., :1]


def write_png(path, samples):
    """Pillow writes no 16-bit colour."""
    height, width, band_count = samples.shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[band_count]
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, 16, colour_type),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)),
        b"IEND",
    ]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_netpbm(path, samples, maxval=65535, plain=False):
    height, width, band_count = samples.shape
    magic = (2 if plain else 5) + (band_count == 3)
    text = " ".join(map(str, samples.ravel())).encode()
    content = text if plain else samples.astype(">u2").tobytes()
    path.write_bytes(f"P{magic}\n{width} {height}\n{maxval}\n".encode() + content)


def write_tiff(path, samples, dtype="<u2", **options):
    options = {"photometric": "minisblack" if samples.shape[2] == 1 else "rgb"} | options
    if options.get("planarconfig") == "separate":
        samples = np.moveaxis(samples, 2, 0)
    tifffile.imwrite(path, samples.squeeze().astype(dtype), **options)


def add_alpha(samples):
    return np.dstack([samples, np.full(samples.shape[:2], 65535)])


WRITERS = {
    "png": write_png,
    "png with alpha": lambda path, x: write_png(path, add_alpha(x)),
    "netpbm": write_netpbm,
    "plain netpbm": lambda path, x: write_netpbm(path, x, plain=True),
    "tiff": write_tiff,
    "big-endian tiff": lambda path, x: write_tiff(path, x, ">u2"),
    "compressed tiff": lambda path, x: write_tiff(path, x, ">u2", compression="zlib"),
    "planar tiff": lambda path, x: write_tiff(
        path, x, planarconfig="separate" if x.shape[2] == 3 else None
    ),
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "0").mkdir()
    return tmp_path / "0" / "a.png"  # The content decides the format.


def load_images(path, **options):
    return data.folder(path.parents[1], **options).images


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "rgb"])
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("bit_count", [8, 12, 14, 16])
def test_narrow_values_in_16_bit_files_need_a_white_level(path, pixels, writer, bit_count):
    white_level, options = 2**bit_count - 1, {}
    WRITERS[writer](path, np.round(pixels / 255 * white_level).astype(int))
    if bit_count < 16:
        with pytest.raises(InputError, match=f"from 0 to {white_level}, .*white_level"):
            load_images(path)
        options = {"white_level": white_level}
    np.testing.assert_array_equal(load_images(path, **options), [pixels])


@pytest.mark.parametrize(
    ("dtype", "white_level"),
    [("i1", 127), ("<i2", 32767), (">i2", 32767), ("<i4", 65535), (">u4", 65535), (">f4", 1)],
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_each_sample_type_has_its_white_level(path, dtype, white_level, compression):
    samples = (GREY / 255 * white_level).astype(dtype)
    write_tiff(path, samples, dtype, compression=compression)
    np.testing.assert_array_equal(load_images(path), [np.round(samples / white_level * 255)])


@pytest.mark.parametrize(("dtype", "white_level"), [("<u4", 2**32 - 1), ("<f4", 255)])
def test_values_above_the_default_white_level(path, dtype, white_level):
    write_tiff(path, GREY * (white_level // 255), dtype)
    with pytest.raises(InputError, match=rf"a\.png .* to {white_level}.*set white_level"):
        load_images(path)
    np.testing.assert_array_equal(load_images(path, white_level=white_level), [GREY])


@pytest.mark.parametrize(
    ("samples", "dtype", "message"),
    [
        (GREY // 2 - 100, "i1", "int8 values run from -100"),
        (GREY * 100 - 1000, "<i2", "from -1000 to 24500"),
        (GREY * np.nan, "<f4", "nan"),
        (GREY / 65535, "<f4", "only from 0.0 to 0.0038"),
        (GREY, "<i4", "only from 0 to 255"),
    ],
)
def test_values_without_a_scale_are_refused(path, samples, dtype, message):
    write_tiff(path, samples, dtype)
    with pytest.raises(InputError, match=message):
        load_images(path)


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("u1", 255), ("<u2", 65535), (">u2", 65535), ("<f4", 1)]
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_white_is_zero_is_inverted(path, dtype, white_level, compression):
    samples = (255 - GREY) * (white_level / 255)
    write_tiff(path, samples, dtype, photometric="miniswhite", compression=compression)
    np.testing.assert_array_equal(load_images(path), [GREY])


def test_a_12_bit_tiff_states_its_white_level(path):
    write_tiff(path, np.uint8([[[0x00], [0x08], [0x00], [0xFF], [0xF1], [0x00]]] * 2), "u1")
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["BitsPerSample"].overwrite(12)
        file.pages[0].tags["ImageWidth"].overwrite(4)
    assert load_images(path)[0, 0, :, 0].tolist() == [0, 128, 255, 16]  # 000, 800, FFF, 100


@settings(derandomize=True, database=None, deadline=None, max_examples=20)
@given(st.integers(256, 65535), st.booleans())
def test_netpbm_is_scaled_by_maxval(tmp_path_factory, maxval, plain):
    path = tmp_path_factory.mktemp("netpbm") / "a.ppm"
    write_netpbm(path, np.round(RGB / 255 * maxval).astype(int), maxval, plain)
    np.testing.assert_array_equal(read_picture(str(path))[0], RGB)


def test_premultiplied_alpha_and_cmyk(path):
    samples = np.dstack([np.round(RGB * 257 * 0.6), np.full((6, 8), 65535 * 0.6)])
    write_tiff(path, samples, extrasamples=["assocalpha"])
    assert np.abs(load_images(path)[0] - (0.6 * RGB + 0.4 * 255)).max() < 2
    write_tiff(path, np.dstack([255 - RGB, 0 * GREY]) * 257, photometric="separated")
    np.testing.assert_array_equal(load_images(path), [RGB])


def test_a_dark_image_has_the_scale_of_its_data_set(path):
    for index in range(40):
        write_png(path.with_name(f"{index:02}.png"), GREY * (257 if index == 1 else 1))
    np.testing.assert_array_equal(load_images(path)[:2], [GREY > 128, GREY])
    write_tiff(path, GREY, "<i4")  # A bright uint16 file does not vouch for int32 files.
    with pytest.raises(InputError, match="int32 image files run only from 0 to 255"):
        load_images(path)


def test_the_cache_key_has_the_white_level(path, tmp_path_factory):
    write_png(path, GREY * 2)
    cache_dir = tmp_path_factory.mktemp("cache")
    assert load_images(path, white_level=510, cache_dir=cache_dir).max() == 255
    assert load_images(path, white_level=2550, cache_dir=cache_dir).max() == 51
    with pytest.raises(InputError, match="white_level is 0"):
        load_images(path, white_level=0)

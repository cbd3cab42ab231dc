"""Image files whose samples are not 8-bit unsigned integers.

The scale never depends on the pixel values, so it is the same for every image, split and subset.
The values only decide whether a data set is refused.
"""

import re
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

from advjax.core.errors import InputError

_TRUNCATING_RAW_MODE = re.compile(r";16([BLN])$")
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_TIFF_SIGNED, _TIFF_WHITE_IS_ZERO, _TIFF_SEPARATE_PLANES = 2, 0, 2

OpenImage = Callable[[], ImageFile.ImageFile]


class SampleRange(NamedTuple):
    """The stored values of one or more files, and the value that their format takes as white."""

    sample_type: str
    white_level: float
    minimum: float
    maximum: float


def read_wide_image(
    stored: ImageFile.ImageFile, reopen: OpenImage, white_level: float | None
) -> tuple[Image.Image, SampleRange] | None:
    """The upright image scaled to 8 bits, or None if Pillow's 8-bit decoding is right as it is."""
    if (found := _read_samples(stored, reopen, white_level)) is None:
        return None
    samples, mode, format_white_level = found
    white_level = white_level or format_white_level
    colour = samples[..., :-1] if mode.endswith(("A", "a")) else samples
    minimum, maximum = colour.min().item(), colour.max().item()
    if not 0 <= minimum <= maximum <= white_level:
        fix = "set white_level" if minimum >= 0 else "store finite values from 0 up"
        raise ValueError(
            f"its {samples.dtype.name} values run from {minimum} to {maximum}, "
            f"not 0 to {white_level}; {fix}"
        )
    scaled = colour / white_level
    if _get_tiff_tag(stored, TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO:
        scaled = 1 - scaled
    if colour is not samples:
        # Writers that store narrow colour values scale alpha either like them or to the full range.
        opaque = white_level if samples[..., -1].max() <= white_level else format_white_level
        scaled = np.dstack([scaled, samples[..., -1] / opaque])
    elif "transparency" in stored.info:
        scaled[(samples == stored.info["transparency"]).all(axis=2)] = 1
    pixels = np.round(255 * scaled).astype(np.uint8)
    image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    sample_range = SampleRange(samples.dtype.name, format_white_level, minimum, maximum)
    return image.convert("RGBA") if mode == "RGBa" else image, sample_range


def merge_ranges(ranges: Iterable[SampleRange]) -> list[SampleRange]:
    """One range for each sample format."""
    merged: dict[tuple[str, float], SampleRange] = {}
    for each in ranges:
        previous = merged.get(key := (each.sample_type, each.white_level), each)
        minimum, maximum = min(each.minimum, previous.minimum), max(each.maximum, previous.maximum)
        merged[key] = SampleRange(*key, minimum, maximum)
    return list(merged.values())


def check_ranges(ranges: Iterable[SampleRange]) -> None:
    """Refuses values that are either very dark or of a lower bit depth than their format."""
    for sample_type, white_level, minimum, maximum in ranges:
        # Integers: the top two bits are unused. Floats: as with 12-bit values divided by 65,535.
        if maximum < white_level / (16 if sample_type.startswith("float") else 4):
            raise InputError(
                f"The values of the {sample_type} image files run only from {minimum} to "
                f"{maximum}, and their format's white is {white_level}, so the bit depth is "
                "ambiguous. Set white_level to the value of white: 255 for 8-bit values, 4095 for "
                f"12-bit values, or {white_level} if the images are that dark."
            )


def _read_samples(
    stored: ImageFile.ImageFile, reopen: OpenImage, white_level: float | None
) -> tuple[np.ndarray, str, float] | None:
    """The stored values [H, W, C], the 8-bit mode of their bands, and the format's white level."""
    if stored.format == "PPM" and (maxval := _get_netpbm_maxval(stored)) > 255:
        return _read_netpbm(stored), "RGB" if stored.mode == "RGB" else "L", maxval
    is_signed = _get_tiff_tag(stored, TiffImagePlugin.SAMPLEFORMAT) == _TIFF_SIGNED
    if stored.mode.startswith(("I", "F")) or is_signed:
        samples = _decode_array(stored)
        if stored.mode == "F":
            return samples, "L", 1
        bit_count = _get_tiff_tag(stored, TiffImagePlugin.BITSPERSAMPLE) or 16
        # Pillow returns int8 as uint8, and int16 and uint32 as int32.
        samples = samples.astype(f"{'i' if is_signed else 'u'}{-(-bit_count // 8)}")
        # 32-bit integer files are mostly Pillow's mode "I", which holds 16-bit values.
        return samples, "L", min(2 ** (bit_count - is_signed), 2**16) - 1
    if stored.format in ("PNG", "TIFF") and _TRUNCATING_RAW_MODE.search(_get_raw_mode(stored)):
        return *_read_16_bit_colour(stored, reopen, white_level), 2**16 - 1
    return None


def _read_16_bit_colour(
    stored: ImageFile.ImageFile, reopen: OpenImage, white_level: float | None
) -> tuple[np.ndarray, str]:
    """Pillow keeps only each high byte. Decoding in the other byte order gives the low byte."""
    raw_mode = _get_raw_mode(stored)
    if raw_mode == "LA;16B":
        _replace_raw_modes(stored, lambda _: "RGBA")
        return _decode_array(stored).view(">u2"), "LA"
    is_planar = _get_tiff_tag(stored, TiffImagePlugin.PLANAR_CONFIGURATION) == _TIFF_SEPARATE_PLANES
    # For these, libtiff ignores the raw mode, so that the low byte repeats the high byte.
    if is_planar and stored.tile[0].codec_name == "libtiff" and white_level not in (None, 65535):
        raise ValueError("white_level needs a 16-bit colour TIFF to be interleaved or uncompressed")

    def swap_byte_order(name: str) -> str:
        return name[:-1].upper() + _OPPOSITE_BYTE_ORDER[name[-1]]

    _replace_raw_modes(stored, str.upper)  # "RGBa" would divide each byte by its own alpha byte.
    with reopen() as low_bytes:
        _replace_raw_modes(low_bytes, swap_byte_order)
        samples = _decode_array(stored).astype(np.uint16) << 8 | _decode_array(low_bytes)
    return samples, "RGBa" if raw_mode.startswith("RGBa") else stored.mode


def _read_netpbm(stored: ImageFile.ImageFile) -> np.ndarray:
    """Pillow rescales these values, and those of colour files to 8 bits."""
    assert stored.fp is not None
    stored.fp.seek(stored.tile[0].offset)
    content = stored.fp.read()
    if stored.tile[0].codec_name == "ppm_plain":
        values = np.array(re.sub(rb"#[^\r\n]*", b"", content).split(), np.uint16)
    else:
        values = np.frombuffer(content, ">u2", len(content) // 2)
    shape = stored.height, stored.width, len(stored.getbands())
    if values.size < np.prod(shape):
        raise ValueError("it is truncated")
    return values[: np.prod(shape)].reshape(shape)


def _get_netpbm_maxval(stored: ImageFile.ImageFile) -> int:
    if stored.mode not in ("I", "RGB"):
        return 0
    arguments = stored.tile[0].args
    return arguments[-1] if isinstance(arguments, tuple) else 65535 if stored.mode == "I" else 255


def _get_tiff_tag(stored: ImageFile.ImageFile, tag: int) -> int | None:
    value = stored.tag_v2.get(tag) if isinstance(stored, TiffImagePlugin.TiffImageFile) else None
    return value[0] if isinstance(value, tuple) else value


def _get_raw_mode(stored: ImageFile.ImageFile) -> str:
    arguments = stored.tile[0].args
    return arguments[0] if isinstance(arguments, tuple) else str(arguments)


def _replace_raw_modes(stored: ImageFile.ImageFile, replace: Callable[[str], str]) -> None:
    for index, tile in enumerate(stored.tile):
        if isinstance(tile.args, tuple):
            stored.tile[index] = tile._replace(args=(replace(tile.args[0]), *tile.args[1:]))
        else:
            stored.tile[index] = tile._replace(args=replace(str(tile.args)))


def _decode_array(stored: ImageFile.ImageFile) -> np.ndarray:
    return np.atleast_3d(np.array(ImageOps.exif_transpose(stored)))

"""One image file, as a viewer shows it."""

import functools
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from advjax.data.wide_samples import SampleRange, read_wide_image

# Pillow knows more, but hands some to other programs, such as EPS to Ghostscript.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_OTHER_IMAGE_SUFFIXES = (".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".nef", ".tga", ".exr")


def is_image(path: str) -> bool:
    """Whether a file is meant as an image, by its extension or else by its content."""
    if has_image_suffix(path):
        return True
    if not Path(path).is_file():
        return False
    try:
        with Image.open(path, formats=_formats()):
            return True
    except (PermissionError, Image.DecompressionBombError):
        return True  # Reading it will name the trouble.
    except Exception:  # Each format's parser has its own errors.
        return False


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_suffixes())


def read_picture(
    file: str | IO[bytes], white_level: float | None = None
) -> tuple[Image.Image, SampleRange | None]:
    """The first frame, upright, over white, and in 8-bit grey ("L") or "RGB".

    For a file with wider samples, their range is returned too, and `white_level` scales them.
    """
    open_image = functools.partial(Image.open, file, formats=_formats())
    with open_image() as stored:
        wide = read_wide_image(stored, open_image, white_level)
        image, sample_range = wide or (ImageOps.exif_transpose(stored), None)
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode), sample_range


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        return not np.ptp(np.reshape(image.getpalette() or [], (-1, 3)), axis=1).any()
    return image.mode in ("1", "L", "LA")


@functools.cache
def _formats() -> list[str]:
    return [name for name in FORMATS if name in Image.registered_extensions().values()]


@functools.cache
def _suffixes() -> tuple[str, ...]:
    known = Image.registered_extensions()
    return (*(suffix for suffix in known if known[suffix] in FORMATS), *_OTHER_IMAGE_SUFFIXES)

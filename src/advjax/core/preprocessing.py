"""The resize and centre crop that turn an image into a model's input."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from PIL import Image

from advjax.core import spool
from advjax.core.errors import InputError, check_choice, check_count
from advjax.core.inputs import check_images

MAX_SIDE = 16_384
INTERPOLATIONS = tuple(member.name.lower() for member in Image.Resampling)
_RESIZE_MODES = ("cover_floor", "cover", "contain", "squash")
_MAX_RESIZED_PIXELS = 2**26
_LUMA_WEIGHTS = np.float32([0.299, 0.587, 0.114])  # ITU-R BT.601, as in Pillow.


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """A resize with Pillow, followed by a centre crop. Data loaders accept one as `size`.

    >>> preprocessing = Preprocessing(size=(4, 4), resize_size=(5, 5), interpolation="bicubic")
    >>> preprocessing.transform_images(np.zeros((2, 10, 20, 3), np.uint8)).shape
    (2, 4, 4, 3)

    Attributes:
        size: the output (H, W).
        resize_size: the (H, W) that `resize_mode` fits the image to, or None for no resize.
        resize_mode: "squash" ignores the aspect ratio. "contain" fits the image inside
            `resize_size`, and "cover" around it; "cover_floor" rounds the longer side down.
        interpolation: the lower-case name of a Pillow filter.
        channels: the output channel count, or None for that of the input.
        crop_rounding: how an odd margin is halved, "even" (torchvision) or "floor" (transformers).
            With None there is no crop, so the resized image must have `size`.
        fill: the 0-255 value of each channel where the crop exceeds the image.
        crop_first: resample only the cropped region. It is faster, but its rounding differs.
    """

    size: tuple[int, int]
    resize_size: tuple[int, int] | None
    resize_mode: str = "cover_floor"
    interpolation: str = "bilinear"
    channels: int | None = None
    crop_rounding: str | None = "even"
    fill: tuple[int, ...] = (0,)
    crop_first: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", parse_size("size", self.size))
        if self.resize_size is not None:
            object.__setattr__(self, "resize_size", parse_size("resize_size", self.resize_size))
        check_choice("resize_mode", self.resize_mode, _RESIZE_MODES)
        check_choice("interpolation", self.interpolation, INTERPOLATIONS)
        if self.crop_rounding is not None:
            check_choice("crop_rounding", self.crop_rounding, ("even", "floor"))
        if self.channels is not None:
            check_count("channels", self.channels)

    @classmethod
    def from_size(cls, size: "Size") -> "Preprocessing":
        """The meaning of a data loader's `size`. A plain size leaves images of that size intact."""
        if isinstance(size, InputSize):
            return size.load_preprocessing()
        if isinstance(size, Preprocessing):
            return size
        sides = parse_size("size", size)
        return cls(sides, sides, crop_first=True)

    def transform_images(self, images: Any) -> np.ndarray:
        """Transforms images [N, H, W, C]: uint8 to uint8, and floats in [0, 1] to float32."""
        images = np.asarray(check_images(images))
        first = self.transform_image(images[0])
        outputs = spool.blank((len(images), *first.shape), first.dtype)
        for chunk in spool.chunks(len(images), max(first.size, images[0].size)):
            transformed = [self.transform_image(image) for image in spool.take(images, chunk)]
            spool.put(outputs, chunk, np.stack(transformed))
        return outputs

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        """Transforms one image [H, W, C]."""
        image = image if image.dtype == np.uint8 else image.astype(np.float32)
        image = convert_channels(image, self.channels)
        resized_size = self._compute_resized_size(*image.shape[:2])
        if self.crop_rounding is None and resized_size != self.size:
            raise InputError(
                f"an image of size {list(image.shape[:2])} has size {list(resized_size)} after the "
                f"configured preprocessing, but the model takes {list(self.size)}; set "
                f"size={list(self.size)} to resize and crop instead"
            )
        (top, bottom), (left, right) = map(self._compute_crop_range, resized_size, self.size)
        cropped = self._resize_region(image, resized_size, (left, top, right, bottom))
        if cropped.shape[:2] == self.size:
            return cropped
        fill = np.divide(self.fill, 1 if image.dtype == np.uint8 else 255)
        padded = np.full((*self.size, image.shape[2]), fill, image.dtype)
        row, column = np.subtract(self.size, cropped.shape[:2]) // 2
        padded[row : row + bottom - top, column : column + right - left] = cropped
        return padded

    def preserves_input_size_images(self) -> bool:
        """Whether an image that already has `size` keeps its pixels."""
        return self._compute_resized_size(*self.size) == self.size

    def _compute_resized_size(self, height: int, width: int) -> tuple[int, int]:
        if self.resize_size is None or self.resize_mode == "squash":
            return self.resize_size or (height, width)
        target_height, target_width = self.resize_size
        if self.resize_mode == "cover_floor":
            return (
                max(target_height, target_width * height // width),
                max(target_width, target_height * width // height),
            )
        ratios = height / target_height, width / target_width
        ratio = max(ratios) if self.resize_mode == "contain" else min(ratios)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def _compute_crop_range(self, length: int, crop_length: int) -> tuple[int, int]:
        margin = max(0, length - crop_length)
        start = round(margin / 2) if self.crop_rounding == "even" else margin // 2
        return start, start + length - margin

    def _resize_region(
        self, image: np.ndarray, resized_size: tuple[int, int], region: tuple[int, int, int, int]
    ) -> np.ndarray:
        """The `region` (left, top, right, bottom) of the image resized to `resized_size`."""
        (height, width), (left, top, right, bottom) = resized_size, region
        if resized_size == image.shape[:2]:
            return image[top:bottom, left:right]
        resample = Image.Resampling[self.interpolation.upper()]

        def resize_plane(plane: Image.Image) -> Image.Image:
            # An extreme aspect ratio would make the whole resized image take gigabytes.
            if self.crop_first or height * width > _MAX_RESIZED_PIXELS:
                x0, x1 = (x * plane.width / width for x in (left, right))
                y0, y1 = (y * plane.height / height for y in (top, bottom))
                return plane.resize((right - left, bottom - top), resample, (x0, y0, x1, y1))
            return plane.resize((width, height), resample).crop(region)

        is_rgb = image.dtype == np.uint8 and image.shape[2] == 3
        planes = [image] if is_rgb else list(np.moveaxis(image, 2, 0))
        resized = np.dstack([np.asarray(resize_plane(Image.fromarray(each))) for each in planes])
        return resized if image.dtype == np.uint8 else resized.clip(0, 1)


class InputSize(int):
    """A model's input width. As a data loader's `size`, it selects the model's preprocessing.

    Attributes:
        image_shape: the model's (H, W, C).
        load_preprocessing: deferred, so that the size is usable where the preprocessing is not.
    """

    image_shape: tuple[int, int, int]
    load_preprocessing: Callable[[], Preprocessing]

    @classmethod
    def from_shape(
        cls, image_shape: tuple[int, int, int], load_preprocessing: Callable[[], Preprocessing]
    ) -> Self:
        size = cls(image_shape[1])
        size.image_shape, size.load_preprocessing = image_shape, load_preprocessing
        return size


Size = int | Sequence[int] | Preprocessing | None


def parse_size(name: str, size: Any) -> tuple[int, int]:
    """(H, W), from one side or from both."""
    sides = list(size) if np.iterable(size) and not isinstance(size, str) else [size] * 2
    for side in sides:
        check_count(name, side)
    if len(sides) != 2 or max(sides) > MAX_SIDE:
        raise InputError(f"{name} is {size!r}; give one side or [H, W], each at most {MAX_SIDE:,}.")
    return int(sides[0]), int(sides[1])


def convert_channels(images: np.ndarray, channel_count: int | None) -> np.ndarray:
    """Converts the last axis between grey and RGB."""
    if channel_count in (None, images.shape[-1]):
        return images
    if (images.shape[-1], channel_count) == (1, 3):
        return images.repeat(3, axis=-1)
    if (images.shape[-1], channel_count) != (3, 1):
        raise InputError(
            f"The images have {images.shape[-1]} channels, but the model takes {channel_count}. "
            "Only grey and RGB are converted to each other."
        )
    if images.dtype != np.uint8:
        return (images @ _LUMA_WEIGHTS).clip(0, 1)[..., None]
    grey = Image.fromarray(images.reshape(-1, *images.shape[-2:])).convert("L")
    return np.asarray(grey).reshape(*images.shape[:-1], 1)

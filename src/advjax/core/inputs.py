"""Checks on images and labels. Shapes are always checked, values whenever they are not traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core import spool
from advjax.core.errors import InputError

RANGE_TOLERANCE = 1e-6
MAX_CHANNELS = 4
MAX_CLASSES = 3_000_000


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_array(values: Any) -> Any:
    """A JAX or NumPy array, without moving or copying one that already is."""
    return values if isinstance(values, jax.Array | np.ndarray) else np.asarray(values)


def to_unit(images: Any) -> Any:
    """Float32 pixels, from floats or from uint8."""
    if images.dtype == np.uint8:
        # A table, since a compiled division rounds differently from NumPy's.
        levels = np.arange(256, dtype=np.float32) / 255
        return jnp.asarray(levels)[images] if isinstance(images, jax.Array) else levels[images]
    return images.astype(np.float32)


def clean_images(images: Any, rows: Any = None) -> np.ndarray:
    """Any number of images, or those at `rows`, as an attack starts from them."""
    return spool.map_chunks(lambda x: np.clip(to_unit(x), 0, 1), np.asarray(images), rows=rows)


def check_layout(images: Any) -> None:
    shape = tuple(images.shape)
    if len(shape) != 4:
        raise InputError(
            f"Images have shape {shape}, but must be [N, H, W, C]. "
            "Use images[None] for a single image, and images[..., None] for grey ones."
        )
    if 0 in shape:
        raise InputError(f"The set of images is empty (shape {shape}); give at least one image.")
    if shape[1] in (1, 3) and shape[3] > MAX_CHANNELS and shape[2] > MAX_CHANNELS:
        raise InputError(
            f"Images of shape {shape} look channels-first, but must be [N, H, W, C]. "
            "Use images.transpose(0, 2, 3, 1)."
        )
    if images.dtype != np.uint8 and not jnp.issubdtype(images.dtype, jnp.floating):
        raise InputError(
            f"Images have type {images.dtype}; convert them to uint8, or to floats in [0, 1]."
        )


def check_images(images: Any) -> Any:
    """Returns the images as an array, if they are [N, H, W, C] and uint8 or in [0, 1]."""
    images = as_array(images)
    check_layout(images)
    if images.dtype == np.uint8 or is_traced(images):
        return images
    values = np.asarray(images)
    ends = np.array([(piece.min(), piece.max()) for piece in spool.pieces(values)], float)
    low, high = ends.min(), ends.max()
    if not np.isfinite([low, high]).all():
        first = next(i for i, image in enumerate(values) if not np.isfinite(image).all())
        raise InputError(f"Image {first} holds NaN or infinite values; repair or remove it.")
    if low < -RANGE_TOLERANCE or high > 1 + RANGE_TOLERANCE:
        raise InputError(
            f"Pixel values range from {low:.4g} to {high:.4g}, but must lie in [0, 1]. Divide "
            "0-255 values by 255, and give any mean and std to the Classifier instead."
        )
    return images


def check_labels(labels: Any, count: int, classes: int | None = None, name: str = "labels") -> Any:
    """Returns int32 labels, if there is one per image and each is in [0, classes)."""
    labels = as_array(labels)
    if labels.shape != (count,):
        raise InputError(
            f"{count} images need {name} of shape ({count},), not {tuple(labels.shape)}. "
            "Give one class index per image (argmax turns one-hot rows into indices)."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise InputError(f"The {name} have type {labels.dtype}; give integer class indices.")
    if is_traced(labels):
        return labels.astype(np.int32)
    labels = np.asarray(labels)
    limit = classes or np.iinfo(np.int32).max
    if labels.min() < 0 or labels.max() >= limit:
        raise InputError(
            f"The {name} range from {labels.min()} to {labels.max()}, but must be class indices "
            + (
                f"from 0 to {classes - 1}: the model has {classes} classes."
                if classes
                else "from 0."
            )
        )
    return labels.astype(np.int32)


def check_targets(targets: Any, labels: Any, classes: int) -> Any:
    targets = check_labels(targets, len(labels), classes, "targets")
    if not is_traced((labels, targets)) and np.any(labels == targets):
        first = np.argmax(labels == targets)
        raise InputError(f"The target of image {first} is its own label; pick another.")
    return targets


def check_key(key: Any, needed: bool = False) -> Any:
    """Returns a typed key, or None unless one is `needed`, from either kind of JAX key."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if (key is None and not needed) or (
        shape == () and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    ):
        return key
    if shape == (2,) and dtype == np.uint32:
        return jax.random.wrap_key_data(key)
    raise InputError(f"key is {key!r}; give a single key, such as jax.random.key(0).")

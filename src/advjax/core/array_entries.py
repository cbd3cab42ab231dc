"""A list of arrays as the content of a cache entry."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import safetensors.numpy


def encode_arrays(arrays: Sequence[np.ndarray], entry_name: str) -> bytes:
    """Safetensors whose keys are "entry_name:index:dtype".

    The name is stored because the content of another entry also has a valid checksum. The values
    are stored as unsigned integers because `safetensors.numpy.load` does not read bfloat16.
    """
    return safetensors.numpy.save(
        {
            f"{entry_name}:{index}:{array.dtype.name}": np.asarray(array, order="C").view(
                f"u{array.itemsize}"
            )
            for index, array in enumerate(arrays)
        }
    )


def decode_arrays(content: bytes | None, entry_name: str, count: int) -> list[np.ndarray] | None:
    """The `count` arrays that `encode_arrays` stored for `entry_name`, or else None."""
    try:
        stored = safetensors.numpy.load(content or b"")
    except safetensors.SafetensorError:
        return None
    keys = {key.rpartition(":")[0]: key for key in stored}
    expected_prefixes = [f"{entry_name}:{index}" for index in range(count)]
    if keys.keys() != set(expected_prefixes):
        return None
    ordered_keys = [keys[prefix] for prefix in expected_prefixes]
    return [stored[key].view(jnp.dtype(key.rpartition(":")[2])) for key in ordered_keys]

"""Attack checkpoints and training snapshots treat every damaged entry as absent."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from advjax.core.array_entries import encode_arrays
from advjax.core.cache import write_entry
from advjax.core.files import to_stored
from advjax.engine.checkpoints import Checkpoints
from advjax.engine.loop import Batch
from advjax.engine.result import Result
from advjax.training.snapshots import Snapshots


def flip_bit(path, index):
    content = bytearray(path.read_bytes())
    content[index] ^= 1
    path.write_bytes(content)


OTHER_ARRAYS = {str(index): np.zeros(7, np.float32) for index in range(len(Result._fields))}
CORRUPTIONS = {
    "deleted": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    "garbage": lambda path: path.write_bytes(np.random.default_rng(0).bytes(500)),
    "first bit": lambda path: flip_bit(path, 0),
    "data bit": lambda path: flip_bit(path, -1),
    "wrong shapes": lambda path: safetensors.numpy.save_file(OTHER_ARRAYS, path),
    "wrong keys": lambda path: write_entry(path, safetensors.numpy.save(OTHER_ARRAYS)),
    "not safetensors": lambda path: write_entry(path, b"text"),
    "another entry": lambda path: write_entry(path, encode_arrays([*OTHER_ARRAYS.values()], "x")),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_damaged_checkpoint_is_absent_until_it_is_rewritten(corruption, tmp_path):
    indices, images = np.arange(2, dtype=np.int32), np.zeros((2, 2, 2, 1), np.float32)
    batch, store = Batch(images, indices, None, indices), Checkpoints(tmp_path, "loop")
    examples, success = images.copy(), np.array([False, True])
    examples[1] = 0.25
    expected = Result(examples, success, *[np.float32([np.inf, 0.25])] * (len(Result._fields) - 2))
    store.write(batch, expected)
    CORRUPTIONS[corruption](*tmp_path.iterdir())
    assert store.read(batch) is None
    store.write(batch, expected)
    chex.assert_trees_all_equal(store.read(batch), expected, strict=True)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_damaged_snapshot_is_absent_until_it_is_rewritten(corruption, tmp_path):
    def build_state(value):
        dtypes = jnp.float32, jnp.bfloat16, bool
        arrays = [np.full((2, 3), value, dtype) for dtype in dtypes]
        return np.int32(value), jax.random.key(value), arrays

    store, initial_state, expected = Snapshots(tmp_path, "run"), build_state(0), build_state(3)
    store.write(expected)
    CORRUPTIONS[corruption](*tmp_path.iterdir())
    assert store.read(initial_state) is initial_state
    store.write(expected)
    states = jax.tree.map(to_stored, (store.read(initial_state), expected))
    chex.assert_trees_all_equal(*states, strict=True)

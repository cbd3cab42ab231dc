"""Finished spans of a run, in files named by everything that they depend on."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from advjax.core.array_entries import decode_arrays, encode_arrays
from advjax.core.cache import read_entry, write_entry
from advjax.core.files import fingerprint, fingerprint_call
from advjax.core.inputs import clean_images
from advjax.engine.loop import Batch, Job, Loop
from advjax.engine.result import Result

RESULT = Result(*Result._fields)


class Checkpoints:
    """`name` stands for the loop. `like` has the structure of its answer, which starts a Result."""

    def __init__(self, folder: str | os.PathLike[str], name: str, like: Any = RESULT) -> None:
        self._folder, self._name = Path(folder).expanduser(), name
        self._structure: Any = jax.tree.structure(like)

    @classmethod
    def of(cls, folder: str | os.PathLike[str], loop: Loop, shape: Sequence[int]) -> Self:
        index = np.zeros(1, np.int32)
        example = Batch(np.zeros((1, *shape), np.float32), index, None, index)
        return cls(folder, fingerprint_call(_drained, loop, example))

    def read(self, batch: Batch) -> Any:
        """The stored answer, or None if its entry is absent or damaged."""
        path = self._path(batch)
        arrays = decode_arrays(read_entry(path), path.stem, self._structure.num_leaves)
        if arrays is None:
            return None
        examples, success, *rest = arrays
        images = clean_images(batch.images)
        images[success] = examples
        return jax.tree.unflatten(self._structure, [images, success, *rest])

    def write(self, batch: Batch, answer: Any) -> None:
        """A failure is the clean image, so only the examples take room."""
        images, success, *rest = jax.tree.leaves(answer)
        path = self._path(batch)
        write_entry(path, encode_arrays([images[success], success, *rest], path.stem))

    def _path(self, batch: Batch) -> Path:
        return self._folder / f"{fingerprint((self._name, batch))}.safetensors"


def _drained(loop: Loop, batch: Batch) -> Job:
    return loop.advance(loop.open(batch))

"""Detectors that train a network, on the one training loop."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import optax
from flax import linen

from advjax.core import spool
from advjax.core.errors import check_count, check_real
from advjax.core.frozen import static
from advjax.core.inputs import to_unit
from advjax.detectors.base import Detector
from advjax.detectors.parts.material import Material
from advjax.training.loop import minimise


class Trained(Detector):
    """A subclass writes `loss`.

    Attributes:
        steps, batch_size, learning_rate: of Adam, with a cosine schedule. The default steps are
            far fewer than the papers'.
    """

    steps: int = static(default=1000)
    batch_size: int = static(default=64)
    learning_rate: float = static(default=1e-3)

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        """`given` is what `train` was given. Images in the batch are in [0, 1]."""
        raise NotImplementedError

    def optimizer(self) -> optax.GradientTransformation:
        return _adam(self.learning_rate, self.steps)

    def train(self, material: Material, weights: Any, data: Any, given: Any = None) -> Any:
        """The weights that minimise `loss` on batches of `data`'s rows."""
        return minimise(
            jax.tree_util.Partial(_objective, self, given),
            weights,
            None,
            data,
            key=jax.random.fold_in(material.key, 1),
            optimizer=self.optimizer(),
            steps=self.steps,
            batch_size=min(self.batch_size, len(data[0])),
            progress=material.progress,
        )[0]

    def validate(self) -> None:
        check_count("steps", self.steps)
        check_count("batch_size", self.batch_size)
        check_real("learning_rate", self.learning_rate, positive=True)


@functools.partial(jax.jit, static_argnums=0)
def initial(network: linen.Module, key: jax.Array, *inputs: Any) -> Any:
    return network.init(key, *jax.tree.map(to_unit, inputs))


@dataclasses.dataclass(frozen=True)
class Rows:
    """`array[rows]`, as data for `train`. Only a batch at a time is copied."""

    array: Any
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, batch: Any) -> np.ndarray:
        return spool.take(self.array, self.rows[batch])


def paired(*arrays: Any) -> tuple[Rows, ...]:
    """The arrays at one length, by repeating the shorter, so that every batch is balanced."""
    rows = np.arange(max(map(len, arrays)))
    return tuple(Rows(array, rows % len(array)) for array in arrays)


def separation(negatives: jax.Array, positives: jax.Array) -> jax.Array:
    """The balanced binary cross-entropy of two sets of logits."""
    return (jax.nn.softplus(negatives).mean() + jax.nn.softplus(-positives).mean()) / 2


def _objective(
    detector: Trained, given: Any, weights: Any, _: None, batch: Any, key: Any, done: Any
) -> Any:
    batch = jax.tree.map(lambda x: to_unit(x) if x.ndim == 4 else x, batch)
    return detector.loss(given, weights, batch, key, done), None


@functools.cache  # A new optimizer would compile the step again.
def _adam(rate: float, steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(rate, steps))


@functools.cache
def gentle(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """For a pair of new weights and the classifier's, which are trained and so move less."""
    return optax.chain(optimizer, optax.masked(optax.scale(0.05), (False, True)))

"""A model outside JAX, which compiled attacks reach through a callback."""

import os
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from advjax.core.classifier import Classifier
from advjax.core.defense import Defense, defenses_in
from advjax.core.errors import InputError, check_choice, check_count, check_flag
from advjax.core.files import UNSEEN
from advjax.core.frozen import static
from advjax.core.networks import Activations

_UNNAMED = -80.0  # The logit of each class but the one that a label names.
_ONE_AT_A_TIME = threading.RLock()  # Shared, since two callables may use the same model.


class Opaque(Defense):
    """Stands among a callable's params to say what it shows, as a restricting defence would."""

    access: str = static(default="scores")


def is_foreign(model: Classifier) -> bool:
    """Whether any part of a model is a callable. Ask before `unrestricted` removes the mark."""
    return any(isinstance(defense, Opaque) for defense in defenses_in(model))


class ForeignNetwork:
    """See `Classifier.from_callable`. No two are equal, so none shares another's compiled code."""

    def __init__(
        self,
        function: Callable[[np.ndarray], Any],
        classes: int | None,
        channels_first: bool,
        outputs: str,
        batch_size: int | None,
    ) -> None:
        if not callable(function):
            raise InputError(f"Expected a function of a NumPy batch, not {function!r}.")
        check_choice("outputs", outputs, ("logits", "probabilities", "labels"))
        check_flag("channels_first", channels_first)
        if classes is not None or outputs == "labels":
            check_count("classes", classes, 2)
        if batch_size is not None:
            check_count("batch_size", batch_size)
        self.function, self.classes, self.batch_size = function, classes, batch_size
        self.channels_first, self.labels_only = channels_first, outputs == "labels"
        self._classes_by_shape: dict[tuple[int, ...], int] = {}

    def params(self) -> Any:
        """In place of the weights, a random token: caches tell models apart by their arrays."""
        token = jnp.asarray(np.frombuffer(os.urandom(16), np.uint32))
        return token, Opaque(access="labels" if self.labels_only else "scores")

    def __call__(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> jax.Array:
        shape = inputs.shape[1:]
        if shape not in self._classes_by_shape:
            # Called directly, so that the usual faults are not wrapped in an error of XLA's.
            self._classes_by_shape[shape] = self.scores(np.zeros((2, *shape), np.float32)).shape[1]
        result = jax.ShapeDtypeStruct((len(inputs), self._classes_by_shape[shape]), jnp.float32)

        call = jax.custom_jvp(lambda *operands: _on_host(self, result, *operands))
        call.defjvp(_refuse_gradient)
        # The key is unread, but keeps XLA from using one draw's answer for all of them.
        return call(inputs, None if key is None else jax.random.key_data(key))

    def activations(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> Activations:
        return {}

    def scores(self, images: np.ndarray) -> np.ndarray:
        """[N, classes] for images [N, H, W, C]."""
        count, size = len(images), self.batch_size or len(images)
        images = images.transpose(0, 3, 1, 2) if self.channels_first else images
        batches = np.arange(-(-count // size) * size).reshape(-1, size) % count
        return np.concatenate([self._ask(images.take(rows, axis=0)) for rows in batches])[:count]

    def _ask(self, batch: np.ndarray) -> np.ndarray:
        try:
            with _ONE_AT_A_TIME:
                answer = np.asarray(self.function(batch)).copy()  # It may reuse its buffer.
        except Exception as error:
            raise InputError(
                f"The callable failed on a float32 NumPy batch of shape {batch.shape}, with "
                f"{type(error).__name__}: {error}\nCheck it, channels_first and batch_size."
            ) from error
        got = f"For {len(batch)} images the callable returned {answer.dtype}{list(answer.shape)}"
        if self.labels_only:
            classes = np.arange(self.classes or 0)
            if answer.shape != (len(batch),) or not np.isin(answer, classes).all():
                raise InputError(f"{got}, but must return a label from 0 to {classes[-1]} each.")
            return np.where(answer[:, None] == classes, 0, _UNNAMED).astype(np.float32)
        if answer.ndim != 2 or len(answer) != len(batch) or answer.dtype.kind not in "fiu":
            raise InputError(
                f'{got}, but must return one array [N, classes], or declare outputs="labels".'
            )
        if self.classes not in (None, answer.shape[1]):
            raise InputError(f"{got}, but classes is {self.classes}; leave that out.")
        return answer.astype(np.float32)


def _on_host(network: ForeignNetwork, result: Any, *operands: Any) -> jax.Array:
    callback = _Callback(network)
    if jax.default_backend() == "cpu":
        # pure_callback leaves large inputs to XLA's threads, and hangs if they all wait for it.
        return buffer_callback(callback.fill, result, vmap_method="broadcast_all")(*operands)
    return jax.pure_callback(callback, result, *operands, vmap_method="broadcast_all")


class _Callback:
    def __init__(self, network: ForeignNetwork) -> None:
        self.network = network

    def __call__(self, images: Any, _key: Any) -> np.ndarray:
        """Each `vmap` adds a leading axis, and all of them go into one batch."""
        images = np.asarray(images)
        scores = self.network.scores(images.reshape(-1, *images.shape[-3:]))
        return scores.reshape(*images.shape[:-3], -1)

    def fill(self, _context: Any, output: Any, *operands: Any) -> None:
        np.asarray(output)[...] = self(*operands)

    def __repr__(self) -> str:
        """Checkpoints go by the printed program, and the weights may have moved."""
        return UNSEEN


def _refuse_gradient(*_: Any) -> Any:
    raise InputError(
        "A model made by from_callable has no gradient. "
        "Use Square, HopSkipJump, Substitute or Transfer, or load its weights into Flax."
    )

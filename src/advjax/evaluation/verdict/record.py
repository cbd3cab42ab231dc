"""Everything that a verdict has found and spent so far."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from advjax.certify.voting import votes
from advjax.core import spool
from advjax.core.batching import batch_size_for, logits_of
from advjax.core.classifier import Classifier
from advjax.core.criterion import is_adversarial, is_rejected
from advjax.core.defense import rejects
from advjax.core.inputs import clean_images
from advjax.core.norms import NORMS
from advjax.evaluation.verdict.threats import Threat

_ORDERS = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}
_POLL = 1000


class Round(NamedTuple):
    """One attack on some images. All but `name`, `threat` and `notes` are lists of images."""

    name: str
    threat: Threat
    tried: np.ndarray
    won: np.ndarray  # Standing until this round.
    held: np.ndarray  # This attack failed on them, whatever its radius.
    refuted: np.ndarray  # The attack claimed them, but the real model was not fooled.
    notes: Any = None

    @property
    def climbing(self) -> np.ndarray:
        """The images on which the last ten steps made over a twentieth of the whole gain."""
        _, first, early, last = self.notes
        return np.intersect1d(self.tried[last - early > 0.05 * (last - first)], self.held)


class Record:
    """For each norm, each image's closest example. An example counts in every norm.

    A `smoothed` model is wrong only if, in a long poll, another class is the most frequent.
    """

    def __init__(
        self,
        model: Classifier,
        images: Any,
        labels: Any,
        norms: Iterable[str],
        key: jax.Array,
        smoothed: bool = False,
    ) -> None:
        self.model, self.labels, self._images = model, np.asarray(labels), np.asarray(images)
        self.shape, self.everyone = self._images.shape, np.arange(len(labels))
        self.forward_passes, self.backward_passes = np.zeros((2, len(labels)), np.int64)
        self.rounds: list[Round] = []
        self._key, self._keys_used, self._smoothed = key, 0, smoothed
        self.batch_size = batch_size_for(model, self.shape, forward_only=True)

        self.examples = {norm: self.clean(self.everyone) for norm in norms}
        clean = next(iter(self.examples.values()))
        draws = self.draws(self.everyone, clean)
        self.rejected = is_rejected(draws, self.labels, rejects(model))
        self.logits = draws.mean(axis=0)
        self.spread = np.ptp(np.nan_to_num(draws, neginf=0), axis=0).max(axis=1)
        self.correct = ~self._wrong(self.everyone, clean, draws) & ~self.rejected
        self.distances = {norm: np.where(self.correct, np.inf, 0) for norm in self.examples}

    def key(self) -> jax.Array:
        self._keys_used += 1
        return jax.random.fold_in(self._key, self._keys_used)

    def clean(self, rows: np.ndarray) -> np.ndarray:
        return clean_images(self._images, rows)

    def draws(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The logits at the points, [draws, N, classes], charged to the images in `rows`."""
        count = self.model.votes
        self.charge(rows, count)
        keys = [self.key() if self.model.random else None for _ in range(count)]
        return np.stack([logits_of(self.model, points, key, self.batch_size) for key in keys])

    def fooled(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.zeros(0, bool)
        return self._wrong(rows, points, self.draws(rows, points))

    def _wrong(self, rows: np.ndarray, points: np.ndarray, draws: np.ndarray) -> np.ndarray:
        wrong = is_adversarial(draws, self.labels[rows], has_guard=rejects(self.model))
        if self._smoothed and wrong.any():
            self.charge(rows[wrong], _POLL)
            counts = votes(
                self.model, spool.gather(points, np.flatnonzero(wrong)), self.key(), _POLL
            )
            wrong[wrong] = counts.argmax(axis=1) != self.labels[rows[wrong]]
        return wrong

    def charge(self, rows: np.ndarray, forward: Any, backward: Any = 0) -> None:
        np.add.at(self.forward_passes, rows, forward)
        np.add.at(self.backward_passes, rows, backward)

    def enter(self, rows: np.ndarray, points: np.ndarray) -> None:
        """Keeps those of these successes that are the closest so far."""
        for norm, distances in self.distances.items():
            sizes = self.sizes(rows, points, norm)
            order = np.lexsort((sizes, rows))  # An image may have several.
            closest = order[np.unique(rows[order], return_index=True)[1]]
            better = closest[sizes[closest] < distances[rows[closest]]]
            distances[rows[better]] = sizes[better]
            for chunk in spool.chunks(len(better), self._images[0].size):
                chosen = better[chunk]
                spool.put(self.examples[norm], rows[chosen], spool.take(points, chosen))

    def sizes(self, rows: np.ndarray, points: np.ndarray, norm: str) -> np.ndarray:
        def measure(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
            changes = (points - self.clean(rows)).reshape(len(rows), self._images[0].size)
            return np.linalg.norm(changes.astype(np.float64), _ORDERS[norm], axis=1)

        return spool.map_chunks(measure, rows, points)

    def allowance(self, threat: Threat) -> Any:
        return NORMS[threat.norm].allowance(threat.eps, self._images[0].size)

    def survives(self, threat: Threat) -> np.ndarray:
        return self.distances[threat.norm] > self.allowance(threat)


def union(lists: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, int), *lists]))

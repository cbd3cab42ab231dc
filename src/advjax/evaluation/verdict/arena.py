"""Runs attacks against one threat, on the images that the schedule picks."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from advjax.core import spool
from advjax.core.classifier import Classifier
from advjax.core.files import fingerprint
from advjax.core.norms import NORMS
from advjax.engine import Attack
from advjax.engine.checkpoints import RESULT, Checkpoints
from advjax.engine.loop import Batch
from advjax.engine.spans import solve_in_spans
from advjax.evaluation.verdict.ascent import Ascent, Notes, NotingLoop
from advjax.evaluation.verdict.record import Record, Round, union
from advjax.evaluation.verdict.scores import fill_masked
from advjax.evaluation.verdict.threats import Threat


class Arena:
    """One threat's standing images, and how near each has come to breaking.

    Attributes:
        leads: the highest z_k − z_y that any gradient run has reached, by image and class.
        tested: whether any run had a signal to follow on an image.
    """

    def __init__(
        self,
        record: Record,
        threat: Threat,
        logits: np.ndarray,
        report: Callable[["Arena"], Any],
        checkpoints: Path | None = None,
    ) -> None:
        self.record, self.threat, self._report = record, threat, report
        self._checkpoints = checkpoints
        own = record.everyone, record.labels
        self.leads = fill_masked(logits, -np.inf) - logits[own][:, None]
        self.leads[own] = -np.inf
        self.rival_count = int(np.isfinite(self.leads).sum(axis=1).max())
        self.clean_gaps = -self.leads.max(axis=1)
        self.tested = np.zeros(len(logits), bool)
        self.candidates = record.correct.copy()

    @property
    def standing(self) -> np.ndarray:
        return np.flatnonzero(self.candidates & self.record.survives(self.threat))

    @property
    def untested(self) -> np.ndarray:
        return self.standing[~self.tested[self.standing]]

    def excuse(self, safe: np.ndarray, but: int) -> None:
        """Leaves the `safe` images alone, but for the few that are nearest to the boundary."""
        rows = np.flatnonzero(safe)
        self.candidates[rows[np.argsort(self.clean_gaps[rows])[but:]]] = False

    def closest(self) -> np.ndarray:
        """The standing images, nearest to breaking first."""
        rows = self.standing
        return rows[np.argsort(-self.leads[rows].max(axis=1), kind="stable")]

    def play(
        self,
        name: str,
        attack: Attack,
        model: Classifier,
        rows: np.ndarray,
        counts: bool = True,
        **settings: Any,
    ) -> Round:
        """Attacks `model`, which stands in for the real one. `settings` have a value a row.

        Unless the round `counts`, it only notes where the attack fails.
        """
        record, before, key = self.record, self.standing, self.record.key()
        if not len(rows):
            return self._log(name, rows, before, rows, rows)
        # Bound to the same number of images every time, so that nothing compiles twice.
        shaped = np.broadcast_to(np.uint8(255 * record.clean(record.everyone[:1])), record.shape)
        loop, _ = attack.bind(model, shaped, record.labels, key, None, None)
        noting = isinstance(attack, Ascent)
        loop = NotingLoop(**vars(loop)) if noting else loop
        batch = Batch(
            record.clean(rows), record.labels[rows], None, rows.astype(np.int32), settings
        )
        like = (RESULT, Notes(*Notes._fields)) if noting else RESULT
        # Each round has a key of its own, so the verdict's folder and that key name it.
        store = None
        if self._checkpoints:
            store = Checkpoints(self._checkpoints, fingerprint((key, attack)), like)
        found = solve_in_spans(loop, batch, store)
        result, notes = found if noting else (found, None)
        record.charge(rows, result.forward_passes, result.backward_passes)
        beaten = rows[result.success]
        if not counts:
            return self._log(name, rows, before, beaten, rows[:0])
        self.tested[rows[~result.blind]] |= attack.access != "labels"
        refuted = self._confirm(beaten, spool.gather(result.images, np.flatnonzero(result.success)))
        if notes and attack.eps <= self.threat.eps:
            np.maximum.at(self.leads, rows, notes.leads)
            self.leads[rows, record.labels[rows]] = -np.inf
        return self._log(name, rows, before, beaten, union([refuted]), notes)

    def scatter(self, name: str, rows: np.ndarray, points: int) -> Round:
        """Tries random points of the ball's surface."""
        before, repeated = self.standing, np.repeat(rows, points)
        for chunk in spool.chunks(len(repeated), math.prod(self.record.shape[1:])):
            part = repeated[chunk]
            noisy = np.asarray(_noisy(*self.threat, self.record.clean(part), self.record.key()))
            lucky = self.record.fooled(part, noisy)
            self._confirm(part[lucky], noisy[lucky])
        return self._log(name, rows, before, rows[:0], rows[:0])

    def _confirm(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Enters the points that fool the real model, and returns the rows of the others."""
        fooled = self.record.fooled(rows, points)
        self.record.enter(rows[fooled], spool.gather(points, np.flatnonzero(fooled)))
        return rows[~fooled]

    def _log(
        self, name: str, rows: Any, before: Any, beaten: Any, refuted: Any, notes: Any = None
    ) -> Round:
        won = np.setdiff1d(before, self.standing)
        held = np.setdiff1d(rows, union([beaten, won]))
        found = Round(name, self.threat, rows, won, held, refuted, notes)
        self.record.rounds.append(found)
        self._report(self)
        return found


@functools.partial(jax.jit, static_argnums=0)
def _noisy(norm: str, eps: float, images: jax.Array, key: jax.Array) -> jax.Array:
    far = jax.random.uniform(key, images.shape, images.dtype, -1, 1) * 4
    return jax.vmap(NORMS[norm].project, (0, 0, None))(images + far, images, eps)

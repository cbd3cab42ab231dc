"""Turns adversarial examples into 8-bit images that still fool the model."""

import functools
import itertools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax import attacks
from advjax.core.batching import logits_of, rounding_of
from advjax.core.classifier import Classifier
from advjax.core.criterion import meets_goal, vote
from advjax.core.defense import access_to, rejects, unrestricted
from advjax.core.eight_bits import to_eight_bits
from advjax.core.inputs import to_unit
from advjax.core.losses import compute_scale
from advjax.core.norms import NORMS
from advjax.engine import Attack
from advjax.engine.run import run

_FACTORS = (1, 1.02, 1.05, 1.1, 1.2, 1.35, 1.5, 2, 3, 4)
_LEVELS = (1, 2, 4)  # The largest changes to which a still fainter perturbation is stretched.
_FLOAT_ERROR = 1e-6
_STEPS, _LOOKS, _HALVINGS = 100, 2000, 10


class Repair:
    """The best 8-bit example so far for each of a few images.

    Attributes:
        pixels: the examples, as uint8.
        shares: of the model's draws, those that each example fooled.
    """

    def __init__(
        self,
        model: Classifier,
        clean: np.ndarray,
        labels: np.ndarray,
        targets: np.ndarray | None,
        norm: str,
        eps: float | None,
        key: jax.Array,
        batch_size: int,
    ) -> None:
        self._model, self._clean, self._labels, self._targets = model, clean, labels, targets
        self._norm, self._eps, self._batch_size = norm, eps, batch_size
        self._keys = (jax.random.fold_in(key, number) for number in itertools.count())
        self._rounding = rounding_of(model, clean.shape)
        self._allowance = math.inf if eps is None else NORMS[norm].allowance(eps, clean[0].size)
        self.pixels = _to_bytes(clean)
        self.shares = np.zeros(len(clean))
        self._on_levels = np.abs(to_unit(self.pixels) - clean).max(axis=(1, 2, 3)) <= _FLOAT_ERROR

    def mend(self, points: np.ndarray) -> np.ndarray:
        """Returns the wrong class of each image's example, or −1 if there is none."""
        everyone = np.arange(len(points))
        self._stretch(everyone, points)
        if len(rows := np.flatnonzero(2 * self.shares <= 1)):
            self._attack(rows)
        # A fresh look, since the best of many tries at a random model may have been luck.
        predictions = np.full(len(points), -1)
        if len(rows := np.flatnonzero(self.shares)):
            fooled, classes = self._look(rows, self.pixels[rows])
            for column in np.flatnonzero(vote(fooled)):
                predictions[rows[column]] = np.bincount(classes[fooled[:, column], column]).argmax()
        return predictions

    def distance(self, row: int, pixels: np.ndarray) -> float:
        change = to_unit(pixels) - self._clean[row]
        if self._norm == "l0":  # There are several ways to round 1/255.
            change *= np.abs(change) > _FLOAT_ERROR
        return float(NORMS[self._norm].size(jnp.asarray(change)))

    def _stretch(self, rows: np.ndarray, points: np.ndarray) -> None:
        changes = points - self._clean[rows]
        peaks = 255 * np.abs(changes).max(axis=(1, 2, 3)).clip(_FLOAT_ERROR)
        ladder = [np.full(len(rows), factor) for factor in _FACTORS]
        ladder += [np.where(level > _FACTORS[-1] * peaks, level / peaks, 0) for level in _LEVELS]
        for factors in ladder:
            tries: dict[int, np.ndarray] = {}
            for row, factor, change in zip(rows, factors, changes, strict=True):
                if factor and self.shares[row] < 1:
                    pixels = self._rounded(row, self._clean[row] + np.float32(factor) * change)
                    tries |= {} if pixels is None else {row: pixels}
            if tries:
                self._enter(np.array(list(tries)), np.stack(list(tries.values())))

    def _rounded(self, row: int, point: np.ndarray) -> np.ndarray | None:
        """`point` as uint8 inside the ball, if it can be brought there."""
        clean, on_levels = self._clean[row], bool(self._on_levels[row])
        point = np.asarray(_within(point, clean, self._norm, self._eps, on_levels))
        pixels = _to_bytes(point)
        if not on_levels and self._eps is not None:
            pixels = self._between_levels(row, point)
        return pixels if self.distance(row, pixels) <= self._allowance else None

    def _between_levels(self, row: int, point: np.ndarray) -> np.ndarray:
        """Rounds inside a ball whose centre is no 8-bit image."""
        clean = self._clean[row]
        if self._norm == "linf":
            low, high = (255 * (np.float64(side * self._allowance) + clean) for side in (-1, 1))
            return _to_bytes(np.clip(point, np.ceil(low) / 255, np.floor(high) / 255).clip(0, 1))
        share = 0.0
        for step in range(1, _HALVINGS + 1):
            pixels = _to_bytes(clean + (share + 0.5**step) * (point - clean))
            share += 0.5**step * bool(self.distance(row, pixels) <= self._allowance)
        return _to_bytes(clean + share * (point - clean))

    def _enter(self, rows: np.ndarray, pixels: np.ndarray) -> None:
        shares = self._look(rows, pixels)[0].mean(axis=0)
        better = shares > self.shares[rows]
        self.pixels[rows[better]], self.shares[rows[better]] = pixels[better], shares[better]

    def _look(self, rows: np.ndarray, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[draws, N]: whether the goal is met by more than rounding could undo, and the class."""
        model = unrestricted(self._model)  # Labels alone would hide how narrow a success is.
        keys = [next(self._keys) if model.random else None for _ in range(model.votes)]
        logits = np.stack([logits_of(model, pixels, key, self._batch_size) for key in keys])
        classes, labels, has_guard = np.arange(logits.shape[-1]), self._labels[rows], rejects(model)
        if (targets := None if self._targets is None else self._targets[rows]) is None:
            opposing = (classes == labels[:, None]) | (classes >= len(classes) - has_guard)
        else:
            opposing = classes != targets[:, None]
        slack = self._rounding * np.asarray(compute_scale(jnp.asarray(logits)))
        worst_rounding = logits + opposing * slack[..., None]
        return meets_goal(worst_rounding, labels, targets, has_guard), logits.argmax(axis=-1)

    def _attack(self, rows: np.ndarray) -> None:
        attack = _short_attack(
            self._model, self._norm, self._eps, bool(self._on_levels[rows].all())
        )
        targets = None if self._targets is None else self._targets[rows]
        problem = self._model, self._clean[rows], self._labels[rows]
        with warnings.catch_warnings(action="ignore"):  # Its failures make no claim of robustness.
            found = run(attack, *problem, targets=targets, key=next(self._keys), progress=False)
        if found.success.any():
            self._stretch(rows[found.success], found.images[found.success])


def _short_attack(model: Classifier, norm: str, eps: float | None, quantize: bool) -> Attack:
    access, settings = access_to(model), dict[str, Any](norm=norm, quantize=quantize)
    if in_ball := eps is not None and norm != "l0" and access != "labels":
        # Without quantize, the first success is unlikely to survive rounding.
        settings |= {"eps": eps, "stop_early": quantize}
    if access == "gradients":
        return (attacks.PGD if in_ball else attacks.FMN)(steps=_STEPS, **settings)
    settings["queries"] = _LOOKS * model.votes
    if in_ball:
        return attacks.Square(**settings)
    if norm == "l0":
        return attacks.Pointwise(**settings)
    settings["norm"] = "linf" if norm == "linf" else "l2"
    return attacks.HopSkipJump(**settings)


@functools.partial(jax.jit, static_argnames=("norm", "quantize"))
def _within(point: Any, image: Any, norm: str, eps: Any, quantize: bool) -> jax.Array:
    point = jnp.clip(point, 0, 1) if eps is None else NORMS[norm].project(point, image, eps)
    return to_eight_bits(point, image, NORMS[norm], eps) if quantize else point


def _to_bytes(image: np.ndarray) -> np.ndarray:
    return np.round(255 * image).astype(np.uint8)

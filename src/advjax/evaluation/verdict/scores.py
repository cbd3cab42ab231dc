"""Finds the scores to attack: a model's outputs, or the logits that it hides behind them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from advjax.core.batching import logits_of
from advjax.core.classifier import Classifier
from advjax.core.losses import is_masked
from advjax.core.model_checks import are_probabilities
from advjax.core.unmasking import reworks_scores, score_layers
from advjax.evaluation.verdict.record import Record

_PAIRS, _PARTNERS, _BISECTIONS = 16, 64, 14


class Scores(NamedTuple):
    """A model that decides as the real one does, with its clean `logits`.

    `jump` is the lead of its top class right at the boundary, as a share of the usual lead.
    """

    model: Classifier
    logits: np.ndarray
    jump: float


def find_scores(record: Record) -> Scores:
    model, logits, key = record.model, record.logits, record.key()
    rows, crossed, edge = _across_boundaries(record, key)

    def outputs(model: Classifier, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        record.charge(rows, 1)
        return logits_of(model, points, key, record.batch_size)

    if reworks_scores(model, record.shape[1:]):
        tested = [(record.everyone, record.clean(record.everyone))] + [(rows, end) for end in edge]
        layers = np.concatenate([outputs(score_layers(model), *each) for each in tested])
        layers = layers.reshape(len(layers), -1, logits.shape[1]).swapaxes(0, 1)
        if (index := _hidden_layer(layers)) is not None:
            model, logits = score_layers(model, index), layers[index, : len(logits)]
    # All rows go through, since a random model's draw depends on an image's place.
    leads = [_top_lead(outputs(model, rows, end))[crossed] for end in edge]
    with np.errstate(invalid="ignore", divide="ignore"):
        jump = np.median(leads) / np.median(_top_lead(logits)) if leads else 0
    return Scores(model, logits, float(np.nan_to_num(jump, nan=1, posinf=1)))


def _across_boundaries(record: Record, key: jax.Array) -> tuple[Any, Any, list[np.ndarray]]:
    """Some images' rows, which of them reach a boundary, and points close on either side of it."""
    rows, pool = record.everyone[:_PAIRS], record.everyone[:_PARTNERS]
    images, classes = record.clean(rows), record.logits.argmax(axis=1)
    differs = classes[rows, None] != classes[pool]
    others = record.clean(differs.argmax(axis=1))
    others[~differs.any(axis=1)] = 1 - images[~differs.any(axis=1)]
    # Each value sets off at a time of its own, so that they do not all cross a threshold at once.
    delays = np.random.default_rng(0).random(images.shape, np.float32)

    def at(times: np.ndarray) -> np.ndarray:
        done = np.clip(2 * times[:, None, None, None] - delays, 0, 1)
        return images + done * (others - images)

    def predicted(times: np.ndarray) -> np.ndarray:
        record.charge(rows, 1)
        return logits_of(record.model, at(times), key, record.batch_size).argmax(axis=1)

    low, high = np.zeros(len(rows), np.float32), np.ones(len(rows), np.float32)
    own = predicted(low)
    for _ in range(_BISECTIONS):
        same = predicted(middle := (low + high) / 2) == own
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    crossed = high < 1
    return rows, crossed, [at(low), at(high)] * bool(crossed.any())


def _hidden_layer(layers: np.ndarray) -> int | None:
    """The first layer that decides as the last does, unless the last only scales and shifts it."""
    decides = (layers.argmax(axis=-1) == layers[-1].argmax(axis=-1)).all(axis=1)
    unmasked = fill_masked(layers, np.nan)
    masks = np.isnan(unmasked)
    # A layer before a fixed class mask would offer the attacks classes that can never win.
    is_fixed = (masks == masks[:, :1]).all(axis=(1, 2))
    decides &= masks[:, :, masks[is_fixed, 0].any(axis=0)].all(axis=(1, 2))
    index = next((i for i in np.flatnonzero(decides) if not are_probabilities(layers[i])), None)
    if index is None:
        return None
    with np.errstate(invalid="ignore", divide="ignore"):
        inner, outer = (z - np.nanmax(z, axis=1, keepdims=True) for z in unmasked[[int(index), -1]])
        inner, outer = inner / np.nanmin(inner), outer / np.nanmin(outer)
    return None if np.allclose(inner, outer, 0, 1e-2, equal_nan=True) else int(index)


def fill_masked(logits: np.ndarray, value: float) -> np.ndarray:
    return np.where(jax.jit(is_masked)(logits), np.float32(value), logits)


def _top_lead(logits: np.ndarray) -> np.ndarray:
    second, first = np.sort(logits, axis=1)[:, -2:].T
    return first - second

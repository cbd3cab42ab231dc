"""Looks at the model before any attack, and finds stand-ins whose gradients may be of more use."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core import losses
from advjax.core.batching import batch_size_for, logits_of, rounding_of
from advjax.core.classifier import Classifier
from advjax.core.defense import rejects, without
from advjax.core.gradients import compute_gradient
from advjax.core.inputs import to_unit
from advjax.core.kernels import with_fast_kernels
from advjax.core.unmasking import bypassed, is_preprocessed, masks_in, unmasked
from advjax.evaluation.verdict.lattice import find_edges
from advjax.evaluation.verdict.record import Record
from advjax.evaluation.verdict.scores import fill_masked, find_scores

LEAST_AGREEMENT, MOST_INSTABILITY = 0.7, 0.1
_MOST_JUMP, _MOST_JUMP_IF_ROUNDED = 0.3, 0.8
_IMAGES, _DIRECTIONS, _SHAKES = 8, 4, 100
_OFFSET, _PROBE, _SHAKE = 0.05, 1 / 255, 4 / 255


class Examination(NamedTuple):
    """What a few passes show of a model.

    Attributes:
        scores, logits, jump: as in `Scores`.
        views: the models to take gradients of, if there are any.
        dead: the images of `sample` whose gradient is zero, not finite or not to be had.
        agreement: the correlation between the gradient and finite differences.
        masks: what in the model's program may be the cause, if either shows a fault.
        edges: where the model's rounding of its input steps up, if it does round.
        instability: the median share by which faint noise moves the margin.
    """

    scores: Classifier
    logits: np.ndarray
    jump: float
    views: list[Classifier]
    sample: np.ndarray
    dead: np.ndarray
    agreement: float
    masks: list[str]
    instability: float
    edges: np.ndarray | None = None

    @property
    def masked(self) -> bool:
        return len(self.dead) > 0 or not self.agreement >= LEAST_AGREEMENT

    @property
    def jumps(self) -> bool:
        """Whether the scores give no sign that a boundary is near."""
        return self.jump > (_MOST_JUMP if self.edges is None else _MOST_JUMP_IF_ROUNDED)


def examine(record: Record) -> Examination:
    if rejects(record.model):
        return _behind_guard(record)
    scores, logits, jump = find_scores(record)
    sample = np.argsort(~record.correct, kind="stable")[:_IMAGES]
    rng = np.random.default_rng(jax.random.key_data(record.key()).tolist())
    images, labels, key = record.clean(sample), record.labels[sample], record.key()

    def margins(points: np.ndarray) -> np.ndarray:
        """With the same draw for an image at every call."""
        record.charge(sample, 1)
        logits = logits_of(scores, points.astype(np.float32), key, record.batch_size)
        return np.clip(margin_of(logits, labels), -1e15, 1e15)

    def near(reach: float) -> np.ndarray:
        return images + rng.uniform(-reach, reach, images.shape)

    # Off the clean image, whose flat areas put pooling and clipping exactly on their kinks.
    points = np.clip(np.abs(near(_OFFSET)), _PROBE, 1 - _PROBE).astype(np.float32)
    directions = _PROBE * rng.choice([-1, 1], (_DIRECTIONS, *images.shape))
    measured = np.array([margins(points + d) - margins(points - d) for d in directions]) / 2
    record.charge(sample, 1, 1)
    gradients = _gradients(scores, points, labels, key)
    alive = _alive(gradients, len(sample))

    def agreement_of(gradients: np.ndarray | None) -> float:
        slopes = np.nan_to_num(0 if gradients is None else gradients)
        return _correlation((directions * slopes).sum(axis=(2, 3, 4)), measured)

    clean = margins(images)
    moved = np.array([np.abs(margins(np.clip(near(_SHAKE), 0, 1)) - clean) for _ in range(_SHAKES)])
    shares = np.minimum(moved.mean(axis=0) / np.where(clean == 0, 1, np.abs(clean)), 1)
    found = Examination(
        scores=scores,
        logits=logits,
        jump=jump,
        views=[scores] * bool(alive.any()),
        sample=sample,
        dead=sample[~alive],
        agreement=agreement_of(gradients),
        masks=[],
        instability=float(np.median(shares)),
    )
    if not found.masked:
        return found
    masks = masks_in(scores, images)
    stand_ins = [unmasked(scores)] * bool(masks)
    stand_ins += [bypassed(scores)] * is_preprocessed(scores, images)
    for stand_in in stand_ins:
        record.charge(sample, 1, 1)
        slopes = _gradients(stand_in, points, labels, key)
        if _alive(slopes, len(sample)).any() and _correlation(slopes, gradients) < 0.999:
            found.views.append(stand_in)
            # One that restores the true slope makes another needless.
            if agreement_of(slopes) >= LEAST_AGREEMENT:
                break
    edges = None if scores.random else find_edges(record, scores)
    return found._replace(masks=masks, edges=edges)


def _behind_guard(record: Record) -> Examination:
    """Examines the classifier alone, and puts the guard back in front of what it finds."""
    bare = without(record.model, lambda defense: defense.rejects)
    own = Record(bare, record.clean(record.everyone), record.labels, ["linf"], record.key())
    found = examine(own)
    record.charge(own.everyone, own.forward_passes, own.backward_passes)

    def guarded(view: Classifier) -> Classifier:
        if view is bare:
            return record.model
        chance = {"random": view.random, "draws": view.draws}
        return Classifier.from_fn(_watched, (view, record.model), **chance)  # type: ignore[arg-type]

    scores = guarded(found.scores)
    views = [scores if view is found.scores else guarded(view) for view in found.views]
    # This one keeps any reformer, and unmasks the detector's own passes too.
    views += [unmasked(record.model)] * bool(found.masks)
    return found._replace(scores=scores, views=views)


def _watched(params: Any, images: jax.Array, key: Any = None) -> jax.Array:
    logits, guard = (model(images, key=key) for model in params)
    alarm = guard[:, -1] - guard[:, :-1].max(axis=1)
    return jnp.column_stack([logits, logits.max(axis=1) + alarm])


def steadied(model: Classifier, images: Any) -> Classifier:
    """The model; or if an image's place in the batch matters, one that sees each image alone."""
    if model.random:
        return model
    copies = np.repeat(to_unit(np.asarray(images[:1])), 2, axis=0)
    size = max(2, batch_size_for(model, images.shape, forward_only=True))
    first, second = fill_masked(logits_of(model, copies, None, size), 0)
    noise = 10 * rounding_of(model, images.shape) * np.abs(first).max()
    return model if np.abs(first - second).max() <= noise else with_fixed_key(model, None)


def with_fixed_key(model: Classifier, key: jax.Array | None) -> Classifier:
    """The deterministic model that gives every image the same draw."""
    return Classifier.from_fn(_each_alone, (model, key), outputs=model.outputs)


def _each_alone(params: Any, images: jax.Array) -> jax.Array:
    model, key = params
    return jax.vmap(lambda image: model.raw_outputs(image[None], key=key)[0])(images)


def margin_of(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.asarray(jax.jit(losses.margin)(logits, labels))


def _gradients(model: Classifier, points: Any, labels: Any, key: jax.Array) -> np.ndarray | None:
    try:
        return np.asarray(_margin_gradients(model, points, labels, key))
    except (ValueError, TypeError, NotImplementedError):  # What JAX raises if it has no rule.
        return None


@jax.jit
def _margin_gradients(model: Classifier, points: Any, labels: Any, key: jax.Array) -> jax.Array:
    def one(point: jax.Array, label: jax.Array, index: jax.Array) -> jax.Array:
        draw = jax.random.fold_in(key, index)  # As in `logits_of`.
        return compute_gradient(
            model, lambda x: losses.margin(model(x[None], key=draw)[0], label), point
        )

    return with_fast_kernels(jax.vmap(one))(points, labels, np.arange(len(points), dtype=np.int32))


def _alive(gradients: np.ndarray | None, count: int) -> np.ndarray:
    if gradients is None:
        return np.zeros(count, bool)
    steepest = np.abs(gradients).max(axis=(1, 2, 3))
    return np.isfinite(steepest) & (steepest > 0)


def _correlation(a: Any, b: Any) -> float:
    if b is None:
        return 0.0
    a, b = a.astype(float), b.astype(float)
    scale = np.linalg.norm(a) * np.linalg.norm(b)
    return float((a * b).sum() / scale) if 0 < scale < np.inf else 0.0

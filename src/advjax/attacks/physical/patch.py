"""A printable patch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from advjax.attacks.learner import Learner
from advjax.core.classifier import Classifier
from advjax.core.errors import InputError, check_count, check_real
from advjax.core.frozen import Frozen, static
from advjax.core.inputs import check_key, check_targets, to_unit
from advjax.core.model_checks import check_problem, count_classes
from advjax.core.transforms import Lighting, Viewpoint
from advjax.core.wrappers import eot
from advjax.engine import Attack, Goal, Oracle, Point
from advjax.training.loop import adam, minimise


class FittedPatch(Attack):
    """Pastes `patch` [H, W, C] where `mask` [H, W] is true. Every other value stays as it was."""

    access = "labels"
    norm = "l0"
    max_steps = 0

    patch: Any
    mask: Any

    def init(self, oracle: Oracle) -> Point:
        return Point(jnp.where(self.mask[..., None], self.patch, oracle.image))

    def moves(self) -> tuple[()]:
        return ()

    def radius(self, shape: tuple[int, ...]) -> float:
        return float(self.mask.sum() * shape[-1])

    def check(self, model: Classifier, images: Any) -> None:
        if self.patch.shape != images.shape[1:]:
            raise InputError(f"The patch is for images {self.patch.shape}, not {images.shape[1:]}.")


class Patch(Learner):
    """Learns one sticker that fools the model on all views of an object.

    Adam minimises mean CE(T(x with the patch)) + penalty · ‖change‖₂ + printability · NPS, over the
    views x and fresh transformations T, which move the patch with the object. NPS is the mean
    distance from a patch pixel to the nearest colour of `palette`. The views must be aligned, so
    that one mask fits them all. To test under more transformations, attack an `advjax.eot` model.

    Eykholt et al., "Robust physical-world attacks on deep learning visual classification", CVPR
    2018. There the patch is added to the views, not pasted over them, and NPS is the product of the
    distances to all colours, which underflows.

    Attributes:
        mask: booleans [H, W]. By default, a square of `share` of the area, at the top left.
        transforms: as for `advjax.eot`; by default `Viewpoint()` and `Lighting()`.
        palette: the printable colours [P, C], as uint8 or in [0, 1].

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> patch, targets = advjax.attacks.Patch(share=0.25, steps=50), np.array([2, 2])
    >>> attack = patch.fit(model, images[:2], labels[:2], key=jax.random.key(0), targets=targets)
    >>> attack(model, images[3:], labels[3:], targets=targets[:1]).success.tolist()
    [True]
    """

    norm = "l0"

    mask: Any = None
    share: float = 0.1
    steps: int = static(default=1000)
    learning_rate: float = 0.25
    batch_size: int = static(default=16)
    penalty: float = 1e-3
    palette: Any = None
    printability: float = 1.0
    transforms: tuple[Callable[..., jax.Array], ...] | None = static(default=None)

    def fit(
        self,
        model: Classifier,
        images: Any,
        labels: Any,
        *,
        key: jax.Array,
        targets: Any = None,
        progress: bool = True,
    ) -> FittedPatch:
        images, labels = check_problem(model, images, labels)
        shape, count = images.shape[1:], len(images)
        if targets is not None:
            targets = check_targets(targets, labels, count_classes(model, shape))
        views = (Viewpoint(), Lighting()) if self.transforms is None else self.transforms
        loss = _Loss(
            model=eot(model, *views),
            mask=self._mask(shape),
            palette=self._palette(shape[-1]),
            penalty=self.penalty,
            printability=self.printability,
        )
        weights, _ = minimise(
            loss,
            jnp.zeros(shape, jnp.float32),
            None,
            (np.asarray(images), labels, targets),
            key=check_key(key, needed=True),
            optimizer=adam(self.learning_rate, eps=1e-4),
            steps=self.steps,
            batch_size=min(self.batch_size, count),
            progress=progress,
        )
        return FittedPatch(patch=jax.nn.sigmoid(weights), mask=loss.mask, quantize=self.quantize)

    def _mask(self, shape: tuple[int, ...]) -> np.ndarray:
        if self.mask is None:
            side = max(1, round((self.share * shape[0] * shape[1]) ** 0.5))
            return np.indices(shape[:2]).max(axis=0) < side
        mask = np.asarray(self.mask)
        mask = mask[..., 0] if mask.shape == (*shape[:2], 1) else mask
        if mask.shape != shape[:2] or not np.isin(mask, (0, 1)).all() or not mask.any():
            raise InputError(f"mask must be {shape[:2]} booleans, of which some are true.")
        return mask.astype(bool)

    def _palette(self, channels: int) -> np.ndarray | None:
        if self.palette is None:
            return None
        palette = to_unit(np.asarray(self.palette))
        if palette.shape[1:] != (channels,) or not len(palette):
            raise InputError(f"palette has shape {palette.shape}; give [colours, {channels}].")
        check_real("palette (uint8, or from 0 to 1)", palette, below=1.001, several=True)
        return palette

    def validate(self) -> None:
        check_real("share", self.share, positive=True, below=1)
        check_count("steps", self.steps)
        check_count("batch_size", self.batch_size)
        check_real("learning_rate", self.learning_rate, positive=True)
        check_real("penalty", self.penalty)
        check_real("printability", self.printability)


class _Loss(Frozen):
    model: Classifier
    mask: Any
    palette: Any
    penalty: float
    printability: float

    def __call__(self, weights: jax.Array, _: None, batch: Any, key: jax.Array, done: Any) -> Any:
        (images, labels, targets), patch = batch, jax.nn.sigmoid(weights)
        images = to_unit(images)
        pasted = jnp.where(self.mask[..., None], patch, images)
        logits = self.model(pasted, key=key)
        loss = jax.nn.softplus(-Goal(labels, targets, logits).loss("ce", logits)).mean()
        loss += self.penalty * optax.safe_norm(pasted - images, 1e-6) / len(images) ** 0.5
        if self.palette is not None:
            misses = optax.safe_norm(patch[..., None, :] - self.palette, 1e-6, axis=-1).min(axis=-1)
            loss += self.printability * misses.mean(where=self.mask)
        return loss, None

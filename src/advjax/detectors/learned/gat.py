"""Generative adversarial training: a robust binary network for each class."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.attacks import PGD
from advjax.core.classifier import Classifier
from advjax.core.errors import check_count, check_counts, check_flag, check_real
from advjax.core.frozen import static
from advjax.defenses.robust.base import attacked
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.learning import Rows, Trained, initial, separation
from advjax.detectors.parts.looks import Look
from advjax.detectors.parts.masks import Classes, select_classes
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.networks import ConvNet
from advjax.training import Lesson

_RAMP = 0.5


class FittedGAT(FittedDetector):
    """`weights` are stacked by class, for those in `classes` if the model masks the others."""

    weights: Any
    widths: tuple[int, ...] = static()
    hidden: int = static()
    generative: bool = static()
    classes: Classes = static(default=None)

    def evidence(self, image: jax.Array) -> jax.Array:
        """d_k(x) for each unmasked class k."""
        return jax.lax.map(lambda own: self._evidence_by(own, image), self.weights)

    def measure(self, look: Look, key: Any) -> jax.Array:
        if self.generative:
            return -self.evidence(look.image).max()
        index = select_classes(look.logits, self.classes).argmax()
        own = jax.tree.map(lambda stacked: jnp.asarray(stacked)[index], self.weights)
        return -self._evidence_by(own, look.image)

    def answer(self, look: Look, key: Any) -> jax.Array:
        if not self.generative:
            return look.logits
        indices = select_classes(np.arange(len(look.logits)), self.classes)
        return jnp.full_like(look.logits, -jnp.inf).at[indices].set(self.evidence(look.image))

    def _evidence_by(self, weights: Any, image: jax.Array) -> jax.Array:
        return _Binary(self.widths, self.hidden)(weights, image[None])[0, 1]


class GAT(Trained):
    """s = −d_ŷ(x), where d_k tells clean images of class k from others that PGD pushes towards it.

    It makes its own attacks, and costs one adversarial training for each class.

    Yin, Kolouri and Rohde, "GAT: generative adversarial training for adversarial example detection
    and robust classification", ICLR 2020. Here every d_k is a small CNN that starts untrained, the
    attack takes signed steps, and its radius rises over the first half of the training.

    Attributes:
        steps: for each class.
        eps: the L∞ radius; by default 0.3 for grey images and 8/255 for colour.
        generative: use s = −max_k d_k(x), and have a `guard` answer argmax_k d_k(x).

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.GAT(steps=5), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    batch_size: int = static(default=32)
    eps: float | None = None
    attack_steps: int = static(default=10)
    widths: Sequence[int] = static(default=(32, 64))
    hidden: int = static(default=128)
    generative: bool = static(default=False)

    def learn(self, material: Material) -> FittedGAT:
        images, widths, trained = material.images, tuple(self.widths), []
        eps = material.usual_radius() if self.eps is None else self.eps
        start = initial(ConvNet(widths, self.hidden), material.key, images[:1])
        for label, rows in zip(material.list_classes(), material.by_class(1), strict=True):
            others = np.flatnonzero(material.labels != label)
            data = tuple(Rows(images, np.resize(side, len(images))) for side in (others, rows))
            trained.append(self.train(material, start, data, eps))
        return FittedGAT(
            model=material.model,
            weights=jax.tree.map(lambda *each: jnp.stack(each), *trained),
            widths=widths,
            hidden=self.hidden,
            generative=self.generative,
            classes=material.unmasked_classes,
        )

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        (others, own), places = batch, jnp.arange(len(batch[0]))
        binary = Classifier.from_fn(_Binary(tuple(self.widths), self.hidden), weights)
        attack = PGD(eps=given * jnp.minimum(done / _RAMP, 1), steps=self.attack_steps)
        pushed = attacked(attack, binary, Lesson(others, 0 * places, places), key)
        return separation(*jnp.split(binary(jnp.concatenate([pushed, own]))[:, 1], 2))

    def validate(self) -> None:
        super().validate()
        vars(self)["widths"] = check_counts("widths", self.widths)
        check_count("attack_steps", self.attack_steps)
        check_count("hidden", self.hidden)
        check_flag("generative", self.generative)
        if self.eps is not None:
            check_real("eps", self.eps)


@dataclasses.dataclass(frozen=True)
class _Binary:
    """d_k as a classifier with the logits (0, d_k)."""

    widths: tuple[int, ...]
    hidden: int

    def __call__(self, weights: Any, images: jax.Array) -> jax.Array:
        evidence: Any = ConvNet(self.widths, self.hidden).apply(weights, images)
        return jnp.pad(evidence, [(0, 0), (1, 0)])

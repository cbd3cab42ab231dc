"""Nearest neighbours and influence functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core import losses
from advjax.core.errors import check_count, check_real
from advjax.core.frozen import static
from advjax.core.wrappers import with_derivative_of
from advjax.detectors.base import Detector
from advjax.detectors.parts.combined import Combined
from advjax.detectors.parts.heads import Projection
from advjax.detectors.parts.looks import Look, spaced
from advjax.detectors.parts.masks import Classes, select_classes
from advjax.detectors.parts.material import Material, NotApplicableError
from advjax.detectors.parts.scales import estimate_scale
from advjax.detectors.parts.store import Store, root

_MOST_WEIGHTS = 2048  # The side of the Hessian.
_SOFT_POINTS = 256


class FittedNNIF(Combined):
    """`solved` has H⁻¹∇L for each stored image, and `stores` has its layers."""

    reads_pooled = True

    projection: Projection
    solved: Store
    stores: tuple[Store, ...]
    points: int = static()
    classes: Classes = static(default=None)

    def influential(self, look: Look) -> tuple[jax.Array, jax.Array]:
        """The rows of the most helpful stored images, and of the most harmful."""
        # The direction of p − ŷ, which is all that the order needs, and does not underflow.
        errors = select_classes(jax.grad(losses.log_odds)(look.logits, look.label), self.classes)
        gradient = jnp.outer(errors, jnp.append(self.projection(look.pooled[-1]), 1)).ravel()
        gradient = jax.lax.stop_gradient(gradient)
        helpful, harmful = (self.solved.aligned(g, self.points) for g in (gradient, -gradient))
        return helpful, harmful

    def features(self, look: Look) -> jax.Array:
        features, rows = [], jnp.concatenate(self.influential(look))
        for store, layer in zip(self.stores, spaced(look.pooled, len(self.stores)), strict=True):
            squares = store.at(rows).squares(layer)
            # The shortening keeps rounding from counting a point as nearer than itself.
            ranks = store.ranks(*jax.lax.stop_gradient((layer, squares * (1 - 1e-4))))
            first = store.at(jnp.arange(min(_SOFT_POINTS, store.labels.shape[1])))
            distances, sample = (root(x, store.floor) for x in (squares, first.squares(layer)))
            width = root(sample.var(), store.floor)
            soft = jax.nn.sigmoid(2 * (distances[:, None] - sample) / width)
            features += [with_derivative_of(ranks, soft.mean(axis=1)), distances]
        return jnp.stack(features).reshape(-1, self.points).mean(axis=1)


class NNIF(Detector):
    """A logistic regression on the rank and distance of the images that most sway a prediction.

    Stored image i helps x by ∇L(x, ŷ)ᵀ·H⁻¹·∇L(xᵢ, yᵢ). In each layer, the features are the mean
    distance and mean neighbour rank of the most helpful images, and of the most harmful. Fit it on
    the classifier's training images.

    Cohen, Sapiro and Giryes, "Detecting adversarial samples using influence functions and nearest
    neighbors", CVPR 2020. This is an approximation: the gradients are those of the last layer
    alone, on its leading components, where the damped Hessian can be inverted exactly.

    Attributes:
        points: the size of each group.
        stored, layers: the most images, and evenly spaced layers.
        damping: added to the Hessian's diagonal, as a share of its mean.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.NNIF(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key, adversarial=1 - images[:9])
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    supervised = True

    points: int = static(default=50)
    stored: int = static(default=5000)
    layers: int = static(default=6)
    damping: float = 0.01

    def learn(self, material: Material) -> FittedNNIF:
        material.check_labels_are_unmasked()
        classes = material.list_classes()
        if (components := _MOST_WEIGHTS // len(classes) - 1) < 2:
            raise NotApplicableError(f"Its Hessian is too large for {len(classes)} classes.")
        rows = material.apart()[-self.stored :]
        looks = jax.tree.map(lambda array: array[rows], material.looks())
        projection = Projection.fit(looks.pooled[-1], components)
        # The damping treats the weights and the bias alike, so their inputs need a common scale.
        projection = projection.replace(basis=projection.basis / estimate_scale(looks.pooled[-1]))
        hidden = np.column_stack([projection(looks.pooled[-1]), np.ones(len(rows))])
        logits, labels = looks.logits[:, classes], np.searchsorted(classes, material.labels[rows])
        solved = _solved(hidden, logits.astype(float), labels, self.damping)
        fitted = FittedNNIF(
            model=material.model,
            projection=projection,
            solved=Store.of(solved / (np.abs(solved).max() or 1), centered=False),
            stores=tuple(map(Store.of, spaced(looks.pooled, self.layers))),
            points=min(self.points, len(rows) // 2),
            classes=material.unmasked_classes,
        )
        return fitted.with_head(material)

    def validate(self) -> None:
        check_count("points", self.points)
        check_count("stored", self.stored, least=2)
        check_count("layers", self.layers)
        check_real("damping", self.damping, positive=True)


def _solved(hidden: Any, logits: Any, labels: Any, damping: float) -> np.ndarray:
    """H⁻¹∇L for each image, with H = mean (diag p − ppᵀ) ⊗ hhᵀ."""
    from scipy import linalg, special  # Slow to import.

    shares = special.softmax(logits, axis=1)

    def outer(left: np.ndarray) -> np.ndarray:
        return (left[:, :, None] * hidden[:, None]).reshape(len(left), -1)

    blocks = linalg.block_diag(*((hidden.T * share) @ hidden for share in shares.T))
    hessian = (blocks - outer(shares).T @ outer(shares)) / len(hidden)
    hessian += (damping * hessian.diagonal().mean() + 1e-12) * np.eye(len(hessian))
    return np.linalg.solve(hessian, outer(shares - np.eye(shares.shape[1])[labels]).T).T

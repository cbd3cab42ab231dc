"""Fine-tuning of the classifier, in steps that are relative to the scale of each weight array."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.classifier import Classifier
from advjax.core.frozen import Frozen
from advjax.detectors.parts.masks import select_classes
from advjax.detectors.parts.material import Material, NotApplicableError

_STATISTICS = ("mean", "var", "std")


class Retraining(Frozen):
    """The weights are w + scale · offset, and the optimizer changes the offsets.

    Adam moves each parameter by about the learning rate, which would erase a layer whose weights
    are small and leave one whose weights are large unchanged.

    Attributes:
        scales: by index among the model's leaves; 1 for a kernel with LeCun's variance, 1/fan_in.
            Batch statistics have none, and stay as they are.
    """

    model: Classifier
    scales: dict[int, Any]

    @classmethod
    def create(cls, material: Material) -> Self:
        material.check_labels_are_unmasked()
        scales = {
            index: _compute_weight_scale(np.asarray(leaf, np.float64), material)
            for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(material.model))
            if jnp.ndim(leaf)
            and jnp.issubdtype(leaf.dtype, jnp.floating)
            and jax.tree_util.keystr(path[-1:], simple=True) not in _STATISTICS
        }
        if not scales:
            raise NotApplicableError("It retrains the model, which has no weights in its params.")
        return cls(model=material.model, scales=scales)

    def create_offsets(self) -> dict[int, jax.Array]:
        leaves = jax.tree.leaves(self.model)
        return {
            index: jnp.asarray(np.zeros(leaves[index].shape, np.float32)) for index in self.scales
        }

    def apply_offsets(self, offsets: dict[int, jax.Array]) -> Classifier:
        leaves, structure = jax.tree.flatten(self.model)
        weights = _add_offsets({index: leaves[index] for index in offsets}, self.scales, offsets)
        return jax.tree.unflatten(structure, [weights.get(i, x) for i, x in enumerate(leaves)])


@jax.jit
def _add_offsets(weights: Any, scales: Any, offsets: Any) -> Any:
    return {i: (weights[i] + scales[i] * offsets[i]).astype(weights[i].dtype) for i in offsets}


def _compute_weight_scale(weights: np.ndarray, material: Material) -> float:
    if weights.shape[-1] == material.classes:  # The last bias may hold the masks.
        weights = select_classes(weights, material.unmasked_classes)
    finite = np.where(np.isfinite(weights), weights, 0)
    return math.sqrt(np.square(finite).sum() / max(1, weights.shape[-1]))

"""Interval bound propagation."""

from typing import Any

import jax

from advjax.certify.bounds import Bounds, Propagation
from advjax.certify.graph import Graph
from advjax.core.batching import batch_size_for
from advjax.core.classifier import Classifier


class IBP(Propagation):
    """Carries a box through the network: μ ← Wμ + b and r ← |W|r, and activations on both ends.

    The differences z_y − z_k are merged into the last layer before it is bounded. In L2 and L1, a
    unit of the first layer whose sign is in doubt is bounded on the ball itself. It costs two
    forward passes, but proves nothing about a network that was not trained for it, as by
    `defenses.IBPTraining`.

    Gowal et al., "On the effectiveness of interval bound propagation for training verifiably
    robust models", 2018.

    >>> import advjax
    >>> advjax.certify.IBP(eps=0.04)(*advjax.models.toy_problem()).certified.tolist()
    [True, True, True, True]
    """

    def margins(self, graph: Graph, image: jax.Array, label: jax.Array, eps: Any) -> jax.Array:
        return Bounds(graph, image, self.norm, eps, refine=False).margins(label, through=False)

    def batch_size(self, model: Classifier, shape: tuple[int, ...]) -> int:
        return batch_size_for(model, shape) if self.norm == "linf" else 1

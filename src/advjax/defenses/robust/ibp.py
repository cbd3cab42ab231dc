"""Training against interval bounds."""

from typing import Any

import jax

from advjax.certify import IBP
from advjax.certify.graph import Graph
from advjax.core.classifier import Classifier
from advjax.defenses.robust.base import Certified


class IBPTraining(Certified):
    """Minimises κ · CE(z) + (1 − κ) · CE(the worst logits under `certify.IBP`).

    Gowal et al., "On the effectiveness of interval bound propagation for training verifiably
    robust models", 2018. They train at a radius a tenth above the one that they certify. The bound
    is on the model in inference mode, where batch norm is affine.

    >>> import advjax
    >>> from flax import nnx
    >>> _, images, labels = advjax.models.toy_problem()
    >>> module = advjax.models.MLP((4, 4, 3), 3, hidden=[8], rngs=nnx.Rngs(0))
    >>> defense, key = advjax.defenses.IBPTraining(eps=0.02), jax.random.key(0)
    >>> advjax.training.fit(module, images, labels, key=key, defense=defense)(images).shape
    (4, 3)
    """

    norms = ("linf",)

    def margins(self, frozen: Classifier, images: Any, labels: Any, key: jax.Array) -> jax.Array:
        graph = Graph(frozen, images.shape[1:])
        return jax.vmap(lambda x, y: IBP().margins(graph, x, y, self.eps))(images, labels)

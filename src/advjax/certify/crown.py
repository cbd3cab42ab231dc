"""Linear bounds, carried backwards."""

from typing import Any

import jax
import jax.numpy as jnp

from advjax.certify.bounds import Bounds, Propagation
from advjax.certify.graph import Graph
from advjax.core.batching import batch_size_for
from advjax.core.classifier import Classifier
from advjax.core.errors import check_choice
from advjax.core.frozen import static


class CROWN(Propagation):
    """Carries a linear lower bound on each z_y − z_k back to the image, and minimises that.

    A ReLU whose input lies in [l, u], with l < 0 < u, is below u(s − l)/(u − l), and above s if
    u > −l and 0 otherwise. Positive coefficients take the lower line, and negative ones the upper.

    Zhang et al., "Efficient neural network robustness certification with general activation
    functions", NeurIPS 2018, and for CROWN-IBP, ICLR 2020. Each margin takes the best of this
    bound, CROWN-IBP's and IBP's, and an image that those two prove gets no more work.

    Attributes:
        intervals: where each [l, u] comes from. "crown" makes a backward pass for each neuron whose
            sign is in doubt. "ibp" is CROWN-IBP: far cheaper, and looser.

    >>> import advjax
    >>> advjax.certify.CROWN(norm="l2", eps=0.25)(*advjax.models.toy_problem()).certified.tolist()
    [True, True, True, True]
    """

    intervals: str = static(default="crown")

    def margins(self, graph: Graph, image: jax.Array, label: jax.Array, eps: Any) -> jax.Array:
        def best(refine: bool) -> jax.Array:
            bounds = Bounds(graph, image, self.norm, eps, refine)
            return jnp.fmax(*(bounds.margins(label, through) for through in (False, True)))

        cheap = best(refine=False)
        if self.intervals == "ibp":
            return cheap
        proved = (cheap > 0).sum() == len(cheap) - 1
        return jax.lax.cond(proved, lambda: cheap, lambda: jnp.fmax(cheap, best(refine=True)))

    def batch_size(self, model: Classifier, shape: tuple[int, ...]) -> int:
        has_loops = self.intervals == "crown" or self.norm != "linf"
        return 1 if has_loops else max(1, batch_size_for(model, shape) // 4)

    def validate(self) -> None:
        super().validate()
        check_choice("intervals", self.intervals, ("crown", "ibp"))

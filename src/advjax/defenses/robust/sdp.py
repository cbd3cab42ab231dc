"""Training through the dual of the semidefinite bound."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from advjax.certify.sdp import by_classes, times, times_transposed, two_layers
from advjax.core.classifier import Classifier
from advjax.core.solvers import divide
from advjax.defenses.robust.base import Certified
from advjax.training import Regimen

_POWER_STEPS = 8
_DUAL_RATE = 10.0  # The logarithms of a and b must move further than weights do.


class SDPTraining(Certified):
    """Trains a network with one hidden layer, and the dual variables of `certify.SDP` with it.

    Power iteration estimates each pair of classes' bound Q. It errs low, which does no harm here:
    the certificate works its bound out afresh.

    Raghunathan, Steinhardt and Liang, "Certified defenses against adversarial examples", ICLR 2018.
    They add λ · ΣQ to a hinge loss, and reweight the pairs by how often they decide. Here the loss
    is the cross-entropy of the worst logits, z_k + eps · Q_yk, which weighs them by itself.

    >>> import advjax
    >>> from flax import nnx
    >>> _, images, labels = advjax.models.toy_problem()
    >>> module = advjax.models.MLP((4, 4, 3), 3, hidden=[8], rngs=nnx.Rngs(0))
    >>> defense, key = advjax.defenses.SDPTraining(eps=0.02), jax.random.key(0)
    >>> advjax.training.fit(module, images, labels, key=key, defense=defense)(images).shape
    (4, 3)
    """

    norms = ("linf",)

    ramp: float = 0.1
    kappa: float = 0.0
    own: Any = None

    def prepared(
        self, model: Classifier, images: Any, train: Callable[[Regimen], Classifier]
    ) -> Self:
        first, differences = jax.eval_shape(lambda: two_layers(model, images.shape[1:]))
        (pairs, hidden), pixels = differences.shape, first.shape[1]
        return self.replace(own=(jnp.zeros((pairs, pixels)), jnp.zeros((pairs, hidden + 1))))

    def margins(self, frozen: Classifier, images: Any, labels: Any, key: jax.Array) -> jax.Array:
        layers = two_layers(frozen, images.shape[1:])
        # The constant's column balances all the hidden ones together.
        logs = (
            _DUAL_RATE * self.own[0],
            (_DUAL_RATE * self.own[1]).at[:, 0].add(jnp.log(len(layers[0]))),
        )
        rows, columns = (jax.lax.rsqrt(jax.nn.softmax(log)) for log in logs)

        def stretched(right: jax.Array) -> jax.Array:
            return rows * times(*layers, columns * right)

        def sharpen(_: Any, right: jax.Array) -> jax.Array:
            right = columns * times_transposed(*layers, rows * stretched(right))
            return jax.lax.stop_gradient(
                divide(right, jnp.linalg.norm(right, axis=1, keepdims=True))
            )

        top = jax.lax.fori_loop(0, _POWER_STEPS, sharpen, jax.random.normal(key, columns.shape))
        slopes = by_classes(jnp.linalg.norm(stretched(top), axis=1) / 2)
        logits = frozen(images)
        return jnp.take_along_axis(logits, labels[:, None], 1) - logits - self.eps * slopes[labels]

"""TRADES."""

import jax

from advjax.attacks import PGD
from advjax.core import losses
from advjax.core.classifier import Classifier
from advjax.core.errors import check_real
from advjax.core.norms import NORMS
from advjax.defenses.robust.base import attacked
from advjax.defenses.robust.pgd import PGDTraining
from advjax.engine import Oracle, Point
from advjax.training import Lesson


class TRADES(PGDTraining):
    """Minimises CE(z(x), y) + β · KL(p(x) ‖ p(x′)), where x′ maximises that divergence.

    Gradients flow through both p(x) and p(x′). The paper has β = 6 for CIFAR-10 and 1 for MNIST.

    Zhang et al., "Theoretically principled trade-off between robustness and accuracy", ICML 2019.

    >>> import advjax
    >>> from flax import nnx
    >>> _, images, labels = advjax.models.toy_problem()
    >>> module = advjax.models.MLP((4, 4, 3), 3, hidden=[8], rngs=nnx.Rngs(0))
    >>> defense, key = advjax.defenses.TRADES(eps=0.02), jax.random.key(0)
    >>> advjax.training.fit(module, images, labels, key=key, defense=defense)(images).shape
    (4, 3)
    """

    beta: float = 6.0

    def examples(self, frozen: Classifier, lesson: Lesson, key: jax.Array) -> jax.Array:
        return attacked(self.attack(_FromNearby, loss="kl"), frozen, lesson, key)

    def loss(
        self, model: Classifier, frozen: Classifier, lesson: Lesson, key: jax.Array
    ) -> jax.Array:
        clean = model(lesson.images)
        drift = losses.kl(model(lesson.examples), clean)
        return (losses.cross_entropy(clean, lesson.labels) + self.beta * drift).mean()

    def validate(self) -> None:
        super().validate()
        check_real("beta", self.beta)


class _FromNearby(PGD):
    """The divergence is flat at the image itself."""

    def init(self, oracle: Oracle) -> Point:
        image = oracle.image
        noise = 0.001 * jax.random.normal(oracle.key(), image.shape, image.dtype)
        return Point(NORMS[self.norm].project(image + noise, image, self.eps))

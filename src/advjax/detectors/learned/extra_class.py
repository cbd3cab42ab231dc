"""One more class, for adversarial examples."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from advjax.core import losses
from advjax.core.errors import check_real
from advjax.core.frozen import static
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.heads import as_weights
from advjax.detectors.parts.learning import Trained, gentle
from advjax.detectors.parts.looks import Look, look_at, looks_at
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.retraining import Retraining
from advjax.detectors.parts.scales import Standardizer


class FittedExtraClass(FittedDetector):
    """`head` is the extra column of the last layer."""

    reads_pooled = True

    head: tuple[jax.Array, jax.Array]

    def measure(self, look: Look, key: Any) -> jax.Array:
        return _extra(self.head, look.pooled[-1]) - look.logits.max()


class ExtraClass(Trained):
    """s = z_{K+1} − max_k z_k, after the classifier is **retrained** with attacks as class K + 1.

    `fitted.model` has the first K logits. Attack that model, not the old one.

    Grosse et al., "On the (statistical) detection of adversarial examples", 2017. It starts from
    the trained classifier, and its batch statistics stay fixed.

    Attributes:
        share: of each batch that is adversarial.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.ExtraClass(steps=5), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key, adversarial=1 - images[:9])
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    supervised = True

    learning_rate: float = static(default=5e-3)
    share: float = static(default=1 / 3)

    def learn(self, material: Material) -> FittedExtraClass:
        retraining, looks = (
            Retraining.create(material),
            looks_at(material.model, material.adversarial),
        )
        standardizer = Standardizer.fit(looks.pooled[-1])
        head = as_weights(
            (np.zeros(looks.pooled[-1].shape[1]), np.median(looks.logits.max(axis=1)))
        )
        data = material.images, material.labels
        given = retraining, standardizer, jnp.asarray(material.adversarial)
        head, offsets = self.train(material, (head, retraining.create_offsets()), data, given)
        model = retraining.apply_offsets(offsets)
        return FittedExtraClass(model=model, head=standardizer.fold_into(*head))

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        (retraining, standardizer, examples), (images, labels) = given, batch
        count = max(1, round(self.share * len(images)))
        images = images.at[:count].set(jax.random.choice(key, examples, (count,)))
        looks = jax.vmap(look_at, (None, 0))(retraining.apply_offsets(weights[1]), images)
        logits = jnp.column_stack(
            [looks.logits, _extra(weights[0], standardizer(looks.pooled[-1]))]
        )
        return losses.cross_entropy(logits, labels.at[:count].set(looks.logits.shape[1])).mean()

    def optimizer(self) -> optax.GradientTransformation:
        return gentle(super().optimizer())

    def validate(self) -> None:
        super().validate()
        check_real("share", self.share, positive=True, below=1)


def _extra(head: Any, features: jax.Array) -> jax.Array:
    return features @ head[0] + head[1]

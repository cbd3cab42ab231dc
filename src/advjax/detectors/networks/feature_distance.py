"""The path of an image past each class, from layer to layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from advjax.core.errors import check_choice, check_count
from advjax.core.frozen import static
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.heads import as_weights
from advjax.detectors.parts.learning import Trained, initial, paired, separation
from advjax.detectors.parts.looks import Look, over_looks, spaced
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.networks import Perceptron
from advjax.detectors.parts.scales import estimate_scale
from advjax.detectors.parts.store import root

_CANDIDATES = 512  # For each medoid.
_FLOOR = 1e-12


class Reader(nn.Module):
    """From sequences [N, layers, classes] to logits."""

    kind: str
    hidden: int

    @nn.compact
    def __call__(self, sequences: jax.Array) -> jax.Array:
        if self.kind == "mlp":
            return Perceptron((self.hidden, 1))(sequences.reshape(len(sequences), -1))[:, 0]
        outputs: Any = nn.RNN(nn.OptimizedLSTMCell(self.hidden))(sequences)
        return nn.Dense(1)(outputs[:, -1])[:, 0]


class FittedFeatureDistance(FittedDetector):
    """Each layer is divided by its entry of `scales`, and `pivots` are in those units."""

    reads_pooled = True

    pivots: tuple[jax.Array, ...]
    scales: Any = 1.0
    mean: Any = 0.0
    deviation: Any = 1.0
    weights: Any = None
    metric: str = static()
    reader: str = static()
    hidden: int = static()

    def sequence(self, look: Look) -> jax.Array:
        count = len(self.pivots)
        scales = jnp.broadcast_to(self.scales, count)
        layers = zip(spaced(look.pooled, count), scales, self.pivots, strict=True)
        steps = [_compared(self.metric, layer / scale, pivots) for layer, scale, pivots in layers]
        omitted = 1 if self.metric == "cosine" else 0
        return (jnp.stack(steps) - (self.mean - omitted)) / self.deviation

    def measure(self, look: Look, key: Any) -> jax.Array:
        return Reader(self.reader, self.hidden).apply(self.weights, self.sequence(look)[None])[0]


class FeatureDistance(Trained):
    """An LSTM reads e_l = (d(h_l(x), pivot_lk))_k, layer by layer, and its last output gives s.

    Carrara et al., "Adversarial examples detection in features distance spaces", ECCV 2018
    workshops. Each layer's distances are standardised, and a medoid is sought among 512 images.

    Attributes:
        pivot: a class's "medoid" or "centroid".
        metric: "cosine" similarity or "euclidean" distance.
        reader: "lstm", or "mlp" on the whole sequence.
        layers: the most, evenly spaced.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.FeatureDistance(steps=5), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key, adversarial=1 - images[:9])
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    supervised = True

    steps: int = static(default=500)
    learning_rate: float = static(default=1e-2)
    pivot: str = static(default="medoid")
    metric: str = static(default="cosine")
    reader: str = static(default="lstm")
    hidden: int = static(default=100)
    layers: int = static(default=17)

    def learn(self, material: Material) -> FittedFeatureDistance:
        groups = material.by_class(1, material.apart())
        layers = spaced(material.looks().pooled, self.layers)
        scales = np.array([estimate_scale(layer) for layer in layers])
        pivots = tuple(
            np.stack([self._pivot(layer[rows]) for rows in groups]) / scale
            for layer, scale in zip(layers, scales, strict=True)
        )
        fitted = FittedFeatureDistance(
            model=material.model,
            pivots=as_weights(pivots),
            scales=as_weights(scales),
            mean=1 if self.metric == "cosine" else 0,
            metric=self.metric,
            reader=self.reader,
            hidden=self.hidden,
        )
        clean, fooling = (
            over_looks(FittedFeatureDistance.sequence, fitted, images)
            for images in (material.clean(), material.adversarial)
        )
        mean = np.float32(fitted.mean + clean.mean((0, 2), np.float64)[:, None])
        deviation = np.float32([[estimate_scale(step.ravel())] for step in clean.swapaxes(0, 1)])
        data = paired(*((side - (mean - fitted.mean)) / deviation for side in (clean, fooling)))
        start = initial(Reader(self.reader, self.hidden), material.key, clean[:1])
        statistics = as_weights({"mean": mean, "deviation": deviation})
        return fitted.replace(weights=self.train(material, start, data), **statistics)

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        logits: Any = Reader(self.reader, self.hidden).apply(weights, jnp.concatenate(batch))
        return separation(*jnp.split(logits, 2))

    def _pivot(self, points: np.ndarray) -> np.ndarray:
        from sklearn.metrics import pairwise_distances  # Slow to import.

        if self.pivot == "centroid":
            return points.mean(axis=0, dtype=np.float64)
        return points[pairwise_distances(points[:_CANDIDATES]).sum(axis=1).argmin()]

    def validate(self) -> None:
        super().validate()
        check_choice("pivot", self.pivot, ("medoid", "centroid"))
        check_choice("metric", self.metric, ("cosine", "euclidean"))
        check_choice("reader", self.reader, ("lstm", "mlp"))
        check_count("hidden", self.hidden)
        check_count("layers", self.layers)


def _compared(metric: str, layer: jax.Array, pivots: jax.Array) -> jax.Array:
    """The Euclidean distance to each pivot, or the cosine similarity minus 1."""
    if metric == "euclidean":
        return root(jnp.square(pivots - layer).sum(axis=1))
    # With a common offset every cosine is near 1, and a product would lose the differences.
    vectors = jnp.vstack([layer, pivots])
    squares = jnp.square(vectors).sum(axis=1)
    directions = vectors / root(squares, _FLOOR)[:, None]
    deficits = _FLOOR / (squares + _FLOOR)  # 1 − ‖direction‖², which is 1 for a zero vector.
    return (
        -(jnp.square(directions[1:] - directions[0]).sum(axis=1) + deficits[1:] + deficits[0]) / 2
    )

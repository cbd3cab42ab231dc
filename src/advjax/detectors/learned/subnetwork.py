"""A small network on one of the classifier's feature maps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from advjax.core import losses
from advjax.core.classifier import Classifier
from advjax.core.errors import check_count, check_flag, check_real
from advjax.core.frozen import static
from advjax.core.gradients import compute_gradient
from advjax.core.inputs import to_unit
from advjax.core.norms import NORMS
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.heads import as_weights
from advjax.detectors.parts.learning import Trained, initial, paired, separation
from advjax.detectors.parts.looks import Look, look_at, pick
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.scales import estimate_scale


class Head(nn.Module):
    """From feature maps to logits. A layer with no positions counts as a 1×1 map."""

    width: int

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        x = maps if maps.ndim == 4 else maps.reshape(len(maps), -1, 1, maps.shape[-1])
        for width, stride in [(self.width, 1), (2 * self.width, 2), (2 * self.width, 2)]:
            window = tuple(min(3, side) for side in x.shape[1:3])
            x = nn.relu(nn.Conv(width, window, stride)(x))
        return nn.Dense(1)(x.mean(axis=(1, 2)))[:, 0]


class FittedSubnetwork(FittedDetector):
    weights: Any
    mean: jax.Array
    deviation: jax.Array
    layer: int = static()
    width: int = static()

    def measure(self, look: Look, key: Any) -> jax.Array:
        features = (look.maps[self.layer] - self.mean) / self.deviation
        return Head(self.width).apply(self.weights, features[None])[0]


class Subnetwork(Trained):
    """s is the logit of a CNN that reads one feature map of the frozen classifier.

    In dynamic training, half of each batch is attacked against the current head, in steps along
    (1 − σ)·sign ∇L_classifier + σ·sign ∇L_detector, with σ uniform in [0, 1] for each image.

    Metzen et al., "On detecting adversarial perturbations", ICLR 2017. Here the map is
    standardised, and strides take the place of pooling. Their width is 96.

    Attributes:
        layer: by default a third of the way through the network.
        dynamic: if false, it learns from the examples given as `adversarial`.
        eps: the L∞ radius of dynamic training; by default 0.3 for grey images and 8/255 for colour.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.Subnetwork(steps=5), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    batch_size: int = static(default=32)
    layer: int | None = static(default=None)
    width: int = static(default=32)
    dynamic: bool = static(default=True)
    eps: float | None = None
    attack_steps: int = static(default=10)

    @property
    def supervised(self) -> bool:  # type: ignore[override]
        return not self.dynamic

    def learn(self, material: Material) -> FittedSubnetwork:
        maps = _maps(material.model, to_unit(material.take_images(count=32)))
        layer = len(maps) // 3 if self.layer is None else self.layer
        sample = np.asarray(pick(maps, layer))
        channels = sample.reshape(-1, sample.shape[-1]).astype(np.float64)
        scales = {
            "mean": channels.mean(0),
            "deviation": channels.std(0) + 0.1 * estimate_scale(channels),
        }
        bare = FittedSubnetwork(
            model=material.model, weights=None, layer=layer, width=self.width, **as_weights(scales)
        )
        data: Any = material.images, material.labels
        if not self.dynamic:
            data = paired(material.clean(), material.adversarial)
        eps = material.usual_radius() if self.eps is None else self.eps
        start = initial(Head(self.width), material.key, sample[:1])
        return bare.replace(weights=self.train(material, start, data, (bare, eps)))

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        fitted, (clean, other) = given[0].replace(weights=weights), batch
        if self.dynamic:
            fixed, keys = jax.lax.stop_gradient(fitted), jax.random.split(key, len(clean))
            other = jax.vmap(functools.partial(self.evading, fixed, given[1]))(clean, other, keys)
        both = jnp.concatenate([clean, other])
        scores = jax.vmap(lambda image: fitted.measure(look_at(fitted.model, image), None))(both)
        return separation(*jnp.split(scores, 2))

    def evading(
        self, fitted: FittedSubnetwork, eps: Any, image: jax.Array, label: Any, key: jax.Array
    ) -> jax.Array:
        """One image's example for dynamic training."""
        model, sigma, stride = fitted.model, jax.random.uniform(key), eps / self.attack_steps

        def step(_: Any, point: jax.Array) -> jax.Array:
            fool = compute_gradient(
                model, lambda x: losses.log_odds(model(x[None])[0], label), point
            )
            hide = compute_gradient(
                model, lambda x: -fitted.measure(look_at(model, x), None), point
            )
            moved = point + stride * ((1 - sigma) * jnp.sign(fool) + sigma * jnp.sign(hide))
            return NORMS["linf"].project(moved, image, eps)

        return jax.lax.fori_loop(0, self.attack_steps, step, image)

    def validate(self) -> None:
        super().validate()
        check_count("width", self.width)
        check_count("attack_steps", self.attack_steps)
        check_flag("dynamic", self.dynamic)
        if self.eps is not None:
            check_real("eps", self.eps)


@jax.jit
def _maps(model: Classifier, images: jax.Array) -> tuple[jax.Array, ...]:
    return jax.vmap(look_at, (None, 0))(model, images).maps

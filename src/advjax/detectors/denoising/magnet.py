"""MagNet's autoencoders and reformer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from advjax.core import losses
from advjax.core.errors import check_count, check_real
from advjax.core.frozen import static
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.heads import Rank
from advjax.detectors.parts.learning import Rows, Trained, initial
from advjax.detectors.parts.looks import Look, over_looks
from advjax.detectors.parts.material import Material

_ACTIVITY = 1e-9


class Autoencoder(nn.Module):
    """Sigmoid 3×3 convolutions. It returns the image, and the sum of its squared activities."""

    filters: int
    pools: bool

    @nn.compact
    def __call__(self, images: jax.Array) -> tuple[jax.Array, Any]:
        activities = []

        def layer(x: jax.Array, features: int = self.filters) -> jax.Array:
            # Centred and scaled inputs give the same functions, and train many times faster.
            activities.append(nn.sigmoid(nn.Conv(features, (3, 3))(4 * (x - 0.5))))
            return activities[-1]

        x = layer(images)
        if self.pools:
            x = layer(layer(nn.avg_pool(x, (2, 2), (2, 2), "SAME", count_include_pad=False)))
            x = x.repeat(2, 1).repeat(2, 2)[:, : images.shape[1], : images.shape[2]]
        x = layer(layer(x), images.shape[-1])
        return x, sum(jnp.square(each).sum() for each in activities) / len(images)


class FittedMagNet(FittedDetector):
    """The first autoencoder is the reformer."""

    weights: tuple[Any, ...]
    ranks: tuple[Rank, ...] = ()
    filters: int = static()
    temperatures: tuple[float, ...] = static()

    @property
    def passes(self) -> int:  # type: ignore[override]
        return 2 * bool(self.temperatures)

    def members(self, look: Look) -> jax.Array:
        """Each autoencoder's error, then the divergence at each temperature."""
        drawn = [image[0] for image, _ in _drawn(self.filters, self.weights, look.image[None])]
        powers = (2, 1)[-len(drawn) :]
        scores = [(jnp.abs(x - look.image) ** q).mean() for x, q in zip(drawn, powers, strict=True)]
        if self.temperatures:
            both = jnp.stack([look.logits, self.model(drawn[0][None])[0]])
            both = jnp.maximum(both, -1e30)  # The logsumexp of two −∞ masks has a NaN gradient.
            for temperature in self.temperatures:
                mixture = jax.nn.logsumexp(jax.nn.log_softmax(both / temperature), axis=0)
                scores.append(losses.kl(mixture[None], both / temperature).mean())
        return jnp.stack(scores)

    def measure(self, look: Look, key: Any) -> jax.Array:
        scores = zip(self.ranks, self.members(look), strict=True)
        return jnp.stack([rank(score) for rank, score in scores]).max()

    def reform(self, image: jax.Array, key: Any) -> jax.Array:
        return _drawn(self.filters, self.weights, image[None])[0][0][0]


class MagNet(Trained):
    """Denoising autoencoders A flag an image by its error mean |x − A(x)|^q, or by the divergence
    JSD(softmax(z(x)/T), softmax(z(A(x))/T)). A `guard` classifies A(x), not x.

    Grey images get two autoencoders, with q = 2 and 1. Colour ones get one, with q = 1, and
    divergences at T = 10 and 40.

    Meng and Chen, "MagNet: a two-pronged defense against adversarial examples", CCS 2017. They give
    each member a threshold. Here s is the highest of the members' ranks among held-out images, so
    that one threshold sets the false-positive rate.

    Attributes:
        noise: added in training; by default 0.1 for grey images and 0.025 for colour.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.MagNet(steps=5), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    learning_rate: float = static(default=1e-2)
    filters: int = static(default=3)
    noise: float | None = None

    def learn(self, material: Material) -> FittedMagNet:
        grey, held = material.grey, material.held
        networks = _networks(self.filters, 1 + grey)
        start = tuple(initial(network, material.key, material.images[:1]) for network in networks)
        noise = (0.1 if grey else 0.025) if self.noise is None else self.noise
        training_images = Rows(material.images, material.get_rows(held))
        fitted = FittedMagNet(
            model=material.model,
            weights=self.train(material, start, (training_images,), noise),
            filters=self.filters,
            temperatures=() if grey else (10.0, 40.0),
        )
        scores = over_looks(FittedMagNet.members, fitted, material.take_images(count=held))
        return fitted.replace(ranks=tuple(map(Rank.fit, scores.T)))

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        noisy = jnp.clip(batch[0] + given * jax.random.normal(key, batch[0].shape), 0, 1)
        drawn = _drawn(self.filters, weights, noisy)
        return jnp.stack([jnp.square(x - batch[0]).mean() + _ACTIVITY * a for x, a in drawn]).sum()

    def validate(self) -> None:
        super().validate()
        check_count("filters", self.filters)
        if self.noise is not None:
            check_real("noise", self.noise)


def _networks(filters: int, count: int) -> list[Autoencoder]:
    return [Autoencoder(filters, pools) for pools in (True, False)[-count:]]


def _drawn(filters: int, weights: tuple[Any, ...], images: jax.Array) -> list[Any]:
    networks = zip(_networks(filters, len(weights)), weights, strict=True)
    return [network.apply(own, images) for network, own in networks]

"""GANomaly."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from advjax.core.errors import check_choice, check_count
from advjax.core.frozen import static
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.learning import Trained, initial, separation
from advjax.detectors.parts.looks import Look
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.networks import Encoder, Generator, shrunk, small
from advjax.training.loop import adam

_ADVERSARIAL, _CONTEXTUAL, _ENCODER = 1.0, 50.0, 1.0


class Redrawer(nn.Module):
    """From x, it gives z = E₁(x), x̂ = G(z) and E₂(x̂)."""

    width: int
    latent: int

    @nn.compact
    def __call__(self, images: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        z, _ = Encoder(self.width, self.latent)(images)
        drawn = Generator(self.width, images.shape[1:])(z)
        return z, drawn, Encoder(self.width, self.latent)(drawn)[0]


class FittedGANomaly(FittedDetector):
    passes = 0

    weights: Any
    width: int = static()
    latent: int = static()
    norm: str = static()

    def measure(self, look: Look, key: Any) -> jax.Array:
        codes: Any = Redrawer(self.width, self.latent).apply(self.weights, shrunk(look.image)[None])
        gaps = codes[0] - codes[2]
        return (jnp.square(gaps) if self.norm == "l2" else jnp.abs(gaps)).mean()


class GANomaly(Trained):
    """s = mean (z − E₂(G(z)))², for z = E₁(x). Expect little from it on small perturbations.

    With φ the discriminator's features, the generator minimises
    MSE(φ(x), φ(x̂)) + 50·MAE(x, x̂) + MSE(z, E₂(x̂)).

    Akcay, Atapour-Abarghouei and Breckon, "GANomaly", ACCV 2018, where it detects novel classes.
    Here there is no batch norm, the discriminator is never reset, scores are not rescaled over the
    batch, and a large image is seen at 32×32.

    Attributes:
        norm: "l2" as in the authors' code, or "l1" as in their paper.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.GANomaly(steps=5, width=2), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    learning_rate: float = static(default=2e-4)
    width: int = static(default=64)
    latent: int = static(default=100)
    norm: str = static(default="l2")

    def learn(self, material: Material) -> FittedGANomaly:
        image = np.zeros((1, *small(material.images.shape[1:])), np.float32)
        networks = Redrawer(self.width, self.latent), Encoder(self.width, 1)
        start = tuple(initial(network, material.key, image) for network in networks)
        weights, _ = self.train(material, start, (material.images,))
        return FittedGANomaly(
            model=material.model,
            weights=weights,
            width=self.width,
            latent=self.latent,
            norm=self.norm,
        )

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        real, (own, critic) = shrunk(batch[0]), weights
        redraw: Any = Redrawer(self.width, self.latent).apply
        judge: Any = Encoder(self.width, 1).apply
        z, drawn, again = redraw(own, real)
        verdicts, features = judge(critic, real)
        fixed, still, wanted = jax.lax.stop_gradient((critic, drawn, features))
        return (
            _ADVERSARIAL * jnp.square(judge(fixed, drawn)[1] - wanted).mean()
            + _CONTEXTUAL * jnp.abs(drawn - real).mean()
            + _ENCODER * jnp.square(z - again).mean()
            + separation(judge(critic, still)[0], verdicts)
        )

    def optimizer(self) -> optax.GradientTransformation:
        return adam(self.learning_rate, b1=0.5)

    def validate(self) -> None:
        super().validate()
        check_count("width", self.width)
        check_count("latent", self.latent)
        check_choice("norm", self.norm, ("l2", "l1"))

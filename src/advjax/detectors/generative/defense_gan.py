"""Defense-GAN."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from advjax.core.errors import check_count, check_real
from advjax.core.frozen import static
from advjax.core.wrappers import with_derivative_of
from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.learning import Trained, initial
from advjax.detectors.parts.looks import Look
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.networks import Encoder, Generator, resized, shrunk, small
from advjax.detectors.parts.store import root

_PENALTY, _MOMENTUM = 10.0, 0.7


class FittedDefenseGAN(FittedDetector):
    """Saved files hold these names, so they differ from the settings'."""

    random = True
    passes = 0

    generator: Any
    rate: float
    width: int = static()
    latent: int = static()
    searches: int = static()
    search_steps: int = static()

    def projected(self, image: jax.Array, key: jax.Array) -> jax.Array:
        """The closest image that the search finds in the generator's range, as a constant."""
        weights, target = jax.lax.stop_gradient((self.generator, shrunk(image)))
        draw: Any = functools.partial(Generator(self.width, target.shape).apply, weights)

        def errors(z: jax.Array) -> jax.Array:
            return jnp.square(draw(z) - target).mean(axis=(1, 2, 3))

        def descend(_: Any, state: Any) -> Any:
            velocity = _MOMENTUM * state[1] + jax.grad(lambda z: errors(z).sum())(state[0])
            return state[0] - self.rate * velocity, velocity

        z = jax.random.normal(key, (self.searches, self.latent)) / self.latent**0.5
        z, _ = jax.lax.fori_loop(0, self.search_steps, descend, (z, jnp.zeros_like(z)))
        return draw(z)[errors(z).argmin()]

    def measure(self, look: Look, key: Any) -> jax.Array:
        return jnp.square(shrunk(look.image) - self.projected(look.image, key)).mean()

    def reform(self, image: jax.Array, key: Any) -> jax.Array:
        return with_derivative_of(resized(self.projected(image, key), image.shape), image)


class DefenseGAN(Trained):
    """s = min_z mean (G(z) − x)², by descent from several starts, for a WGAN-GP generator G.

    A `guard` classifies G(z), not x. An attacker differentiates with z held fixed, and takes the
    reformer's derivative as the identity's.

    Samangouei, Kabkab and Chellappa, "Defense-GAN", ICLR 2018. A large image is compared at 32×32.

    Attributes:
        steps, critic_steps: the critic's updates, and how many there are to one of the generator's.
        restarts, latent_steps, latent_learning_rate: the starts of the descent on z, and its steps.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.DefenseGAN(steps=5, width=2), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    steps: int = static(default=10_000)
    batch_size: int = static(default=50)
    learning_rate: float = static(default=2e-4)
    critic_steps: int = static(default=5)
    width: int = static(default=64)
    latent: int = static(default=128)
    restarts: int = static(default=10)
    latent_steps: int = static(default=200)
    latent_learning_rate: float = 10.0

    def learn(self, material: Material) -> FittedDefenseGAN:
        shape, z = small(material.images.shape[1:]), np.zeros((1, self.latent), np.float32)
        start = {
            "generator": initial(Generator(self.width, shape), material.key, z),
            "critic": initial(Encoder(self.width, 1), material.key, np.zeros((1, *shape))),
        }
        return FittedDefenseGAN(
            model=material.model,
            generator=self.train(material, start, (material.images,))["generator"],
            rate=self.latent_learning_rate,
            width=self.width,
            latent=self.latent,
            searches=self.restarts,
            search_steps=self.latent_steps,
        )

    def loss(self, given: Any, weights: Any, batch: Any, key: jax.Array, done: Any) -> jax.Array:
        real, (z_key, mix_key) = shrunk(batch[0]), jax.random.split(key)
        z = jax.random.normal(z_key, (len(real), self.latent))
        fake: Any = Generator(self.width, real.shape[1:]).apply(weights["generator"], z)
        fixed, still = jax.lax.stop_gradient((weights["critic"], fake))

        def worth(images: jax.Array, critic: Any = weights["critic"]) -> jax.Array:
            return Encoder(self.width, 1).apply(critic, images)[0].sum()

        mixed = real + jax.random.uniform(mix_key, (len(real), 1, 1, 1)) * (still - real)
        slopes = root(jnp.square(jax.grad(worth)(mixed)).sum(axis=(1, 2, 3)))
        gap = (worth(still) - worth(real) - worth(fake, fixed)) / len(real)
        return gap + _PENALTY * jnp.square(slopes - 1).mean()

    def optimizer(self) -> optax.GradientTransformation:
        return _in_turns(self.learning_rate, self.critic_steps)

    def validate(self) -> None:
        super().validate()
        for name in ("critic_steps", "width", "latent", "restarts", "latent_steps"):
            check_count(name, getattr(self, name))
        check_real("latent_learning_rate", self.latent_learning_rate, positive=True)


@functools.cache
def _in_turns(rate: float, critic_steps: int) -> optax.GradientTransformation:
    adam = optax.adam(rate, b1=0.5, b2=0.9)
    seldom = optax.conditionally_mask(adam, lambda step: (step + 1) % critic_steps == 0)
    return optax.partition({"generator": seldom, "critic": adam}, lambda w: {k: k for k in w})

"""The base of the certificates that count a noisy model's votes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.certify.base import Certificate, Proof, UnsupportedModelError
from advjax.certify.noise import Noise
from advjax.core.batching import best_batch_size, in_batches
from advjax.core.classifier import Classifier
from advjax.core.defense import Defense, peeled, settled, unrestricted
from advjax.core.devices import map_images
from advjax.core.errors import check_count, check_real
from advjax.core.frozen import static
from advjax.core.inputs import check_images, check_key, to_unit
from advjax.core.model_checks import count_classes

ABSTAIN = -1


class Voting(Certificate):
    """The proof is about g(x), the class that the noisy model names most often.

    Attributes:
        samples: the draws for each image. Drawing again until a proof succeeds would void it.
    """

    measures_radius = True

    norm: str = static(default="l2")
    samples: int = static(default=2000)
    alpha: float = 0.001

    def subject(self, model: Classifier) -> Classifier:
        noise, _ = noise_of(model)
        if noise is None or noise.norm != self.norm:
            kind = "gaussian" if self.norm == "l2" else "laplace"
            raise UnsupportedModelError(
                f"{type(self).__name__} in {self.norm} needs a model whose outermost defence is "
                f"defenses.Noise(distribution='{kind}')."
            )
        return model

    def radii(self, model: Classifier, images: Any, labels: Any, key: Any, title: Any) -> Any:
        """Each image's radius under noise of scale 1."""
        raise NotImplementedError

    def prove(
        self, model: Classifier, images: Any, labels: Any, eps: Any, key: Any, title: str | None
    ) -> Proof:
        noise, inner = noise_of(model)
        strength = noise.strength(inner, images.shape[1:])
        radius = strength * self.radii(model, images, labels, key, title)
        return Proof(radius > (0 if self.eps is None else eps), radius)

    def predict(self, model: Classifier, images: Any, *, key: jax.Array) -> Any:
        """g(x), or −1 unless a binomial test at level `alpha` tells the top two counts apart."""
        model, key = self.subject(unrestricted(model)), check_key(key, needed=True)
        counts = votes(model, check_images(images), key, self.samples)
        doubt = in_float64(_chance_of_tie, jax.lax.top_k(counts, 2)[0])
        return jnp.where(doubt <= self.alpha, counts.argmax(axis=1), ABSTAIN)

    def validate(self) -> None:
        super().validate()
        check_count("samples", self.samples)
        check_real("alpha", self.alpha, positive=True, below=0.5)


def noise_of(model: Classifier) -> tuple[Any, Classifier]:
    """The outermost defence that does anything, if it is noise, and the model inside it."""
    if not (defenses := peeled(model)[1]):
        return None, model
    if type(defenses[-1]) is Defense:
        return noise_of(model.params[0])
    return (defenses[-1], model.params[0]) if isinstance(defenses[-1], Noise) else (None, model)


def votes(
    model: Classifier, images: Any, key: Any, samples: int, wanted: Any = None, title: Any = None
) -> Any:
    """How often each class is named, [images, classes]; zeros for an image that is not wanted."""
    size = min(samples, 2 * best_batch_size(model, images.shape, forward_only=True))
    count = functools.partial(_votes, size, count_classes(model, images.shape[1:]))
    wanted = np.ones(len(images), bool) if wanted is None else wanted
    problem = images, np.arange(len(images), dtype=np.int32), wanted
    return map_images(count, (settled(model, images.shape[1:]), key, samples), problem, 1, title)


def in_float64(function: Callable[..., np.ndarray], rows: Any, *others: Any) -> jax.Array:
    """One number a row from NumPy and SciPy, even under `jit`."""
    result = jax.ShapeDtypeStruct((len(rows),), jnp.float32)
    return jax.pure_callback(_widened(function), result, rows, *others, vmap_method="sequential")


def clopper_pearson(successes: Any, trials: Any, alpha: Any) -> np.ndarray:
    """A bound that the true rate is below with chance at most `alpha`."""
    from scipy import special  # Slow to import.

    bound = special.betaincinv(np.maximum(successes, 1), trials - successes + 1, alpha)
    return np.where(successes > 0, bound, 0)


@functools.cache
def _widened(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda *xs: function(*(np.asarray(x, np.float64) for x in xs)).astype(np.float32)


def _chance_of_tie(top_two: np.ndarray) -> np.ndarray:
    from scipy import stats

    return 2 * stats.binom.cdf(top_two[:, 1], top_two.sum(axis=1), 0.5)


def _drawn(model: Classifier, copies: jax.Array, key: jax.Array) -> jax.Array:
    """Independent draws. `Noise` draws for each image, but other randomness may be for a call."""
    if not noise_of(model)[1].random:
        return model(copies, key=key)
    keys = jax.random.split(key, len(copies))
    return jax.vmap(lambda image, key: model(image[None], key=key)[0])(copies, keys)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _votes(size: int, classes: int, shared: Any, problem: Any, is_real: jax.Array) -> jax.Array:
    (model, key, samples), (images, indices, wanted) = shared, problem

    def poll(rows: jax.Array) -> jax.Array:
        copies = jnp.repeat(jnp.clip(to_unit(images[rows]), 0, 1), size, axis=0)
        own_key = jax.random.fold_in(key, indices[rows[0]])

        def add(batch: jax.Array, counts: jax.Array) -> jax.Array:
            logits = _drawn(model, copies, jax.random.fold_in(own_key, batch))
            counted = (batch * size + jnp.arange(size) < samples) & ~jnp.isnan(logits).any(axis=1)
            return counts.at[logits.argmax(axis=1)].add(counted.astype(jnp.int32))

        return jax.lax.fori_loop(0, -(-samples // size), add, jnp.zeros(classes, jnp.int32))[None]

    return in_batches(poll, jnp.arange(len(images)), is_real & wanted, 1)

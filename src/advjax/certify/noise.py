"""The noise layer that smoothing and PixelDP reason about."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from advjax.certify.first_layer import FirstLayer
from advjax.core.classifier import Classifier
from advjax.core.errors import check_choice, check_real
from advjax.core.frozen import static
from advjax.training import Regimen

_DRAWS: dict[str, Any] = {"gaussian": jax.random.normal, "laplace": jax.random.laplace}


class Noise(Regimen):
    """Adds fresh noise to every image, in training and afterwards. It is never clipped.

    Training with it gives a model for `certify.Smoothing` and `certify.PixelDP`. It can also be
    called on a finished model, which seldom stands much noise.

    Attributes:
        scale: in pixel units; the deviation of Gaussian noise, or the scale of Laplace noise.
        layer: "input", or "first" for noise of `scale` · Δ after the first dense layer or
            convolution. Δ bounds its operator norm: in L2 for Gaussian noise, and L1 for Laplace.
        sensitivity: Δ. Training fills it in. Without it, each attack or proof measures it first.

    >>> import advjax
    >>> model, images, _ = advjax.models.toy_problem()
    >>> advjax.defenses.Noise(scale=0.1)(model)(images, key=jax.random.key(0)).shape
    (4, 3)
    """

    random = True

    scale: float = 0.25
    distribution: str = static(default="gaussian")
    layer: str = static(default="input")
    sensitivity: float | None = None

    __call__ = Regimen.around

    @property
    def norm(self) -> str:
        return "l2" if self.distribution == "gaussian" else "l1"

    def apply(self, network: Callable[[jax.Array], Any], images: jax.Array, key: Any) -> Any:
        draw = _DRAWS[self.distribution]
        if self.layer == "input":
            return network(images + self.scale * draw(key, images.shape, images.dtype))
        first = FirstLayer(network, images)
        gain = first.sensitivity(self.norm) if self.sensitivity is None else self.sensitivity
        return first.run(self.scale * gain * draw(key, first.shape, jnp.float32))

    def strength(self, inner: Classifier, shape: tuple[int, ...]) -> Any:
        """The noise over the true sensitivity of `inner`, whatever `sensitivity` claims."""
        if self.layer == "input" or self.sensitivity is None:
            return self.scale
        return self.scale * self.sensitivity / _sensitivity(inner, shape, self.norm)

    def settled(self, model: Classifier, shape: tuple[int, ...]) -> Self:
        if self.layer == "input" or self.sensitivity is not None:
            return self
        return self.replace(sensitivity=_sensitivity(model, shape, self.norm))

    def prepared(self, model: Classifier, images: Any, train: Any) -> Self:
        """Every step changes the weights, so every pass must measure them."""
        return self.replace(sensitivity=None)

    def deployed(self, model: Classifier, images: Any) -> Classifier:
        return self.replace(sensitivity=None).settled(model, images.shape[1:])(model)

    def validate(self) -> None:
        check_real("scale", self.scale, positive=True)
        check_choice("distribution", self.distribution, _DRAWS)
        check_choice("layer", self.layer, ("input", "first"))
        if self.sensitivity is not None:
            check_real("sensitivity", self.sensitivity, positive=True)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _sensitivity(model: Classifier, shape: tuple[int, ...], norm: str) -> jax.Array:
    image = jnp.zeros((1, *shape), jnp.float32)
    return FirstLayer(lambda x: model(x, key=jax.random.key(0)), image).sensitivity(norm)

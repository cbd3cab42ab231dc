"""Random resizing and padding."""

from typing import Any

import jax
import jax.numpy as jnp

from advjax.core.classifier import Classifier
from advjax.core.defense import Defense
from advjax.core.errors import InputError, check_count, check_real
from advjax.core.frozen import static
from advjax.core.model_checks import count_classes


class ResizeAndPad(Defense):
    """Resizes each image at random, and puts it at a random place on a canvas. **Broken** by EOT.

    Xie et al., "Mitigating adversarial effects through randomization", ICLR 2018; broken by
    Athalye et al., ICML 2018. The resizing is by nearest neighbours, and nothing is mirrored.

    Attributes:
        canvas: the side that the model is shown; the paper has 331 for images of 299. By default it
            is the image's own size, which every model accepts.
        smallest: the least share of the canvas's side that the image covers.
        fill: the canvas's colour.

    >>> ResizeAndPad(canvas=36).shown(jnp.ones((2, 32, 32, 3)), jax.random.key(0)).shape
    (2, 36, 36, 3)
    """

    broken = "It falls to gradients that are averaged over its draws (Athalye et al., 2018)."
    random = True

    canvas: int | None = static(default=None)
    smallest: float = 0.89
    fill: float = 0.0

    def shown(self, images: jax.Array, key: Any) -> jax.Array:
        return jax.vmap(self._placed)(images, jax.random.split(key, len(images)))

    def decide(self, model: Classifier, images: jax.Array, key: Any) -> jax.Array:
        if self.canvas is not None:
            try:
                count_classes(model, (self.canvas, self.canvas, images.shape[-1]))
            except InputError as error:
                raise InputError(
                    f"Leave out canvas, unless the model takes any size. {error}"
                ) from None
        return super().decide(model, images, key)

    def _placed(self, image: jax.Array, key: jax.Array) -> jax.Array:
        """One gather for each axis, since a random size cannot be a shape."""
        share, *places = jax.random.uniform(key, (3,))
        for axis, place in enumerate(places):
            side = self.canvas or image.shape[axis]
            least = jnp.maximum(1, jnp.round(self.smallest * side))
            size = jnp.floor(least + share * (side - least))
            within = jnp.arange(side) - jnp.floor(place * (side - size + 1))
            sources = jnp.floor((within + 0.5) * image.shape[axis] / size).astype(jnp.int32)
            inside = jnp.expand_dims((within >= 0) & (within < size), tuple(range(1, 3 - axis)))
            image = jnp.where(inside, image.take(sources, axis, mode="clip"), self.fill)
        return image

    def validate(self) -> None:
        check_real("smallest", self.smallest, positive=True, below=1)
        check_real("fill", self.fill, below=1 + 1e-9)
        if self.canvas is not None:
            check_count("canvas", self.canvas)

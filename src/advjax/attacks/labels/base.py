"""What the label-only attacks share: they start far away, on the wrong side, and walk back."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from advjax.attacks.query import QueryAttack
from advjax.core.classifier import Classifier
from advjax.core.errors import InputError, check_count
from advjax.core.frozen import static
from advjax.core.inputs import check_images, to_unit
from advjax.core.slots import NO_LIMIT
from advjax.engine import Oracle

SEEK, WALK, STOP = 0, 1, -1


class LabelAttack(QueryAttack):
    """Its state has a `move`, which is SEEK until `point` fools the model, and STOP at the end.

    Attributes:
        queries: the budget for each image.
        starts: images to try as starting points, in order, before random ones. A targeted attack
            needs one of each target class, as noise reaches only a few.
        tries: the most random starting points. An image with none that fools the model fails.
        good_enough: a success within this distance ends an image's attack.
    """

    access = "labels"

    starts: Any = None
    tries: int = static(default=1000)
    good_enough: float = 0.0

    def walk(self) -> tuple[Callable[[Any, Oracle], Any], ...]:
        """The moves after SEEK, numbered from WALK."""
        return (self.step,)

    def noise(self, oracle: Oracle) -> jax.Array:
        """Blocks of random size, contrast and brightness, which reach more classes than static."""
        image = oracle.image
        coarseness, contrast, level = jax.random.uniform(oracle.key(), (3,), image.dtype)
        block = (max(image.shape[:2]) / 2) ** coarseness
        rows, columns = ((jnp.arange(side) / block).astype(int) for side in image.shape[:2])
        values = jax.random.uniform(oracle.key(), image.shape, image.dtype)[rows[:, None], columns]
        return jnp.clip(0.5 + 20**contrast * (values - level), 0, 1)

    def moves(self) -> tuple[Callable[[Any, Oracle], Any], ...]:
        return (self._seek, *self.walk())

    def next_move(self, state: Any) -> jax.Array:
        return state.move

    def _seek(self, state: Any, oracle: Oracle) -> Any:
        candidate, given = self.noise(oracle), 0 if self.starts is None else len(self.starts)
        if given:
            chosen = to_unit(jnp.asarray(self.starts)[jnp.minimum(oracle.step, given - 1)])
            candidate = jnp.where(oracle.step < given, jnp.clip(chosen, 0, 1), candidate)
        unfound = jnp.where(oracle.step + 1 < given + self.tries, SEEK, STOP)
        move = jnp.where(oracle.fools(candidate), WALK, unfound)
        return state._replace(point=candidate, move=move)

    def finished(self, state: Any) -> jax.Array:
        return state.move == STOP

    @property
    def max_steps(self) -> int:
        return NO_LIMIT  # Each move counts its own steps.

    def check(self, model: Classifier, images: Any) -> None:
        if self.starts is not None and check_images(self.starts).shape[1:] != images.shape[1:]:
            raise InputError(
                f"starts have shape {self.starts.shape[1:]}, but the images {images.shape[1:]}."
            )

    def validate(self) -> None:
        super().validate()
        check_count("tries", self.tries, least=0)
        if self.starts is not None and not hasattr(self.starts, "shape"):
            raise InputError(f"starts is {self.starts!r}; give an array of images [N, H, W, C].")


def random_signs(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """±1, from one random bit each: as good a direction as Gaussian noise, and far cheaper."""
    size = math.prod(shape)
    words = jax.random.bits(key, (-(-size // 32), 1), jnp.uint32)
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return 2 * bits.ravel()[:size].reshape(shape).astype(jnp.float32) - 1

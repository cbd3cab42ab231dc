"""The pointwise attack."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from advjax.attacks.labels.base import SEEK, STOP, WALK, LabelAttack
from advjax.core.frozen import static
from advjax.engine import Oracle

_DENSITY_GROWTH = 1.05


class State(NamedTuple):
    point: jax.Array
    order: jax.Array  # Each value's place in a sweep.
    cursor: Any = 0
    span: Any = 0.0  # How much of the order the next query restores, beyond its first value.
    improved: Any = False
    sweeps: Any = 0
    move: Any = SEEK


class Pointwise(LabelAttack):
    """From salt-and-pepper noise that fools the model, restores every value that it can.

    It sweeps over the changed values in random order, until a sweep restores none. The result is
    locally minimal: no single value of it can be restored.

    Schott et al., "Towards the first adversarially robust neural network model on MNIST", ICLR
    2019. Here a query restores a run of values, which grows after a success and shrinks after a
    failure. On a large image that takes far fewer queries than one at a time.

    Attributes:
        steps: the most sweeps.
        restarts: the number of runs, each from its own noise. The paper makes 10.

    See `LabelAttack` for `queries`, `starts`, `tries` and `good_enough`.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> result = advjax.attacks.Pointwise()(model, images, labels, key=jax.random.key(0))
    >>> result.distance.tolist()
    [3.0, 3.0, 3.0, 3.0]
    """

    norms = ("l0",)

    norm: str = static(default="l0")
    steps: int = static(default=20)
    restarts: int = static(default=10)

    def noise(self, oracle: Oracle) -> jax.Array:
        """Ever denser; once it has covered the image, it starts again."""
        image = oracle.image
        rungs = jnp.log(image.size) / jnp.log(_DENSITY_GROWTH)
        density = _DENSITY_GROWTH ** (oracle.step % rungs) / image.size
        draws = jax.random.uniform(oracle.key(), image.shape, image.dtype)
        return jnp.where(draws < density / 2, 0, jnp.where(draws > 1 - density / 2, 1, image))

    def init(self, oracle: Oracle) -> State:
        image = oracle.image
        return State(image, jax.random.permutation(oracle.key(), image.size).reshape(image.shape))

    def step(self, state: State, oracle: Oracle) -> State:
        (point, order, cursor, span, improved, sweeps, _), image = state, oracle.image
        ahead = (point != image) & (order >= cursor)
        first = jnp.where(ahead, order, image.size).min()
        run = ahead & (order <= first + span)
        restored = jnp.where(run, image, point)
        fooled, alone = oracle.fools(restored), run.sum() <= 1

        point, improved = jnp.where(fooled, restored, point), improved | fooled
        cursor = jnp.where(alone, first + 1, first)
        span = jnp.where(fooled, jnp.minimum(2 * span + 1, image.size), span / 4)
        swept = ~((point != image) & (order >= cursor)).any()
        move = jnp.where(swept & (~improved | (sweeps + 1 >= self.steps)), STOP, WALK)
        return State(point, order, cursor * ~swept, span, improved & ~swept, sweeps + swept, move)

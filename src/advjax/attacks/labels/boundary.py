"""The boundary attack."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from advjax.attacks.labels.base import SEEK, STOP, WALK, LabelAttack, random_signs
from advjax.core.errors import check_real
from advjax.core.frozen import static
from advjax.core.norms import NORMS
from advjax.core.solvers import divide
from advjax.engine import Oracle

_BISECTIONS = 10
_SPHERE_EVERY = 10
_SPHERE_RATE, _SOURCE_RATE = 0.35, 0.2  # The shares of successes that the two sizes settle at.
_ADAPTATION = 0.3
_NOISY_SIDEWAYS = 0.1
_SMALLEST = 1e-7


class State(NamedTuple):
    point: jax.Array
    sideways: jax.Array
    inwards: jax.Array
    steps: jax.Array
    move: Any = SEEK


class Boundary(LabelAttack):
    """A random walk along the decision boundary, on its wrong side, towards the clean image.

    At distance r, it steps s · r in a random direction along the sphere, then q · r inwards, and
    stays there if the model is still fooled. Every tenth step tries the point on the sphere, to
    tune s; the others tune q.

    Brendel, Rauber and Bethge, "Decision-based adversarial attacks", ICLR 2018. Here s and q adapt
    a little at every query, towards the paper's rates of success. The paper waits for 1,000 steps.

    Attributes:
        steps: the length of the walk, at one query each: 25,000, or as `queries` allows.
        spherical_step, source_step: the first s and q.

    See `LabelAttack` for `queries`, `starts`, `tries` and `good_enough`.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> result = advjax.attacks.Boundary(queries=3000)(model, images, labels, key=jax.random.key(0))
    >>> bool(result.distance.max() < 0.35)
    True
    """

    norms = ("l2",)
    published_steps = 25_000

    norm: str = static(default="l2")
    spherical_step: float = 0.01
    source_step: float = 0.01

    def init(self, oracle: Oracle) -> State:
        sizes = jnp.float32(self.spherical_step), jnp.float32(self.source_step)
        return State(oracle.image, *sizes, jnp.int32(-_BISECTIONS))

    def step(self, state: State, oracle: Oracle) -> State:
        (point, sideways, inwards, steps, _), image, l2 = state, oracle.image, NORMS["l2"]
        # The first steps go straight in, each half as far as the last.
        bisecting, on_sphere = steps < 0, steps % _SPHERE_EVERY == 0
        along = jnp.where(bisecting, 0, sideways)
        towards = jnp.where(on_sphere, 0, inwards)
        towards = jnp.where(bisecting, 0.5 ** ((steps + _BISECTIONS) // 2 + 1.0), towards)

        delta, noise = point - image, random_signs(oracle.key(), image.shape)
        radius = l2.size(delta)
        along = jnp.maximum(
            along, self.quantize * divide(image.size**0.5 / 510, radius) * ~bisecting
        )
        noise -= delta * divide((noise * delta).sum(), radius**2)
        delta = (delta + along * radius * divide(noise, l2.size(noise))) / jnp.sqrt(1 + along**2)
        proposal = image + (1 - towards) * (jnp.clip(image + delta, 0, 1) - image)
        fooled = oracle.fools(jnp.clip(proposal, 0, 1))

        def adapted(size: jax.Array, rate: float, tested: jax.Array) -> jax.Array:
            return jnp.minimum(size * jnp.exp(_ADAPTATION * (fooled - rate) * tested), 0.5)

        sideways = adapted(sideways, _SPHERE_RATE, on_sphere & ~bisecting)
        inwards = adapted(inwards, _SOURCE_RATE, ~on_sphere & ~bisecting)
        if oracle.random:  # A success may be luck, so hold the sizes and back off after a failure.
            sideways, inwards = jnp.float32(_NOISY_SIDEWAYS), jnp.float32(self.source_step)
            point = jnp.clip(point + inwards * (point - image), 0, 1)
        move = jnp.where((steps + 1 < self.length) & (inwards > _SMALLEST), WALK, STOP)
        point = jnp.where(fooled, jnp.clip(proposal, 0, 1), point)
        return State(point, sideways, inwards, steps + 1, move)

    def validate(self) -> None:
        super().validate()
        check_real("spherical_step", self.spherical_step, positive=True)
        check_real("source_step", self.source_step, positive=True, below=1)

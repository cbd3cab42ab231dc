"""The fast adaptive boundary attack."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from advjax.attacks.gradient.rivals import Rivals
from advjax.attacks.gradient.target_runs import get_target_run
from advjax.core.errors import check_count, check_flag, check_real
from advjax.core.frozen import static
from advjax.core.norms import NORMS
from advjax.engine import Attack, Oracle

_PUBLISHED_EPS = {"linf": 0.3, "l2": 1.0, "l1": 5.0}  # The defaults of the authors' code.


class State(NamedTuple):
    point: jax.Array
    rivals: Rivals
    skipped: jax.Array


class FAB(Attack):
    """Projects onto the linearised decision boundary, with a bias towards the clean image.

    With d and d₀ the shortest moves inside [0, 1] to that plane from the current point x' and from
    x, and α = min(‖d‖ / (‖d‖ + ‖d₀‖), max_bias), it goes to (1 − α)(x' + η d) + α (x + η d₀). If
    that fools the model, it pulls back to x + β (x' − x).

    Croce and Hein, "Minimally distorted adversarial examples with a fast adaptive boundary attack",
    ICML 2020. Here η grows until the first success; with a fixed one, the bias can hold a point
    short of a curved boundary for good.

    Attributes:
        max_bias, overshoot, pull_back: the paper's α_max, η − 1 and β.
        candidates, tracked: as in `DeepFool`. The paper takes every class's gradient at every step.
        target_classes: if above 0, this is FAB-T: one run towards each of that many runner-up
            classes, at one gradient a step. Any wrong class counts as a success.
        restarts: runs after the first start at random, half as far away as the best example.
        good_enough: a success within this distance ends an image's attack.
        published: take the iterates of the authors' code. η is fixed, and without `target_classes`
            each step takes the gradient of every class, whatever `candidates` and `tracked` are.
            Restarts begin at most eps / 2 away, where eps is `good_enough` or, if that is 0,
            0.3 in Linf, 1 in L2 and 5 in L1.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.attacks.FAB(norm="l1", steps=20)(model, images, labels).success.tolist()
    [True, True, True, True]
    """

    norms = ("linf", "l2", "l1")
    can_target = False

    norm: str = static(default="linf")
    steps: int = static(default=100)
    restarts: int = static(default=1)
    max_bias: float = 0.1
    overshoot: float = 0.05
    pull_back: float = 0.9
    candidates: int = static(default=10)
    tracked: int = static(default=2)
    target_classes: int = static(default=0)
    good_enough: float = 0.0
    published: bool = static(default=False)

    def init(self, oracle: Oracle) -> State:
        point, goal = oracle.image, oracle.goal
        run = get_target_run(
            oracle, self.target_classes, self.restarts, group_by_target=self.published
        )
        candidates = len(goal.clean_logits) if self.published else self.candidates
        classes = run.target[None] if self.target_classes else goal.runners_up(candidates - 1)
        if self.restarts > 1:
            point = jnp.where((run.restart == 0) | run.skipped, point, self._draw_start(oracle))
        return self._project(State(point, Rivals.among(classes), run.skipped), len(classes), oracle)

    def _draw_start(self, oracle: Oracle) -> jax.Array:
        norm, image = NORMS[self.norm], oracle.image
        if self.published and self.norm == "linf":
            noise = jax.random.uniform(oracle.key(), image.shape, image.dtype, -1, 1)
        else:
            noise = jax.random.normal(oracle.key(), image.shape, image.dtype)
        if self.published:
            eps = jnp.where(self.good_enough > 0, self.good_enough, _PUBLISHED_EPS[self.norm])
        else:
            eps = norm.size(jnp.ones_like(image)) / 2
        radius = jnp.minimum(oracle.closest, eps) / 2
        return jnp.clip(image + radius * noise / norm.size(noise), 0, 1)

    def step(self, state: State, oracle: Oracle) -> State:
        count = len(state.rivals.classes) if self.published else self.tracked
        return self._project(state, count, oracle)

    def _project(self, state: State, count: int, oracle: Oracle) -> State:
        norm, point, image = NORMS[self.norm], state.point, oracle.image
        planes = state.rivals.measure(point, oracle, self.norm, count)
        normal, gap, _ = planes.nearest()
        origins = jnp.stack([point, image])
        gaps = jnp.stack([gap, gap + (normal * (point - image)).sum()])
        moves = jax.vmap(norm.reach, (None, 0, 0))(normal, origins, gaps)
        near, far = jnp.maximum(jax.vmap(norm.size)(moves), 1e-8)
        bias = jnp.minimum(near / (near + far), self.max_bias)
        fixed_overshoot = jnp.isfinite(oracle.closest) | self.published
        overshoot = self.overshoot * jnp.where(fixed_overshoot, 1, 1 + oracle.step)
        from_point, from_image = origins + (1 + overshoot) * moves
        moved = jnp.clip(from_point + bias * (from_image - from_point), 0, 1)
        moved = jnp.where(oracle.fools(moved), image + self.pull_back * (moved - image), moved)
        return State(moved, planes.rivals_after(moved - point), state.skipped)

    def finished(self, state: State) -> jax.Array:
        return state.skipped

    @property
    def max_steps(self) -> int:
        return self.steps - 1  # `init` takes the first.

    def runs(self, classes: int) -> int:
        return self.restarts * min(self.target_classes or 1, classes - 1)

    def validate(self) -> None:
        super().validate()
        check_real("max_bias", self.max_bias, below=1)
        check_real("overshoot", self.overshoot)
        check_real("pull_back", self.pull_back, positive=True, below=1)
        check_count("candidates", self.candidates, least=2)
        check_count("tracked", self.tracked)
        check_count("target_classes", self.target_classes, least=0)
        check_flag("published", self.published)

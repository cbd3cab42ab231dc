"""The base class of all attacks, and the pure call."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from advjax.core.batching import best_batch_size, power_of_two_below, rounding_of
from advjax.core.classifier import Classifier
from advjax.core.defense import access_to, allows, settled
from advjax.core.devices import is_alone, share_of_lane
from advjax.core.eight_bits import check_eight_bits
from advjax.core.errors import InputError, check_choice, check_count, check_flag, check_real
from advjax.core.frozen import Frozen, static
from advjax.core.gradients import check_differentiable
from advjax.core.inputs import check_images, check_key, check_labels, check_targets, is_traced
from advjax.core.model_checks import check_model, is_concrete
from advjax.core.norms import NORMS, check_radius
from advjax.engine.goal import Goal
from advjax.engine.loop import FEWEST_QUERIES, Batch, Loop
from advjax.engine.oracle import Oracle
from advjax.engine.result import Result
from advjax.engine.spans import solve_in_spans


class Point(NamedTuple):
    """The state of an attack that remembers nothing else."""

    point: jax.Array


class Attack(Frozen):
    """An attack on one image: `init`, then `step` until `finished` or `max_steps`.

    Its state is a pytree with a `point`, the image it would try next; the engine tries that one
    after the last step. The engine owns the batch, the loop, restarts and the best point so far.

    A subclass overrides the attributes below, or turns them into settings by annotating them.

    Attributes:
        quantize: show the model only 8-bit images, so that every success survives saving as PNG.
    """

    access = "gradients"  # Or "scores", or "labels".
    norms = tuple(NORMS)  # The norms that `norm` may name.
    can_target = True
    norm = "l2"
    steps = 1  # type: Any
    restarts = 1
    stop_early = False  # Whether the first success ends the search.
    confidence = 0.0
    # With a radius the best success has the highest `objective`; without, it is the closest.
    eps = None  # type: Any
    good_enough = 0.0  # A success within this distance ends the search.
    queries = None  # type: int | None  # The most forward passes for one image.
    width = 1  # The most points that one step shows the model.

    quantize: bool = static(default=False)

    def init(self, oracle: Oracle) -> Any:
        """The state at the start of each restart."""
        raise NotImplementedError

    def step(self, state: Any, oracle: Oracle) -> Any:
        """The next state."""
        raise NotImplementedError

    def moves(self) -> tuple[Callable[[Any, Oracle], Any], ...]:
        """The kinds of step. Each runs only on the images whose `next_move` is its index."""
        return (self.step,)

    def next_move(self, state: Any) -> jax.Array | int:
        return 0

    def finished(self, state: Any) -> jax.Array | bool:
        """Whether this restart has nothing left to try."""
        return False

    @property
    def length(self) -> int:
        """`steps`, with any default filled in."""
        return self.steps

    @property
    def max_steps(self) -> int:
        """The most steps, of any kind, in one restart."""
        return self.length

    def radius(self, shape: tuple[int, ...]) -> float | None:
        """How far it may move an image of this shape, if there is a limit."""
        return self.eps

    def runs(self, classes: int) -> int:
        """The most calls of `init` for one image."""
        return self.restarts

    def objective(self, logits: jax.Array, goal: Goal) -> jax.Array:
        """The loss that the attack climbs."""
        return goal.lead(logits)

    def drive(self, loop: Loop, batch: Batch, solve: Callable[[Loop, Batch], Result]) -> Result:
        """Has `solve` run the loop. A `Cascade` runs several."""
        return solve(loop, batch)

    def check(self, model: Classifier, images: Any) -> None:
        """Raises `InputError` if this attack's settings do not suit the model or the images."""

    def validate(self) -> None:
        check_choice("norm", self.norm, self.norms)
        check_count("restarts", self.restarts)
        check_flag("stop_early", self.stop_early)
        check_real("confidence", self.confidence)
        check_real("good_enough", self.good_enough)
        check_flag("quantize", self.quantize)
        if self.queries is not None:
            check_count("queries", self.queries, least=FEWEST_QUERIES)
        check_count("steps", self.length)
        if self.eps is not None:
            check_radius(self.norm, self.eps)

    def __call__(
        self,
        model: Classifier,
        images: Any,
        labels: Any,
        *,
        key: jax.Array | None = None,
        targets: Any = None,
        indices: Any = None,
    ) -> Result:
        """Attacks the images. Pure, so it works under `jit` and `vmap`.

        Args:
            key: needed if the attack or the model is random.
            targets: the class to reach for each image. Without it, any wrong class will do.
            indices: each image's position in the data, which seeds its randomness.
        """
        return warn_of_doubts(solve(*self.bind(model, images, labels, key, targets, indices)), self)

    def perturb(
        self,
        model: Classifier,
        images: Any,
        labels: Any,
        *,
        key: jax.Array | None = None,
        targets: Any = None,
        indices: Any = None,
    ) -> jax.Array:
        """Runs every step on every image, and returns the points of highest loss.

        Pure, and constant under differentiation, as adversarial training needs.
        """
        loop, batch = self.bind(model, images, labels, key, targets, indices)
        return solve(loop.replace(hardest=True), batch).images

    def bind(
        self, model: Classifier, images: Any, labels: Any, key: Any, targets: Any, indices: Any
    ) -> tuple[Loop, Batch]:
        """Checks the inputs of a call, and prepares them for the engine."""
        name = type(self).__name__
        images = check_images(images)
        count, classes = len(images), check_model(model, images)
        labels = check_labels(labels, count, classes)
        self.check(model, images)
        if self.quantize:
            check_eight_bits(images)
        if not allows(model, self.access):
            given = access_to(model)
            raise InputError(
                f"{name} needs the model's {self.access}, but it shows only its {given}. Use "
                f"{'Square' if given == 'scores' else 'HopSkipJump'}, Substitute or Transfer."
            )
        if self.access == "gradients":
            check_differentiable(model, images.shape[1:], name)
        if targets is not None:
            if not self.can_target:
                raise InputError(f"{name} has no targeted form; leave out targets=, or use PGD.")
            targets = check_targets(targets, labels, classes)
        indices = check_labels(
            np.arange(count) if indices is None else indices, count, name="indices"
        )
        batch_size = best_batch_size(model, images.shape)
        loop = Loop(
            attack=self,
            model=settled(model, images.shape[1:]),
            key=check_key(key),
            classes=classes,
            slots=min(power_of_two_below(batch_size / self.width), share_of_lane(count)),
            widest=2 * batch_size,
            rounding=rounding_of(model, images.shape),
        )
        if loop.queries is not None and loop.queries < FEWEST_QUERIES * model.votes:
            raise InputError(f"A look at this model takes {model.draws} queries; raise queries.")
        return loop, Batch(images, labels, targets, indices)


def warn_of_doubts(result: Result, attack: Attack) -> Result:
    if is_traced(result):
        return result
    counts = jax.device_get(result._replace(images=None))
    # A success within a radius stands, however it was found; a minimum distance does not.
    is_in_doubt = ~counts.success | (attack.eps is None)
    if image_count := np.sum(is_in_doubt & (2 * counts.nan_gradients > counts.backward_passes)):
        raise InputError(
            f"On {image_count} images most of the model's gradients have NaN entries, so the "
            "attack would overstate its robustness. Look for a jax.custom_vjp or custom_jvp rule "
            "or a layer that returns NaN, or use advjax.evaluate, which can do without gradients."
        )
    for message in counts.warnings():
        warnings.warn(message, stacklevel=3)
    return result


def solve(loop: Loop, batch: Batch) -> Result:
    """One program can keep only one lane busy, so outside a trace the host drives several."""
    if is_alone() or is_traced((loop, batch)) or not is_concrete(loop.model, batch.images):
        return loop.attack.drive(loop, batch, Loop.solve)
    return jax.device_put(loop.attack.drive(loop, batch, solve_in_spans))

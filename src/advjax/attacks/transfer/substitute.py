"""Transfer from a substitute model, trained on the victim's labels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from advjax import training
from advjax.attacks.gradient.mifgsm import MIFGSM
from advjax.attacks.learner import Learner
from advjax.attacks.transfer.transfer import Transfer
from advjax.core.batching import predict
from advjax.core.classifier import Classifier
from advjax.core.errors import InputError, check_count, check_real
from advjax.core.frozen import static
from advjax.core.inputs import check_images, check_key, to_unit
from advjax.core.losses import cross_entropy
from advjax.core.model_checks import check_model
from advjax.core.transforms import Viewpoint
from advjax.core.wrappers import eot
from advjax.models import LeNet
from advjax.training.loop import adam

_BATCH = 32
_LARGEST_SIDE = 32  # Of the default network's input.


class FittedSubstitute(Transfer):
    """`source` is the substitute, and `queries_used` what training it cost."""

    queries_used: int = static()

    def agreement(self, model: Classifier, images: Any, key: jax.Array | None = None) -> float:
        """The share of these images on which the substitute gives the victim's label."""
        return float(np.mean(predict(self.source, images) == predict(model, images, key=key)))


class Substitute(Learner):
    """Trains a copy F of the victim from its labels alone, then attacks F with `MIFGSM`.

    Each round has the victim label the new points, trains F, and adds x + λ · sign ∇F_ŷ(x) for each
    x, where ŷ is the victim's label. Points are 8-bit images, and none is paid for twice.
    A point that a guard rejects costs its query, but has no label to train on.

    Papernot et al., "Practical black-box attacks against machine learning", AsiaCCS 2017. Reservoir
    sampling and the alternating λ are from Papernot, McDaniel and Goodfellow, "Transferability in
    machine learning", 2016. The papers attack F with FGSM, which is `steps=1`. Here F is also
    trained on slightly moved views, which cost no queries. Both changes transfer better.

    Attributes:
        norm, eps, steps: those of the attack on F.
        queries: the budget for all of `fit`.
        seeds: how many of the given images it starts from, at random.
        rounds, epochs, learning_rate: of training.
        augment_size, flip_every: λ, and the rounds after which its sign changes.
        doublings, reservoir: after that many rounds, only `reservoir` random points are extended.
        network: `network(image_shape, classes, rngs=)` builds F, as an NNX module. By default it is
            a small CNN that first shrinks a large image.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> substitute = advjax.attacks.Substitute(eps=0.3, queries=12, rounds=3)
    >>> substitute.fit(model, images, key=jax.random.key(0)).queries_used
    12
    """

    norm: str = static(default="linf")
    eps: float = dataclasses.field()
    steps: int = static(default=10)
    queries: int | None = static(default=None)
    seeds: int = static(default=150)
    rounds: int = static(default=6)
    epochs: int = static(default=10)
    learning_rate: float = 1e-3
    augment_size: float = 0.1
    flip_every: int = static(default=3)
    doublings: int = static(default=3)
    reservoir: int = static(default=400)
    network: Callable[..., nnx.Module] | None = static(default=None)

    def fit(
        self,
        model: Classifier,
        images: Any,
        labels: Any = None,
        *,
        key: jax.Array,
        progress: bool = True,
    ) -> FittedSubstitute:
        """`labels` are not used: the victim gives them."""
        images, budget = check_images(images), self.queries or np.inf
        classes = check_model(model, images)
        seed_key, build_key, *keys = jax.random.split(check_key(key, needed=True), self.rounds + 2)
        rows = np.asarray(jax.random.permutation(seed_key, len(images)))[: self.seeds]
        new = np.asarray(_in_bytes(to_unit(images[rows])))
        module = _built(self.network or _SmallCNN, new.shape[1:], classes, build_key)
        train = functools.partial(
            training.fit,
            loss=_loss_on_moved_views,
            optimizer=adam(self.learning_rate),
            epochs=self.epochs,
            batch_size=_BATCH,
            progress=progress,
        )

        points, answers = new[:0], np.zeros(0, np.int32)
        for number, round_key in enumerate(keys):
            ask_key, fit_key, sample_key = jax.random.split(round_key, 3)
            new = _unseen(new, points)[: int(min(budget - len(points), len(new)))]
            if len(new):
                points = np.concatenate([points, new])
                answers = np.concatenate([answers, predict(model, new, key=ask_key)])
            if not len(accepted := np.flatnonzero(answers < classes)):
                raise InputError(
                    f"The victim's guard rejects all {len(points)} seed images, so Substitute has "
                    "no label to train on; give other images, or raise seeds and queries."
                )
            source = train(module, points[accepted], answers[accepted], key=fit_key)
            module = source.network.module(source.params)  # type: ignore[attr-defined]
            new = new[:0]
            if number + 1 < self.rounds and len(points) < budget:
                rows = accepted[np.asarray(jax.random.permutation(sample_key, len(accepted)))]
                rows = rows if number < self.doublings else rows[: self.reservoir]
                stride = self.augment_size * (-1) ** (number // self.flip_every)
                new = _augmented(source, points[rows], answers[rows], stride)
        return FittedSubstitute(source=source, attack=self._attack(), queries_used=len(points))

    def _attack(self) -> MIFGSM:
        return MIFGSM(norm=self.norm, eps=self.eps, steps=self.steps, quantize=self.quantize)

    def validate(self) -> None:
        self._attack()
        for name in ("seeds", "rounds", "epochs", "flip_every", "reservoir"):
            check_count(name, getattr(self, name))
        check_count("doublings", self.doublings, least=0)
        check_real("learning_rate", self.learning_rate, positive=True)
        check_real("augment_size", self.augment_size, positive=True)
        if self.queries is not None:
            check_count("queries", self.queries)


class _SmallCNN(nnx.Module):
    def __init__(self, image_shape: tuple[int, ...], classes: int, *, rngs: nnx.Rngs) -> None:
        *sides, channels = image_shape
        self.shape = (*(min(max(side, 4), _LARGEST_SIDE) for side in sides), channels)
        self.network = LeNet(self.shape, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.network(jax.image.resize(x, (len(x), *self.shape), "linear"))


@nnx.jit(static_argnums=(0, 1, 2))
def _built(network: Any, shape: tuple[int, ...], classes: int, key: jax.Array) -> nnx.Module:
    return network(shape, classes, rngs=nnx.Rngs(key))


def _loss_on_moved_views(
    model: Classifier, _: Any, images: Any, labels: Any, key: Any
) -> jax.Array:
    return cross_entropy(eot(model, Viewpoint())(images, key=key), labels).mean()


def _unseen(new: np.ndarray, known: np.ndarray) -> np.ndarray:
    seen = {hash(point.tobytes()) for point in known}
    rows = {hash(point.tobytes()): row for row, point in enumerate(new)}
    return new[[row for digest, row in rows.items() if digest not in seen]]


def _augmented(source: Classifier, points: Any, labels: Any, stride: float) -> np.ndarray:
    batches = -(-len(points) // _BATCH)
    rows = (np.arange(batches * _BATCH) % len(points)).reshape(batches, _BATCH)
    moved = [_jacobian_step(source, points[batch], labels[batch], stride) for batch in rows]
    return np.concatenate(moved)[: len(points)]


@jax.jit
def _jacobian_step(source: Classifier, points: Any, labels: Any, stride: Any) -> jax.Array:
    points = to_unit(points)
    gradients = jax.grad(lambda x: jnp.take_along_axis(source(x), labels[:, None], 1).sum())(points)
    return _in_bytes(points + stride * jnp.sign(gradients))


def _in_bytes(points: Any) -> Any:
    return (255 * points.clip(0, 1)).round().astype(np.uint8)

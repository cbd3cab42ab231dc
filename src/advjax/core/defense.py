"""The base of all defences. A defended model is a classifier that holds its defences."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from advjax.core.classifier import Classifier, check_classifier
from advjax.core.frozen import Frozen
from advjax.core.networks import Activations, fold
from advjax.core.revisions import RevisedNetwork, revise

ACCESS_LEVELS = ("labels", "scores", "gradients")


class Defense(Frozen):
    """`defense(model)` is the defended classifier. A subclass overrides `shown` or `reveal`.

    Attributes:
        broken: how it is known to fail, if it is. Reports repeat this.
        random: whether it uses its key.
        rejects: whether it adds a last class, which means "rejected".
        access, queries: the most that an attack may see, and its forward passes for each image.

    >>> import advjax
    >>> class Dimmed(Defense):
    ...     def shown(self, images, key):
    ...         return images / 2
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.predict(Dimmed()(model), images).tolist()
    [0, 1, 2, 0]
    """

    broken = ""
    random = False
    rejects = False
    access = "gradients"
    queries = None  # type: int | None

    @property
    def changes_images(self) -> bool:
        return (type(self).shown, type(self).apply) != (Defense.shown, Defense.apply)

    @property
    def warning(self) -> str:
        return self.broken and f"{type(self).__name__} is known to be broken. {self.broken}"

    def shown(self, images: jax.Array, key: Any) -> jax.Array:
        """A batch in [0, 1] as the model sees it."""
        return images

    def apply(self, network: Callable[[jax.Array], Any], images: jax.Array, key: Any) -> Any:
        """What `network` returns for a batch. Only a defence that acts inside it overrides this."""
        return network(self.shown(images, key))

    def reveal(self, logits: jax.Array) -> jax.Array:
        """The logits as an outsider sees them."""
        return logits

    def decide(self, model: Classifier, images: jax.Array, key: Any) -> jax.Array:
        """The defended logits."""
        return self.reveal(self.apply(lambda x: model(x, key=fold(key, 0)), images, fold(key, 1)))

    def settled(self, model: Classifier, shape: tuple[int, ...]) -> Self:
        """A copy that holds what it would otherwise work out from `model` in every pass."""
        return self

    def __call__(self, model: Classifier) -> Classifier:
        return self.around(model)

    def around(self, model: Classifier) -> Classifier:
        check_classifier(model)
        random = model.random or self.random
        network, params = _Defended(), (model, self)
        return revise(Classifier(network=network, params=params, random=random, draws=model.draws))


def peeled(model: Classifier) -> tuple[Classifier, list[Defense]]:
    """The model inside, and the defences around it, innermost first."""
    if not isinstance(model.network, _Defended):
        return model, []
    inner, defenses = peeled(model.params[0])
    return inner, [*defenses, model.params[1]]


def settled(model: Classifier, shape: tuple[int, ...]) -> Classifier:
    """The same function of images [H, W, C], cheaper to call often. Its weights must not change."""
    if not isinstance(model.network, _Defended):
        return model
    inner, defense = model.params
    inner = inner if defense.changes_images else settled(inner, shape)
    return model.replace(params=(inner, defense.settled(inner, shape)))


def defenses_in(model: Classifier) -> list[Defense]:
    """Every defence at any depth, such as those of an ensemble's members."""
    return [node for node in jax.tree.leaves(model, _is_defense) if _is_defense(node)]


def access_to(model: Classifier) -> str:
    levels = [defense.access for defense in defenses_in(model)]
    return min(levels, key=ACCESS_LEVELS.index, default="gradients")


def allows(model: Classifier, access: str) -> bool:
    return ACCESS_LEVELS.index(access) <= ACCESS_LEVELS.index(access_to(model))


def unrestricted(model: Classifier) -> Classifier:
    """The same decisions, with nothing withheld."""
    return without(model, lambda defense: defense.access != "gradients")


def rejects(model: Classifier) -> bool:
    return any(defense.rejects for defense in defenses_in(model))


def without(model: Classifier, unwanted: Callable[[Defense], bool]) -> Classifier:
    if not any(map(unwanted, defenses_in(model))):
        return model

    def emptied(node: Any) -> Any:
        return Defense() if _is_defense(node) and unwanted(node) else node

    return jax.tree.map(emptied, model, is_leaf=_is_defense)


def folded(logits: Any, labels: Any) -> jax.Array:
    """A guard's logits as an attacker must read them: a rejection is as bad as the true label."""
    classes, rejection = logits[..., :-1], logits[..., -1:]
    own = jnp.arange(classes.shape[-1]) == jnp.expand_dims(labels, -1)
    return jnp.where(own, jnp.maximum(classes, rejection), classes)


def _is_defense(node: Any) -> bool:
    return isinstance(node, Defense)


@dataclasses.dataclass(frozen=True)
class _Defended(RevisedNetwork):
    def __call__(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> jax.Array:
        return params[1].decide(params[0], inputs, key)

    def activations(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> Activations:
        model, defense = params
        return defense.apply(lambda x: model.layers(x, key=fold(key, 0)), inputs, fold(key, 1))

"""Classifiers made from classifiers. Every attack works on them unchanged."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from advjax.core.classifier import Classifier, check_classifier
from advjax.core.defense import peeled
from advjax.core.errors import InputError, check_choice, check_real
from advjax.core.frozen import Frozen
from advjax.core.networks import Activations, fold
from advjax.core.revisions import RevisedNetwork, revise


def ensemble(
    models: Sequence[Classifier], weights: Any = None, average: str = "logits"
) -> Classifier:
    """One classifier from several, each with its own preprocessing and the same classes.

    `average` is "logits" (Dong et al., CVPR 2018), or "probabilities" (Liu et al., "Delving into
    transferable adversarial examples and black-box attacks", ICLR 2017), for which the new logits
    are log Σ_j α_j p_j. `weights` are scaled to sum to 1.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.predict(advjax.ensemble([model, model]), images).tolist()
    [0, 1, 2, 0]
    """
    check_choice("average", average, ("logits", "probabilities"))
    if not isinstance(models, Sequence) or not models:
        raise InputError("ensemble takes a list of one or more classifiers.")
    for model in models:
        check_classifier(model)
    weights = [1] * len(models) if weights is None else weights
    check_real("weights", weights, positive=True, several=True)
    weights = jnp.asarray(weights, jnp.float32)
    if weights.shape != (len(models),):
        raise InputError(f"{len(models)} models need as many weights, not shape {weights.shape}.")
    joined = Classifier(
        network=_EnsembleNetwork(average),
        params=(tuple(models), weights / weights.sum()),
        random=any(model.random for model in models),
        draws=max(model.draws for model in models),
    )
    return revise(joined)


def preprocessed(model: Classifier, stage: Callable[[jax.Array], jax.Array]) -> Classifier:
    """`model`, behind a function of a batch of images in [0, 1]."""
    check_classifier(model)
    network = _StagedNetwork(random=False)
    params = model, (as_pytree(stage, "images"),)
    return revise(
        Classifier(network=network, params=params, random=model.random, draws=model.draws)
    )


def eot(
    model: Classifier,
    *transforms: Callable[[jax.Array, jax.Array], jax.Array],
    draws: int | None = None,
) -> Classifier:
    """`model`, behind random transformations: expectation over transformation.

    Each is a differentiable `transform(image, key)` of one image; `advjax.transforms` has some. A
    gradient attack on the result climbs the mean gradient of `draws` fresh views (by default
    the model's own 20), and succeeds if at least half of as many further views are fooled.

    Athalye et al., "Synthesizing robust adversarial examples", ICML 2018. The distance is measured
    on the image itself, not on its views in LAB space.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> viewed = advjax.eot(model, advjax.transforms.Viewpoint(), advjax.transforms.Lighting())
    >>> advjax.attacks.BIM(eps=0.2)(viewed, images, labels, key=jax.random.key(0)).broken.tolist()
    [True, True, True, True]
    """
    check_classifier(model)
    params = model, tuple(as_pytree(transform, "image", "key") for transform in transforms)
    draws = model.draws if draws is None else draws
    network = _StagedNetwork(random=True)
    return revise(Classifier(network=network, params=params, random=True, draws=draws))


def bpda(
    stage: Callable[[jax.Array], jax.Array],
    stand_in: Callable[[jax.Array], jax.Array] | None = None,
) -> Callable[[jax.Array], jax.Array]:
    """`stage`, with exactly its values but the derivative of `stand_in`, by default the identity.

    Athalye, Carlini and Wagner, "Obfuscated gradients give a false sense of security", ICML 2018.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> rounded = advjax.preprocessed(model, advjax.bpda(lambda x: jnp.round(10 * x) / 10))
    >>> advjax.attacks.BIM(eps=0.2)(rounded, images, labels).broken.tolist()
    [True, True, True, True]
    """

    def staged(inputs: jax.Array) -> jax.Array:
        exact = jax.lax.stop_gradient(stage(jax.lax.stop_gradient(inputs)))
        smooth = inputs if stand_in is None else stand_in(inputs)
        if smooth.shape != exact.shape:
            raise InputError(
                f"The stage gives shape {exact.shape}, but its stand-in {smooth.shape}; "
                "give bpda a differentiable stand_in of the same shape."
            )
        return with_derivative_of(exact.astype(smooth.dtype), smooth)

    return staged


def parts(model: Classifier, images: Any) -> list[tuple[Classifier, Any]]:
    """The classifiers directly inside this one, each with what it is shown of the images."""
    inner, defenses = peeled(model)
    if defenses:
        for defense in reversed(defenses):
            images = defense.shown(jnp.asarray(images), jax.random.key(0))
        return [(inner, images)]
    if isinstance(model.network, _EnsembleNetwork):
        return [(member, images) for member in model.params[0]]
    if isinstance(model.network, _StagedNetwork):
        inner, stages = model.params
        if isinstance(inner.network, _EnsembleNetwork | _StagedNetwork):  # Others show through.
            return [(inner, model.network.staged(stages, jnp.asarray(images), jax.random.key(0)))]
    return []


@jax.custom_jvp
def with_derivative_of(exact: jax.Array, smooth: jax.Array) -> jax.Array:
    return exact


with_derivative_of.defjvp(lambda values, tangents: (values[0], tangents[1]))


@dataclasses.dataclass(frozen=True)
class _EnsembleNetwork(RevisedNetwork):
    average: str

    def __call__(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> jax.Array:
        models, weights = params
        outputs = [model(inputs, key=fold(key, i)) for i, model in enumerate(models)]
        if len(classes := {logits.shape[1] for logits in outputs}) > 1:
            raise InputError(f"The ensemble's models differ in their class counts: {classes}.")
        logits, weights = jnp.stack(outputs), weights[:, None, None]
        if self.average == "logits":
            return (weights * logits).sum(axis=0)
        return jax.nn.logsumexp(jax.nn.log_softmax(logits) + jnp.log(weights), axis=0)

    def activations(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> Activations:
        return {
            f"{i}.{name}": value
            for i, model in enumerate(params[0])
            for name, value in model.activations(inputs, key=fold(key, i)).items()
        }


@dataclasses.dataclass(frozen=True)
class _StagedNetwork(RevisedNetwork):
    random: bool  # Whether the stages take one image and a key, not a batch.

    def __call__(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> jax.Array:
        return params[0](self.staged(params[1], inputs, key), key=fold(key, 0))

    def activations(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> Activations:
        return params[0].activations(self.staged(params[1], inputs, key), key=fold(key, 0))

    def staged(self, stages: Any, images: jax.Array, key: Any) -> jax.Array:
        for i, stage in enumerate(stages, 1):
            if self.random:
                images = jax.vmap(stage)(images, jax.random.split(fold(key, i), len(images)))
            else:
                images = stage(images)
        return images


def as_pytree(function: Any, *arguments: str) -> Any:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise InputError(f"Expected a function of {arguments}, not {function!r}.") from None
    return function if isinstance(function, Frozen) else jax.tree_util.Partial(function)

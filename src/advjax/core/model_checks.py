"""Finds, before any attack runs, the faults in a model that would make it look robust."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.classifier import Classifier, check_classifier
from advjax.core.defense import rejects
from advjax.core.errors import InputError
from advjax.core.files import fingerprint, fingerprint_call
from advjax.core.inputs import check_images, check_labels, is_traced, to_unit
from advjax.core.losses import is_masked
from advjax.core.wrappers import parts

_REMEMBERED = 32
_CHECKED: weakref.WeakValueDictionary[Any, Classifier] = weakref.WeakValueDictionary()
_PROBES = 4
_TOLERANCE = 1e-2  # Wide enough for a softmax in bfloat16.


class ProbabilitiesError(InputError):
    """The model returns probabilities, but is declared to return logits."""


def once_per_structure[Fact](function: Callable[..., Fact]) -> Callable[..., Fact]:
    """Remembers `function(model, image_shape)`, which must not read the values of the weights."""

    @functools.lru_cache(_REMEMBERED)
    def known(*key: Any) -> list[Fact]:
        return []

    @functools.wraps(function)
    def remembered(model: Classifier, image_shape: Sequence[int]) -> Fact:
        check_classifier(model)
        leaves, structure = jax.tree.flatten(model)
        kinds: Any = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
        if not (slot := known(structure, kinds, tuple(image_shape))):
            slot.append(function(model, tuple(image_shape)))
        return slot[0]

    return remembered


def check_problem(model: Classifier, images: Any, labels: Any) -> tuple[Any, Any]:
    """Checks a model, images and labels against each other, and returns the last two as arrays."""
    images = check_images(images)
    return images, check_labels(labels, len(images), check_model(model, images))


@once_per_structure
def count_classes(model: Classifier, image_shape: tuple[int, ...]) -> int:
    """Traces the model, and so reports one that cannot take images of this shape."""
    try:
        probes = jax.ShapeDtypeStruct((_PROBES, *image_shape), jnp.float32)
        return _probe.eval_shape(model, probes)[0].shape[1] - rejects(model)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The model fails on images of shape {image_shape} (H, W, C); check that it was built "
            f"for this data. It said: {str(error).splitlines()[0]}"
        ) from error


def is_concrete(model: Classifier, images: Any) -> bool:
    """Whether the model's weights are known now, counting those that its function closes over."""
    probes = jax.ShapeDtypeStruct((_PROBES, *images.shape[1:]), jnp.float32)
    return not is_traced((model, jax.make_jaxpr(_probe)(model, probes).consts))


def check_model(model: Classifier, images: Any) -> int:
    """Returns the number of classes. Outputs are checked unless the weights are traced."""
    classes = count_classes(model, images.shape[1:])
    if not is_concrete(model, images):
        return classes
    shape = (_PROBES, *images.shape[1:])
    if is_traced(images):
        probes = np.random.default_rng(0).random(shape, np.float32)
    else:
        probes = np.resize(to_unit(np.asarray(images)[:_PROBES]), shape)
    # The probe costs several passes, which would be most of a call on one large image.
    if _CHECKED.get(seen := (id(model), fingerprint(probes))) is model:
        return classes
    with jax.core.eval_context():
        outputs, among_others = jax.device_get(_probe(model, probes))
        for part in parts(model, probes):  # Averaging would hide a member's faults.
            check_model(*part)

    if not np.isfinite(outputs).all():
        raise InputError("The model returns NaN or +infinity; check its weights and its std.")
    if np.abs(outputs[0] - among_others[0]).max() > 1e-4 * np.abs(outputs).max():
        raise InputError(
            "The model's output for an image changes with the rest of the batch or between calls. "
            "Put batch norm and dropout in inference mode, or declare random=True."
        )
    if are_probabilities(outputs) and model.outputs == "logits":
        raise ProbabilitiesError(
            "The model's outputs look like probabilities, but attacks need logits. Remove its "
            'final softmax, or give the Classifier outputs="probabilities" if it never saturates.'
        )
    if not are_probabilities(outputs) and model.outputs == "probabilities":
        raise InputError(
            "The model is declared to return probabilities, but its outputs are negative or do "
            'not sum to 1. Use outputs="logits".'
        )
    _CHECKED[seen] = model
    return classes


def fingerprint_model(model: Classifier, image_shape: tuple[int, ...]) -> str:
    """A digest of its weights and of what it does with them."""
    images = np.zeros((_PROBES, *image_shape), np.float32)
    return fingerprint((fingerprint_call(_probe, model, images), model.outputs, model.votes))


def are_probabilities(outputs: np.ndarray) -> bool:
    return outputs.min() >= 0 and np.abs(outputs.sum(1) - 1).max() < _TOLERANCE


@jax.jit
def _probe(model: Classifier, images: jax.Array) -> tuple[jax.Array, ...]:
    """Outputs for the images, and again with all but the first replaced."""
    others = images.at[1:].set(1 - images[1:] / 2)
    key = jax.random.key(0)
    outputs, among_others = (model.raw_outputs(batch, key=key) for batch in (images, others))
    # A masked logit would set the scale of every tolerance.
    return tuple(jnp.where(is_masked(z), -1, z) for z in (outputs, among_others))

"""Losses on logits [..., classes], with one value per image."""

import warnings

import jax
import jax.numpy as jnp

_MASK_RATIO, _LEAST_SCALE = 100, 10


def is_masked(logits: jax.Array) -> jax.Array:
    """Marks the classes that the model disables with a value such as −1e4, −1e9 or −∞.

    Such a logit is negative, with over 100 times the magnitude of 10 and of the two largest logits.

    >>> print(is_masked(jnp.array([2.0, -300.0, -1e9, 1.0, -jnp.inf])))
    [False False  True False  True]
    """
    first = logits.max(axis=-1, keepdims=True)
    is_first = logits == first
    second = jnp.where(is_first, -jnp.inf, logits).max(axis=-1, keepdims=True)
    second = jnp.where(is_first.sum(axis=-1, keepdims=True) > 1, first, second)
    scale = jnp.maximum(jnp.maximum(jnp.abs(first), jnp.abs(second)), _LEAST_SCALE)
    return logits <= -_MASK_RATIO * scale


def compute_scale(logits: jax.Array) -> jax.Array:
    """The largest magnitude of a logit that is not masked, which rounding errors grow with."""
    return jnp.where(is_masked(logits), 0, jnp.abs(logits)).max(axis=-1)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """−log softmax(z)_y.

    >>> print(cross_entropy(jnp.zeros(2), jnp.array(0)))
    0.6931472
    """
    return jax.nn.softplus(log_odds(logits, labels))


def log_odds(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """log((1 − p_y) / p_y) = logsumexp_{i≠y} z_i − z_y.

    It rises with cross-entropy, so their gradients point the same way. Unlike that of
    cross-entropy, its gradient does not vanish on a confident model.
    """
    return jax.nn.logsumexp(_others(logits, labels), axis=-1) - _pick(logits, labels)


def margin(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """z_y − max_{i≠y} z_i, which is negative when the image is misclassified.

    >>> print(margin(jnp.array([-1.0, -4.0, -3.0]), jnp.array(0)))
    2.0
    """
    return _pick(logits, labels) - _others(logits, labels).max(axis=-1)


def dlr(logits: jax.Array, labels: jax.Array, targets: jax.Array | None = None) -> jax.Array:
    """The difference of logits ratio, which ignores the logits' shift and scale.

    −margin / (z₁ − z₃), or with targets (z_t − z_y) / (z₁ − (z₃ + z₄) / 2), where z₁ ≥ z₂ ≥ …
    With too few classes it warns and returns the numerator. Masked classes do not count.

    Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse
    parameter-free attacks", ICML 2020.

    >>> print(dlr(jnp.array([4.0, 3.0, 0.0]), jnp.array(0)))
    -0.25
    """
    if targets is None:
        lead, needed = -margin(logits, labels), 3
    else:
        lead, needed = _pick(logits, targets) - _pick(logits, labels), 4
    if logits.shape[-1] < needed:
        warnings.warn(f"DLR needs {needed} classes; using the margin instead.", stacklevel=2)
        return lead
    top = jax.lax.top_k(logits, needed)[0]
    spread = top[..., 0] - top[..., 2:].mean(axis=-1) + 1e-12
    return lead / jnp.where(is_masked(top)[..., -1], 1, spread)


def kl(logits: jax.Array, reference_logits: jax.Array) -> jax.Array:
    """KL(softmax(reference_logits) ‖ softmax(logits)).

    >>> print(kl(jnp.array([1.0, 1.0]), jnp.array([5.0, 5.0])))
    0.0
    """
    reference = jax.nn.log_softmax(reference_logits)
    # A class that the reference masks adds 0, not 0 · ∞.
    log_ratios = jnp.where(jnp.isneginf(reference), 0, reference - jax.nn.log_softmax(logits))
    return (jnp.exp(reference) * log_ratios).sum(axis=-1)


def _is_class(logits: jax.Array, classes: jax.Array) -> jax.Array:
    return jnp.arange(logits.shape[-1]) == jnp.expand_dims(classes, -1)


def _pick(logits: jax.Array, classes: jax.Array) -> jax.Array:
    return jnp.where(_is_class(logits, classes), logits, 0).sum(axis=-1)


def _others(logits: jax.Array, classes: jax.Array) -> jax.Array:
    return jnp.where(_is_class(logits, classes), -jnp.inf, logits)

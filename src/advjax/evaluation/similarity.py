"""How alike two images look."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from advjax.core.devices import map_images
from advjax.core.errors import InputError
from advjax.core.imaging import blur, smooth, warp
from advjax.core.inputs import check_images, to_unit
from advjax.core.solvers import divide

_RADIUS, _SIGMA = 5, 1.5
_STABILISERS = (0.01**2, 0.03**2)
_LUMA = (0.299, 0.587, 0.114)
_MOST_STEPS, _TOLERANCE = 100, 1e-4
_LEAST_OVERLAP = 0.5
_BATCH = 4


def ssim(images: Any, references: Any) -> Any:
    """The structural similarity of each pair: 1 for equal images, and less for others.

    It is the mean, over channels and 11×11 Gaussian windows of deviation 1.5, of
    (2 μ_a μ_b + C₁)(2 σ_ab + C₂) / ((μ_a² + μ_b² + C₁)(σ_a² + σ_b² + C₂)). On a smaller image the
    window is cut to fit.

    Wang et al., "Image quality assessment: from error visibility to structural similarity", 2004.

    >>> images = jnp.linspace(0, 1, 144).reshape(1, 12, 12, 1)
    >>> ssim(images, images).tolist()
    [1.0]
    """
    return _for_pairs(_ssim, images, references)


def pass_score(images: Any, references: Any) -> Any:
    """PASS: the SSIM in grey of each image with its reference, once a homography has aligned them.

    The homography maximises their correlation, by at most 100 Gauss–Newton steps from the identity.
    Pixels from outside the image are left out. Where the alignment does not raise the score, as on
    flat or tiny images, the identity stands.

    Rozsa, Rudd and Boult, "Adversarial diversity and hard positive generation", 2016.

    >>> images = jnp.linspace(0, 1, 144).reshape(1, 12, 12, 1)
    >>> pass_score(images, images).round(4).tolist()
    [1.0]
    """
    return _for_pairs(_pass_score, images, references)


def _for_pairs(measure: Callable[..., jax.Array], images: Any, references: Any) -> Any:
    images, references = check_images(images), check_images(references)
    if images.shape != references.shape:
        raise InputError(f"The images have shape {images.shape}, the others {references.shape}.")
    return map_images(_measure, jax.tree_util.Partial(measure), (images, references), _BATCH)


@jax.jit
def _measure(measure: Callable[..., jax.Array], pairs: Any, _: jax.Array) -> jax.Array:
    return jax.lax.map(lambda pair: measure(*map(to_unit, pair)), pairs)


def _ssim(a: jax.Array, b: jax.Array, valid: jax.Array | None = None) -> jax.Array:
    radius, (c1, c2) = min(_RADIUS, (min(a.shape[:2]) - 1) // 2), _STABILISERS
    outside = jnp.zeros_like(a) if valid is None else 1.0 - valid[..., None]
    moments = blur(jnp.stack([a, b, a * a + b * b, a * b, outside], axis=-1), _SIGMA, radius)
    mean_a, mean_b, squares, product, outside = jnp.moveaxis(moments, -1, 0)
    light = (2 * mean_a * mean_b + c1) / (mean_a**2 + mean_b**2 + c1)
    structure = (2 * (product - mean_a * mean_b) + c2) / (squares - (mean_a**2 + mean_b**2) + c2)
    return jnp.minimum((light * structure).mean(where=outside == 0), 1)


def _pass_score(image: jax.Array, reference: jax.Array) -> jax.Array:
    image, reference = _grey(image), _grey(reference)
    aligned, inside = warp(image, _homography(_align(image, reference)))
    score = jnp.where(inside.mean() >= _LEAST_OVERLAP, _ssim(aligned, reference, inside), -1)
    return jnp.fmax(score, _ssim(image, reference))


def _align(image: jax.Array, reference: jax.Array) -> jax.Array:
    """The eight parameters that bring the centred, unit-norm images closest."""
    # Unsmoothed, noise would draw the fit half a pixel off, where interpolation hides it.
    image, reference = smooth(image, _SIGMA, 3), smooth(reference, _SIGMA, 3)

    def standard(values: jax.Array, inside: jax.Array) -> jax.Array:
        centred = jnp.where(inside, values - values.mean(where=inside), 0).ravel()
        return divide(centred, jnp.sqrt(jnp.square(centred).sum() + 1e-12))

    def misfit(parameters: jax.Array) -> tuple[jax.Array, jax.Array]:
        warped, inside = warp(image, _homography(parameters))
        error = standard(warped[..., 0], inside) - standard(reference[..., 0], inside)
        return error, error

    def improve(carry: Any) -> Any:
        parameters, _, steps = carry
        jacobian, error = jax.jacfwd(misfit, has_aux=True)(parameters)
        with jax.default_matmul_precision("highest"):
            change = jnp.linalg.solve(jacobian.T @ jacobian + 1e-6 * jnp.eye(8), jacobian.T @ error)
        return parameters - change, jnp.abs(change).max(), steps + 1

    start = jnp.zeros(8, jnp.float32), jnp.float32(1), 0
    return jax.lax.while_loop(lambda c: (c[1] > _TOLERANCE) & (c[2] < _MOST_STEPS), improve, start)[
        0
    ]


def _homography(parameters: jax.Array) -> jax.Array:
    return jnp.eye(3, dtype=parameters.dtype) + jnp.append(parameters, 0).reshape(3, 3)


def _grey(image: jax.Array) -> jax.Array:
    weights = _LUMA if image.shape[-1] == 3 else (1 / image.shape[-1],) * image.shape[-1]
    return (image * jnp.array(weights, image.dtype)).sum(axis=-1, keepdims=True)

"""A network's first dense layer or convolution, found in its traced program."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from advjax.certify.base import UnsupportedModelError
from advjax.core.rewriting import LAYERS, flat_trace, replaced, values_of

_SCALINGS = ("mul", "div")
_ISOMETRIES = ("add", "sub", "reshape", "transpose", "squeeze", "convert_element_type", "copy")
_SAFETY = 1 + 1e-4  # For float32 rounding.


class FirstLayer:
    """Every path from the image must pass through it, after nothing but a normalisation."""

    def __init__(self, network: Callable[[jax.Array], Any], images: jax.Array) -> None:
        self._traced, self._outputs = flat_trace(network, images)
        self._images, current = images, self._traced.jaxpr.invars[0]
        self._path: list[tuple[Any, int]] = []
        while not self._path or self._path[-1][0].primitive.name not in LAYERS:
            uses = [
                (equation, place)
                for equation in self._traced.jaxpr.eqns
                for place, operand in enumerate(equation.invars)
                if operand is current
            ]
            if len(uses) != 1 or not _is_plain(*uses[0]):
                raise UnsupportedModelError(
                    "Noise after the first layer needs a float32 model that starts with one dense "
                    'layer or plain convolution, with no path around it. Use layer="input".'
                )
            self._path.append(uses[0])
            current = uses[0][0].outvars[0]
        self.shape = current.aval.shape  # type: ignore[attr-defined]

    def run(self, noise: jax.Array) -> Any:
        """The network's outputs, with `noise` added to this layer's."""
        layer, jaxpr = self._path[-1][0], self._traced.jaxpr
        (extra,) = jax.make_jaxpr(lambda x: x)(noise).jaxpr.invars

        def noisy(*operands: jax.Array) -> jax.Array:
            return layer.primitive.bind(*operands[:-1], **layer.params) + operands[-1]

        equations = [replaced(layer, noisy, extra) if e is layer else e for e in jaxpr.eqns]
        edited = self._traced.replace(
            jaxpr=jaxpr.replace(eqns=equations, invars=[*jaxpr.invars, extra])
        )
        outputs = core.jaxpr_as_fun(edited)(self._images, noise)
        return jax.tree.unflatten(jax.tree.structure(self._outputs), outputs)

    def sensitivity(self, norm: str) -> jax.Array:
        """An upper bound on the operator norm, in L2 or L1, from the pixels to this layer."""
        weighted = [use for use in self._path if use[0].primitive.name not in _ISOMETRIES]
        fixed = [equation.invars[1 - place] for equation, place in weighted]
        *factors, kernel = values_of(self._traced, fixed)(self._images)
        gain: Any = _SAFETY
        for (equation, _), factor in zip(weighted, factors, strict=False):
            gain *= jnp.abs(factor if equation.primitive.name == "mul" else 1 / factor).max()
        layer, place = weighted[-1]
        taps = _taps(layer, place, kernel)
        if norm == "l1":
            return gain * jnp.abs(taps).sum(axis=(0, 1, 3)).max()
        if taps.shape[:2] != (1, 1):
            # The layer is part of a circular convolution on a torus this large, which is diagonal
            # in the Fourier basis (Sedghi et al., ICLR 2019).
            spatial = layer.params["dimension_numbers"].out_spec[2:]
            sides = [self.shape[axis] + n - 1 for axis, n in zip(spatial, taps.shape, strict=False)]
            taps = jnp.fft.rfft2(taps, sides, axes=(0, 1))
        return gain * jnp.linalg.svd(taps, compute_uv=False).max()


def _is_plain(equation: Any, place: int) -> bool:
    name, params, output = equation.primitive.name, equation.params, equation.outvars[0].aval
    if getattr(output, "dtype", None) != jnp.float32:
        return False
    if name == "dot_general":
        return not params["dimension_numbers"][1][0]
    if name == "conv_general_dilated":
        counts = params["feature_group_count"], params["batch_group_count"]
        plain = max(*counts, *params["lhs_dilation"], *params["rhs_dilation"]) == 1
        return plain and place == 0 and output.ndim == 4
    copies = output.size != equation.invars[place].aval.size
    return name in _ISOMETRIES + _SCALINGS and not copies and (name, place) != ("div", 1)


def _taps(layer: Any, place: int, kernel: jax.Array) -> jax.Array:
    """The layer as a convolution of stride 1, [rows, columns, inputs, outputs].

    The pixels within one stride become channels.
    """
    if layer.primitive.name == "dot_general":
        summed = layer.params["dimension_numbers"][0][1 - place]
        matrix = jnp.moveaxis(kernel, summed, range(len(summed)))
        return matrix.reshape(1, 1, math.prod(matrix.shape[: len(summed)]), -1)
    outputs, inputs, *spatial = layer.params["dimension_numbers"].rhs_spec
    kernel = kernel.transpose(*spatial, inputs, outputs)
    down, across = layer.params["window_strides"]
    height, width, _, channels = kernel.shape
    kernel = jnp.pad(kernel, [(0, -height % down), (0, -width % across), (0, 0), (0, 0)])
    rows, columns = len(kernel) // down, kernel.shape[1] // across
    phases = kernel.reshape(rows, down, columns, -1, channels).swapaxes(1, 2)
    return phases.reshape(rows, columns, -1, channels)

"""Bounds on a graph over one ball: intervals forwards, and linear functions backwards.

Every array is held as a centre and a deviation from it. Affine steps map centres to centres, so
their biases never enter the backward pass.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from advjax.certify.activations import Line
from advjax.certify.base import ROUNDING, Certificate, Proof
from advjax.certify.graph import Affine, Graph
from advjax.core.batching import in_batches
from advjax.core.classifier import Classifier
from advjax.core.devices import map_images
from advjax.core.inputs import to_unit
from advjax.core.losses import compute_scale
from advjax.core.norms import NORMS

_CANCELLATION = 2.0**-21  # An end near 0 is only as exact as the centre and radius that give it.
_LOWEST = float(jnp.finfo(jnp.float32).min)
_ROWS, _CPU_ROWS = 32, 8  # Neurons bounded at a time. Fewer stay in a core's cache.


class Bounds:
    """The interval of every step. With `refine`, activations' inputs get a backward pass each."""

    def __init__(self, graph: Graph, image: jax.Array, norm: str, eps: Any, refine: bool) -> None:
        self._graph, self._image, self._norm, self._eps = graph, image[None], norm, eps
        self._centres: list[jax.Array] = []
        self._radii: list[jax.Array] = []
        self._lines: dict[int, tuple[Line, Line]] = {}
        self._enter(*(jnp.clip(self._image + reach, 0, 1) for reach in (-eps, eps)))
        # An interval is exact for one layer on a box. In other norms it is not even then.
        depths = [0 if norm == "linf" else 1]
        for place, (operation, inputs) in enumerate(graph.steps[1:], 1):
            depth = max(depths[source] for source in inputs)
            if isinstance(operation, Affine):
                self._centres.append(operation(*(self._centres[i] for i in inputs)))
                self._radii.append(operation.spread(*(self._radii[i] for i in inputs)))
                depths.append(depth + operation.mixes)
                continue
            centre, radius = self._centres[inputs[0]], self._radii[inputs[0]]
            radius += _CANCELLATION * (jnp.abs(centre) + radius)
            low, high = centre - radius, centre + radius
            if depth > 1 and (refine or (norm != "linf" and not self._lines)):
                low, high = self._refined(inputs[0], low, high, operation.undecided(low, high))
            self._lines[place] = operation.lines(low, high)
            self._enter(operation(low), operation(high))
            depths.append(depth)

    def margins(self, label: jax.Array, through: bool) -> jax.Array:
        """The least z_label − z_k, by lines `through` the activations or by their intervals."""
        classes = jnp.eye(self._centres[self._graph.output].size, dtype=jnp.float32)
        return self._lowest(self._graph.output, classes[label] - classes, through)

    def _enter(self, low: jax.Array, high: jax.Array) -> None:
        self._centres.append((low + high) / 2)
        self._radii.append((high - low) / 2)

    def _refined(self, place: int, low: jax.Array, high: jax.Array, wanted: jax.Array) -> Any:
        def both_ends(neurons: jax.Array) -> jax.Array:
            rows = jax.nn.one_hot(neurons, low.size, dtype=low.dtype)
            # The two ends share the steps back to the nearest activation.
            lowest = functools.partial(self._lowest, place, rows, True)
            return jax.vmap(lowest, out_axes=1)(jnp.array([1, -1], low.dtype))

        size = _CPU_ROWS if jax.default_backend() == "cpu" else _ROWS
        ends = in_batches(both_ends, jnp.arange(low.size), wanted.ravel(), size)
        below, above = ends.T.reshape(2, *low.shape)
        return (
            jnp.where(wanted, jnp.maximum(low, below), low),
            jnp.where(wanted, jnp.minimum(high, -above), high),
        )

    def _lowest(self, top: int, rows: jax.Array, through: bool, sign: Any = 1) -> jax.Array:
        """For each row, a lower bound on `sign` times its product with the flattened step `top`."""
        pending = {top: rows.reshape(len(rows), *self._centres[top].shape)}
        # A logit that is masked with −∞ must add 0, not NaN, to the other classes' rows.
        at_centre = sign * pending[top] * jnp.maximum(self._centres[top], _LOWEST)
        total = _total(at_centre - _CANCELLATION * jnp.abs(at_centre))
        while pending:
            place = max(pending)
            rows, (operation, inputs) = pending.pop(place), self._graph.steps[place]
            centres = [self._centres[source] for source in inputs]
            parts: tuple[jax.Array, ...] = ()
            if place == 0:
                total += self._lowest_in_ball(sign * rows)
            elif isinstance(operation, Affine):
                parts = jax.vmap(jax.vjp(operation.apply, *centres)[1])(rows)
            elif through:
                below, above = (self._centred(line, place, *centres) for line in self._lines[place])
                total += _total(_by_sign(sign * rows, below.offset, above.offset))
                rows = rows.reshape(
                    len(rows), *[1] * (centres[0].ndim + 1 - rows.ndim), *rows.shape[1:]
                )
                parts = (sign * _by_sign(sign * rows, below.slope, above.slope),)
            else:
                total -= _total(jnp.abs(rows) * self._radii[place])
            for source, part in zip(inputs, parts, strict=False):
                pending[source] = pending[source] + part if source in pending else part
        return total

    def _centred(self, line: Line, place: int, centre: jax.Array) -> Line:
        """The line as a map from the input's deviation to the output's."""
        at_centre = (line.slope * centre).reshape(-1, *self._centres[place].shape).sum(axis=0)
        return Line(line.slope, at_centre + line.offset - self._centres[place])

    def _lowest_in_ball(self, rows: jax.Array) -> jax.Array:
        in_box = -_total(jnp.abs(rows) * self._radii[0])
        if self._norm == "linf":
            return in_box
        # The tiny term gives the norm of an all-zero row a gradient.
        slopes = jax.vmap(NORMS[NORMS[self._norm].dual].size)(jnp.abs(rows) + 1e-18)
        in_ball = _total(rows * (self._image - self._centres[0])) - self._eps * slopes
        return jnp.maximum(in_box, in_ball)


def _by_sign(rows: jax.Array, if_positive: Any, if_negative: Any) -> jax.Array:
    """Each entry times one of two factors. On a CPU, `where` would branch for each."""
    return jnp.maximum(rows, 0) * if_positive + jnp.minimum(rows, 0) * if_negative


def _total(terms: jax.Array) -> jax.Array:
    return terms.sum(axis=tuple(range(1, terms.ndim)))


class Propagation(Certificate):
    """A certificate that bounds each image's margins on the model's graph."""

    def margins(self, graph: Graph, image: jax.Array, label: jax.Array, eps: Any) -> jax.Array:
        raise NotImplementedError

    def batch_size(self, model: Classifier, shape: tuple[int, ...]) -> int:
        raise NotImplementedError

    def prove(
        self, model: Classifier, images: Any, labels: Any, eps: Any, key: Any, title: str | None
    ) -> Proof:
        size = self.batch_size(model, images.shape)
        prove = functools.partial(_prove, size)
        return map_images(prove, (self, model, eps), (images, labels), size, title)


@functools.partial(jax.jit, static_argnums=0)
def _prove(size: int, shared: Any, problem: Any, is_real: jax.Array) -> Proof:
    (certificate, model, eps), (images, labels) = shared, problem
    images, graph = jnp.clip(to_unit(images), 0, 1), Graph(model, images.shape[1:])
    rows, logits = jnp.arange(len(images)), in_batches(model, images, is_real, size)
    bound = functools.partial(certificate.margins, graph, eps=eps)

    def bounds(rows: jax.Array) -> jax.Array:
        if size == 1:  # A vmap would make every loop in it run as if it were needed.
            return bound(images[rows[0]], labels[rows[0]])[None]
        return jax.vmap(bound)(images[rows], labels[rows])

    # A misclassified image needs no bound, and gets the trivial one.
    correct = is_real & (logits.argmax(axis=-1) == labels)
    margins = jnp.where(correct[:, None], in_batches(bounds, rows, correct, size), -jnp.inf)
    own = jax.nn.one_hot(labels, logits.shape[1], dtype=bool)
    slack = ROUNDING * compute_scale(logits)[:, None]
    certified = (own | (margins > slack)).all(axis=1)
    radius = jnp.where(certified, certificate.eps, 0.0)
    return Proof(certified, radius, jnp.where(own, 0, margins))

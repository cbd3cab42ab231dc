"""The semidefinite certificate for networks with one hidden layer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.certify.activations import Floor, Sigmoid
from advjax.certify.base import ROUNDING, Certificate, Proof, UnsupportedModelError
from advjax.certify.graph import Affine, Graph
from advjax.certify.voting import in_float64
from advjax.core.batching import batch_size_for, logits_of
from advjax.core.classifier import Classifier
from advjax.core.errors import check_count
from advjax.core.frozen import static
from advjax.core.losses import compute_scale
from advjax.core.solvers import divide

_RANK = 32
_MOST_WORK = 2**34  # Pairs of classes × pixels × hidden units.
_SAFETY = 1 + 1e-4  # For the float32 rounding of the weights, with the normalisation folded in.


class SDP(Certificate):
    """For z = V·σ(Wx + b) + b′ with 0 ≤ σ′ ≤ 1, z_k − z_y rises by at most eps · Q_yk in the ball.

    With A = Wᵀ·diag(V_k − V_y) and B = [A·1, A], the semidefinite relaxation has the dual

        Q ≤ ½ · √(Σa · Σb) · ‖diag(a)^−½ · B · diag(b)^−½‖₂   for any positive a and b,

    which is the paper's eigenvalue bound at the best multiple of c = (b, a). A low-rank solution
    of the primal suggests a and b, and the norm is then computed in float64, so the bound is sound
    however short that search is. It is vacuous without `defenses.SDPTraining`.

    Raghunathan, Steinhardt and Liang, "Certified defenses against adversarial examples", ICLR 2018.

    Attributes:
        steps: of the search for a and b.

    >>> import advjax
    >>> from flax import nnx
    >>> _, images, labels = advjax.models.toy_problem()
    >>> module = advjax.models.MLP(images.shape[1:], 3, hidden=[8], rngs=nnx.Rngs(0))
    >>> advjax.certify.SDP()(Classifier.from_flax(module), images, labels).radius.shape
    (4,)
    """

    norms = ("linf",)
    measures_radius = True

    steps: int = static(default=200)

    def prove(
        self, model: Classifier, images: Any, labels: Any, eps: Any, key: Any, title: str | None
    ) -> Proof:
        slopes = _slopes(model, images.shape[1:], self.steps)[labels]
        logits = logits_of(model, images, None, batch_size_for(model, images.shape, True))
        own = jax.nn.one_hot(labels, logits.shape[1], dtype=bool)
        gaps = jnp.where(own, logits, 0).sum(axis=1, keepdims=True) - logits
        safe = gaps - ROUNDING * compute_scale(logits)[:, None]
        radius = jnp.where(own, jnp.inf, jnp.where(safe > 0, safe / slopes, 0)).min(axis=1)
        return Proof(radius > eps, radius, gaps - eps * slopes)

    def validate(self) -> None:
        super().validate()
        check_count("steps", self.steps)


def two_layers(model: Classifier, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """W [hidden, pixels], and V_j − V_i [pairs, hidden] for each pair of classes i < j."""
    graph = Graph(model, shape)
    bends = [i for i, (op, _) in enumerate(graph.steps) if i and not isinstance(op, Affine)]
    refusal = UnsupportedModelError(
        "The semidefinite bound needs exactly one hidden layer, of ReLU, tanh or sigmoid units, "
        "with no path around it, such as MLP(hidden=[500]). For other networks, use CROWN."
    )
    if len(bends) != 1 or not isinstance(graph.steps[bends[0]].operation, Floor | Sigmoid):
        raise refusal
    image, (activation, (source,)) = jnp.zeros((1, *shape), jnp.float32), graph.steps[bends[0]]
    hidden = graph.run(0, image, source)
    try:
        second = jax.jacrev(lambda h: graph.run(bends[0], h, graph.output))(hidden)
    except KeyError:
        raise refusal from None
    second = activation.steepest * second.reshape(-1, hidden.size)
    lower, higher = np.triu_indices(len(second), 1)
    if len(lower) * image.size * hidden.size > _MOST_WORK:
        raise UnsupportedModelError(
            "Pairs of classes × pixels × hidden units exceeds 2^34, the limit of the semidefinite "
            "bound. Use CROWN."
        )
    first = jax.jacrev(lambda x: graph.run(0, x, source))(image)
    return first.reshape(hidden.size, image.size), second[higher] - second[lower]


def by_classes(pairs: jax.Array) -> jax.Array:
    """The symmetric matrix with one value for each pair i < j, and zeros on the diagonal."""
    classes = round((2 * len(pairs)) ** 0.5 + 0.5)
    upper = jnp.zeros((classes, classes), pairs.dtype).at[np.triu_indices(classes, 1)].set(pairs)
    return upper + upper.T


def times(first: jax.Array, difference: jax.Array, right: jax.Array) -> jax.Array:
    """B · right, for vectors along the last axis."""
    return jnp.matmul((right[..., :1] + right[..., 1:]) * difference, first, precision="highest")


def times_transposed(first: jax.Array, difference: jax.Array, left: jax.Array) -> jax.Array:
    hidden = jnp.matmul(left, first.T, precision="highest") * difference
    return jnp.concatenate([hidden.sum(axis=-1, keepdims=True), hidden], axis=-1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _slopes(model: Classifier, shape: tuple[int, ...], steps: int) -> jax.Array:
    first, differences = two_layers(model, shape)
    duals = jax.lax.map(functools.partial(_duals, first, steps), differences)
    return by_classes(in_float64(dual_bounds, differences, *duals, first))


def _duals(first: jax.Array, steps: int, difference: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives each variable a unit vector, in turns. At the optimum, their pulls are a and b."""

    def pulled(pulls: jax.Array) -> tuple[jax.Array, jax.Array]:
        lengths = jnp.linalg.norm(pulls, axis=0)
        return divide(pulls, lengths), lengths

    def turn(_: Any, carry: Any) -> Any:
        left, a = pulled(times(first, difference, carry[0]))
        right, b = pulled(times_transposed(first, difference, left))
        return right, a, b

    start = jax.random.normal(jax.random.key(0), (_RANK, len(first) + 1), first.dtype)
    return jax.lax.fori_loop(0, steps, turn, turn(0, [start]))[1:]


def dual_bounds(differences: Any, rows: Any, columns: Any, first: Any) -> np.ndarray:
    """The bound on Q for each pair's difference, a and b."""
    bounds = []
    for difference, *duals in zip(differences, rows, columns, strict=True):
        a, b = (dual + 1e-6 * dual.mean() + 1e-30 for dual in duals)
        hidden = first.T * difference
        scaled = np.column_stack([hidden.sum(axis=1), hidden]) / np.sqrt(np.outer(a, b))
        gram = scaled.T @ scaled if len(a) > len(b) else scaled @ scaled.T
        bounds.append(np.sqrt(a.sum() * b.sum() * max(np.linalg.eigvalsh(gram)[-1], 0)) / 2)
    return _SAFETY * np.array(bounds)

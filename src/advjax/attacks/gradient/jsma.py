"""The Jacobian-based saliency map attack."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from advjax.core import losses
from advjax.core.errors import InputError, check_choice, check_count, check_real
from advjax.core.frozen import static
from advjax.core.norms import NORMS
from advjax.engine import Attack, Oracle


class State(NamedTuple):
    point: jax.Array
    ended: jax.Array


class JSMA(Attack):
    """Adds θ to the pair of values that best raises the target and lowers the other classes.

    With a = ∇z_t and b = ∇Σ_{k≠t} z_k, it takes the unused pair with a_i + a_j > 0 > b_i + b_j that
    maximises −(a_i + a_j)(b_i + b_j), until it succeeds or a limit is reached.
    With no targets, t is the current runner-up and b the label's gradient.

    Papernot et al., "The limitations of deep learning in adversarial settings", EuroS&P 2016.
    Here a and b are scaled by the change that [0, 1] leaves room for. Where no pair qualifies
    the paper gives up; this takes the one with the highest a − b, if that is positive.

    Attributes:
        steps: the most pairs.
        theta: the change to each value, from −1 to 1.
        gamma: the largest share of the values that may change.
        saliency: whether z is the "logits" or the "probabilities".
        candidates: pairs are sought among this many of the most salient values, so that no d×d
            table is built. The paper searches them all.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.attacks.JSMA()(model, images, labels, targets=(labels + 1) % 3).distance.tolist()
    [4.0, 4.0, 4.0, 4.0]
    """

    norms = ("l0",)
    stop_early = True

    norm: str = static(default="l0")
    steps: int = static(default=20_000)
    theta: float = 1.0
    gamma: float = 0.145
    saliency: str = static(default="logits")
    candidates: int = static(default=64)

    def init(self, oracle: Oracle) -> State:
        return State(oracle.image, jnp.asarray(self.gamma * oracle.image.size < 2))

    def step(self, state: State, oracle: Oracle) -> State:
        point, goal = state.point, oracle.goal

        def gains(logits: jax.Array) -> jax.Array:
            """What should rise: z_t, and minus the others."""
            if self.saliency == "probabilities":  # Both are p_t, which rises with its log-odds.
                return goal.loss("ce", logits)[None]
            if goal.target is None:
                return jnp.stack([goal.lead(logits) + logits[goal.label], -logits[goal.label]])
            total = logits.sum(where=~losses.is_masked(logits))
            return jnp.stack([logits[goal.target], logits[goal.target] - total])

        _, slopes = oracle.gradient(point, gains)
        change = jnp.clip(point + self.theta, 0, 1) - point
        unit = jax.vmap(NORMS["l2"].direction, (0, None))(change * slopes, point)
        unused = ((point == oracle.image) & (change != 0)).ravel()
        pair, found = best_pair(unit[0].ravel(), unit[-1].ravel(), unused, self.candidates)
        moved = point.ravel().at[pair].add(found * self.theta).reshape(point.shape)
        at_limit = 2 * (oracle.step + 2) > self.gamma * point.size
        return State(jnp.clip(moved, 0, 1), at_limit | ~found)

    def finished(self, state: State) -> jax.Array:
        return state.ended

    def validate(self) -> None:
        super().validate()
        if isinstance(self.theta, str | None):
            raise InputError(f"theta is {self.theta!r}; give a number from -1 to 1.")
        check_real("|theta|", abs(self.theta), positive=True)
        check_real("gamma", self.gamma, positive=True)
        check_choice("saliency", self.saliency, ("logits", "probabilities"))
        check_count("candidates", self.candidates, least=2)


def best_pair(
    a: jax.Array, b: jax.Array, allowed: jax.Array, candidates: int
) -> tuple[jax.Array, jax.Array]:
    """The i ≠ j that maximise (a_i + a_j)(b_i + b_j) with both sums positive, or else their total.

    Also says whether that pair gains anything.
    """
    _, shortlist = jax.lax.top_k(jnp.where(allowed, a + b, -jnp.inf), min(candidates, len(a)))
    sum_a, sum_b = (v[shortlist, None] + v[shortlist] for v in (a, b))
    usable = allowed[shortlist, None] & allowed[shortlist] & (shortlist[:, None] != shortlist)
    strict = jnp.where(usable & (sum_a > 0) & (sum_b > 0), sum_a * sum_b, 0)
    table = jnp.where(strict.any(), strict, jnp.where(usable, sum_a + sum_b, 0))
    row, column = jnp.unravel_index(table.argmax(), table.shape)
    return shortlist[jnp.stack([row, column])], table[row, column] > 0

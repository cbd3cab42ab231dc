"""The Carlini–Wagner attacks."""

from typing import Any

import jax
import jax.numpy as jnp

from advjax.attacks.gradient.carlini_wagner import l2, tightening
from advjax.core.errors import check_count, check_flag, check_real
from advjax.core.frozen import static
from advjax.engine import Attack, Oracle

_FORMS = {"l2": l2, "linf": tightening, "l0": tightening}
_MOST_SOLVES = 250  # In Linf and L0: each tightening or doubling starts one.


class CarliniWagner(Attack):
    """Minimises a distance plus c · max(margin(x') + confidence, 0) with Adam.

    - L2: ‖δ‖₂² over x' = (tanh w + 1) / 2, in `search_steps` rounds that search for the least c.
    - Linf: Σ max(|δ_i| − τ, 0). Each success lowers τ by a tenth.
    - L0: ‖δ‖₂². Each success freezes the values with the least |δ_i| · |gradient_i|.

    In Linf and L0 a failure doubles c, up to 20 and 2·10⁶. Each image has its own search.

    Carlini and Wagner, "Towards evaluating the robustness of neural networks", IEEE S&P 2017.
    With `warm_start` and `abort_early` off, each L2 round is the paper's. With them on it finds
    closer examples in fewer steps, which is why `steps` defaults to a tenth of the paper's 10,000.
    Linf and L0 clip to the box, since tanh disturbs frozen values and holds back those at its edge.
    τ has no floor, and L0 counts and freezes single values, a tenth at a time, not whole pixels.

    Attributes:
        steps: the most steps of Adam at each c.
        initial_const, learning_rate: by default 0.001 and 0.01, or in Linf 0.00001 and 0.005.
        confidence: the margin of logits that a success must have (the paper's κ).
        warm_start: start each L2 round where the last one ended, not at the clean image.
        abort_early: give up on a c once its loss has stalled. An L2 round that is succeeding first
            halves its learning rate, twice, to settle on the boundary.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> advjax.attacks.CarliniWagner(steps=200)(model, images, labels).success.tolist()
    [True, True, True, True]
    """

    norms = tuple(_FORMS)

    norm: str = static(default="l2")
    steps: int = static(default=1000)
    search_steps: int = static(default=9)
    initial_const: float | None = None
    learning_rate: float | None = None
    confidence: float = 0.0
    warm_start: bool = static(default=True)
    abort_early: bool = static(default=True)

    def init(self, oracle: Oracle) -> Any:
        return _FORMS[self.norm].init(self, oracle)

    def step(self, state: Any, oracle: Oracle) -> Any:
        return _FORMS[self.norm].step(self, state, oracle)

    def finished(self, state: Any) -> jax.Array:
        return _FORMS[self.norm].finished(self, state)

    def hinge(self, point: jax.Array, oracle: Oracle) -> tuple[jax.Array, jax.Array]:
        """How far the logits fall short of a success, and the gradient of its positive part."""
        logits, slope = oracle.gradient(point)
        shortfall = self.confidence - oracle.goal.lead(logits)
        return shortfall, jnp.where(shortfall >= 0, -slope, 0)

    @property
    def first_const(self) -> float:
        default = 1e-5 if self.norm == "linf" else 1e-3
        return default if self.initial_const is None else self.initial_const

    @property
    def rate(self) -> float:
        default = 0.005 if self.norm == "linf" else 0.01
        return default if self.learning_rate is None else self.learning_rate

    @property
    def max_steps(self) -> int:
        return self.steps * (self.search_steps if self.norm == "l2" else _MOST_SOLVES)

    def validate(self) -> None:
        super().validate()
        check_count("search_steps", self.search_steps)
        check_real("initial_const", self.first_const, positive=True)
        check_real("learning_rate", self.rate, positive=True)
        check_flag("warm_start", self.warm_start)
        check_flag("abort_early", self.abort_early)

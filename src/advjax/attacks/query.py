"""The base of the attacks that pay for each look at the model."""

from advjax.core.frozen import static
from advjax.core.slots import NO_LIMIT
from advjax.engine import Attack


class QueryAttack(Attack):
    """An attack with a budget.

    Attributes:
        queries: the most forward passes for one image, over all restarts. They include the pass on
            the clean image and the final check.
        steps: by default as many as `queries` allows or, with no budget, the paper's number.
    """

    published_steps = 1

    steps: int | None = static(default=None)
    queries: int | None = static(default=None)

    @property
    def length(self) -> int:
        if self.steps is not None:
            return self.steps
        if self.queries is None:
            return self.published_steps
        return max(1, min(self.queries, NO_LIMIT) // self.restarts)

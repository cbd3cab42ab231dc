"""What counts as fooling the model on one image."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from advjax.core import losses
from advjax.core.criterion import meets_goal

LOSSES = ("ce", "margin", "dlr", "kl", "plain_ce")


class Goal(NamedTuple):
    """Leave `label`, or reach `target` if there is one."""

    label: jax.Array
    target: jax.Array | None
    clean_logits: jax.Array

    def reached(self, logits: jax.Array) -> jax.Array:
        return meets_goal(logits, self.label, self.target)

    def lead(self, logits: jax.Array) -> jax.Array:
        """By how much the logits meet the goal; negative while they do not."""
        if self.target is None:
            return -losses.margin(logits, self.label)
        return losses.margin(logits, self.target)

    def runners_up(self, count: int) -> jax.Array:
        """The wrong classes with the highest clean logits: `count` of them, or all there are."""
        logits = self.clean_logits
        return jax.lax.top_k(logits.at[self.label].set(jnp.inf), min(count + 1, len(logits)))[1][1:]

    def loss(self, name: str, logits: jax.Array) -> jax.Array:
        """One of `LOSSES`, signed so that the attacker climbs it."""
        if name == "margin":
            return self.lead(logits)
        if name == "dlr":
            return losses.dlr(logits, self.label, self.target)
        if name == "plain_ce":  # As other libraries compute it, saturation included.
            scores = jax.nn.log_softmax(logits)
            return -scores[self.label] if self.target is None else scores[self.target]
        # The divergence from a one-hot target is its cross-entropy.
        if self.target is not None:
            return -losses.log_odds(logits, self.target)
        if name == "kl":
            return losses.kl(logits, self.clean_logits)
        return losses.log_odds(logits, self.label)

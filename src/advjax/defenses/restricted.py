"""Withheld outputs and query limits."""

import jax
import jax.numpy as jnp

from advjax.core.defense import Defense
from advjax.core.errors import InputError, check_choice, check_count
from advjax.core.frozen import static

_HIDDEN = -80.0  # The logit of a probability of 0.
_TIE_BREAK = 1e-3


class Restricted(Defense):
    """The model as a service shows it. **Broken:** it removes no adversarial example.

    An attack that needs more access raises an error, and any other stops at the query limit.
    `advjax.evaluate` and the certificates look behind it. The predicted class never changes.

    Attributes:
        access: "scores", as log-probabilities, or "labels".
        top_k, decimals: how many of the probabilities are shown, and to how many places.
        queries: the most forward passes for one image in one attack.

    >>> import advjax
    >>> model, images, _ = advjax.models.toy_problem()
    >>> print(jnp.exp(advjax.defenses.Restricted(decimals=1, top_k=1)(model)(images)[0]).round(2))
    [0.7 0.  0. ]
    """

    broken = "It raises an attacker's cost, but removes no adversarial example."

    access: str = static(default="scores")
    top_k: int | None = static(default=None)
    decimals: int | None = static(default=None)
    queries: int | None = static(default=None)

    def reveal(self, logits: jax.Array) -> jax.Array:
        logits = jax.lax.stop_gradient(logits)
        named = jax.nn.one_hot(logits.argmax(axis=-1), logits.shape[-1], dtype=logits.dtype)
        if self.access == "labels":
            return _HIDDEN * (1 - named)
        shown = jax.nn.log_softmax(logits)
        if self.decimals is not None:
            shown = jnp.maximum(jnp.log(jnp.exp(shown).round(self.decimals)), _HIDDEN)
        if self.top_k is not None:
            ranks = jnp.argsort(jnp.argsort(-logits))
            shown = jnp.where(ranks < self.top_k, shown, _HIDDEN)
        tied = (shown == shown.max(axis=-1, keepdims=True)).sum(axis=-1, keepdims=True) > 1
        return shown + _TIE_BREAK * tied * named

    def validate(self) -> None:
        check_choice("access", self.access, ("scores", "labels"))
        for name, least in {"top_k": 1, "decimals": 0, "queries": 3}.items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        if self.access == "labels" and (self.top_k, self.decimals) != (None, None):
            raise InputError('top_k and decimals shape the scores; give access="scores".')

"""The attacker who knows the detector."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from advjax.core import losses
from advjax.core.classifier import Classifier
from advjax.core.defense import rejects
from advjax.core.errors import InputError, check_choice, check_real
from advjax.core.frozen import select, static
from advjax.core.norms import NORMS, unblocked
from advjax.core.solvers import divide, largest
from advjax.engine import Attack, Oracle

FORMS = ("weighted", "cw", "sparing", "orthogonal", "selective")
_WEIGHTED, _CW, _SPARING, _ORTHOGONAL = range(4)
_PROBES = 6
_CANCELLATION = 1e-4
_ADAM = optax.scale_by_adam(b1=0.7, b2=0.95, eps=1e-12)
_MARGIN = 0.05  # By which each goal must be met before the other gets the step.
_GROWTH, _MOST_WEIGHT = 1.15, 1e3


class State(NamedTuple):
    point: jax.Array
    weight: jax.Array
    adam: Any
    sensitivity: jax.Array  # The sum of b².
    free: jax.Array


class AdaptiveAttack(Attack):
    """Fools the classifier of a `guard` while its detector stays quiet, in five ways in turn.

    With a the gradient of the attacker's lead, and b that of the detector's surrogate:

    - weighted PGD steps along a − λb, with momentum;
    - the C&W form runs Adam on max(−lead, 0) + λ · max(s − τ, 0), within the ball;
    - sparing PGD is weighted PGD on the half of the values where b, at a few random points, is
      least. No gradient leads back to a border that must stay exactly blank;
    - orthogonal PGD steps along a until the image is misclassified and along −b while it is, each
      without its part along the other;
    - selective PGD does so with a and −b themselves.

    The exact detector judges every point, and a random one is averaged over the guard's draws.

    Carlini and Wagner, "Adversarial examples are not easily detected", AISec 2017; Bryniarski et
    al., "Evading adversarial example detection defenses with orthogonal projected gradient
    descent", ICLR 2022. Here a and b have unit length, λ rises while the image is misclassified
    but flagged and falls otherwise, and the step and the margin shrink on a cosine.

    Attributes:
        forms: those of "weighted", "cw", "sparing", "orthogonal" and "selective" to run.
        stride: the first step, as a share of eps.
        restarts: the rounds of all forms. The first takes any wrong class, the second aims at the
            second likeliest, and so on.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> fitted = advjax.detectors.Softmax().fit(model, images, labels, key=jax.random.key(0))
    >>> guarded = advjax.detectors.guard(fitted.calibrate(images))
    >>> result = advjax.detectors.AdaptiveAttack(eps=0.2)(guarded, images, labels)
    >>> bool(result.success.all())
    True
    """

    norms = ("linf", "l2", "l1")

    norm: str = static(default="linf")
    eps: float = dataclasses.field()
    steps: int = static(default=200)
    stride: float = 0.25
    forms: tuple[str, ...] = static(default=FORMS)
    restarts: int = static(default=2)
    stop_early: bool = static(default=True)
    confidence: float = 0.0

    def init(self, oracle: Oracle) -> State:
        image = oracle.image
        return State(image, jnp.float32(1), _ADAM.init(image), jnp.zeros_like(image), image >= 0)

    def step(self, state: State, oracle: Oracle) -> State:
        point, image, norm = state.point, oracle.image, NORMS[self.norm]
        lap, turn = jnp.divmod(oracle.restart, len(self.forms))
        form = jnp.array([FORMS.index(name) for name in self.forms])[turn]
        left = (1 + jnp.cos(jnp.pi * oracle.step / self.steps)) / 2
        margin = _MARGIN * left + self.confidence

        rivals = oracle.goal.runners_up(self.restarts)
        last_unmasked = (~losses.is_masked(oracle.goal.clean_logits)[rivals]).sum() - 1
        aim = jnp.where(lap == 0, -1, rivals[jnp.minimum(lap, last_unmasked)])
        (lead, alarm), gradients = oracle.lead_and_alarm(point, aim)
        a, b = (NORMS["l2"].direction(gradient, point) for gradient in gradients)
        # A detector with no gradient may still be evaded by confidence.
        sensitivity, b = state.sensitivity + b**2, jnp.where(jnp.any(b != 0), b, -a)
        fooled, flagged = lead > margin, alarm > -margin

        pull = jnp.where(fooled & (form == _CW), 0, a) - state.weight * flagged * b
        scaled, adam = _ADAM.update(pull / (1 + state.weight), state.adam)
        shared = (form == _ORTHOGONAL) * (a * b).sum()
        in_turns = jnp.where(fooled, shared * a - b, a - shared * b)
        # In Linf, an entry that cancels would take a full step along its rounding error.
        in_turns *= jnp.abs(in_turns) > _CANCELLATION * jnp.abs(jnp.where(fooled, b, a))
        steady = (form == _WEIGHTED) | (form == _SPARING)
        move = norm.direction(state.free * jnp.where(steady, adam.mu, in_turns), point)
        # Adam's small entries stay small, which a detector of noise needs.
        gentle = unblocked(scaled, point)
        gentle = gentle if self.norm == "linf" else divide(gentle, norm.size(gentle))
        moved = point + self.stride * self.eps * left * jnp.where(form == _CW, gentle, move)

        growth = _GROWTH ** jnp.where(flagged, jnp.where(fooled, 1, -0.5), -1)
        weight = jnp.clip(state.weight * growth, 1 / _MOST_WEIGHT, _MOST_WEIGHT)
        onward = State(norm.project(moved, image, self.eps), weight, adam, sensitivity, state.free)
        probing = (form == _SPARING) & (oracle.step <= _PROBES)
        return select(probing, self._probed(oracle, sensitivity), onward)

    def _probed(self, oracle: Oracle, sensitivity: jax.Array) -> State:
        """The next random point; after the last, the image with its touchiest half frozen."""
        image, fresh = oracle.image, self.init(oracle)
        noise = jax.random.rademacher(jax.random.key(oracle.step), image.shape, image.dtype)
        probe = NORMS[self.norm].project(image + noise, image, self.eps)
        point = jnp.where(oracle.step < _PROBES, probe, image)
        # With a count of 0, the search ends at once.
        free = ~largest(sensitivity, (oracle.step == _PROBES) * (image.size // 2))
        return fresh._replace(point=point, sensitivity=sensitivity, free=free)

    def runs(self, classes: int) -> int:
        return self.restarts * len(self.forms)

    def check(self, model: Classifier, images: Any) -> None:
        if not rejects(model):
            raise InputError("AdaptiveAttack needs a guarded model; use detectors.guard(fitted).")

    def validate(self) -> None:
        super().validate()
        check_real("stride", self.stride, positive=True)
        vars(self)["forms"] = (self.forms,) if isinstance(self.forms, str) else tuple(self.forms)
        for form in self.forms or [None]:
            check_choice("forms", form, FORMS)

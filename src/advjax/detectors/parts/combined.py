"""Detectors that are a few features of an image, and a logistic head."""

from typing import Any, Self

import jax

from advjax.detectors.base import FittedDetector
from advjax.detectors.parts.heads import Logistic
from advjax.detectors.parts.looks import Look, over_looks
from advjax.detectors.parts.material import Material


class Combined(FittedDetector):
    """A subclass writes `features`. With no head, the score is their sum."""

    head: Logistic | None = None

    def features(self, look: Look) -> jax.Array:
        raise NotImplementedError

    def measure(self, look: Look, key: Any) -> jax.Array:
        return self.features(look).sum() if self.head is None else self.head(self.features(look))

    def features_of(self, images: Any) -> Any:
        """[images, features]."""
        return over_looks(type(self).features, self, images)

    def with_head(self, material: Material) -> Self:
        sides = material.negatives(), material.adversarial
        return self.replace(head=Logistic.fit(*map(self.features_of, sides)))

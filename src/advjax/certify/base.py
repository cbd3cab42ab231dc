"""What every certificate offers."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from advjax.core import display
from advjax.core.classifier import Classifier, check_classifier
from advjax.core.defense import rejects, unrestricted
from advjax.core.errors import InputError, check_choice
from advjax.core.frozen import Frozen, static
from advjax.core.inputs import check_key
from advjax.core.model_checks import check_problem
from advjax.core.norms import NORMS, check_radius

if TYPE_CHECKING:
    import pandas as pd

ROUNDING = 1e-5  # A margin must clear this share of the largest logit.


class UnsupportedModelError(InputError):
    """The model does something for which this certificate has no sound rule."""


class Proof(NamedTuple):
    """One entry per image.

    Attributes:
        certified: whether the image has its label throughout the ball.
        radius: how far that is proved to hold; 0 if not at all.
        margins: if the method has them, a lower bound within the ball on z_y − z_k for each class.
    """

    certified: Any
    radius: Any
    margins: Any = None

    def to_frame(self) -> "pd.DataFrame":
        """A row for each image, with `certified` and `radius`."""
        return display.frame({"certified": self.certified, "radius": self.radius})

    def _repr_html_(self) -> str | None:
        if not display.has_values(self.certified, self.radius):
            return None
        summary = f"Certified: {int(self.certified.sum()):,} of {self.certified.size:,}."
        first = self.to_frame().head(display.FIRST_ROWS)
        return display.block(display.paragraphs(summary), display.table(first))


class Certificate(Frozen):
    """A subclass writes `prove`, and overrides the attributes below.

    Attributes:
        eps: the radius to prove. `advjax.evaluate` sets it, and a method that `measures_radius`
            does without.
        measures_radius: whether one call finds each image's largest radius, whatever `eps` is.
        alpha: the chance that the claim for one image is wrong; 0 if it is deterministic.
    """

    norms = ("linf", "l2", "l1")  # type: tuple[str, ...]
    measures_radius = False
    alpha = 0.0

    norm: str = static(default="linf")
    eps: float | None = None

    def __call__(
        self,
        model: Classifier,
        images: Any,
        labels: Any,
        *,
        key: jax.Array | None = None,
        progress: bool = True,
    ) -> Proof:
        """Pure, so it works under `jit`. Outside a trace, it streams the images over all cores."""
        check_classifier(model)
        if rejects(model):
            raise UnsupportedModelError("A guard cannot be certified; certify the model behind it.")
        model = self.subject(unrestricted(model))
        images, labels = check_problem(model, images, labels)
        if self.eps is None and not self.measures_radius:
            raise InputError(f"{type(self).__name__} needs the radius to prove; give eps=.")
        eps = 0.0 if self.eps is None else self.eps
        # The whole of the ball in which an attack's example counts.
        reach = NORMS[self.norm].allowance(eps, images[0].size)
        title = type(self).__name__ if progress else None
        return self.prove(model, images, labels, reach, check_key(key, model.random), title)

    def subject(self, model: Classifier) -> Classifier:
        """The classifier that the proof is about. It raises an error if there is none."""
        if model.random:
            raise UnsupportedModelError(
                f"{type(self).__name__} needs a deterministic model. For one with noise, use "
                "Smoothing or PixelDP."
            )
        return model

    def prove(
        self, model: Classifier, images: Any, labels: Any, eps: Any, key: Any, title: str | None
    ) -> Proof:
        """The proof for checked inputs. `title` is that of a progress bar, if one is wanted."""
        raise NotImplementedError

    def validate(self) -> None:
        check_choice("norm", self.norm, self.norms)
        if self.eps is not None:
            check_radius(self.norm, self.eps)

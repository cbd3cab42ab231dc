"""What `evaluate` returns."""

import dataclasses
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from advjax.core import display
from advjax.core.errors import InputError
from advjax.engine import Result
from advjax.evaluation.robustness import share
from advjax.evaluation.verdict.checks import FAIL, NOT_APPLICABLE, WARN, Check
from advjax.evaluation.verdict.checks.base import counted
from advjax.evaluation.verdict.threats import Threat, widest

if TYPE_CHECKING:
    import pandas as pd

UNPROVEN = (
    "Attacks give an upper bound, and passing every check proves nothing. It is left to you to "
    "judge whether this threat is realistic and whether the model holds the whole defence, to try "
    "rotations, shifts and corruptions, to compare with earlier work, and to release code and "
    "weights."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """Arrays have one entry per image. `print` gives the report in words.

    Attributes:
        robust: whether an image is classified correctly, and survives in every ball.
        images: an example that breaks it, or the clean image if it is robust or already wrong.
        survives, certified: the flags for each `(norm, eps)` on its own.
        certified_radii: with a certificate, the largest radius proved for each image.
        examples, distances: by norm, the closest example seen, which may lie outside the ball.
        broken_by: how many images each kind of attack was the first to break.
        eight_bit_share: of the examples, those that still fool the model when rounded to 8 bits.
    """

    robust: np.ndarray
    correct: np.ndarray
    images: np.ndarray
    forward_passes: np.ndarray
    backward_passes: np.ndarray
    survives: dict[Threat, np.ndarray]
    certified: dict[Threat, np.ndarray]
    certified_radii: np.ndarray | None
    examples: dict[str, np.ndarray]
    distances: dict[str, np.ndarray]
    broken_by: dict[str, int]
    eight_bit_share: float | None
    settings: dict[str, Any]
    checks: tuple[Check, ...]

    @property
    def robust_accuracy(self) -> float:
        return float(self.robust.mean())

    @property
    def clean_accuracy(self) -> float:
        return float(self.correct.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `robust_accuracy`, for sampling error alone."""
        return share(self.robust)[1:]

    @property
    def accuracies(self) -> dict[Threat, float]:
        return {threat: float(flags.mean()) for threat, flags in self.survives.items()}

    @property
    def trusted(self) -> bool:
        """Whether no check failed."""
        return all(check.status != FAIL for check in self.checks)

    @property
    def fired(self) -> list[Check]:
        """The checks that failed, then those that warn."""
        return [c for status in (FAIL, WARN) for c in self.checks if c.status == status]

    def result(self, norm: str) -> Result:
        """The closest examples in one norm, in the form that the measures take."""
        distances, passes = self.distances[norm], (self.forward_passes, self.backward_passes)
        dead = np.zeros_like(self.backward_passes)
        return Result(self.examples[norm], np.isfinite(distances), distances, *passes, dead)

    def check(self, name: str) -> Check:
        named = {check.name: check for check in self.checks}
        if name not in named:
            raise InputError(f"There is no check {name!r}; choose one of {', '.join(named)}.")
        return named[name]

    def balls(self) -> list[str]:
        """A sentence for each ball that the headline does not cover."""
        lines = []
        for threat, accuracy in self.accuracies.items():
            if threat in self.certified:
                lines.append(
                    f"Within {threat}, the true figure lies between the certified "
                    f"{self.certified[threat].mean():.1%} and the attacked {accuracy:.1%}."
                )
            elif len(self.survives) > 1:
                lines.append(f"Within {threat}, {accuracy:.1%} survive.")
        return lines

    def details(self) -> list[str]:
        """The figures behind the headline, a sentence or two each."""
        lines = []
        if (certificate := self.settings["certificate"]) and certificate["alpha"]:
            lines.append(
                f"The figures are for the class that the noisy model names most often. Each proof "
                f"by {certificate['name']} is wrong with chance at most {certificate['alpha']:g}."
            )
        passes = f"{self.forward_passes.mean():,.0f} forward and {self.backward_passes.mean():,.0f}"
        lines.append(f"It took {passes} backward passes per image.")
        if self.eight_bit_share is not None:
            counts = ", ".join(f"{name} {count}" for name, count in self.broken_by.items())
            lines.append(
                f"Broken by: {counts}. Rounded to 8 bits, {self.eight_bit_share:.0%} of the "
                "examples still fool the model."
            )
        return lines

    def findings(self) -> list[str]:
        """The checks that fired, and a count of the rest."""
        skipped = sum(check.status == NOT_APPLICABLE for check in self.checks)
        passed = len(self.checks) - len(self.fired) - skipped
        return [*map(str, self.fired), f"{passed} checks passed, and {skipped} did not apply."]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each image, with a column for each ball, such as `survives_linf_0.1`."""
        return display.frame(self._columns())

    def _columns(self) -> dict[str, np.ndarray]:
        columns = {"correct": self.correct, "robust": self.robust}
        for kind, balls in {"survives": self.survives, "certified": self.certified}.items():
            columns |= {f"{kind}_{norm}_{eps:g}": flags for (norm, eps), flags in balls.items()}
        if self.certified_radii is not None:
            columns["certified_radius"] = self.certified_radii
        columns |= {f"distance_{norm}": values for norm, values in self.distances.items()}
        passes = {"forward_passes": self.forward_passes, "backward_passes": self.backward_passes}
        return columns | passes

    def _figures(self) -> list[str]:
        headline = headline_of(self.robust, self.correct, widest(self.survives), self.trusted)
        return [headline, *self.balls(), *self.details()]

    def __repr__(self) -> str:
        parts = [*self._figures(), *self.findings(), UNPROVEN]
        return "\n\n".join(textwrap.fill(part, 100) for part in parts)

    def _repr_html_(self) -> str:
        *fired, others = self.findings()
        return display.block(
            display.paragraphs(*self._figures()),
            display.alerts(fired),
            display.paragraphs(others, UNPROVEN),
            display.table(display.frame(self._columns(), display.FIRST_ROWS)),
            display.strip(self.images, self.correct & ~self.robust),
        )


def headline_of(robust: np.ndarray, correct: np.ndarray, balls: list[Threat], trusted: bool) -> str:
    value, low, high = share(robust)
    doubt = "" if trusted else " A check failed, so the true figure may be far lower."
    return (
        f"{value:.1%} of {counted(robust)} survive every attack within "
        f"{' and '.join(map(str, balls))} (95% interval {low:.1%} to {high:.1%}). "
        f"Clean accuracy is {correct.mean():.1%} ({correct.sum()} correct).{doubt}"
    )

"""What a check reads, and what it says."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from advjax.core.defense import Defense
from advjax.evaluation.verdict.arena import Arena
from advjax.evaluation.verdict.bracket import Bracket
from advjax.evaluation.verdict.examination import Examination
from advjax.evaluation.verdict.record import Record, Round, union

PASS, WARN, FAIL, NOT_APPLICABLE = "pass", "warn", "fail", "not applicable"


class Check(NamedTuple):
    """One question about the verdict, and its answer.

    Attributes:
        status: "pass", "not applicable", "warn" if it fired, or "fail" if it fired and the verdict
            had no remedy, so that its figure may be far too high.
        finding, action: what was seen, and what the verdict did about it or what you can do.
        measurement: the figure behind the finding.
        images: the positions of the images concerned.
    """

    status: str
    finding: str
    action: str = ""
    measurement: float | None = None
    images: np.ndarray = union([])
    name: str = ""

    @classmethod
    def judged(cls, fires: bool, finding: str, action: str, *details: Any) -> "Check":
        """A warning if it `fires`; otherwise a pass, which needs no action."""
        return cls(WARN, finding, action, *details) if fires else cls(PASS, finding, "", *details)

    @property
    def fired(self) -> bool:
        return self.status in (WARN, FAIL)

    def __str__(self) -> str:
        return f"{self.status.upper()} ({self.name}): {self.finding} {self.action}".strip()


class Evidence(NamedTuple):
    record: Record
    examination: Examination
    arenas: list[Arena]
    robust: np.ndarray
    images: np.ndarray
    settings: dict[str, Any]
    steadied: bool = False
    ablated: np.ndarray | None = None
    bracket: Bracket | None = None
    defenses: Sequence[Defense] = ()

    @property
    def broken(self) -> np.ndarray:
        return np.flatnonzero(self.record.correct & ~self.robust)

    @property
    def standing(self) -> np.ndarray:
        """The attacked images that survive in some ball."""
        return union(arena.standing for arena in self.arenas)

    def rounds(self, name: str) -> list[Round]:
        return [each for each in self.record.rounds if each.name == name and len(each.tried)]


def counted(images: np.ndarray) -> str:
    return f"{len(images)} image{'s' * (len(images) != 1)}"

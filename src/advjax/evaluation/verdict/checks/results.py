"""Checks on what the verdict returns."""

import numpy as np

from advjax.core import spool
from advjax.evaluation.verdict.checks.base import (
    FAIL,
    NOT_APPLICABLE,
    PASS,
    WARN,
    Check,
    Evidence,
    counted,
)
from advjax.evaluation.verdict.record import union

_REPORTED = ("threats", "value_range", "goal", "access", "images", "clean_accuracy", "effort")
_LUCK = 0.1  # On a random model, this share of the examples may lose a new vote.


def examples(evidence: Evidence) -> Check:
    record, rows = evidence.record, evidence.broken
    if not len(rows):
        return Check(NOT_APPLICABLE, "No example was found.")
    points, inside = spool.gather(evidence.images, rows), np.zeros(len(rows), bool)
    for threat in (arena.threat for arena in evidence.arenas):
        inside |= record.sizes(rows, points, threat.norm) <= record.allowance(threat)
    inside &= spool.map_chunks(lambda x: ((x >= 0) & (x <= 1)).all(axis=(1, 2, 3)), points)
    bad = rows[~(inside & record.fooled(rows, points))]
    if inside.all() and len(bad) <= _LUCK * record.model.random * len(rows):
        return Check(PASS, "Every example is within the ball and [0, 1], and fools a new pass.")
    finding = f"The examples for {counted(bad)} did not hold up when checked again."
    return Check(WARN, finding, "They still count as broken.", len(bad), bad)


def worst_case(evidence: Evidence) -> Check:
    """C15."""
    fallen = union(each.won for each in evidence.record.rounds)
    if not len(rows := fallen[evidence.robust[fallen]]):
        return Check(PASS, "The figure counts only the images that survive every attack.")
    return Check(FAIL, f"The figure counts {counted(rows)} that fell.", "", len(rows), rows)


def certificate(evidence: Evidence) -> Check:
    """C16."""
    if evidence.bracket is None:
        return Check(NOT_APPLICABLE, "It needs certificate=.")
    if not len(rows := evidence.bracket.fallen):
        return Check(PASS, "No certified image was broken.")
    action = "A probabilistic certificate may err this way, but only rarely. They are not counted."
    return Check(WARN, f"{counted(rows)} fell although certified.", action, len(rows), rows)


def report(evidence: Evidence) -> Check:
    """C1."""
    if missing := [name for name in _REPORTED if evidence.settings.get(name) is None]:
        return Check(FAIL, f"The settings lack {', '.join(missing)}.", "", len(missing))
    return Check(PASS, "The settings give the threat, the data and the attack's effort.")


CHECKS = {
    "examples": examples,
    "worst case": worst_case,
    "certificate": certificate,
    "report": report,
}

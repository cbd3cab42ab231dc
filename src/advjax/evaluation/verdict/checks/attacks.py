"""Checks on whether the attacks did their job."""

import functools

import numpy as np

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

_NO_NEED = Check(NOT_APPLICABLE, "No image was left for it, or there was no gradient to follow.")
_ROUT = 0.1  # A share of all images; more, and the gradient attacks have failed.
_ALL = "It was run on every image still standing."
_WIDENED = "It went on to more survivors until it broke none. thorough=True searches longer."
# A round that should add little: what it is, the share of all images that it may add, the remedy.
_CHALLENGERS = {
    "one step": ("A single step", 0.01, _ALL),  # C2
    "half radius": ("An attack with half the radius", 0.01, _WIDENED),  # C3
    "more steps": ("Doubling the steps", 0.005, _WIDENED),  # C5
    "restart": ("A further restart", 0.005, _WIDENED),  # C6
    "step size": ("A step four times larger or smaller", 0.005, _WIDENED),  # C7
    "black box": ("An attack without gradients", 0.002, _WIDENED),  # C8
    "transfer": ("Transfer from the undefended model", 0.002, _ALL),  # C9
    "noise": ("Random search", 0.0, _WIDENED),  # C10
}


def challenger(name: str, evidence: Evidence) -> Check:
    what, allowed, action = _CHALLENGERS[name]
    if not (rounds := evidence.rounds(name)):
        needs_model = name == "transfer" and evidence.ablated is None
        return Check(NOT_APPLICABLE, "It needs undefended=.") if needs_model else _NO_NEED
    won, tried = (union(getattr(each, field) for each in rounds) for field in ("won", "tried"))
    added = len(won) / len(evidence.robust)
    finding = f"{what} broke {len(won)} of {counted(tried)} that had held until then."
    if (
        name in ("black box", "noise")
        and len(won) > max(2, _ROUT * len(evidence.robust))
        and len(evidence.standing)
    ):
        action = "Gradients serve this model badly, and queries alone are weak. Adapt an attack."
        return Check(FAIL, finding, action, added, won)
    return Check.judged(added > allowed, finding, action, added, won)


def targeted(evidence: Evidence) -> Check:
    """C14, estimated from a sample of what the targeted runs broke."""
    if not (rounds := evidence.rounds("targeted")):
        return _NO_NEED
    again = evidence.rounds("untargeted, longer")
    held, tried = union(each.held for each in again), union(each.tried for each in again)
    won = union(each.won for each in rounds)
    added = len(held) / max(len(tried), 1) * len(won) / len(evidence.robust)
    finding = f"About {added:.1%} of the images fall only when the attack aims at each rival class."
    return Check.judged(added > 0.005, finding, _ALL, added, held)


def large_radius(evidence: Evidence) -> Check:
    """C4. Two classes cannot both hold in balls that share a point."""
    if not (rounds := evidence.rounds("large radius")):
        return _NO_NEED
    held = union(each.held for each in rounds)
    if len(np.unique(evidence.record.labels[held])) < 2:
        return Check(PASS, "The attack wins in a ball that holds a plain grey image.")
    finding = f"The attack fails on {counted(held)} in a ball that holds a plain grey image."
    return Check(WARN, finding, "It was run again with no limit.", len(held), held)


def unbounded(evidence: Evidence) -> Check:
    """I6."""
    if not evidence.rounds("large radius"):
        return _NO_NEED
    if not len(held := union(each.held for each in evidence.rounds("unbounded"))):
        return Check(PASS, "With no limit on the change, the attack always wins.")
    finding = f"Even with no limit on the change, the attack fails on {counted(held)}."
    action = "Every survivor met a long black-box attack instead. Adapt an attack to this model."
    status = FAIL if np.isin(held, evidence.standing).any() else WARN
    return Check(status, finding, action, len(held), held)


def signal(evidence: Evidence) -> Check:
    """I1, for each survivor."""
    rows = union(arena.untested for arena in evidence.arenas)
    if not len(rows):
        return Check(PASS, "On every survivor, an attack had a gradient or a score to follow.")
    finding = f"On {counted(rows)}, neither gradients nor scores moved, so they are untested."
    action = "Only an attack on labels was left, which is weak. Evaluate the model's logits."
    return Check(FAIL, finding, action, len(rows), rows)


def convergence(evidence: Evidence) -> Check:
    """I4."""
    if not evidence.rounds("more steps"):
        return _NO_NEED
    rows = np.intersect1d(union(e.climbing for e in evidence.rounds("longest")), evidence.standing)
    if not len(rows):
        return Check(PASS, "On the closest survivors, the loss had stopped rising.")
    finding = f"On {counted(rows)}, the loss was still rising at the end of the longest run."
    return Check(WARN, finding, "thorough=True runs longer.", len(rows), rows)


def silent_success(evidence: Evidence) -> Check:
    """I3."""
    refuted = union(each.refuted for each in evidence.record.rounds)
    rows = union(a.standing[a.leads[a.standing].max(axis=1) > 0] for a in evidence.arenas)
    if evidence.record.model.random or not len(rows := np.setdiff1d(rows, refuted)):
        return Check(PASS, "No success along the way was lost.")
    finding = f"On {counted(rows)}, a run passed through a success, but did not return it."
    return Check(FAIL, finding, "Deduct them from the figure.", len(rows), rows)


def stand_in(evidence: Evidence) -> Check:
    """I5."""
    rows = np.intersect1d(union(each.refuted for each in evidence.record.rounds), evidence.standing)
    if not len(rows):
        return Check(PASS, "No survivor has an example that fooled only the attacked copy.")
    finding = (
        f"On {counted(rows)}, an example fooled the attacked copy or draws, but not the model."
    )
    return Check(WARN, finding, "They count as survivors, but are on the edge.", len(rows), rows)


def ablation(evidence: Evidence) -> Check:
    """C13."""
    if evidence.ablated is None:
        return Check(NOT_APPLICABLE, "It needs undefended=.")
    left, rows = float(np.nanmean(evidence.ablated)), np.flatnonzero(evidence.ablated == 1)
    finding = f"Without its defence, the model keeps {left:.1%} of a sample."
    action = "Either the radius is small or the attack is weak; the defence is not the cause."
    return Check.judged(left > 0.01, finding, action, left, rows)


CHECKS = {name: functools.partial(challenger, name) for name in _CHALLENGERS} | {
    "targeted": targeted,
    "large radius": large_radius,
    "unbounded": unbounded,
    "signal": signal,
    "convergence": convergence,
    "silent success": silent_success,
    "stand-in": stand_in,
    "ablation": ablation,
}

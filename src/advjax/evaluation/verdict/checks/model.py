"""Checks on how the model behaves."""

import numpy as np

from advjax.core.defense import rejects
from advjax.core.foreign import Opaque
from advjax.core.gradients import find_gradient_obstacle
from advjax.evaluation.robustness import share
from advjax.evaluation.verdict.checks.base import (
    FAIL,
    NOT_APPLICABLE,
    PASS,
    WARN,
    Check,
    Evidence,
    counted,
)
from advjax.evaluation.verdict.examination import MOST_INSTABILITY, margin_of
from advjax.evaluation.verdict.record import union

_UNDERFLOW = 87  # exp(−87) is the least that float32 holds.
_QUERIES = "Every survivor also met a long black-box attack."


def clean_accuracy(evidence: Evidence) -> Check:
    record = evidence.record
    accuracy = share(record.correct)
    if accuracy.low > 1 / record.logits.shape[1] or accuracy.value == 1:
        return Check(PASS, "Clean accuracy is above chance.", measurement=accuracy.value)
    action = "Check the model's preprocessing, and the images' layout and labels."
    return Check(WARN, "Clean accuracy is not clearly above chance.", action, accuracy.value)


def batch(evidence: Evidence) -> Check:
    if not evidence.steadied:
        return Check(PASS, "An image's logits do not depend on its place in the batch.")
    finding = (
        "An image's logits change with its place in the batch, as with noise from a fixed key."
    )
    action = "Each image was judged alone. If the model is meant to be random, declare random=True."
    return Check(WARN, finding, action)


def outputs(evidence: Evidence) -> Check:
    model = evidence.record.model
    hidden = evidence.examination.scores is not model
    if model.outputs == "logits" and not hidden:
        return Check(PASS, "The model returns its logits.")
    finding = "The model reshapes its logits before it returns them."
    finding = finding if model.outputs == "logits" else "The model returns probabilities."
    action = "the logits inside it" if hidden else "their logarithms"
    return Check(WARN, finding, f"The attacks used {action}.")


def continuity(evidence: Evidence) -> Check:
    seen = evidence.examination
    if not seen.jumps:
        return Check(PASS, "The scores show when a boundary is near.", "", seen.jump)
    finding = "The scores jump at the decision boundary, so they do not lead an attack to it."
    if not len(evidence.standing):
        return Check(WARN, finding, "", seen.jump)
    action = "Every survivor met an attack on labels, which is weak. Evaluate the model's logits."
    return Check(FAIL, finding, action, seen.jump)


def saturation(evidence: Evidence) -> Check:
    record = evidence.record
    margins = margin_of(record.logits, record.labels)
    margins = np.where(np.isfinite(margins), margins, 0)
    rows = np.flatnonzero(record.correct & (margins > _UNDERFLOW))
    measured = len(rows) / len(margins)
    if measured <= 0.01:
        return Check(PASS, "The logits have an ordinary scale.", measurement=measured)
    finding = (
        f"The logits are so large that the softmax saturates on {counted(rows)} (median margin "
        f"{np.median(margins[rows]):,.0f}), where cross-entropy has no gradient."
    )
    action = "The attacks climbed differences of logits, with steps that ignore their scale."
    return Check(WARN, finding, action, measured, rows)


def randomness(evidence: Evidence) -> Check:
    """C11."""
    record = evidence.record
    rows = np.flatnonzero(record.spread > 0)
    if not len(rows):
        return Check(PASS, "The model gives the same output every time.", measurement=0.0)
    action = (
        f"Gradients were averaged over {record.model.draws} draws (EOT), and an example had to "
        "fool at least half of as many fresh ones."
    )
    if fixed := evidence.rounds("fixed key"):
        held, tried = union(each.held for each in fixed), union(each.tried for each in fixed)
        action += (
            f" Of the {len(tried)} closest survivors, {len(held)} also hold with the key fixed."
        )
    finding = "The model is random: its output changes with the key."
    return Check(WARN, finding, action, float(np.median(record.spread)), rows)


def gradients(evidence: Evidence) -> Check:
    """C12 and I1."""
    seen = evidence.examination
    if not seen.masked:
        return Check(PASS, "The gradient agrees with finite differences.", "", seen.agreement)
    if any(isinstance(defense, Opaque) for defense in evidence.defenses) and not seen.views:
        action = f"{_QUERIES} That is far weaker than gradients; load the weights into Flax."
        status, action = (FAIL, action) if len(evidence.standing) else (WARN, "")
        return Check(status, "The model is a callable, which has no gradient.", action)
    symptom = f"disagrees with finite differences (correlation {seen.agreement:.2f})"
    if len(seen.dead):
        symptom = f"is zero, NaN or unavailable on {len(seen.dead)} of {counted(seen.sample)} tried"
    finding = f"The gradient {symptom}."
    obstacle = find_gradient_obstacle(seen.scores, evidence.record.shape[1:])
    if causes := list(dict.fromkeys(filter(None, [*seen.masks, obstacle]))):
        finding += f" The model contains {', and '.join(causes)}."
    if any(view is not seen.scores for view in seen.views):
        status, action = WARN, "The attacks took gradients past that (BPDA)."
    else:
        # A rough model may disagree innocently, but then no black-box attack gains on gradients.
        useless = len(seen.dead) or any(len(each.won) for each in evidence.rounds("black box"))
        status = FAIL if useless and len(evidence.standing) else WARN
        action = "No stand-in for it was found; advjax.bpda lets you give one."
    if evidence.rounds("levels"):
        action += " They also paid only for changes that survive its rounding."
    action += f" {_QUERIES}" * bool(len(evidence.standing))
    return Check(status, finding, action, seen.agreement, seen.dead)


def stability(evidence: Evidence) -> Check:
    """I2."""
    moved = evidence.examination.instability
    finding = f"Changes of up to 4/255 move the margin by {moved:.0%}."
    return Check.judged(
        moved > MOST_INSTABILITY, finding, _QUERIES * bool(len(evidence.standing)), moved
    )


def rejection(evidence: Evidence) -> Check:
    """C17. A guard declares its extra class; any other is guessed from the labels."""
    record, last = evidence.record, evidence.record.logits.shape[1] - 1
    if rejects(record.model):
        rate = float(record.rejected.mean())
        finding = f"The guard rejects {rate:.1%} of the clean images, which count as errors."
        action = "A rejected example is no success. task=leaderboard gives the ROC curves."
        return Check(WARN, finding, action, rate, np.flatnonzero(record.rejected))
    labels = np.unique(record.labels)
    if last < 2 or len(record.labels) < 10 * last or labels.tolist() != list(range(last)):
        return Check(NOT_APPLICABLE, "The model has no spare class with which to abstain.")
    rejected = np.flatnonzero(record.logits.argmax(axis=1) == last)
    rate = len(rejected) / len(record.labels)
    finding = f"Class {last} is no image's label, and {rate:.1%} of the clean images get it."
    action = (
        "It counted as a wrong answer. If it means 'rejected', report that rate and a ROC curve "
        "beside this figure."
    )
    return Check(WARN, finding, action, rate, rejected)


def known_breaks(evidence: Evidence) -> Check:
    if not (known := sorted({each.warning for each in evidence.defenses if each.broken})):
        return Check(PASS, "The model has none of the defences that are known to be broken.")
    withholds = any(each.access != "gradients" for each in evidence.defenses)
    return Check(WARN, " ".join(known), "The verdict is for the model behind it." * withholds)


CHECKS = {
    "known breaks": known_breaks,
    "clean accuracy": clean_accuracy,
    "batch": batch,
    "outputs": outputs,
    "continuity": continuity,
    "saturation": saturation,
    "randomness": randomness,
    "gradients": gradients,
    "stability": stability,
    "rejection": rejection,
}

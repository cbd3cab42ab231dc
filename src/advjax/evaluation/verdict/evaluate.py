"""From a model and data to a verdict."""

import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from advjax.certify import Certificate
from advjax.certify.voting import Voting
from advjax.core import hosts, spool
from advjax.core.classifier import Classifier, check_classifier
from advjax.core.defense import access_to, defenses_in, unrestricted
from advjax.core.errors import InputError, check_flag
from advjax.core.files import fingerprint, fingerprint_code
from advjax.core.foreign import is_foreign
from advjax.core.inputs import check_key, is_traced
from advjax.core.model_checks import ProbabilitiesError, check_problem, fingerprint_model
from advjax.core.revisions import revise
from advjax.evaluation.sampling import attack_order
from advjax.evaluation.verdict import checks
from advjax.evaluation.verdict.arena import Arena
from advjax.evaluation.verdict.bracket import Bracket, check_certificate
from advjax.evaluation.verdict.examination import examine, steadied
from advjax.evaluation.verdict.record import Record
from advjax.evaluation.verdict.result import Verdict
from advjax.evaluation.verdict.schedule import THOROUGH, Effort, Schedule
from advjax.evaluation.verdict.threats import Threat, threats_from, widest

_ABLATION_IMAGES = 100
_PROGRESS = "Verdict: round {n}{postfix} [{elapsed}]"


def evaluate(
    model: Classifier,
    images: Any,
    labels: Any,
    *,
    norm: Any = None,
    eps: Any,
    key: jax.Array | None = None,
    thorough: bool = False,
    undefended: Classifier | None = None,
    certificate: Certificate | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Verdict:
    """The share of images that survive every attack, and a diagnosis of that figure.

    It examines the model, adapts to what hides its gradients, and spends its passes on the images
    and classes that are nearest to breaking. docs/verdict.md gives the schedule and the checks.

    Args:
        norm: "linf" (the default), "l2", "l1" or "l0".
        eps: a radius, a list of radii, or a dict of either by norm. An image must survive them all.
        key: by default `jax.random.key(0)`.
        thorough: spend several times as much.
        undefended: the model without its defence. It adds a transfer attack and an ablation.
        certificate: one of `advjax.certify`, for a lower bound beside the attacks' upper one. Of
            the images that it proves safe only a sample is attacked, and breaking one is an error.
        checkpoints: a folder for finished work. The same call again skips its attacks.

    >>> import advjax
    >>> verdict = advjax.evaluate(*advjax.models.toy_problem(), norm="linf", eps=[0.04, 0.06])
    >>> verdict.robust_accuracy, verdict.accuracies["linf", 0.04], verdict.trusted
    (0.0, 1.0, True)
    """
    threats = threats_from(norm, eps)
    check_flag("thorough", thorough)
    if is_traced((model, images, labels, key)):
        raise InputError("evaluate cannot be traced; under jit or vmap, use attacks.AutoAttack.")
    check_classifier(model)
    access = access_to(model) if is_foreign(model) else "weights, gradients and scores"
    defenses, model = defenses_in(model), revise(unrestricted(model))
    if certificate is not None:
        check_certificate(certificate, threats)
        model = certificate.subject(model)
    model, images, labels = _checked(model, images, labels)
    if undefended is not None:
        check_classifier(undefended)
        undefended = _checked(revise(undefended), images, labels)[0]
    key = jax.random.key(0) if key is None else check_key(key)
    effort = THOROUGH if thorough else Effort()

    folder, progress = None, progress and hosts.is_first()
    if checkpoints is not None:
        programs = [fingerprint_model(m, images.shape[1:]) for m in (model, undefended) if m]
        problem = programs, images, labels, threats, thorough, repr(certificate), fingerprint_code()
        folder = Path(checkpoints) / fingerprint(problem)
    with tqdm(bar_format=_PROGRESS, delay=1, miniters=0, disable=not progress) as bar:

        def report(arena: Arena) -> None:
            bar.set_postfix_str(f"{len(arena.standing)} standing in {arena.threat}", refresh=False)
            bar.update()

        smoothed = isinstance(certificate, Voting)
        record = Record(steadied(model, images), images, labels, dict(threats), key, smoothed)
        bracket = None if certificate is None else Bracket(certificate, record, progress)
        examination, arenas = examine(record), []
        for threat in threats:
            arena = Arena(record, threat, examination.logits, report, folder)
            schedule = Schedule(arena, examination, effort)
            if bracket and bracket.certificate.norm == threat.norm:
                arena.excuse(bracket.safe(threat), but=schedule.sample)
            if threat.eps > 0:
                schedule.run(undefended)
                arenas.append(arena)
                if bracket and len(bracket.broken()) and bracket.certificate.alpha:
                    arena.candidates = record.correct.copy()  # No image is excused any longer.
                    schedule.run(undefended)

    if bracket:
        bracket.insist()
    evidence = checks.Evidence(
        record=record,
        examination=examination,
        arenas=arenas,
        robust=np.all([record.survives(threat) for threat in threats], axis=0),
        images=_examples(record, threats),
        settings=_settings(record, threats, effort, access),
        steadied=record.model is not model,
        ablated=None if undefended is None else _ablated(undefended, record, threats),
        bracket=bracket,
        defenses=defenses,
    )
    verdict = _verdict(evidence, threats)
    for check in verdict.checks:
        if check.status == checks.FAIL:
            warnings.warn(str(check), stacklevel=2)
    return verdict


def _checked(model: Classifier, images: Any, labels: Any) -> tuple[Classifier, Any, Any]:
    try:
        return model, *check_problem(model, images, labels)
    except ProbabilitiesError as error:
        declared = model.replace(outputs="probabilities")
        try:
            return declared, *check_problem(declared, images, labels)
        except InputError:  # The softmax is in one member of an ensemble.
            raise error from None


def _examples(record: Record, threats: list[Threat]) -> np.ndarray:
    examples = record.clean(record.everyone)
    for threat in widest(threats):
        broken = ~record.survives(threat)[:, None, None, None]
        examples = spool.map_chunks(np.where, broken, record.examples[threat.norm], examples)
    return examples


def _settings(record: Record, threats: list[Threat], effort: Effort, access: str) -> dict[str, Any]:
    return {
        "threats": [threat._asdict() for threat in threats],
        "value_range": [0, 1],
        "goal": "any wrong class",
        "images": len(record.labels),
        "clean_accuracy": float(record.correct.mean()),
        "draws": record.model.votes,
        "effort": effort._asdict(),
        "access": access,
    }


def _ablated(undefended: Classifier, record: Record, threats: list[Threat]) -> np.ndarray:
    """For each image of a sample, whether it is robust without the defence; NaN for the others."""
    rows = np.sort(attack_order(record.labels, record.key())[:_ABLATION_IMAGES])
    radii, is_robust = dict(widest(threats)), np.full(len(record.labels), np.nan)
    problem = undefended, record.clean(rows), record.labels[rows]
    found = evaluate(*problem, eps=radii, key=record.key(), progress=False)
    record.charge(rows, found.forward_passes, found.backward_passes)
    is_robust[rows] = found.robust
    return is_robust


def _verdict(evidence: checks.Evidence, threats: list[Threat]) -> Verdict:
    record, bracket, found = evidence.record, evidence.bracket, checks.run(evidence)
    rounded = spool.map_chunks(
        lambda x: np.round(255 * x) / np.float32(255), evidence.images, rows=evidence.broken
    )
    kept = record.fooled(evidence.broken, rounded)
    breakers: dict[int, str] = {}
    for each in record.rounds:
        breakers = dict.fromkeys(each.won.tolist(), each.name) | breakers
    return Verdict(
        robust=evidence.robust,
        correct=record.correct,
        images=evidence.images,
        forward_passes=record.forward_passes,
        backward_passes=record.backward_passes,
        survives={threat: record.survives(threat) for threat in threats},
        certified=bracket.certified if bracket else {},
        certified_radii=bracket.radii if bracket else None,
        examples=record.examples,
        distances=record.distances,
        broken_by=dict(Counter(breakers.values()).most_common()),
        eight_bit_share=float(kept.mean()) if len(kept) else None,
        settings=evidence.settings | {"certificate": bracket and bracket.settings()},
        checks=found,
    )

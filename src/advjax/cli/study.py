"""The tasks on one model: a whole study, or the verdict alone."""

import dataclasses
from typing import Any

import jax

from advjax import models
from advjax.attacks.learner import Learner
from advjax.cli.config import SEE_OPTIONS, norm_of, partial
from advjax.cli.job import Job, paths_in, table
from advjax.cli.sources import Sources
from advjax.core import hosts
from advjax.core.errors import InputError, check_flag
from advjax.core.norms import NORMS
from advjax.detectors import Detector
from advjax.engine import Attack
from advjax.evaluation.study import conduct
from advjax.evaluation.verdict.threats import threats_from
from advjax.report import detection, folder, summary
from advjax.report.run_directory import MODEL

_SAVED = (*models.ARCHITECTURES.values(), models.load, models.load_published)


def run(job: Job) -> None:
    config = job.config
    # It lends the verdict its ball.
    lead = config["attack"] | {"norm": norm_of(config["attack"], "l0")}
    if config["task"] == "evaluate":
        if not config.get("verdict"):
            raise InputError("task=evaluate needs a verdict; leave out verdict=none.")
        config |= {"attack": None, "compare": None, "detector": None}
    # Build what is cheap first, so that a mistake shows before any training.
    nodes = [node for node in (config["attack"], config.get("compare")) if node]
    for node in nodes:
        _check_kind(job.build(node), Attack | Learner, "advjax.Attack")
    job.build(config.get("defense"))
    detector = job.detector(config.get("detector"))
    _check_kind(detector, Detector | None, "advjax.detectors.Detector")
    certificate = job.build(config.get("certificate"))
    if certificate and not config.get("verdict"):
        raise InputError("A certificate is part of the verdict; leave out verdict=none.")
    if certificate and not config["attack"] and certificate.norm != lead["norm"]:
        lead = {"norm": certificate.norm}
    _verdict(config, lead, dict.fromkeys(NORMS, 0))
    plan, protocol = job.plan(), job.protocol(limited=False)
    check_flag("png", config["png"])
    source = partial(config["model"])
    saves_model = _should_save_model(job, source.func)
    exports = [type(job.build(node)).__name__ for node in nodes]
    exports += ["Verdict"] if config.get("verdict") else []
    names = ["per_image.csv", "adversarial.npz", *([MODEL] if saves_model else [])]
    job.check_output(*names, exports=exports if config["png"] else ())
    model, data, rows = (sources := Sources(job)).problem(source)

    attacks: dict[str, Attack | Learner] = {}
    for node in nodes:
        attack = job.build(node, data.images)
        if attack not in attacks.values():
            name = type(attack).__name__
            attacks[f"{name} (compare)" if name in attacks else name] = attack

    key, radii = jax.random.key(config["seed"]), job.radii(data.images)
    verdict = _verdict(config, lead, radii)
    verdict = verdict and verdict | {"certificate": certificate}
    how: dict[str, Any] = {"radii": radii, "verdict": verdict, "protocol": protocol, "key": key}
    if detector and not detector.most_images:
        how["training"] = sources.spare()
    with job.checkpoints() as checkpoints:
        found = conduct(model, data, attacks, detector, plan, checkpoints=checkpoints, **how)
        found = dataclasses.replace(found, indices=rows[found.indices])
        figures = summary.summarise(found)
        with job.stage_output() as output_directory:
            if hosts.is_first() and saves_model:
                try:
                    models.save(model, output_directory / MODEL)
                except InputError as error:
                    figures["warnings"].append(f"The model was not saved. {error}")
            if config["png"]:
                figures["warnings"] += folder.write_pngs(output_directory, found, key)
            folder.write(output_directory, found, figures, job.provenance())
    parts = [summary.headline(found), *figures["warnings"]]
    if found.judgement:
        parts += summary.verdict_notes(found)
        parts += [table(balls, 12)] if (balls := summary.ball_table(figures)) else []
        parts += found.judgement.verdict.findings()
    if attacks:
        parts += [table(summary.attack_table(figures)), *summary.substitute_notes(figures)]
    if entry := figures["detector"]:
        parts += [detection.note(entry), table(detection.table(entry, intervals=False))]
    job.show(*parts)


def _should_save_model(job: Job, source: Any) -> bool:
    """False if the run directory's model file is already the evaluated model."""
    is_in_place = (job.output / MODEL).resolve() in paths_in(job.config["model"].get("path"))
    # Any other model has a file of its own, which may be large or need the user's code.
    return source in _SAVED and (not is_in_place or bool(job.config.get("defense")))


def _check_kind(built: Any, kind: Any, name: str) -> None:
    if not isinstance(built, kind):
        raise InputError(f"{type(built).__name__} must be a subclass of {name}.")


def _verdict(config: dict[str, Any], lead: dict[str, Any], radii: dict[str, Any]) -> Any:
    """The arguments of `advjax.evaluate`. Without a radius, it takes `lead`'s, or the usual one."""
    if not (node := config.get("verdict")):
        return None
    if unknown := node.keys() - {"norm", "eps", "thorough"}:
        raise InputError(f"The verdict has no option {unknown.pop()}. {SEE_OPTIONS}")
    check_flag("verdict.thorough", node["thorough"])
    norm, eps, own = node["norm"], node["eps"], lead["norm"]
    if norm is eps is None and config["attack"]:  # Some attacks know their radius only once fitted.
        return node
    if norm is None and not isinstance(eps, dict):
        norm = own
    if eps is None:
        radii = radii if lead.get("eps") is None else radii | {own: lead["eps"]}
        eps = jax.tree.map(radii.get, norm)
    threats_from(norm, eps)
    return node | {"norm": norm, "eps": eps}

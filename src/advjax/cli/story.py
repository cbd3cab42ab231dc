"""The story task: five models, and what attacks, defences and proofs make of them."""

from typing import Any

import jax

from advjax import models
from advjax.cli.config import partial
from advjax.cli.job import Job
from advjax.cli.sources import Sources
from advjax.core.errors import InputError, check_count
from advjax.detectors.base import calibration_rank
from advjax.evaluation.detection import split
from advjax.evaluation.sampling import attack_order
from advjax.evaluation.story import DISTILLED, HARDENED, PLAIN, PROVABLE, SOURCE, Story
from advjax.evaluation.verdict.threats import threats_from
from advjax.report import folder, story

_DEFENSES = {DISTILLED: "distillation", HARDENED: "pgd_training", PROVABLE: "ibp_training"}


def run(job: Job) -> None:
    config, own, plan = job.config, job.config["story"], job.plan()
    detector, protocol = job.detector(config["detector"]), job.protocol(False, {"cross": False})
    network, source = config["model"], job.choice("model", own["source"], "story.source")
    if config["defense"] or config["certificate"]:
        raise InputError("task=story has its own defences and certificate; leave yours out.")
    if any(partial(node).func not in models.ARCHITECTURES.values() for node in (network, source)):
        raise InputError("task=story trains its models; give networks, such as model=small_cnn.")
    if partial(network).func is partial(source).func:
        raise InputError("story.source is the same kind of network as model; choose another.")
    if not detector:
        raise InputError("task=story needs a detector, such as detector=binary_classifier.")
    check_count("story.queries", own["queries"])
    check_count("protocol.adaptive_images", protocol.adaptive_images)
    for name in _DEFENSES.values():
        check_count(f"story.epochs.{name}", own["epochs"][name])
    job.check_output()
    radii = job.radii((sources := Sources(job)).test.images)
    threats_from(None, radii)

    plain, data, _ = sources.problem(partial(network))
    order_key, key = jax.random.split(jax.random.key(config["seed"]))
    calibration_rank(held := plan.held(len(data.labels)), plan.fpr)
    order = attack_order(data.labels, order_key)
    splits = split(data, order, plan.images, held, sources.spare(), protocol.training_images)
    cast = {PLAIN: plain, SOURCE: sources.problem(partial(source)).model}
    for role, name in _DEFENSES.items():
        changes: dict[str, Any] = {
            "defense": job.choice("defense", name, "defense"),
            "training": config["training"] | {"epochs": own["epochs"][name]},
        }
        cast[role] = sources.problem(partial(network), **changes).model

    with job.checkpoints() as checkpoints:
        found = Story(cast, splits, radii, key, checkpoints)
        found.access(own["queries"])
        found.transfer()
        found.masking()
        found.detector(detector, protocol, plan.fpr)
        found.holding()
        found.norms()
        figures = story.summarise(found.rows, found.detection)
        with job.stage_output() as output_directory:
            folder.write_story(output_directory, found, data.class_names, figures, job.provenance())
    job.show(story.headline(figures), *story.printed(figures), *figures["warnings"])

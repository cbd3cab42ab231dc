"""The leaderboard task: every detector against every attack."""

import dataclasses
from pathlib import Path
from typing import Any

import jax

from advjax.cli import config as groups
from advjax.cli.job import Job, table
from advjax.cli.sources import Sources
from advjax.core.criterion import find_correct
from advjax.core.errors import InputError
from advjax.core.model_checks import check_problem
from advjax.detectors.base import calibration_rank
from advjax.engine import Attack
from advjax.evaluation.detection import Bench, split
from advjax.evaluation.detection.leaderboard import rank
from advjax.evaluation.sampling import attack_order
from advjax.evaluation.verdict.threats import Threat
from advjax.report import folder, leaderboard

_ENTRANT = "A detector of the leaderboard"


def run(job: Job) -> None:
    config, own, plan = job.config, job.config["leaderboard"], job.plan()
    entrants = {name: entrant(job, name) for name in _names(job, own)}
    own["attacks"] = {name: choice for name, choice in own["attacks"].items() if choice}
    for choice in own["attacks"].values():
        _attack(job, choice)
    job.check_output("leaderboard.csv", "leaderboard.md")
    model, data, _ = (sources := Sources(job)).problem(groups.partial(config["model"]))
    check_problem(model, *data)
    if model.random:
        raise InputError("Detectors need a deterministic model; leave out its random defence.")
    order_key, key = jax.random.split(jax.random.key(config["seed"]))
    held = plan.held(len(data.labels))
    calibration_rank(held, plan.fpr)
    most = max(protocol.training_images for _, protocol in entrants.values())
    order = attack_order(data.labels, order_key)
    splits = split(data, order, plan.images, held, sources.spare(), most)

    attacks = {str(name): _attack(job, each, data.images) for name, each in own["attacks"].items()}
    ball = Threat("linf", job.radii(data.images)["linf"])
    with job.checkpoints() as checkpoints:
        bench = Bench(model, splits, attacks, ball, plan.fpr, key, checkpoints)
        # The user's code may read anything, so its figures are kept only until the job ends.
        finished = checkpoints if job.has_own_code else job.cache / "detectors"
        figures = _figures(job, bench, entrants, finished)
        with job.stage_output() as output_directory:
            folder.write_leaderboard(output_directory, figures, job.provenance())
    rows = [table(leaderboard.table(figures)), leaderboard.legend(figures)]
    job.show(leaderboard.headline(figures), *leaderboard.absences(figures), *rows)


def _figures(job: Job, bench: Bench, entrants: dict[str, Any], finished: Path) -> dict[str, Any]:
    splits, attacks, ball = bench.splits, bench.attacks, bench.ball
    correct = max(1, find_correct(bench.model, *splits.test).sum())
    figures: dict[str, Any] = {
        "task": "leaderboard",
        "images": len(splits.indices),
        **ball._asdict(),
    }
    figures |= {"fpr": bench.fpr, "published": job.config["leaderboard"]["published"]}
    figures["attacks"] = {
        name: {
            "settings": dataclasses.asdict(attacks[name]),  # type: ignore[call-overload]
            "examples": len(trial.rows),
            "success": len(trial.rows) / correct,
        }
        for name, trial in bench.trials(bench.model, splits.test).items()
    }
    return figures | {"detectors": rank(bench, entrants, finished, job.config["seed"])}


def _names(job: Job, own: dict[str, Any]) -> list[str]:
    names = own["detectors"] or [name for name, node in groups.GROUPS["detector"].items() if node]
    for name in own["options"]:
        job.choice("detector", name, _ENTRANT)
    return names if isinstance(names, list) else [names]


def entrant(job: Job, name: str) -> Any:
    options = dict(job.config["leaderboard"]["options"].get(name, {}))
    protocol = job.protocol(limited=True, changes=options.pop("protocol", {}))
    return job.detector(job.choice("detector", name, _ENTRANT) | options), protocol


def _attack(job: Job, choice: dict[str, Any], images: Any = None) -> Attack:
    """With `scale`, its radius is that share of the usual one."""
    options = dict(choice)
    name, scale = options.pop("attack", None), options.pop("scale", None)
    node = job.choice("attack", name, "An attack of the leaderboard")
    attack = job.build(node | {"quantize": job.config["leaderboard"]["quantize"]} | options, images)
    if not isinstance(attack, Attack):
        raise InputError(f"The leaderboard needs attacks that learn nothing first, unlike {name}.")
    return attack if scale is None or attack.eps is None else attack.replace(eps=scale * attack.eps)

"""The transfer task: every model attacks every other."""

import functools
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from advjax import models
from advjax.cli.choices import NETWORKS
from advjax.cli.config import GROUPS, partial
from advjax.cli.job import Job, table
from advjax.cli.sources import Sources
from advjax.core.classifier import Classifier
from advjax.core.defense import allows
from advjax.core.errors import InputError, check_choice, check_count
from advjax.core.wrappers import ensemble
from advjax.engine import Attack
from advjax.evaluation.sampling import attack_order
from advjax.evaluation.transfer import TransferMatrix, transfer_matrix
from advjax.report import folder, transfer

_OTHERS = "ensemble of the others"


def run(job: Job) -> None:
    config, others = job.config, job.config["transfer"]["models"]
    check_count("images", config["images"])
    check_choice("transfer.average", config["transfer"]["average"], ("logits", "probabilities"))
    if not isinstance(others, list) or not others:
        raise InputError(f"transfer.models is {others!r}; give a list, such as [mlp,lenet].")
    if not isinstance(job.build(config["attack"]), Attack):
        raise InputError("task=transfer needs an attack that learns nothing first, such as mifgsm.")

    entries = [_source(job, other) for other in others]
    job.check_output()

    node = config["model"]
    own = Path(node["path"]).stem if "path" in node else node.get("name") or job.choices["model"]
    victims: dict[str, Classifier] = {}
    data, sources = None, Sources(job)
    for name, source in [(own, partial(config["model"])), *entries]:
        model, unseen, _ = sources.problem(source, **({"defense": None} if victims else {}))
        # Training may have taken some of a file's images.
        data = unseen if data is None or len(unseen.labels) < len(data.labels) else data
        victims[f"{name} ({len(victims) + 1})" if name in victims else name] = model

    assert data is not None
    order_key, key = jax.random.split(jax.random.key(config["seed"]))
    rows = attack_order(data.labels, order_key)[: config["images"]]
    attack: Any = job.build(config["attack"], data.images)
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        problem = {"images": data.images[rows], "labels": data.labels[rows], "indices": rows}
        matrix = _matrix(attack, victims, config["transfer"]["average"], key=key, **problem)
    figures = transfer.summarise(matrix, attack)
    figures["warnings"] = sorted({str(doubt.message) for doubt in doubts})
    with job.stage_output() as output_directory:
        folder.write_transfer(output_directory, matrix, figures, job.provenance())
    job.show(
        transfer.headline(figures), *figures["warnings"], table(transfer.table(figures), width=12)
    )


def _matrix(
    attack: Attack, victims: dict[str, Classifier], average: str, **problem: Any
) -> TransferMatrix:
    """Each model that shows enough as a source, and if there are enough, the others together."""
    sources = {name: model for name, model in victims.items() if allows(model, attack.access)}
    matrix = transfer_matrix(attack, sources or victims, victims, **problem)
    if len(sources) < 3:
        return matrix
    held_out = []
    for name, victim in victims.items():
        rest = ensemble([model for other, model in sources.items() if other != name], None, average)
        held_out.append(transfer_matrix(attack, {_OTHERS: rest}, {name: victim}, **problem).fooled)
    fooled = np.concatenate([matrix.fooled, np.concatenate(held_out, axis=1)])
    return matrix._replace(sources=(*matrix.sources, _OTHERS), fooled=fooled)


def _source(job: Job, entry: Any) -> tuple[str, Any]:
    """An entry of transfer.models, as its name and what builds or loads it."""
    if not isinstance(entry, str):
        raise InputError(f"transfer.models holds {entry!r}; give names of networks, or files.")
    path = Path(entry).expanduser()
    if node := (entry in NETWORKS and GROUPS["model"][entry]) or job.own_choice("model", entry):
        return entry, partial(node)
    if path.is_file():
        load = models.load_published if path.stem in models.PUBLISHED else models.load
        return path.stem, functools.partial(load, entry)
    if path.is_dir() or (len(path.parts) == 2 and path.suffix != ".safetensors"):
        return entry, functools.partial(models.pretrained, entry)
    names = ", ".join(NETWORKS)
    raise InputError(f"transfer.models holds {entry!r}, which is no file, nor one of {names}.")

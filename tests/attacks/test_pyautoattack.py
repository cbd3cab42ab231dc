"""Given the same random numbers, the members of AutoAttack take pyautoattack's iterates."""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from advjax import attacks
from tests.attacks.iterates import (
    APGD_STEPS,
    LABEL,
    RADII,
    SEEDS,
    SHAPE,
    draw_noise,
    get_key,
    make_problem,
    measure_differences,
    record_runs,
)

PEERS_PYTHON = os.environ.get("ADVJAX_PEERS")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PEERS_PYTHON, reason="set ADVJAX_PEERS to a Python with pyautoattack"),
]


@pytest.fixture(scope="module")
def peer():
    command = [PEERS_PYTHON, "-I", Path(__file__).with_name("pyautoattack_recorder.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield process


def measure_errors(peer, attack, member, draws, version="standard", **settings):
    """The largest difference from pyautoattack in each iterate: [seeds, runs, iterates]."""
    eps, errors = attack.eps or attack.good_enough, []
    case = {"member": member, "settings": settings, "draws": draws, "label": LABEL}
    case["ensemble"] = {"norm": attack.norm.capitalize(), "eps": eps, "version": version}
    if isinstance(attack, attacks.APGD):
        case["apgd_steps"] = attack.steps
    for seed in SEEDS:
        linear_scale = 0.05 if isinstance(attack, attacks.APGD) else 0
        params, image = make_problem(seed, 1 if member == "fab" else 5, linear_scale)
        runs = record_runs(attack, params, image)
        if member in ("fab", "square"):
            runs = runs[:, :-1]  # The engine's last pass is no iterate of theirs.
        case |= {"params": params, "image": image, "iterates": np.concatenate(runs)}
        print(json.dumps(case, default=lambda array: array.tolist()), file=peer.stdin, flush=True)
        expected = np.reshape(json.loads(peer.stdout.readline()), runs.shape)
        errors.append(measure_differences(runs, expected, attack.norm))
    return np.array(errors)


def draw_peer_noise(norm, run_index):
    noise = draw_noise(norm, run_index).transpose(2, 0, 1)
    # On this grid, pyautoattack's L1 projection leaves no rounding error to count as a change.
    return (noise + 1) / 2 if norm == "linf" else np.round(noise * 2**20) / 2**20


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("variant", ["ce", "dlr", "targeted"])
def test_apgd_takes_the_same_iterates(peer, norm, variant):
    version = "rand" if variant == "dlr" else "standard"
    members = attacks.AutoAttack(norm=norm, eps=RADII[norm], version=version).members()
    attack = members[variant != "ce"].replace(steps=APGD_STEPS[norm])
    draws = []
    for run_index in range(attack.runs(6)):
        # Each of the three L1 phases draws a start of its own, and discards it.
        draws += [draw_peer_noise(norm, run_index)] * (
            4 if norm == "l1" and attack.multi_eps else 1
        )
    if variant == "targeted":
        errors = measure_errors(peer, attack, "apgd_targeted", draws, n_target_classes=5)
    else:
        errors = measure_errors(peer, attack, "apgd", draws, version, loss=variant, eot_iter=1)
    assert errors.max() < 2e-5


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("target_classes", [0, 2])
def test_fab_takes_the_same_iterates(peer, norm, target_classes):
    attack = attacks.AutoAttack(norm=norm, eps=RADII[norm] / 20).members()[2]
    attack = attack.replace(target_classes=target_classes, restarts=2)
    draws = [draw_peer_noise(norm, run_index) for run_index in (1, 3)]
    settings = {"targeted": target_classes > 0, "n_target_classes": 2, "n_restarts": 2}
    assert measure_errors(peer, attack, "fab", draws, **settings).max() < 5e-4


@pytest.mark.parametrize(("norm", "rescale"), [("linf", True), ("l2", False), ("l1", False)])
def test_square_takes_the_same_iterates(peer, norm, rescale):
    attack = attacks.AutoAttack(norm=norm, eps=RADII[norm], square_steps=250).members()[3]
    if norm == "linf":
        draws = [jax.random.rademacher(get_key(0), SHAPE[1:]).T > 0]
    else:
        signs, turns = np.asarray(jax.random.rademacher(get_key(0), (2, *SHAPE))) > 0
        draws = [draw for tile in np.ndindex(5, 5) for draw in (turns[tile][0], signs[tile])]
    for step in range(attack.steps):
        values = np.asarray(jax.random.uniform(get_key(step + 2), (6 + SHAPE[-1],)))
        draws += [*values[:2]] if norm == "linf" else [*values[:4], 1 - values[4]]
        draws.append(values[6:])
    settings = {"n_queries": attack.steps, "rescale_schedule": rescale}
    errors = measure_errors(peer, attack.replace(rescale=rescale), "square", draws, **settings)
    # In L1 a window may hold only rounding errors, which the proposal scales to norm 1.
    assert (errors > 1e-4).mean() <= (0.01 if norm == "l1" else 0)

"""What is measured. Shared by both environments, so it imports neither JAX nor PyTorch."""

import json
import sys
import time
from contextlib import redirect_stdout
from typing import NamedTuple

import numpy as np


class Model(NamedTuple):
    architecture: str
    images: int  # Fewer for a costlier model.
    radii: dict
    classes: int = 10


_GREY = {"linf": 0.3, "l2": 2.0, "l1": 10.0}
MODELS = {
    "mnist_lenet5_clean": Model("lenet5", 64, _GREY),
    "cifar10_resnet20": Model("resnet20", 32, {"linf": 8 / 255, "l2": 0.5, "l1": 12.0}),
    "mnist_lenet5_adv": Model("lenet5", 64, _GREY),
    "mnist_cnn_a_adv": Model("cnn_a", 128, _GREY),
    "cifar10_resnet2b": Model("resnet2b", 128, {"linf": 2 / 255, "l2": 0.5, "l1": 12.0}),
}
_PHOTOGRAPHS = {"linf": 4 / 255, "l2": 3.0, "l1": 75.0}
HUB = {
    "timm/resnet18.a1_in1k": Model("timm", 8, _PHOTOGRAPHS, 1000),
    "timm/resnet50.a1_in1k": Model("timm", 4, _PHOTOGRAPHS, 1000),
    "timm/mobilenetv2_100.ra_in1k": Model("timm", 8, _PHOTOGRAPHS, 1000),
    "google/vit-base-patch16-224": Model("transformers", 2, _PHOTOGRAPHS, 1000),
}
MODELS |= HUB


class Case(NamedTuple):
    """`settings` have advjax's names. `share` scales the model's number of images."""

    attack: str
    norm: str
    settings: dict
    peers: str
    share: float = 1
    targeted: bool = False


WITH_RADIUS = {"FGSM", "BIM", "PGD", "MIFGSM", "APGD", "Square"}
CAN_STOP = {"ZOO", "Boundary", "HopSkipJump", "Pointwise"}  # At a distance that is good enough.
_ROUNDS = {"steps": 200, "search_steps": 5, "initial_const": 0.1, "learning_rate": 0.01}
_ROUND = _ROUNDS | {"search_steps": 1, "initial_const": 1.0}
_TIGHTEN = {"steps": 20, "initial_const": 0.1, "learning_rate": 0.01}
_APGD, _FMN = "torchattacks adv-lib art", "foolbox adv-lib"
CASES = {
    "fgsm": Case("FGSM", "linf", {}, "torchattacks foolbox art", 8),
    "bim": Case("BIM", "linf", {"steps": 10}, "torchattacks foolbox art", 4),
    "pgd": Case("PGD", "linf", {"steps": 40}, "torchattacks foolbox adv-lib art", 2),
    "pgd-all-steps": Case("PGD", "linf", {"steps": 20, "stop_early": False}, "torchattacks", 2),
    "mifgsm": Case("MIFGSM", "linf", {"steps": 10}, "torchattacks foolbox art", 4),
    "apgd-linf": Case("APGD", "linf", {"steps": 100, "loss": "ce"}, _APGD),
    "apgd-l2": Case("APGD", "l2", {"steps": 100, "loss": "dlr"}, _APGD),
    "apgd-l1": Case("APGD", "l1", {"steps": 100, "loss": "ce"}, "art autoattack"),
    "apgd-t": Case(
        "APGD", "linf", {"steps": 25, "loss": "dlr", "target_classes": 9}, "torchattacks adv-lib"
    ),
    "cw-l2": Case("CarliniWagner", "l2", _ROUNDS, "foolbox adv-lib", 1 / 4),
    "cw-l2-one-round": Case("CarliniWagner", "l2", _ROUND, "torchattacks", 1 / 2),
    "cw-linf": Case("CarliniWagner", "linf", _TIGHTEN, "adv-lib art", 1 / 8),
    "cw-l0": Case("CarliniWagner", "l0", _TIGHTEN, "art", 1 / 8),
    "deepfool-l2": Case("DeepFool", "l2", {"steps": 50}, "torchattacks foolbox adv-lib art"),
    "deepfool-linf": Case("DeepFool", "linf", {"steps": 50}, "foolbox adv-lib"),
    "jsma": Case("JSMA", "l0", {"gamma": 0.1}, "art torchattacks", 1 / 8, targeted=True),
    "ddn": Case("DDN", "l2", {"steps": 300}, "foolbox adv-lib", 1 / 2),
    "fmn-linf": Case("FMN", "linf", {"steps": 300, "step_size": 10.0}, _FMN, 1 / 2),
    "fmn-l2": Case("FMN", "l2", {"steps": 300, "step_size": 1.0}, _FMN, 1 / 2),
    "fmn-l1": Case("FMN", "l1", {"steps": 300, "step_size": 1.0}, _FMN, 1 / 2),
    "fmn-l0": Case("FMN", "l0", {"steps": 300, "step_size": 5.0}, _FMN, 1 / 2),
    "sigma-zero": Case("SigmaZero", "l0", {"steps": 300}, "adv-lib", 1 / 2),
    "fab-linf": Case("FAB", "linf", {"steps": 20}, "torchattacks adv-lib", 1 / 2),
    "fab-l2": Case("FAB", "l2", {"steps": 20}, "torchattacks adv-lib", 1 / 2),
    "fab-l1": Case("FAB", "l1", {"steps": 20}, "torchattacks adv-lib", 1 / 2),
    "zoo": Case(
        "ZOO",
        "l2",
        _ROUND | {"steps": 60, "initial_const": 10.0, "learning_rate": 0.1},
        "art",
        1 / 16,
    ),
    "one-pixel": Case(
        "OnePixel", "l0", {"pixels": 3, "steps": 10, "population": 45}, "torchattacks", 1 / 2
    ),
    "square-linf": Case("Square", "linf", {"steps": 500}, "torchattacks art"),
    "square-l2": Case("Square", "l2", {"steps": 500}, "torchattacks art"),
    "square-l1": Case("Square", "l1", {"steps": 500}, "autoattack"),
    "boundary": Case("Boundary", "l2", {"steps": 1000}, "foolbox art", 1 / 4),
    "hopskipjump-l2": Case("HopSkipJump", "l2", {"steps": 5}, "foolbox art", 1 / 4),
    "hopskipjump-linf": Case("HopSkipJump", "linf", {"steps": 5}, "foolbox art", 1 / 4),
    "pointwise": Case("Pointwise", "l0", {"queries": 1000}, "foolbox", 1 / 8),
}
MUTATION_PEERS, MUTATION_IMAGES, MUTANTS = ("pytorch", "pytorch-retiring"), 256, 500
_LONG_CALL = 1.5


def settings_of(job):
    case = CASES[job["case"]]
    radius = {"eps": MODELS[job["model"]].radii[case.norm]} if case.attack in WITH_RADIUS else {}
    return {"norm": case.norm} | radius | case.settings | job.get("overrides", {})


def likely_passes(case):
    """For one image, roughly: enough to tell a row that is hopeless on a large model."""
    settings = {"steps": 1} | case.settings
    if case.attack in WITH_RADIUS - {"Square"} | {"DeepFool"} and settings.get("stop_early", True):
        return min(2 * settings["steps"] + 2, 20)
    wide = {"ZOO": 256, "HopSkipJump": 200, "OnePixel": 45, "JSMA": 200, "FAB": 4}
    each = wide.get(case.attack, 1 if case.attack in ("Square", "Boundary") else 2)
    return settings.get("queries", each * settings["steps"] * settings.get("search_steps", 1))


def problem_of(job):
    """The images in [0, 1], their labels, and any targets."""
    data = np.load(job["data"])
    rows = job.get("indices") or slice(job["images"])
    images, labels = (data[name][rows] for name in ("images", "labels"))
    targeted = job["case"] in CASES and CASES[job["case"]].targeted
    labels = labels.astype(np.int64)
    targets = (labels + 1) % MODELS[job["model"]].classes if targeted else None
    return images.astype(np.float32) / 255, labels, targets


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def measure(call, must_repeat, patience=0.5):
    """The output, the first call's seconds, and the best of `patience` seconds of warm calls.

    A warmed-up PyTorch compiles nothing, so unless `must_repeat`, a long first call counts as warm.
    """
    (output, cold), warm = timed(call), []
    while sum(warm) < patience and (must_repeat or cold < _LONG_CALL):
        warm.append(timed(call)[1])
    return output, {"cold": cold, "warm": min(warm, default=cold)}


def over_seeds(job, attempt, strength_of, must_repeat):
    """The times of `attempt(seed)` at seed 0, and its mean strength over the job's seeds."""
    first, times = measure(lambda: attempt(0), must_repeat)
    found = [strength_of(first), *(strength_of(attempt(seed)) for seed in range(1, job["seeds"]))]
    return times | {name: float(np.mean([each[name] for each in found])) for name in found[0]}


def strength(job, clean, adversarial, predict, labels, targets):
    """Success and median distance over the correctly classified images; failures are infinite."""
    settings, predicted = settings_of(job), predict(adversarial)
    fooled = predicted != labels if targets is None else predicted == targets
    # Foolbox's C&W returns a black image when it fails, which a model also gets wrong.
    fooled &= adversarial.reshape(len(clean), -1).any(axis=1)
    fooled &= ((adversarial >= -1e-6) & (adversarial <= 1 + 1e-6)).reshape(len(clean), -1).all(1)
    change = (adversarial - clean).reshape(len(clean), -1)
    change = np.where(np.abs(change) < 1e-6, 0, change)  # A round trip through tanh is no change.
    distance = np.linalg.norm(change, float(settings["norm"].removeprefix("l")), axis=1)
    fooled &= distance <= settings.get("eps", np.inf) * (1 + 1e-3)
    correct = predict(clean) == labels
    median = np.median(np.where(fooled, distance, np.inf)[correct])
    return {"success": float(fooled[correct].mean()), "median": float(median)}


def serve(answer):
    """Answers each line of JSON on the standard input with one on the standard output."""
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            figures = answer(json.loads(line))
        print(json.dumps(figures), flush=True)

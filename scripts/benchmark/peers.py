"""Measures the peers, in their own environment: jobs in, as JSON, and figures out."""

import math
import signal

import cases
import numpy as np
import peer_attacks
import pyautoattack
import torch
import torch_models
import torch_training
import torchattacks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False  # advjax runs at full precision too.


class Counted(torch.nn.Module):
    """Counts the images that go through a model, forwards and backwards.

    It also sets their memory layout, since some attacks go silently wrong on channels-last images.
    """

    def __init__(self, model, layout):
        super().__init__()
        self.model, self.layout, self.passes = model, layout, [0]

    def forward(self, x):
        logits = self.model(x.float().contiguous(memory_format=self.layout))
        self._count(logits)
        if logits.requires_grad:
            logits.register_hook(self._count)
        return logits

    def _count(self, rows):
        self.passes[0] += len(rows)


def load(job, images, channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = torch_models.load(job["architecture"], job["weights"], job["mean"], job["std"])
    images = torch.tensor(images).permute(0, 3, 1, 2).to(DEVICE).contiguous()
    model = Counted(model.to(DEVICE, memory_format=layout), layout).eval()
    model.classes = cases.MODELS[job["model"]].classes
    return model, images


def in_batches(function, size, *arrays):
    parts = zip(*(array.split(size) for array in arrays), strict=True)
    return torch.cat([function(*part).detach() for part in parts])


def tune(job):
    """The memory layout and batch size at which PyTorch takes its fastest step."""
    images, labels, _ = cases.problem_of(job)
    timings, y = [], torch.tensor(labels, device=DEVICE)
    large = job["model"] in cases.HUB and DEVICE == "cpu"
    for channels_last in (False, True):
        model, x = load(job, images, channels_last)
        attack = torchattacks.PGD(model, steps=1 if large else 2)
        for size in (2, 8) if large else (32, 64, 128, 256):
            _, times = cases.measure(
                lambda a=attack, n=size, x=x: in_batches(a, n, x, y).cpu(), must_repeat=True
            )
            timings.append((times["warm"], channels_last, size))
    _, channels_last, size = min(timings)
    return {"channels_last": channels_last, "batch_size": size}


def time_attack(job):
    images, labels, targets = cases.problem_of(job)
    (model, x), size = load(job, images, job["channels_last"]), job["batch_size"]
    case = cases.CASES[job["case"]]
    goals = torch.tensor(labels if targets is None else targets, device=DEVICE)
    attack = peer_attacks.build(
        job["library"], case.attack, model, cases.settings_of(job), x[:size]
    )

    def attempt(seed):
        torch.manual_seed(seed)
        np.random.seed(seed)
        if hasattr(attack, "seed"):  # torchattacks reseeds from its own.
            attack.seed = seed
        model.passes[0] = 0
        return in_batches(attack, size, x, goals).cpu().numpy(), model.passes[0] / len(x)

    def predict(images):
        logits = in_batches(model, size, torch.tensor(images, device=DEVICE))
        return logits.argmax(1).cpu().numpy()

    def strength(output):
        found, passes = output
        return {"passes": passes} | cases.strength(
            job, x.cpu().numpy(), found, predict, labels, targets
        )

    return cases.over_seeds(job, attempt, strength, must_repeat=False)


@torch.inference_mode()
def time_mutation(job):
    """The sequential test on advjax's mutants: all images to each, or only the undecided."""
    stored = np.load(job["mutants"])
    model, x = load(job, stored["images"], job["channels_last"])
    x = x.contiguous(memory_format=model.layout)
    network = getattr(model.model, "network", model.model)
    mutants = [[] for _ in range(cases.MUTANTS)]
    for name in filter(lambda name: name.startswith("layer:"), stored.files):
        layer = network.get_submodule(name.removeprefix("layer:"))
        for mutant, units in zip(mutants, torch.tensor(stored[name], device=DEVICE), strict=True):
            if units.any():
                mutant += [(tensor, units.nonzero()[:, 0]) for tensor in layer.parameters()]

    low, high = 0.9 * float(stored["clean_rate"]), 1.1 * float(stored["clean_rate"])
    up, down, bound = math.log(high / low), math.log((1 - high) / (1 - low)), math.log(0.95 / 0.05)

    def predict(images):
        return in_batches(lambda batch: model(batch).argmax(1), job["batch_size"], images)

    def negate(mutant):
        for tensor, units in mutant:
            tensor[units] *= -1

    def verdicts():
        original, evidence = predict(x), torch.zeros(len(x), dtype=torch.float64, device=DEVICE)
        for mutant in mutants:
            undecided = evidence.abs() < bound
            if not undecided.any():
                break
            negate(mutant)
            retiring = job["library"] == "pytorch-retiring"
            labels = predict(x[undecided]) if retiring else predict(x)[undecided]
            negate(mutant)
            evidence[undecided] += torch.where(labels != original[undecided], up, down)
        return (evidence >= bound).tolist()

    flags, times = cases.measure(verdicts, must_repeat=False)
    return times | {"flags": flags}


def time_autoattack(job):
    images, labels, _ = cases.problem_of(job)
    (model, x), y = load(job, images, job["channels_last"]), torch.tensor(labels, device=DEVICE)
    ball = {"norm": job["norm"].capitalize(), "eps": job["eps"]}
    attack = pyautoattack.AutoAttack(model, **ball, seed=job["seed"], device=DEVICE)
    # Its usual 250 spreads Square's Python over more images than a smaller batch would.
    (_, predicted), seconds = cases.timed(
        lambda: attack.run_standard_evaluation(x, y, batch_size=250)
    )
    return {"survivors": int((predicted == y).sum()), "seconds": seconds}


def time_training(job):
    """The best of two epochs in each memory layout."""

    images, labels, _ = cases.problem_of(job)
    y = torch.tensor(labels).long().to(DEVICE)

    def seconds(channels_last):
        model, x = load(job, images, channels_last)
        return min(cases.timed(lambda: torch_training.epoch(model, x, y, job))[1] for _ in "ab")

    return {"seconds": min(seconds(False), seconds(True))}


def answer(job):
    if job["case"] == "training":
        return time_training(job)
    if job["case"] == "autoattack":
        return time_autoattack(job)
    if job["case"] == "tune":
        return tune(job)
    signal.alarm(job["time_limit"] * job["seeds"])
    try:
        figures = time_mutation(job) if job["case"] == "mutation" else time_attack(job)
    except Exception as error:  # A peer's failure is a finding, and the table shows it.
        return {"error": f"{type(error).__name__}: {error}"}
    finally:
        signal.alarm(0)
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"
    return figures | {"device": device, "version": f"PyTorch {torch.__version__}"}


def give_up(*_):
    raise TimeoutError


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, give_up)
    cases.serve(answer)

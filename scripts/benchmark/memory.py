"""Each attack's peak memory on a 224×224×3 image, beyond that of the model and its gradient.

It runs a few steps of each at otherwise default settings, with 1,000 classes and with 2.
"""

import argparse
import multiprocessing
import resource
import sys

import jax
import numpy as np
from flax import nnx

import advjax
from advjax import attacks

SHAPE = (224, 224, 3)
RADII = {"linf": 1e-4, "l2": 1e-2, "l1": 0.1}
SHORT = {
    "FGSM": {},
    "AutoAttack": {"steps": 3, "square_steps": 3},
    "Substitute": {"rounds": 3, "epochs": 1},
    "OnePixel": {"steps": 1},
    "HopSkipJump": {"queries": 300},
    "Boundary": {"queries": 100},
    "Pointwise": {"queries": 300},
    "ZOO": {"steps": 2, "search_steps": 1},
    "CarliniWagner": {"steps": 1},
    "LBFGS": {"steps": 3, "search_steps": 2},
}


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(job):
    name, norm, classes = job
    key, kind = jax.random.key(0), getattr(attacks, name)
    network = {"widths": (32, 32, 64), "blocks": 1, "strides": (2, 2, 2)}
    module = nnx.jit(lambda: advjax.models.ResNet(SHAPE, classes, rngs=nnx.Rngs(0), **network))()
    module.eval()
    model = advjax.Classifier.from_flax(module)
    images = np.random.default_rng(0).integers(0, 256, (150, *SHAPE), np.uint8)
    labels = np.resize(advjax.predict(model, images[:1]), len(images))
    jax.jit(jax.grad(lambda x: model(x).sum()))(images[:1] / np.float32(255)).block_until_ready()
    before = peak_megabytes()

    fields = kind.__dataclass_fields__
    settings = SHORT.get(name, {"steps": 3}) | ({"norm": norm} if "norm" in fields else {})
    attack = kind(**settings | ({"eps": RADII[norm]} if "eps" in fields else {}))
    if hasattr(attack, "fit"):
        attack = attack.fit(model, images, labels, key=key, progress=False)
    advjax.run(attack, model, images[:1], labels[:1], key=key, progress=False)
    return f"{name} {norm} with {classes} classes: {peak_megabytes() - before:.0f} MB"


if __name__ == "__main__":
    names = [name for name in attacks.__all__ if name != "Transfer"]  # Substitute makes one.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attacks", nargs="+", choices=names, default=names)
    parser.add_argument("--classes", nargs="+", type=int, default=[1000, 2])
    parser.add_argument("--all-norms", action="store_true")
    options = parser.parse_args()
    jobs = [
        (name, norm, classes)
        for name in options.attacks
        for kind in [getattr(attacks, name)]
        for norm in (getattr(kind, "norms", None) if options.all_norms else None) or [kind.norm]
        for classes in options.classes
    ]
    # A process for each, since a peak never falls.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for line in pool.imap(measure, jobs):
            print(line, flush=True)

"""Times the detectors' scores against the model's own pass. See docs/benchmarks.md."""

import argparse
import resource
from pathlib import Path

import cases
import jax
import numpy as np
import tables

import advjax
from advjax import data, detectors, models
from advjax.detectors.parts.store import Store

KEY = jax.random.key(0)
# Those that need one pass through the classifier, or none. Training does not change their cost.
CHEAP = [
    detectors.PCA(),
    detectors.Softmax(),
    detectors.ActivationKNN(),
    detectors.IDefender(),
    detectors.TabooTrap(steps=1, batch_size=2),
    detectors.LogitReconstruction(steps=1, retrain=False),
    detectors.KernelDensity(),
    detectors.LID(),
    detectors.NNIF(),
    detectors.GaussianProcess(),
    detectors.ExtraClass(steps=1, batch_size=2),
    detectors.BinaryClassifier(steps=1),
    detectors.Subnetwork(steps=1, batch_size=2, dynamic=False),
    detectors.SafetyNet(),
    detectors.FeatureDistance(steps=1),
    detectors.Mahalanobis(),
]
STORED = 50_000


def seconds(function, *arguments):
    return cases.measure(lambda: np.asarray(function(*arguments)), True, 1.0)[1]["warm"]


def grown(store):
    """With its points repeated; their values do not change the cost of a search."""
    points = store.at(np.arange(STORED) % int((store.labels >= 0).sum()))
    noise = np.random.default_rng(0).normal(0, 0.1, points.points.shape)
    return Store.of(points.points + noise, points.labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--assets", required=True, type=Path, help="holds models/ and data/")
    assets = parser.parse_args().assets
    model = models.load_published(assets / "models" / "cifar10_resnet20.safetensors")
    images, labels = data.npz(assets / "data" / "cifar10_test.npz")
    problem, timed = (model, images[:2000], labels[:2000]), images[-512:]
    examples = advjax.run(advjax.attacks.FGSM(eps=8 / 255), model, images[:400], labels[:400])

    costs, growth = [], []
    for detector in CHEAP:
        fitted, name = (
            detector.fit(*problem, key=KEY, adversarial=examples),
            type(detector).__name__,
        )
        ratio = seconds(fitted.score, timed) / seconds(advjax.predict, model, timed)
        costs.append({"Detector": f"`{name}`", "Time over a forward pass": f"{ratio:.2f}"})
        if hasattr(fitted, "store"):
            large, row = fitted.replace(store=grown(fitted.store)), {"Detector": f"`{name}`"}
            for count in (500, 5000):
                row[f"{count:,} images"] = f"{seconds(large.score, images[:count]):.2f} s"
            row["Peak memory"] = (
                f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"
            )
            growth.append(
                row | {"Model alone": f"{seconds(advjax.predict, model, images[:5000]):.2f} s"}
            )
    print(tables.table(costs), f"With {STORED:,} stored points:", tables.table(growth), sep="\n\n")

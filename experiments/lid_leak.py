"""LID's AUROC on CIFAR-10 with fixed references, and with the paper's, which leak."""

import argparse
from pathlib import Path

import jax
import numpy as np

import advjax
from advjax import attacks, data, detectors, models
from advjax.detectors.parts.heads import Logistic

BATCH, FITTED, TESTED = 100, 300, 200
ATTACKS = {
    "FGSM": attacks.FGSM(eps=8 / 255),
    "PGD": attacks.PGD(eps=8 / 255, steps=10, stop_early=False),
    "DeepFool": attacks.DeepFool(),
}


def leaky_features(fitted, images, originals):
    """Each batch's references are its own clean originals."""
    batches = [slice(start, start + BATCH) for start in range(0, len(images), BATCH)]
    return np.concatenate([fitted.published_features(images[b], originals[b]) for b in batches])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--assets", required=True, type=Path, help="holds models/ and data/")
    assets, key = parser.parse_args().assets, jax.random.key(0)
    model = models.load_published(assets / "models" / "cifar10_resnet20.safetensors")
    images, labels = (part[:1500] for part in data.npz(assets / "data" / "cifar10_test.npz"))
    correct = advjax.predict(model, images) == labels
    images, labels, count = images[correct], labels[correct], FITTED + TESTED

    for name, attack in ATTACKS.items():
        result = advjax.run(attack, model, images[:count], labels[:count], key=key)
        early, broken = np.arange(count) < FITTED, result.broken
        fitted = detectors.LID(layers=19).fit(
            model, images, labels, key=key, adversarial=result.images[early & broken]
        )
        sides = images[:count], result.images
        clean, fooling = (fitted.score(side) for side in sides)
        honest = detectors.auroc(clean[~early], fooling[~early & broken])
        clean, fooling = (leaky_features(fitted, side, sides[0]) for side in sides)
        head = Logistic.fit(clean[early], fooling[early & broken])
        leaky = detectors.auroc(head(clean[~early]), head(fooling[~early & broken]))
        print(
            f"{name}: {honest:.1%} with fixed references, {leaky:.1%} with the paper's", flush=True
        )

"""A small CNN with dropout, real digits at 14×14, and every detector fitted on them once."""

import functools

import numpy as np
from flax import nnx

import advjax
from advjax import attacks, data, models, training
from advjax import detectors as d
from tests.problems import KEY

EPS = 0.3
CLASSES = 4
# With the attack that each is known to catch: a large one, or one that stops at the boundary.
CATALOGUE = {
    "PCA": (d.PCA(), "large"),
    "Softmax": (d.Softmax(), "close"),
    "ActivationKNN": (d.ActivationKNN(), "close"),
    "Mutation": (d.Mutation(mutants=30), "close"),
    "FeatureSqueezing": (d.FeatureSqueezing(), "close"),
    "MagNet": (d.MagNet(steps=150, batch_size=16), "large"),
    "AdaptiveDenoising": (d.AdaptiveDenoising(), "close"),
    "DefenseGAN": (
        d.DefenseGAN(
            steps=1200,
            batch_size=16,
            learning_rate=6e-3,
            width=4,
            latent=8,
            restarts=2,
            latent_steps=15,
            latent_learning_rate=3,  # The default oscillates on so small a generator.
        ),
        "large",
    ),
    "GANomaly": (
        d.GANomaly(steps=200, batch_size=16, learning_rate=3e-3, width=2, latent=8),
        "large",
    ),
    "IDefender": (d.IDefender(components=8), "close"),
    "TabooTrap": (d.TabooTrap(steps=400, batch_size=16, learning_rate=3e-3), "large"),
    "UnMask": (d.UnMask(steps=200, batch_size=16, learning_rate=0.01, widths=(4,)), "close"),
    "LogitReconstruction": (d.LogitReconstruction(steps=200, batch_size=16), "large"),
    "KernelDensity": (d.KernelDensity(), "close"),
    "BayesianUncertainty": (d.BayesianUncertainty(draws=20), "close"),
    "LID": (d.LID(), "large"),
    "NNIF": (d.NNIF(points=20, layers=2), "close"),
    "GaussianProcess": (d.GaussianProcess(points=100), "close"),
    "ExtraClass": (d.ExtraClass(steps=200, batch_size=16, learning_rate=0.05), "large"),
    "BinaryClassifier": (d.BinaryClassifier(steps=100, batch_size=8, widths=(4,)), "large"),
    "GAT": (
        d.GAT(steps=100, batch_size=8, learning_rate=5e-3, attack_steps=2, widths=(), hidden=16),
        "close",
    ),
    "Subnetwork": (
        d.Subnetwork(steps=200, batch_size=8, learning_rate=0.01, width=4, attack_steps=2),
        "large",
    ),
    "SafetyNet": (d.SafetyNet(), "close"),
    "FeatureDistance": (d.FeatureDistance(steps=100, hidden=8), "close"),
    "Mahalanobis": (d.Mahalanobis(), "large"),
    "Ensemble": (d.Ensemble(members=[d.Softmax(), d.KernelDensity()], combine="logistic"), "close"),
}
# Which of seven strokes each digit has on a display.
STROKES = np.array(
    [[1, 1, 1, 0, 1, 1, 1], [0, 0, 1, 0, 0, 1, 0], [1, 0, 1, 1, 1, 0, 1], [1, 0, 1, 1, 0, 1, 1]]
)


def digits(split):
    images, labels = data.digits(split)
    return images[labels < CLASSES, ::2, ::2], labels[labels < CLASSES]


@functools.cache
def problem():
    """The model, its training data, and 600 test images with their labels."""
    train, test = digits("train"), digits("test")
    sizes = {"channels": (4, 8), "hidden": 16, "downsample": "stride"}
    module = nnx.jit(lambda: models.LeNet((14, 14, 1), CLASSES, **sizes, rngs=nnx.Rngs(0)))()
    return training.fit(module, *train, key=KEY, epochs=15, learning_rate=0.01), train, test


def examples(model, kind, images, labels):
    """PGD's examples; those that are close are drawn back along their path, to the boundary."""
    result = advjax.run(attacks.BIM(eps=EPS, steps=10, stop_early=False), model, images, labels)
    clean, moved, labels = (
        x[result.broken] for x in (images / np.float32(255), result.images, labels)
    )
    if kind == "large":
        return moved
    shares = np.linspace(0, 1, 41, dtype=np.float32)[:, None, None, None, None]
    path = np.clip(clean + shares * (moved - clean), 0, 1)
    fooled = advjax.predict(model, path.reshape(-1, 14, 14, 1)).reshape(41, -1) != labels
    return path[fooled.argmax(axis=0), np.arange(len(labels))]


@functools.cache
def lessons(kind):
    model, (images, labels), _ = problem()
    return examples(model, kind, images[:200], labels[:200])


@functools.cache
def fresh(kind, retrained_by=None):
    """Examples from test images, against the shared model or a detector's own."""
    model, _, (images, labels) = problem()
    model = fitted(retrained_by).model if retrained_by else model
    return examples(model, kind, images[:200], labels[:200])


@functools.cache
def fitted(name):
    (detector, kind), (model, (images, labels), _) = CATALOGUE[name], problem()
    extra = {"parts": STROKES[labels]} if name == "UnMask" else {}
    return detector.fit(model, images, labels, key=KEY, adversarial=lessons(kind), **extra)

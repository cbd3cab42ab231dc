"""Times PGD with each of the CPU's jaxpr rewrites switched off. See docs/benchmarks.md."""

import argparse
import contextlib
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import tables
from jax.extend.core import primitives

import advjax
from advjax.core import kernels

POOLING = (
    primitives.reduce_window_max_p,
    primitives.reduce_window_sum_p,
    primitives.select_and_scatter_add_p,
)


def remove_rules(*names):
    kept = {name: rule for name, rule in kernels._RULES.items() if name not in names}
    return mock.patch.dict(kernels._RULES, kept, clear=True)


VARIANTS = {
    "All rewrites": contextlib.nullcontext,
    "No convolutions": lambda: remove_rules(primitives.conv_general_dilated_p),
    "No depthwise": lambda: mock.patch.object(kernels, "_is_depthwise", lambda *_, **__: False),
    "No pooling": lambda: remove_rules(*POOLING),
}
# Each model's image shape and count, and the variants that change its program.
MODELS = {
    "mnist_cnn_a_adv": ((28, 28, 1), 512, ("convolutions",)),
    "mnist_lenet5_adv": ((28, 28, 1), 128, ("convolutions", "pooling")),
    "cifar10_resnet2b": ((32, 32, 3), 512, ("convolutions",)),
    "cifar10_resnet20": ((32, 32, 3), 16, ("convolutions",)),
    "timm/resnet18.a1_in1k": ((224, 224, 3), 2, ("pooling",)),
    "timm/mobilenetv2_100.ra_in1k": ((224, 224, 3), 2, ("depthwise",)),
}


def time_attack(model, images, labels):
    """The seconds of the first call, and of the fastest of three more."""
    attack, seconds = advjax.attacks.PGD(eps=1e-6, steps=10, stop_early=False), []
    jax.clear_caches()
    for _ in range(4):
        start = time.perf_counter()
        advjax.run(attack, model, images, labels, key=jax.random.key(0), progress=False)
        seconds.append(time.perf_counter() - start)
    return seconds[0], min(seconds[1:])


def measure_model(name, assets):
    shape, image_count, rewrites = MODELS[name]
    if "/" in name:
        model = advjax.models.pretrained(name)
    else:
        model = advjax.models.load_published(assets / "models" / f"{name}.safetensors")
    images = np.random.default_rng(0).random((image_count, *shape), np.float32)
    labels, row = advjax.predict(model, images), dict.fromkeys(VARIANTS, "")
    for variant in ("All rewrites", *(f"No {rewrite}" for rewrite in rewrites)):
        with VARIANTS[variant]():
            cold, warm = time_attack(model, images, labels)
        row[variant] = f"{1000 * warm:.0f} ms ({cold:.1f} s)"
    return {"Model": f"`{name}`"} | row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--assets", required=True, type=Path, help="holds models/")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    print(tables.table([measure_model(name, options.assets) for name in options.models]))

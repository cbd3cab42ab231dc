"""A small smooth model that records every input, for step-by-step comparisons."""

import jax
import jax.numpy as jnp
import numpy as np

from advjax import Classifier
from tests.problems import KEY

SHAPE, CLASS_COUNT, LABEL = (11, 11, 2), 6, 0
RADII = {"linf": 0.05, "l2": 1.0, "l1": 4.0}
# In L2 a longer run converges, and then float32 rounding decides whether its loss increases.
APGD_STEPS = {"linf": 100, "l2": 34, "l1": 100}
# With seed 1, APGD revisits an L1 iterate, and rounding selects which visit has the higher loss.
SEEDS = (0, 2, 3)
_RECORDED = []


def make_problem(seed, margin, linear_scale=0):
    """Weights, and an image that touches 0 and 1 and whose label leads by `margin`.

    Pixels are multiples of 1/256, so that no implementation counts a rounding error as a change.
    `linear_scale` adds a linear term that the gradient omits. Without it, APGD's losses near a
    maximum are so close that float32 rounding selects the best iterate.
    """
    rng = np.random.default_rng(seed)
    image = np.clip(rng.integers(-30, 286, SHAPE) / 256, 0, 1).astype(np.float32)
    w1 = rng.normal(size=(image.size, 32)).astype(np.float32) / 3
    w2 = rng.normal(size=(32, CLASS_COUNT)).astype(np.float32) / 10
    w3 = rng.normal(size=(image.size, CLASS_COUNT)).astype(np.float32) * linear_scale
    logits = np.append(margin, -np.arange(CLASS_COUNT - 1) / 8)
    bias = logits - np.tanh((image.ravel() - 0.5) @ w1) @ w2 - (image.ravel() - 0.5) @ w3
    return {"w1": w1, "w2": w2, "w3": w3, "b": bias.astype(np.float32)}, image


def _record_and_classify(params, images):
    pixels = images.reshape(len(images), -1)
    jax.debug.callback(lambda rows: _RECORDED.extend(np.array(rows)), pixels, ordered=True)
    offsets = params["b"] + jax.lax.stop_gradient((pixels - 0.5) @ params["w3"])
    return jnp.tanh((pixels - 0.5) @ params["w1"]) @ params["w2"] + offsets


def record_runs(attack, params, image):
    """The model's inputs [runs, inputs per run, values] during an attack that never stops early."""
    model = Classifier.from_fn(_record_and_classify, params)
    loop, batch = attack.bind(model, image[None], np.array([LABEL]), KEY, None, None)
    jax.effects_barrier()
    _RECORDED.clear()
    result = jax.device_get(loop.replace(slots=1, widest=1).solve(batch))
    jax.effects_barrier()
    assert len(_RECORDED) == result.forward_passes[0]
    # The first input is the clean image, and the last may confirm a success.
    inputs, run_count = np.array(_RECORDED[1:], np.float64), attack.runs(CLASS_COUNT)
    inputs = inputs[: len(inputs) - int(result.success[0])]
    return inputs.reshape(run_count, -1, image.size)


def measure_differences(actual, expected, norm):
    """The largest difference in each iterate.

    In Linf it excludes two values, since rounding may flip the sign of a gradient entry near 0.
    """
    return np.sort(np.abs(actual - expected))[..., -3 if norm == "linf" else -1]


def get_key(index):
    """The key that call number `index` of `oracle.key()` returns in `record_runs`."""
    return jax.random.fold_in(jax.random.fold_in(KEY, 0), index + 1)


def draw_noise(norm, run_index):
    """The noise from which run `run_index` of APGD or FAB derives its start."""
    if norm == "linf":
        return np.asarray(jax.random.uniform(get_key(run_index), SHAPE, minval=-1), np.float64)
    return np.asarray(jax.random.normal(get_key(run_index), SHAPE), np.float64)

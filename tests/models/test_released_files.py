"""The files in released/ were written by commit 7fc3c25, with JAX 0.10.2 and Flax 0.12.8.

Their weights are random, and the expected values are that commit's outputs.
"""

from pathlib import Path

import jax
import numpy as np
import pytest

from advjax import detectors, models

DIRECTORY = Path(__file__).parent / "released"
IMAGES = np.linspace(0, 1, 32, dtype=np.float32).reshape(2, 4, 4, 1)
EXPECTED_LOGITS = {
    "mlp": [[0.8021, 0.14231], [10.17586, -1.37011]],
    "lenet": [[-0.43113, 0.77003], [-0.46959, 1.08252]],
    "resnet": [[-0.65413, -0.45144], [-0.63132, -0.4525]],
    "preact_resnet": [[0.34444, -0.48334], [0.51623, -0.66381]],
    "defended": [[0.66714, -0.12355], [10.18782, -0.92077]],
    "guarded": [[-0.43113, 0.77003, -0.41695], [-0.46959, 1.08252, -0.89482]],
}


@pytest.mark.parametrize("name", EXPECTED_LOGITS)
def test_a_released_model_file_gives_the_same_logits(name):
    logits = jax.jit(lambda model: model(IMAGES))(models.load(DIRECTORY / f"{name}.safetensors"))
    np.testing.assert_allclose(logits, EXPECTED_LOGITS[name], rtol=1e-4, atol=1e-4)


def test_a_released_detector_file_gives_the_same_scores():
    scores = detectors.load(DIRECTORY / "detector.safetensors").score(IMAGES)
    np.testing.assert_allclose(scores, [-2.15771, -6.01075], rtol=1e-4)

"""Settings for the tests and the docstrings' examples."""

import gc
import itertools

import jax
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
gc.set_threshold(200_000, 20, 100)  # Tracing makes many objects, and few cycles.
# These run with XLA's default optimisations, as users do.
_OPTIMISED_TESTS = (
    "tests/certify/",
    "tests/core/test_gradients.py",
    "tests/core/test_kernels.py",
    "tests/engine/",
    "tests/evaluation/test_verdict.py",
    "tests/test_device.py",
    "tests/test_masked_logits.py",
    "tests/test_precision.py",
)
_TESTS_RUN = itertools.count(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps a file's tests in one process, where they share fixtures and compiled code."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_runtest_setup(item):
    """On small models, optimising the code takes longer than running it."""
    is_optimised = item.get_closest_marker("heavy") or item.nodeid.startswith(_OPTIMISED_TESTS)
    jax.config.update("jax_disable_most_optimizations", not is_optimised)
    # Each compiled program holds memory maps, and Linux allows a process only 65,530.
    if next(_TESTS_RUN) % 150 == 0:
        jax.clear_caches()
        gc.collect()

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from advjax.cli import compilation_cache


def compile_program(cache_directory):
    """Returns the number of cache hits for a new function with a fixed program."""
    events = []

    def record_event(event, **_):
        events.append(event)

    reset_cache()
    compilation_cache.enable_cache(cache_directory)
    jax.monitoring.register_event_listener(record_event)
    try:
        assert float(jax.jit(lambda x: 3 * x + 1)(np.float32(2))) == 7
    finally:
        jax.monitoring.unregister_event_listener(record_event)
        jax.config.update("jax_compilation_cache_dir", None)
        reset_cache()
    return events.count("/jax/compilation_cache/cache_hits")


@pytest.mark.parametrize(
    ("damage", "is_indexed"),
    [
        (lambda content: b"", False),
        (lambda content: content[:-9], False),
        (lambda content: bytes(len(content)), False),
        (lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], True),
    ],
)
def test_a_damaged_entry_is_rebuilt(damage, is_indexed, tmp_path):
    assert compile_program(tmp_path) == 0
    if is_indexed:
        compilation_cache.verify_entries(tmp_path)
    (entry,) = (tmp_path / "compiled").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compile_program(tmp_path) for _ in range(2)] == [0, 1]


def test_an_intact_entry_survives_a_copy_and_a_damaged_index(tmp_path):
    compile_program(tmp_path)
    compilation_cache.verify_entries(tmp_path)
    next((tmp_path / "compiled").iterdir()).touch()
    assert compile_program(tmp_path) == 1
    (tmp_path / "compiled.index").write_text("{")
    assert compile_program(tmp_path) == 1

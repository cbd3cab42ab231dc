import contextlib

import jax


@contextlib.contextmanager
def nothing_compiled():
    """Fails if any thread compiles a program."""
    events = []

    def note(event, *_, **details):
        events.extend([details] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not events, events

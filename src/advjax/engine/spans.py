"""Drives the loop from the host: in spans, on every lane, with progress and checkpoints."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from advjax.core.devices import pad_rows, progress_bar, rows_per_span, spread
from advjax.engine.checkpoints import Checkpoints
from advjax.engine.loop import Batch, Job, Loop
from advjax.engine.result import Result

_SECONDS_BETWEEN_REPORTS = 0.25


def solve_in_spans(
    loop: Loop, data: Batch, store: Checkpoints | None = None, progress: bool = False
) -> Any:
    """`loop.solve(data)`, in NumPy arrays. Spans leave out the padding, whose rows come back 0."""
    rows = rows_per_span(data.images.shape[1:], loop.slots)
    real = np.flatnonzero(np.asarray(data.indices) >= 0)

    def work(loop: Loop, batch: Batch, device: Any, stop: threading.Event) -> Any:
        if found := store and store.read(batch):
            bar.update(len(batch.images))
            return found
        found = _solve(loop, batch, rows, device, bar.update, stop)
        if store and not stop.is_set():
            store.write(batch, found)
        return found

    with progress_bar(len(real), type(loop.attack).__name__ if progress else None) as bar:
        return spread(work, loop, data, loop.slots, rows, real)


_open, _close = jax.jit(Loop.open), jax.jit(lambda loop, pool: loop.close(pool))


@functools.partial(jax.jit, donate_argnums=1)
def _advance(loop: Loop, pool: Job, max_ticks: int) -> tuple[Job, jax.Array]:
    pool = loop.advance(pool, max_ticks)
    return pool, (~loop.done(pool)).sum()


def _solve(
    loop: Loop,
    batch: Batch,
    rows: int,
    device: Any,
    report: Callable[[int], Any],
    stop: threading.Event,
) -> Result:
    """The loop in short bursts, between which the host can report and be interrupted."""
    count = standing = len(batch.images)
    padded = jax.tree.map(lambda array: pad_rows(array, rows), batch)
    padded = padded._replace(indices=pad_rows(batch.indices, rows, -1))
    pool = _open(loop, jax.device_put(padded, device))
    burst = 32
    while standing and not stop.is_set():
        start = time.perf_counter()
        pool, left = _advance(loop, pool, burst)
        report(standing - int(left))
        standing = int(left)
        if time.perf_counter() - start < _SECONDS_BETWEEN_REPORTS:
            burst = min(2 * burst, 2**16)
    return jax.tree.map(lambda array: np.asarray(array)[:count], _close(loop, pool))

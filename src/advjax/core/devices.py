"""Spreads images over the hardware in spans, each padded to one compiled shape.

A lane is a host thread with a device. Lanes share nothing, and each takes the next span when it
is free. With several processes, the lanes of each cover its share.
"""

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from advjax.core import hosts, spool
from advjax.core.inputs import is_traced

_MAX_CPU_LANES = 8
_MAX_THREADS = 256  # Room for the lanes of calls that overlap.
_BATCHES_PER_SPAN = 16  # Enough that a span's last, part-empty batches matter little.
_MAX_SPAN_VALUES = 2**24


def lanes() -> list[Any]:
    """Each lane's device. Small CPU operations share cores badly, so each core gets a lane."""
    devices = jax.local_devices()
    if devices[0].platform != "cpu":
        return devices
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return devices * max(1, min(cores or 1, _MAX_CPU_LANES) // len(devices))


def is_alone() -> bool:
    """Whether one lane is all there is."""
    return len(lanes()) * jax.process_count() == 1


def share_of_lane(count: int) -> int:
    """One lane's part of `count`, up to a power of two so that few shapes are compiled."""
    return 2 ** math.ceil(math.log2(math.ceil(count / (len(lanes()) * jax.process_count()))))


def rows_per_span(image_shape: Sequence[int], batch_size: int) -> int:
    most = min(batch_size * _BATCHES_PER_SPAN, _MAX_SPAN_VALUES // math.prod(image_shape))
    return max(batch_size, most)


def pad_rows(array: Any, rows: int, value: float = 0) -> np.ndarray:
    widths = [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array, widths, constant_values=value)


def spread(
    work: Callable[[Any, Any, Any, threading.Event], Any],
    shared: Any,
    data: Any,
    least: int,
    most: int,
    rows: np.ndarray | None = None,
    checked: bool = False,
) -> Any:
    """Gathers `work(shared, span, device, stop)` over spans of `least` to `most` rows of `data`.

    It returns a row for each. With `rows`, only those are worked on, and the others come back 0.
    `stop` is set on an error in another lane, or an interrupt. With `checked`, the caller has made
    sure that every process has the same problem.
    """
    data, devices = jax.tree.map(np.asarray, data), lanes()
    count = _length(data)
    rows = np.arange(count) if rows is None else rows
    if not checked:
        hosts.check_same((shared, data))
    own = hosts.share(rows)
    spans = len(devices) * math.ceil(len(own) / (most * len(devices)))
    size = min(most, least * math.ceil(len(own) / (spans * least)))
    starts, stop, lock = iter(range(0, len(own), size)), threading.Event(), threading.Lock()
    shared_on = functools.cache(lambda device: jax.device_put(shared, device))
    results: list[Any] = []

    def fill(places: np.ndarray, device: Any) -> None:
        span = jax.tree.map(lambda array: spool.take(array, places), data)
        found = work(shared_on(device), span, device, stop)
        with lock:
            if not results:
                blank = jax.tree.map(lambda x: spool.blank((count, *x.shape[1:]), x.dtype), found)
                results.append(blank)
            jax.tree.map(lambda whole, part: spool.put(whole, places, part), results[0], found)

    def lane(device: Any) -> None:
        try:
            for start in starts:
                if not stop.is_set():
                    fill(own[start : start + size], device)
        except BaseException:
            stop.set()
            raise

    running = [_threads(os.getpid()).submit(lane, device) for device in devices]
    try:
        for each in running:
            each.result()
    finally:
        stop.set()
        wait(running)
    hosts.exchange(results[0], rows)
    return results[0]


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Kept, since a new thread's first call into JAX is slow. A forked process needs its own."""
    return ThreadPoolExecutor(_MAX_THREADS)


def progress_bar(count: int, title: str | None) -> tqdm:
    """For this process's share of `count` images. With a `title`, it appears after a second."""
    total, shown = len(hosts.share(np.arange(count))), title and hosts.is_first()
    return tqdm(total=total, desc=title, unit="image", delay=1, miniters=0, disable=not shown)


def map_images(
    function: Callable[..., Any],
    shared: Any,
    images: Any,
    batch_size: int,
    title: str | None = None,
) -> Any:
    """`function(shared, images, is_real)`, which is jitted and returns one row per image.

    `images` may be a tuple of the images and other arrays with a row for each.

    Outside a trace the images go through in spans, on every lane, and come back in NumPy arrays.
    With a `title`, a progress bar appears after a second.
    """
    total, *shape = jax.tree.leaves(images)[0].shape
    if is_traced((shared, images)):
        return function(shared, images, jnp.ones(total, bool))
    rows = rows_per_span(shape, batch_size)

    def work(shared: Any, span: Any, device: Any, stop: threading.Event) -> Any:
        outputs = _at_size(rows, function, shared, span, device)
        bar.update(_length(span))
        return outputs

    with progress_bar(total, title) as bar:
        return spread(work, shared, images, batch_size, rows)


def map_parts(function: Callable[[Any, Any], Any], shared: Any, rows: Any) -> Any:
    """The jitted `function(shared, rows)` on one small batch, of which each lane takes a part.

    It is for each step of a loop, which calls `hosts.check_same` once, before the first.
    """
    if is_alone() or is_traced((shared, rows)):
        return function(shared, rows)
    size = math.ceil(_length(rows) / (len(lanes()) * jax.process_count()))

    def work(shared: Any, part: Any, device: Any, stop: threading.Event) -> Any:
        return _at_size(size, lambda shared, part, _: function(shared, part), shared, part, device)

    return spread(work, shared, rows, size, size, checked=True)


def _at_size(size: int, function: Callable[..., Any], shared: Any, span: Any, device: Any) -> Any:
    """`function(shared, span, is_real)` on the span padded to `size`, less the padding's rows."""
    count, padded = _length(span), jax.tree.map(lambda array: pad_rows(array, size), span)
    outputs = function(shared, *jax.device_put((padded, np.arange(size) < count), device))
    return jax.tree.map(lambda array: np.asarray(array)[:count], outputs)


def _length(rows: Any) -> int:
    return len(jax.tree.leaves(rows)[0])

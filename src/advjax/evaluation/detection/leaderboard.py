"""Many detectors on one bench, each kept as soon as it is done."""

import json
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from advjax.core import cache, hosts
from advjax.core.errors import InputError
from advjax.core.files import fingerprint, fingerprint_code
from advjax.core.model_checks import fingerprint_model
from advjax.detectors import Detector, NotApplicableError
from advjax.evaluation.detection.bench import Bench, Protocol

_CLEAR_EVERY = 6  # Each compiled program holds memory maps, of which a process has only so many.


def rank(
    bench: Bench, entrants: Mapping[str, tuple[Detector, Protocol]], folder: Path, seed: int
) -> dict[str, dict[str, Any]]:
    """Each detector's figures, or its `status` and `reason`. `folder` holds the finished ones."""
    model = fingerprint_model(bench.model, bench.splits.test.images.shape[1:])
    setting = (
        model,
        bench.splits,
        repr(bench.attacks),
        bench.ball,
        bench.fpr,
        seed,
        fingerprint_code(),
    )
    common, entries = fingerprint(setting), {}
    for number, name in enumerate(
        bar := tqdm(entrants, "Leaderboard", unit="detector", delay=1), 1
    ):
        bar.set_postfix_str(name)
        path = folder / f"{fingerprint((common, repr(entrants[name])))}.json"
        if stored := cache.decode_entry(hosts.read(path)):
            entries[name] = json.loads(stored)
            continue
        start = time.perf_counter()
        try:
            figures = bench.assess(*entrants[name])
        except NotApplicableError as error:
            entries[name] = {"status": "not applicable", "reason": str(error)}
        except Exception as error:  # Whatever one detector does, the others still count.
            if not isinstance(error, InputError):
                traceback.print_exc()
            entries[name] = {"status": "failed", "reason": f"{type(error).__name__}: {error}"}
        else:
            entries[name] = {"status": "done", "seconds": time.perf_counter() - start, **figures}
            if hosts.is_first():
                cache.write_entry(path, json.dumps(entries[name]).encode())
        if number % _CLEAR_EVERY == 0:
            jax.clear_caches()
    return entries

"""The first download of a TFDS set, which fails quickly if it cannot work."""

import importlib.util
import queue
import threading
from typing import Any

import numpy as np

from advjax.core.errors import InputError

PROBE_SECONDS = 8.0


def prepare(builder: Any) -> None:
    from tensorflow_datasets import download

    try:
        has_tensorflow = _has_tensorflow()
    except Exception as error:  # With NumPy 2.6, TensorFlow 2.22 raises an AttributeError.
        raise _not_prepared(
            builder,
            f"preparing it needs TensorFlow, which fails to import with NumPy {np.__version__} "
            f"({type(error).__name__}: {error}). The download extra installs matching versions",
        ) from error
    if not has_tensorflow:
        raise _not_prepared(builder, "preparing it needs TensorFlow, which is not installed")
    # With no network, TFDS would retry for more than three minutes.
    url = next(iter(builder.url_infos or ()), None)
    if url and (problem := _probe(url)):
        raise _not_prepared(builder, f"{url} cannot be reached ({problem})")
    try:
        builder.download_and_prepare(
            download_config=download.DownloadConfig(try_download_gcs=False)
        )
    except Exception as error:  # TFDS has no common error type.
        summary = str(error).strip().partition("\n")[0]
        raise _not_prepared(
            builder, f"preparing it failed ({type(error).__name__}: {summary})"
        ) from error


def _has_tensorflow() -> bool:
    """Imports it, since TFDS would meet a broken installation only after the download."""
    return bool(importlib.util.find_spec("tensorflow") and importlib.import_module("tensorflow"))


def _probe(url: str) -> str | None:
    """Why `url` cannot be fetched, or None if it can."""
    import requests  # TFDS's own client, so the same proxy and certificate settings apply.

    outcome: queue.Queue[str | None] = queue.Queue()

    def request() -> None:
        try:
            with requests.get(url, stream=True, timeout=2 * PROBE_SECONDS) as response:
                outcome.put(None if response.ok else f"HTTP {response.status_code}")
        except OSError as error:
            outcome.put(type(error).__name__)

    # The timeout of requests leaves out the name look-up, and starts anew for each address.
    threading.Thread(target=request, daemon=True).start()
    try:
        return outcome.get(timeout=PROBE_SECONDS)
    except queue.Empty:
        return f"no answer in {PROBE_SECONDS:g} s"


def _not_prepared(builder: Any, cause: str) -> InputError:
    return InputError(
        f"{builder.name} is not prepared in {builder.data_dir_root}, and {cause}. You can:\n"
        '- download it, with pip install ".[download]" in a clone of advjax and a network '
        "(behind a proxy, set HTTP_PROXY and HTTPS_PROXY);\n"
        "- set data_dir to a folder where it is already prepared;\n"
        "- load an .npz file with data.npz(path);\n"
        "- use the embedded digits, data.digits()."
    )

"""Find out how robust an image classifier is."""

import pkgutil
from typing import TYPE_CHECKING, Any

__all__ = [
    "Attack",
    "Classifier",
    "InputError",
    "Oracle",
    "Result",
    "Verdict",
    "attacks",
    "bpda",
    "certify",
    "data",
    "defenses",
    "detectors",
    "ensemble",
    "eot",
    "evaluate",
    "evaluation",
    "losses",
    "models",
    "norms",
    "predict",
    "preprocessed",
    "run",
    "save_pngs",
    "static",
    "training",
    "transforms",
]

# Each name is imported on first use (PEP 562), so that `advjax --help` need not wait for JAX.
if TYPE_CHECKING:
    from advjax import attacks, certify, data, defenses, detectors, evaluation, models, training
    from advjax.core import losses, norms, transforms
    from advjax.core.batching import predict
    from advjax.core.classifier import Classifier
    from advjax.core.errors import InputError
    from advjax.core.frozen import static
    from advjax.core.wrappers import bpda, ensemble, eot, preprocessed
    from advjax.engine import Attack, Oracle, Result
    from advjax.engine.run import run
    from advjax.evaluation.export import save_pngs
    from advjax.evaluation.verdict import Verdict
    from advjax.evaluation.verdict.evaluate import evaluate
else:
    _HOMES = {name: f"{name}:" for name in (*__all__, "core", "engine")} | {
        "losses": "core.losses:",
        "norms": "core.norms:",
        "transforms": "core.transforms:",
        "predict": "core.batching:predict",
        "Classifier": "core.classifier:Classifier",
        "InputError": "core.errors:InputError",
        "static": "core.frozen:static",
        "bpda": "core.wrappers:bpda",
        "ensemble": "core.wrappers:ensemble",
        "eot": "core.wrappers:eot",
        "preprocessed": "core.wrappers:preprocessed",
        "Attack": "engine:Attack",
        "Oracle": "engine:Oracle",
        "Result": "engine:Result",
        "run": "engine.run:run",
        "save_pngs": "evaluation.export:save_pngs",
        "Verdict": "evaluation.verdict:Verdict",
        "evaluate": "evaluation.verdict:evaluate",
    }

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'advjax' has no attribute {name!r}")
        return globals().setdefault(name, pkgutil.resolve_name(f"advjax.{_HOMES[name]}"))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})

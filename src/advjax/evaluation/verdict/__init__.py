"""The robustness verdict: a schedule of attacks, and the checks on it."""

from advjax.evaluation.verdict.bracket import UnsoundCertificateError
from advjax.evaluation.verdict.checks import Check
from advjax.evaluation.verdict.evaluate import evaluate
from advjax.evaluation.verdict.result import Verdict

__all__ = ["Check", "UnsoundCertificateError", "Verdict", "evaluate"]

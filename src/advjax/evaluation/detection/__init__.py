"""The one protocol by which detectors are measured."""

from advjax.evaluation.detection.bench import Bench, Protocol
from advjax.evaluation.detection.splits import Splits, split

__all__ = ["Bench", "Protocol", "Splits", "split"]

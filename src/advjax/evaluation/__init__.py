"""Measures of what attacks found."""

from advjax.evaluation.detection.stages import evaluate_stages
from advjax.evaluation.robustness import (
    accuracy_against_radius,
    success_against_queries,
    worst_case,
)
from advjax.evaluation.similarity import pass_score, ssim
from advjax.evaluation.transfer import TransferMatrix, transfer_matrix

__all__ = [
    "TransferMatrix",
    "accuracy_against_radius",
    "evaluate_stages",
    "pass_score",
    "ssim",
    "success_against_queries",
    "transfer_matrix",
    "worst_case",
]

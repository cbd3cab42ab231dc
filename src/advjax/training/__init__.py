"""Training classifiers."""

from advjax.training.classifiers import fit
from advjax.training.regimen import Lesson, Regimen, cross_entropy

__all__ = ["Lesson", "Regimen", "cross_entropy", "fit"]

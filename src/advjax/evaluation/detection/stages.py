"""What each stage of a pipeline adds."""

from typing import Any

from advjax.core.classifier import Classifier
from advjax.detectors import FittedDetector, guard
from advjax.evaluation.verdict import Verdict, evaluate


def evaluate_stages(
    fitted: FittedDetector, behind: Classifier, images: Any, labels: Any, **settings: Any
) -> dict[str, Verdict]:
    """The verdicts on a detector alone, the model behind it alone, and both together.

    `settings` go to `advjax.evaluate`; give it a list of radii for a sweep.
    """
    stages = {
        "detector": guard(fitted, behind=fitted.model),
        "behind": behind,
        "both": guard(fitted, behind=behind),
    }
    return {name: evaluate(model, images, labels, **settings) for name, model in stages.items()}

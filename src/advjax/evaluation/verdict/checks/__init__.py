"""The checks on a verdict. They read what the schedule has already seen.

C1 to C17 are from Carlini et al., "On evaluating adversarial robustness", 2019, and I1 to I6 from
Pintor et al., "Indicators of attack failure", NeurIPS 2022.
"""

from advjax.evaluation.verdict.checks import attacks, model, results
from advjax.evaluation.verdict.checks.base import FAIL, NOT_APPLICABLE, PASS, WARN, Check, Evidence

__all__ = ["FAIL", "NOT_APPLICABLE", "PASS", "WARN", "Check", "Evidence", "run"]


def run(evidence: Evidence) -> tuple[Check, ...]:
    named = model.CHECKS | attacks.CHECKS | results.CHECKS
    return tuple(check(evidence)._replace(name=name) for name, check in named.items())

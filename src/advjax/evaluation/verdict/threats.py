"""The balls that a verdict is about."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from advjax.core.errors import InputError, check_choice
from advjax.core.norms import NORMS, check_radius

NORM_NAMES = {"linf": "L∞", "l2": "L2", "l1": "L1", "l0": "L0"}


class Threat(NamedTuple):
    norm: str
    eps: float

    def __str__(self) -> str:
        return f"{NORM_NAMES[self.norm]} {self.eps:.4g}"


def threats_from(norm: Any, eps: Any) -> list[Threat]:
    """By norm, with the largest radius first, since what holds there holds within it.

    >>> [str(threat) for threat in threats_from(None, {"l2": [0.5, 1], "l0": 3})]
    ['L2 1', 'L2 0.5', 'L0 3']
    """
    if isinstance(eps, Mapping):
        if norm is not None:
            raise InputError("eps names its own norms; leave out norm.")
        pairs = list(eps.items())
    elif isinstance(norm, list | tuple):
        if not isinstance(eps, list | tuple) or len(eps) != len(norm):
            raise InputError(f"The norms {norm} need one entry of eps each, not {eps!r}.")
        pairs = list(zip(norm, eps, strict=True))
    else:
        pairs = [("linf" if norm is None else norm, eps)]

    radii: dict[str, set[float]] = {}
    for name, values in pairs:
        check_choice("norm", name, NORMS)
        check_radius(name, values, several=True)
        radii.setdefault(name, set()).update(np.ravel(values).astype(float).tolist())
    if not radii or not all(radii.values()):
        raise InputError("eps is empty; give a radius or more.")
    if any(value % 1 for value in radii.get("l0", ())):
        raise InputError(f"In L0, eps counts changed values; give whole numbers, not {eps!r}.")
    return [Threat(name, value) for name in radii for value in sorted(radii[name], reverse=True)]


def widest(threats: Any) -> list[Threat]:
    """The largest ball in each norm."""
    norms = dict.fromkeys(threat.norm for threat in threats)
    return [max(threat for threat in threats if threat.norm == norm) for norm in norms]

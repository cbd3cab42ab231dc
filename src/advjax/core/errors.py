"""The error for anything that the caller can put right, and the checks on settings."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np


class InputError(ValueError):
    """Bad input. The message names the cause and the cure."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} is {value!r}; choose one of {', '.join(choices)}.")


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}; give a whole number, {least} or more.")


def check_counts(name: str, values: Any) -> tuple[int, ...]:
    """Returns a list of whole numbers, each 1 or more, as a tuple."""
    if not isinstance(values, list | tuple):
        raise InputError(f"{name} is {values!r}; give a list of whole numbers, such as [16, 32].")
    for value in values:
        check_count(name, value)
    return tuple(values)


def check_real(
    name: str, value: Any, *, positive: bool = False, below: float = math.inf, several: bool = False
) -> None:
    """Checks that a number, or each of `several`, is in [0, below) or (0, below)."""
    if np.ndim(value) and not several:
        raise InputError(f"{name} takes one value; for several, use jax.vmap or `advjax -m`.")
    if isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or not np.all(
        (array > 0 if positive else array >= 0) & (array < below)
    ):
        lower = "above 0" if positive else "0 or more"
        upper = f" and below {below:g}" if below < math.inf else ""
        raise InputError(f"{name} is {value!r}; give a finite number, {lower}{upper}.")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} is {value!r}; give true or false.")

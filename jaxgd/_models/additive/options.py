"""Checks of the options that GLMs and boosting have in common."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxgd._core import checks, precision


def not_negative(name: str, value: Any) -> float:
    number = checks.number_between(name, value, -np.inf, np.inf)
    if number < 0:
        raise ValueError(f"{name} must not be negative, got {number:g}")
    return number


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def up_to_one(name: str, value: Any, lower: float) -> float:
    """A number above `lower` that may be 1 itself."""
    if (number := checks.number_between(name, value, lower, np.inf)) > 1:
        raise ValueError(f"{name} must be above {lower:g} and at most 1, got {number:g}")
    return number


def refuse_unknown(names: Iterable[str], function: str) -> None:
    """For the options that are handed on to another `function`, which has none of these."""
    for name in names:
        raise TypeError(f"{name!r} is not an option of this function or of {function}")


def refuse_transformation(name: str) -> None:
    if precision.under_transformation():
        raise TypeError(f"{name} needs the host, so it cannot be used under jit, vmap or grad")

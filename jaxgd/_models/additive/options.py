"""Checks of the options that GLMs and boosting have in common."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from jaxgd._core import checks, precision
from jaxgd.families import Family

#: A family, its class or its name.
FamilyLike: TypeAlias = Family | type[Family] | str


def not_negative(name: str, value: object) -> float:
    """The option `name` as a finite number of at least 0."""
    number = checks.number_between(name, value, -np.inf, np.inf)
    if number < 0:
        raise ValueError(f"{name} must not be negative, got {number:g}")
    return number


def switch(name: str, value: object) -> bool:
    """The option `name` as True or False. Other truthy values are refused."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def up_to_one(name: str, value: object, lower: float) -> float:
    """The option `name` as a number above `lower` and at most 1."""
    if (number := checks.number_between(name, value, lower, np.inf)) > 1:
        raise ValueError(f"{name} must be above {lower:g} and at most 1, got {number:g}")
    return number


def refuse_unknown(names: Iterable[str], function: str) -> None:
    """Refuse any of `names`: options that were to be handed on to a `function` that lacks them."""
    if unknown := list(names):
        raise TypeError(f"{unknown[0]!r} is not an option of this function or of {function}")


def refuse_transformation(name: str) -> None:
    """Refuse to run the function `name` under a JAX transformation."""
    if precision.under_transformation():
        raise TypeError(f"{name} needs the host, so it cannot be used under jit, vmap or grad")

"""The values that a rule's settings take: when two are the same, and how to write them."""

import collections
import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias, TypeGuard, cast

import numpy as np

Settings: TypeAlias = dict[str, Any]  # the arguments of the function that makes a rule

_FEWEST_DIGITS, _MOST_DIGITS = 3, 17


def is_number(value: object) -> TypeGuard[float]:
    """Whether a value is a real number, and not a boolean."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_sequence(value: object) -> TypeGuard[Sequence[object]]:
    """Whether a value is a plain tuple or list. A named tuple, such as a rule, is not."""
    return type(value) in (tuple, list)


def python_scalar(value: object) -> object:
    """A scalar of NumPy or JAX as one of Python. Anything else is kept."""
    has_dtype = isinstance(getattr(value, "dtype", None), np.dtype)
    if has_dtype and getattr(value, "shape", None) == ():
        return np.asarray(value).item()
    return value


def identity(value: object) -> Hashable:
    """A key that is equal for two values of a setting only if they are the same."""
    if is_sequence(value):
        return (type(value), *map(identity, value))
    if isinstance(value, numbers.Real | str):
        return type(value), cast(Hashable, value)
    return id(value)


def describe(value: object, digits: int = _FEWEST_DIGITS) -> str:
    """A value as a short text, with each float rounded to so many significant digits."""
    if isinstance(value, float):
        if 0.99 < value < 1:  # of a decay such as 0.9995, the digits that matter follow the nines
            digits += int(-math.log10(1 - value)) - 1
        rounded = float(f"{value:.{digits}g}")
        return f"{rounded:.{max(6, digits)}g}"
    if isinstance(value, str):
        return value
    if is_sequence(value):
        items = ", ".join(describe(x, digits) for x in value)
        if type(value) is list:
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    text = getattr(value, "__name__", None) or " ".join(str(value).split())
    return type(value).__name__ if " at 0x" in text else text


def labels(values: Sequence[object]) -> list[str]:
    """Short texts that tell unequal values apart, even two schedules of the same name."""
    distinct = {identity(value): value for value in values}
    texts: dict[Hashable, str] = {}
    ambiguous = list(distinct)
    for digits in range(_FEWEST_DIGITS, _MOST_DIGITS + 1):
        texts |= {key: describe(distinct[key], digits) for key in ambiguous}
        uses = collections.Counter(texts.values())
        ambiguous = [key for key in ambiguous if uses[texts[key]] > 1]
    seen: collections.Counter[str] = collections.Counter()
    for key in ambiguous:
        seen[texts[key]] += 1
        texts[key] += f" #{seen[texts[key]]}"
    return [texts[identity(value)] for value in values]


def columns(points: list[Settings]) -> Settings:
    """A list of each setting's values, from the points that have it."""
    found: Settings = {}
    for point in points:
        for key, value in point.items():
            found.setdefault(key, []).append(value)
    return found


def labelled(points: list[Settings]) -> list[dict[str, str]]:
    """The points, with a label in place of each value."""
    texts = {key: iter(labels(values)) for key, values in columns(points).items()}
    return [{key: next(texts[key]) for key in point} for point in points]

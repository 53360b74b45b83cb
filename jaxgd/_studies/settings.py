"""The values that a rule's settings take: when two are the same, and how to write them."""

import collections
import math
import numbers
from typing import Any

import numpy as np

Settings = dict[str, Any]

_FEWEST_DIGITS, _MOST_DIGITS = 3, 17


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def plain(value: Any) -> Any:
    """A scalar of NumPy or JAX as one of Python. Anything else is kept."""
    dtype = getattr(value, "dtype", None)
    is_scalar = isinstance(dtype, np.dtype) and getattr(value, "shape", None) == ()
    return value.item() if is_scalar else value


def identity(value: Any) -> Any:
    """Equal for two values of a setting only if they are the same."""
    if type(value) in (tuple, list):
        return type(value), *map(identity, value)
    return (type(value), value) if isinstance(value, numbers.Real | str) else id(value)


def describe(value: Any, digits: int = _FEWEST_DIGITS) -> str:
    if isinstance(value, float):
        # Of a decay such as 0.9995, the digits that matter follow the nines.
        nines = int(-math.log10(1 - value)) - 1 if 0.99 < value < 1 else 0
        return f"{float(f'{value:.{digits + nines}g}'):.{max(6, digits + nines)}g}"
    if isinstance(value, str):
        return value
    if type(value) in (tuple, list):
        items = ", ".join(describe(x, digits) for x in value)
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    text = getattr(value, "__name__", None) or " ".join(str(value).split())
    return type(value).__name__ if " at 0x" in text else text


def labels(values: list[Any]) -> list[str]:
    """Short texts that tell unequal values apart, even two schedules of the same name."""
    distinct = {identity(value): value for value in values}
    texts: dict[Any, str] = {}
    unsettled = list(distinct)
    for digits in range(_FEWEST_DIGITS, _MOST_DIGITS + 1):
        texts |= {key: describe(distinct[key], digits) for key in unsettled}
        uses = collections.Counter(texts.values())
        unsettled = [key for key in unsettled if uses[texts[key]] > 1]
    seen: collections.Counter[str] = collections.Counter()
    for key in unsettled:
        seen[texts[key]] += 1
        texts[key] += f" #{seen[texts[key]]}"
    return [texts[identity(value)] for value in values]


def columns(points: list[Settings]) -> dict[str, list[Any]]:
    """Each setting's values, from the points that have it."""
    found: dict[str, list[Any]] = {}
    for point in points:
        for key, value in point.items():
            found.setdefault(key, []).append(value)
    return found


def labelled(points: list[Settings]) -> list[dict[str, str]]:
    """The points, with a label in place of each value."""
    texts = {key: iter(labels(values)) for key, values in columns(points).items()}
    return [{key: next(texts[key]) for key in point} for point in points]


def as_text(point: dict[str, str]) -> str:
    return ", ".join(f"{key}={text}" for key, text in point.items())

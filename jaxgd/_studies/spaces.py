"""Search spaces: read the values to try, and list their grid or draw quasi-random points."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxgd._core import checks
from jaxgd._studies.settings import Settings, describe, is_number, plain

MAX_RUNS = 100_000
# Discrete distributions have run out once so many draws in a row give no new point.
_FEWEST_MISSES, _MISSES_A_POINT = 256, 8

Space = dict[str, Any]  # for each setting, a list of values or a `_Sampler`


@dataclasses.dataclass(frozen=True)
class _Sampler:
    quantile: Callable[[float], Any]
    is_discrete: bool

    def at(self, share: float) -> float:
        value = float(self.quantile(share))
        return int(value) if self.is_discrete and value.is_integer() else value


def spaces_of(name: str, settings: Any) -> list[Space]:
    is_list = isinstance(settings, list | tuple) and len(settings) > 0
    given = settings if is_list else [settings]
    if not all(isinstance(x, Mapping) and all(isinstance(key, str) for key in x) for x in given):
        raise TypeError(
            f"the settings of {name!r} must be a dict from argument names to the values to try, "
            f"or a list of such dicts; got {settings!r}"
        )
    return [
        {
            key: [x] if is_list and isinstance(x, tuple) else _axis(f"{key!r} of {name!r}", x)
            for key, x in space.items()
        }
        for space in given
    ]


def _axis(words: str, given: Any) -> list[Any] | _Sampler:
    # A rule is a tuple, and a dtype has `__array__`.
    if checks.is_rule(given) or isinstance(given, type):
        return [given]
    if _is_distribution(given):
        return _sampler(words, given)
    is_array = hasattr(given, "__array__")
    if is_array and np.ndim(given) > 0:
        given = np.asarray(given)
    elif is_array or isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        given = [given]
    values = list(map(plain, itertools.islice(given, MAX_RUNS + 1)))
    if not values:
        raise ValueError(f"setting {words} is empty; expected at least one value")
    if any(is_number(x) and np.isnan(x) for x in values):
        raise ValueError(f"setting {words} holds NaN; expected numbers")
    if any(map(_is_distribution, values)):
        raise TypeError(f"setting {words} has a distribution inside a list; give it alone")
    return values


def _is_distribution(given: Any) -> bool:
    return hasattr(given, "ppf") or hasattr(given, "icdf")  # SciPy's older and newer classes


def _sampler(words: str, given: Any) -> _Sampler:
    if hasattr(given, "freeze"):
        raise TypeError(
            f"setting {words} must be a frozen distribution, such as "
            f"scipy.stats.loguniform(1e-4, 1); got {describe(given)} with no parameters"
        )
    quantile = given.ppf if hasattr(given, "ppf") else given.icdf
    if np.ndim(median := quantile(0.5)) or not np.isfinite(median):
        raise ValueError(
            f"setting {words} must be a distribution of one number, but its median is {median}; "
            "check its parameters"
        )
    family = getattr(given, "dist", None)
    return _Sampler(quantile, hasattr(family, "pmf") and float(median).is_integer())


def size_of(space: Space) -> float:
    return math.prod(len(x) if isinstance(x, list) else math.inf for x in space.values())


def grid(space: Space) -> list[Settings]:
    """Every combination; the last setting varies fastest."""
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]


def draw(spaces: list[Space], count: int, repeats: bool = False) -> list[Settings]:
    """Up to `count` points, which the spaces give in turn, passing over those that have run out.

    With `repeats`, a discrete distribution may give a point twice, as it did in jaxgd 0.2.
    """
    if len(spaces) > count:
        spaces = [spaces[i] for i in np.linspace(0, len(spaces) - 1, count).astype(int)]
    turns = itertools.zip_longest(*(_halton(space, repeats) for space in spaces))
    return list(itertools.islice((x for turn in turns for x in turn if x is not None), count))


def _halton(space: Space, repeats: bool) -> Iterable[Settings]:
    """The points of a space, in an order whose every beginning covers it evenly."""
    from scipy.stats import qmc  # slow to import

    varied = [key for key, x in space.items() if not isinstance(x, list) or len(x) > 1]
    # One seed for all rules, so that luck in the draw favours none.
    sequence, size = qmc.Halton(max(1, len(varied)), seed=0), size_of(space)
    has_distribution = size == math.inf
    seen: set[tuple[float, ...]] = set()
    misses = 0
    while len(seen) < size:
        shares = dict(zip(varied, sequence.random(1)[0], strict=False))
        choice = {
            key: int(shares.get(key, 0) * len(x)) if isinstance(x, list) else x.at(shares[key])
            for key, x in space.items()
        }
        if tuple(choice.values()) not in seen or (repeats and has_distribution):
            seen.add(tuple(choice.values()))
            misses = 0
            yield {k: x[choice[k]] if isinstance(x, list) else choice[k] for k, x in space.items()}
            continue
        misses += 1
        if has_distribution and misses > max(_FEWEST_MISSES, _MISSES_A_POINT * len(seen)):
            return

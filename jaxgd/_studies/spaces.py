"""Search spaces: read the values to try, and list their grid or draw quasi-random points."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from jaxgd._core import checks
from jaxgd._studies.settings import Settings, describe, is_number, python_scalar

MAX_RUNS = 100_000
# Discrete distributions have run out once so many draws in a row give no new point.
_FEWEST_MISSES, _MISSES_A_POINT = 256, 8

# For each setting, the values to try, a distribution or one value; or a list of such dicts.
GivenSettings: TypeAlias = Mapping[str, object] | Sequence[Mapping[str, object]]


@dataclasses.dataclass(frozen=True)
class _Sampler:
    """A distribution of one number, known by its quantile function."""

    quantile: Callable[[float], float]
    is_discrete: bool

    def at(self, share: float) -> float:
        value = float(self.quantile(share))
        return int(value) if self.is_discrete and value.is_integer() else value


Axis: TypeAlias = list[object] | _Sampler  # what one setting may be
Space: TypeAlias = dict[str, Axis]


def spaces_of(name: str, settings: GivenSettings) -> list[Space]:
    """Read the settings that the caller gave for the rule `name`: a space for each dict."""
    is_list = isinstance(settings, list | tuple) and len(settings) > 0
    spaces = []
    for given in settings if is_list else [settings]:
        if not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
            raise TypeError(
                f"the settings of {name!r} must be a dict from argument names to the values to "
                f"try, or a list of such dicts; got {settings!r}"
            )
        space: Space = {}
        for key, values in given.items():
            is_one_value = is_list and isinstance(values, tuple)
            space[key] = [values] if is_one_value else _axis(f"{key!r} of {name!r}", values)
        spaces.append(space)
    return spaces


def _axis(words: str, given: object) -> Axis:
    """Read one setting, which `words` name in an error."""
    # A rule is a tuple, and a dtype has `__array__`.
    if checks.is_rule(given) or isinstance(given, type):
        return [given]
    if _is_distribution(given):
        return _sampler(words, given)
    values = list(map(python_scalar, itertools.islice(_values(given), MAX_RUNS + 1)))
    if not values:
        raise ValueError(f"setting {words} is empty; expected at least one value")
    if any(is_number(x) and np.isnan(x) for x in values):
        raise ValueError(f"setting {words} holds NaN; expected numbers")
    if any(map(_is_distribution, values)):
        raise TypeError(f"setting {words} has a distribution inside a list; give it alone")
    return values


def _values(given: object) -> Iterable[object]:
    """The entries of an array or another iterable, or else the one value that was given."""
    if hasattr(given, "__array__"):
        array = np.asarray(given)
        return array if array.ndim else [given]
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        return given
    return [given]


def _is_distribution(given: object) -> bool:
    return hasattr(given, "ppf") or hasattr(given, "icdf")  # SciPy's older and newer classes


def _sampler(words: str, given: object) -> _Sampler:
    if hasattr(given, "freeze"):
        raise TypeError(
            f"setting {words} must be a frozen distribution, such as "
            f"scipy.stats.loguniform(1e-4, 1); got {describe(given)} with no parameters"
        )
    quantile = getattr(given, "ppf" if hasattr(given, "ppf") else "icdf")
    if np.ndim(median := quantile(0.5)) or not np.isfinite(median):
        raise ValueError(
            f"setting {words} must be a distribution of one number, but its median is {median}; "
            "check its parameters"
        )
    family = getattr(given, "dist", None)
    return _Sampler(quantile, hasattr(family, "pmf") and float(median).is_integer())


def size_of(space: Space) -> float:
    """How many points a space has; infinite if it has a distribution."""
    return math.prod(len(x) if isinstance(x, list) else math.inf for x in space.values())


def grid(space: Space) -> list[Settings]:
    """Every point of a space that has no distribution. The last setting varies fastest."""
    axes = [axis for axis in space.values() if isinstance(axis, list)]
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*axes)]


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

    varied = [key for key, x in space.items() if isinstance(x, _Sampler) or len(x) > 1]
    # One seed for all rules, so that luck in the draw favours none.
    sequence, size = qmc.Halton(max(1, len(varied)), seed=0), size_of(space)
    has_distribution = size == math.inf
    seen: set[tuple[float, ...]] = set()
    misses = 0
    while len(seen) < size:
        shares = dict(zip(varied, sequence.random(1)[0], strict=False))
        choices = tuple(_choice(axis, shares.get(key, 0)) for key, axis in space.items())
        if choices not in seen or (repeats and has_distribution):
            seen.add(choices)
            misses = 0
            yield dict(zip(space, map(_value, space.values(), choices), strict=True))
        else:
            misses += 1
            if has_distribution and misses > max(_FEWEST_MISSES, _MISSES_A_POINT * len(seen)):
                return


def _choice(axis: Axis, share: float) -> float:
    """What lies at a share of the way along an axis: a quantile, or the index of a value."""
    return axis.at(share) if isinstance(axis, _Sampler) else int(share * len(axis))


def _value(axis: Axis, choice: float) -> object:
    return choice if isinstance(axis, _Sampler) else axis[int(choice)]

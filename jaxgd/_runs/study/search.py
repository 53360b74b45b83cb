"""The rules of a study, each with the settings to try: a grid, a list or quasi-random draws."""

import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxgd._core import checks
from jaxgd._runs.study.settings import Settings, columns, describe, is_number, labelled, plain

MAX_RUNS = 100_000
DEFAULT_TRIALS = 20

_Space = dict[str, Any]  # for each setting, a list of values or a `_Distribution`


@dataclasses.dataclass(frozen=True)
class Search:
    """`make(**point)` is a rule, for each of `points`."""

    name: str
    make: Callable[..., Any]
    points: list[Settings]
    is_grid: bool = True  # every combination of the values is among the points
    is_drawn: bool = False
    needs_steps: bool = False

    def for_budget(self, steps: int) -> "Search":
        """The search for runs of this length, which a schedule may need to know."""
        make = functools.partial(self.make, steps=steps) if self.needs_steps else self.make
        return dataclasses.replace(self, make=make)

    def check_rules(self) -> None:
        for point in self.points:
            try:
                if (rule := self.make(**point)) is not None or point:
                    checks.rule(rule)
            except Exception as error:
                error.add_note(f"while making the rule {self.name!r} with {point}")
                raise

    @functools.cached_property
    def labels(self) -> list[dict[str, str]]:
        return labelled(self.points)

    def edges(self, index: int) -> dict[str, str]:
        """The numbers of a point that are the "lowest" or the "highest" tried."""
        pairs = ((key, x) for key, x in self.points[index].items() if is_number(x))
        return {key: side for key, x in pairs if (side := self._ends[key].get(x))}

    def leans(self, index: int, key: str, side: str) -> bool:
        """Whether a point lies in the outer quarter of a setting's values, on this side."""
        own = self.points[index].get(key)
        if not is_number(own):
            return False
        tried = np.array(list(filter(is_number, columns(self.points)[key])))
        return bool(np.mean(tried <= own if side == "lowest" else tried >= own) <= 0.25)

    @functools.cached_property
    def _ends(self) -> dict[str, dict[Any, str]]:
        ends = {}
        for key, values in columns(self.points).items():
            tried = set(filter(is_number, values))
            sides = {min(tried): "lowest", max(tried): "highest"} if len(tried) > 1 else {}
            ends[key] = {x: side for x, side in sides.items() if x not in (0, math.inf)}
        return ends


def name_of(make: Any) -> str:
    return getattr(getattr(make, "func", make), "__name__", "rule").replace("<lambda>", "rule")


def searches_of(rules: Any, trials: Any, seeds: int) -> list[Search]:
    if not isinstance(rules, Mapping) or not rules:
        raise TypeError(f"rules must be a dict of at least one rule by name, got {rules!r}")
    trials = checks.optional_count("trials", trials)
    return [_search_of(name, entry, trials, seeds) for name, entry in rules.items()]


def _search_of(name: str, entry: Any, trials: int | None, seeds: int) -> Search:
    """Read a rule, `None`, or a pair of a function that makes one and its settings."""
    if not isinstance(name, str):
        raise TypeError(f"the names in rules must be strings, got {name!r}")
    if entry is None or checks.is_rule(entry):
        return Search(name, lambda: entry, [{}])
    if callable(entry):
        entry = entry, {}
    if not isinstance(entry, tuple | list) or len(entry) != 2:
        raise TypeError(
            f"{name!r} must be an optax rule or a pair such as "
            f"(optax.adam, {{'learning_rate': rates}}), got {entry!r}"
        )
    make, settings = entry
    if not callable(make):
        raise TypeError(
            f"to vary the settings of {name!r}, pass the function that makes the rule, such as "
            f"optax.adam and not optax.adam(0.01); got {type(make).__name__}"
        )
    spaces = _spaces(name, settings)
    size = sum(map(_size, spaces))
    count = min(size, trials or (DEFAULT_TRIALS if size == math.inf else size))
    if (runs := seeds * count) > MAX_RUNS:
        raise ValueError(f"{name!r} asks for {runs:,} runs; the limit is {MAX_RUNS:,} a rule")
    whole = count == size
    points = [x for space in spaces for x in _grid(space)] if whole else _draw(spaces, int(count))
    needs_steps = _check_signature(name, make, spaces)
    return Search(name, make, points, whole and len(spaces) == 1, not whole, needs_steps)


def _check_signature(name: str, make: Callable[..., Any], spaces: list[_Space]) -> bool:
    """Refuse settings that `make` does not take. True if it requires `steps`, which they lack."""
    signature = inspect.signature(make, follow_wrapped=False)
    steps = signature.parameters.get("steps")
    needs_steps = steps is not None and steps.default is steps.empty and "steps" not in spaces[0]
    for space in spaces:
        try:
            signature.bind_partial(**space)  # a misspelt name says more than a missing one
            signature.bind(**({"steps": 1} if needs_steps else {}) | space)
        except TypeError as error:
            raise TypeError(f"the settings of {name!r} do not suit its function: {error}") from None
    return needs_steps


@dataclasses.dataclass(frozen=True)
class _Distribution:
    quantile: Callable[[float], Any]
    is_discrete: bool

    def at(self, share: float) -> float:
        return (int if self.is_discrete else float)(self.quantile(share))


def _spaces(name: str, settings: Any) -> list[_Space]:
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


def _axis(words: str, given: Any) -> list[Any] | _Distribution:
    # A rule is a tuple, and a dtype has `__array__`.
    if checks.is_rule(given) or isinstance(given, type):
        return [given]
    if _is_distribution(given):
        return _distribution(words, given)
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


def _distribution(words: str, given: Any) -> _Distribution:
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
    return _Distribution(quantile, hasattr(family, "pmf") and float(median).is_integer())


def _size(space: _Space) -> float:
    return math.prod(len(x) if isinstance(x, list) else math.inf for x in space.values())


def _grid(space: _Space) -> list[Settings]:
    """Every combination; the last setting varies fastest."""
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]


def _draw(spaces: list[_Space], count: int) -> list[Settings]:
    """`count` points, which the spaces give in turn, passing over those that have run out."""
    if len(spaces) > count:
        spaces = [spaces[i] for i in np.linspace(0, len(spaces) - 1, count).astype(int)]
    turns = itertools.zip_longest(*map(_halton, spaces))
    return list(itertools.islice((x for turn in turns for x in turn if x is not None), count))


def _halton(space: _Space) -> Iterable[Settings]:
    """The points of a space, in an order whose every beginning covers it evenly."""
    from scipy.stats import qmc  # slow to import

    varied = [key for key, x in space.items() if not isinstance(x, list) or len(x) > 1]
    # One seed for all rules, so that luck in the draw favours none.
    sequence, size = qmc.Halton(max(1, len(varied)), seed=0), _size(space)
    seen: set[Any] = set()
    while len(seen) < size:
        shares = dict(zip(varied, sequence.random(1)[0], strict=False))
        choice = {
            key: int(shares.get(key, 0) * len(x)) if isinstance(x, list) else x.at(shares[key])
            for key, x in space.items()
        }
        mark = len(seen) if size == math.inf else tuple(choice.values())
        if mark not in seen:
            seen.add(mark)
            yield {k: x[choice[k]] if isinstance(x, list) else choice[k] for k, x in space.items()}

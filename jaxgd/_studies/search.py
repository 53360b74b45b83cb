"""The rules of a study, each with the settings to try: a grid, a list or quasi-random draws."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxgd._core import checks
from jaxgd._studies.settings import Settings, columns, is_number, labelled
from jaxgd._studies.spaces import MAX_RUNS, Space, draw, grid, size_of, spaces_of

DEFAULT_TRIALS = 20

MakeRule = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Search:
    """`make(**point)` is a rule, for each of `points`."""

    name: str
    make: Callable[..., Any]
    points: list[Settings]
    is_grid: bool = True  # every combination of the values is among the points
    is_drawn: bool = False
    takes_steps: bool = False
    # For checkpoints of jaxgd 0.2, which kept a default for `steps` and could draw a point twice.
    default_steps: str | None = None
    earlier_points: Callable[[], list[Settings]] | None = None

    def for_budget(self, steps: int) -> "Search":
        """The search for runs of this length, which a schedule may need to know."""
        make = functools.partial(self.make, steps=steps) if self.takes_steps else self.make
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
    spaces = spaces_of(name, settings)
    size = sum(map(size_of, spaces))
    count = min(size, trials or (DEFAULT_TRIALS if size == math.inf else size))
    if (runs := seeds * count) > MAX_RUNS:
        raise ValueError(f"{name!r} asks for {runs:,} runs; the limit is {MAX_RUNS:,} a rule")
    whole = count == size
    points = [x for space in spaces for x in grid(space)] if whole else draw(spaces, int(count))
    signature = inspect.signature(make, follow_wrapped=False)
    takes_steps = _takes_steps(make, signature, spaces)
    _check_signature(name, signature, spaces, takes_steps)
    return Search(
        name,
        make,
        points,
        is_grid=whole and len(spaces) == 1,
        is_drawn=not whole,
        takes_steps=takes_steps,
        default_steps=_default_steps(signature) if takes_steps else None,
        earlier_points=None if whole else functools.partial(draw, spaces, int(count), repeats=True),
    )


def _takes_steps(make: MakeRule, signature: inspect.Signature, spaces: list[Space]) -> bool:
    """Whether `make` has a parameter `steps` that the caller has not always set."""
    is_bound = isinstance(make, functools.partial) and "steps" in make.keywords
    is_set = is_bound or all("steps" in space for space in spaces)
    steps = signature.parameters.get("steps")
    if is_set or steps is None:
        return False
    return steps.kind in (steps.POSITIONAL_OR_KEYWORD, steps.KEYWORD_ONLY)


def _default_steps(signature: inspect.Signature) -> str | None:
    steps = signature.parameters["steps"]
    return None if steps.default is steps.empty else repr(steps.default)


def _check_signature(
    name: str, signature: inspect.Signature, spaces: list[Space], takes_steps: bool
) -> None:
    """Refuse settings that the rule's function does not take, or that leave out one it needs."""
    budget = {"steps": 1} if takes_steps else {}
    for space in spaces:
        try:
            signature.bind_partial(**space)  # a misspelt name says more than a missing one
            signature.bind(**budget | space)
        except TypeError as error:
            raise TypeError(f"the settings of {name!r} do not suit its function: {error}") from None

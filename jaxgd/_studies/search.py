"""The rules of a study, each with the settings to try: a grid, a list or quasi-random draws."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias, cast

import optax

from jaxgd._core import checks
from jaxgd._studies.settings import Settings, labelled
from jaxgd._studies.spaces import MAX_RUNS, GivenSettings, Space, draw, grid, size_of, spaces_of

DEFAULT_TRIALS = 20

Rule: TypeAlias = optax.GradientTransformation | None  # `None` is `minimize`'s own method
MakeRule: TypeAlias = Callable[..., Rule]
GivenRule: TypeAlias = Rule | MakeRule | tuple[MakeRule, GivenSettings]


@dataclasses.dataclass(frozen=True)
class Search:
    """One rule of a study: `make(**point)` is a rule, for each of `points`.

    Attributes:
        is_grid: Whether every combination of the values is among the points.
        is_drawn: Whether the points are quasi-random draws.
        takes_steps: Whether `make` is to be given the length of a run.
        default_steps: The `repr` of its default for that, which jaxgd 0.2 left in force.
        earlier_points: Makes the draws of jaxgd 0.2, which could repeat. Its checkpoints number
            their runs by those.
    """

    name: str
    make: MakeRule
    points: list[Settings]
    is_grid: bool = True
    is_drawn: bool = False
    takes_steps: bool = False
    default_steps: str | None = None
    earlier_points: Callable[[], list[Settings]] | None = None

    def for_budget(self, steps: int) -> "Search":
        """The search for runs of this length, which a schedule may need to know."""
        if not self.takes_steps:
            return self
        return dataclasses.replace(self, make=functools.partial(self.make, steps=steps))

    def check_rules(self) -> None:
        """Make the rule of every point, and raise if one fails or is no rule."""
        for point in self.points:
            try:
                rule = self.make(**point)
                if rule is not None or point:
                    checks.rule(rule)
            except Exception as error:
                error.add_note(f"while making the rule {self.name!r} with {point}")
                raise

    @functools.cached_property
    def labels(self) -> list[dict[str, str]]:
        """For each point, its settings' values in short."""
        return labelled(self.points)


def name_of(make: MakeRule) -> str:
    """The name of the function that makes a rule, looking through a `functools.partial`."""
    return getattr(getattr(make, "func", make), "__name__", "rule").replace("<lambda>", "rule")


def searches_of(rules: Mapping[str, GivenRule], trials: int | None, seeds: int) -> list[Search]:
    """Read the caller's `rules`, each of which is to run on so many `seeds`."""
    if not isinstance(rules, Mapping) or not rules:
        raise TypeError(f"rules must be a dict of at least one rule by name, got {rules!r}")
    trials = checks.optional_count("trials", trials)
    return [_search_of(name, entry, trials, seeds) for name, entry in rules.items()]


def _search_of(name: str, entry: GivenRule, trials: int | None, seeds: int) -> Search:
    if not isinstance(name, str):
        raise TypeError(f"the names in rules must be strings, got {name!r}")
    if entry is None or checks.is_rule(entry):
        return Search(name, lambda: cast(Rule, entry), [{}])
    make, settings = _read_pair(name, entry)
    spaces = spaces_of(name, settings)
    size = sum(map(size_of, spaces))
    if trials is None:
        trials = DEFAULT_TRIALS if size == math.inf else int(size)
    count = int(min(size, trials))
    if (runs := seeds * count) > MAX_RUNS:
        raise ValueError(f"{name!r} asks for {runs:,} runs; the limit is {MAX_RUNS:,} a rule")
    is_drawn = count < size
    points = draw(spaces, count) if is_drawn else [x for space in spaces for x in grid(space)]
    signature = inspect.signature(make, follow_wrapped=False)
    takes_steps = _takes_steps(make, signature, spaces)
    _check_signature(name, signature, spaces, takes_steps)
    return Search(
        name,
        make,
        points,
        is_grid=not is_drawn and len(spaces) == 1,
        is_drawn=is_drawn,
        takes_steps=takes_steps,
        default_steps=_default_steps(signature) if takes_steps else None,
        earlier_points=functools.partial(draw, spaces, count, repeats=True) if is_drawn else None,
    )


def _read_pair(name: str, entry: object) -> tuple[MakeRule, GivenSettings]:
    """The function that makes a rule and its settings, of which a lone function has none."""
    if callable(entry):
        return entry, {}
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
    return make, settings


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

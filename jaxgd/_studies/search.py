"""The rules of a study, each with the settings to try: a grid, a list or quasi-random draws."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias, cast

import optax

from jaxgd._core import checks
from jaxgd._studies.routes import Routes, Takers, is_bound, parameters_of, picked, routes_of
from jaxgd._studies.settings import Settings, columns, labelled
from jaxgd._studies.spaces import MAX_RUNS, GivenSettings, Space, draw, grid, size_of, spaces_of

DEFAULT_TRIALS = 20
_OTHER_TAKERS = (
    "A setting may also be steps, batch_size if there is data, or a keyword-only parameter of the "
    "objective or of the function that makes x0, as in loss(params, batch, *, decay)."
)

Rule: TypeAlias = optax.GradientTransformation | None  # `None` is `minimize`'s own method
MakeRule: TypeAlias = Callable[..., Rule]
GivenRule: TypeAlias = Rule | MakeRule | tuple[MakeRule | Rule, GivenSettings]


@dataclasses.dataclass(frozen=True)
class Search:
    """One rule of a study, with the `points` to try.

    Attributes:
        rule: The function that makes it, or the rule itself.
        spaces: What the points come from.
        trials: How many were asked of the spaces, which may have had fewer.
        is_grid: Whether every combination of the values is among the points.
        is_drawn: Whether the points are quasi-random draws.
        routes: What takes each setting. It is known once the search is `routed` for a problem.
    """

    name: str
    rule: MakeRule | Rule
    points: list[Settings]
    spaces: list[Space] = dataclasses.field(default_factory=list)
    trials: int = 0
    is_grid: bool = True
    is_drawn: bool = False
    routes: Routes = Routes()

    @property
    def _function(self) -> MakeRule | None:
        is_made = self.rule is None or checks.is_rule(self.rule)
        return None if is_made else cast(MakeRule, self.rule)

    @functools.cached_property
    def takes_steps(self) -> bool:
        """Whether the rule is made from the length of a run."""
        return "steps" in parameters_of(self._function) and not is_bound(self._function, "steps")

    @property
    def default_steps(self) -> str | None:
        """The `repr` of the function's default for that, which jaxgd 0.2 left in force."""
        if not self.takes_steps:
            return None
        steps = parameters_of(self._function)["steps"]
        return None if steps.default is steps.empty else repr(steps.default)

    def routed(self, takers: Takers) -> "Search":
        """The search for a problem. A setting that nothing takes, or two things do, is refused."""
        routes = routes_of(self.name, self._function, columns(self.points), takers)
        for names in dict.fromkeys(map(tuple, self.points)):
            self._check_names([key for key in names if key in routes.rule])
        return dataclasses.replace(self, routes=routes)

    def _check_names(self, names: list[str]) -> None:
        """Refuse settings that the rule's function does not take, or that lack one it needs."""
        if self._function is None:
            if names:
                raise TypeError(
                    f"to vary the settings of {self.name!r}, pass the function that makes the "
                    "rule, such as optax.adam and not optax.adam(0.01). Nothing else takes "
                    f"{names[0]!r}. {_OTHER_TAKERS}"
                )
            return
        signature = inspect.signature(self._function, follow_wrapped=False)
        words = f"the settings of {self.name!r} do not suit its function"
        try:  # a misspelt name says more than a missing one
            signature.bind_partial(**dict.fromkeys(names))
        except TypeError as error:
            raise TypeError(f"{words}: {error}. Nothing else takes it. {_OTHER_TAKERS}") from None
        try:
            signature.bind(**dict.fromkeys([*names, "steps"] if self.takes_steps else names))
        except TypeError as error:
            raise TypeError(f"{words}: {error}") from None

    def make(self, point: Settings, steps: int) -> Rule:
        """The rule of a point, for a run of so many steps."""
        if self._function is None:
            return cast(Rule, self.rule)
        length = {"steps": steps} if self.takes_steps else {}
        return self._function(**picked(point, self.routes.rule) | length)

    def check_rule(self, point: Settings, steps: int) -> None:
        """Make the rule of a point, and raise if that fails or gives no rule."""
        try:
            rule = self.make(point, steps)
            if rule is not None or picked(point, self.routes.rule):
                checks.rule(rule)
        except Exception as error:
            error.add_note(f"while making the rule {self.name!r} with {point}")
            raise

    def at_length(self, steps: int) -> "Search":
        """The same points, each with this setting of `steps`."""
        return dataclasses.replace(
            self,
            points=[point | {"steps": steps} for point in self.points],
            trials=0,
            routes=dataclasses.replace(self.routes, run=self.routes.run | {"steps"}),
        )

    def earlier_points(self) -> Iterator[list[Settings]]:
        """The points that jaxgd 0.2 drew for as many trials or fewer. They could repeat."""
        count, spaces = self.trials, self.spaces
        longest = draw(spaces, max(count, len(spaces)), repeats=True)
        for fewer in range(1, count + 1):
            yield longest[:fewer] if fewer >= len(spaces) else draw(spaces, fewer, repeats=True)

    @functools.cached_property
    def labels(self) -> list[dict[str, str]]:
        """For each point, its settings' values in short."""
        return labelled(self.points)


def name_of(make: MakeRule | Rule) -> str:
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
    rule, settings = _read_entry(name, entry)
    spaces = spaces_of(name, settings)
    size = sum(map(size_of, spaces))
    if trials is None:
        trials = DEFAULT_TRIALS if size == math.inf else int(size)
    count = int(min(size, trials))
    if (runs := seeds * count) > MAX_RUNS:
        raise ValueError(f"{name!r} asks for {runs:,} runs; the limit is {MAX_RUNS:,} a rule")
    is_drawn = count < size
    points = draw(spaces, count) if is_drawn else [x for space in spaces for x in grid(space)]
    is_grid = not is_drawn and len(spaces) == 1
    return Search(name, rule, points, spaces, count, is_grid=is_grid, is_drawn=is_drawn)


def _read_entry(name: str, entry: object) -> tuple[MakeRule | Rule, GivenSettings]:
    """A rule or the function that makes it, and its settings, of which a lone one has none."""
    if _is_rule_or_function(entry):
        return cast(MakeRule | Rule, entry), {}
    if not (isinstance(entry, tuple | list) and len(entry) == 2 and _is_rule_or_function(entry[0])):
        raise TypeError(
            f"{name!r} must be an optax rule or a pair such as "
            f"(optax.adam, {{'learning_rate': rates}}), got {entry!r}"
        )
    return entry[0], entry[1]


def _is_rule_or_function(given: object) -> bool:
    return given is None or checks.is_rule(given) or callable(given)

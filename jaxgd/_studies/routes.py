"""Where each setting of a search goes: to the rule, the objective, the start or the run itself."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from inspect import Parameter

from jaxgd._studies.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Routes:
    """The names of the settings that each part takes. A rule may be told the run's own too."""

    rule: frozenset[str] = frozenset()
    objective: frozenset[str] = frozenset()
    start: frozenset[str] = frozenset()
    run: frozenset[str] = frozenset()

    @property
    def of_problem(self) -> frozenset[str]:
        """Those that change the problem, and not only the rule."""
        return self.objective | self.start | self.run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Takers:
    """What a problem has that can take a setting.

    Attributes:
        start: The function that makes `x0`, if there is one.
        run: The options of a run that may be settings.
        reserved: The keywords that `train` itself gives the objective.
    """

    objective: Callable[..., object]
    start: Callable[..., object] | None
    run: tuple[str, ...]
    reserved: tuple[str, ...]


def picked(point: Settings, names: Collection[str]) -> Settings:
    """The settings of a point that have these names."""
    return {key: x for key, x in point.items() if key in names}


def parameters_of(function: Callable[..., object] | None) -> dict[str, Parameter]:
    """The parameters that can be given by name, with those to which a wrapper passes `**kwargs`."""
    found: dict[str, Parameter] = {}
    for follow_wrapped in (False, True):
        listed = _listed(function, follow_wrapped)
        named = (x for x in listed if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY))
        found = {x.name: x for x in named} | found
        if not any(x.kind == x.VAR_KEYWORD for x in listed):
            break
    return found


def is_bound(function: Callable[..., object] | None, key: str) -> bool:
    """Whether the caller has set this keyword with `functools.partial`."""
    return isinstance(function, functools.partial) and key in function.keywords


def routes_of(
    name: str, make: Callable[..., object] | None, keys: Iterable[str], takers: Takers
) -> Routes:
    """Find what takes each setting of the rule `name`, whose function is `make` if it has one.

    A setting that nothing names is left to the rule, whose function may take any keyword.
    """
    functions = {"rule": make, "objective": takers.objective, "start": takers.start}
    taken = {
        "rule": set(parameters_of(make)),
        "objective": _keyword_only(takers.objective) - set(takers.reserved),
        "start": _keyword_only(takers.start),
        "run": set(takers.run),
    }
    routed: dict[str, set[str]] = {part: set() for part in taken}
    for key in keys:
        parts = [part for part in taken if key in taken[part]]
        parts = [x for x in parts if not is_bound(functions.get(x), key)] or parts
        if len(parts) > 1 and parts != ["rule", "run"]:
            raise TypeError(
                f"the setting {key!r} of {name!r} is ambiguous: it is taken by "
                f"{' and by '.join(_WORDS[x] for x in parts)}. Rename a parameter, or set the one "
                "that is not meant with functools.partial."
            )
        for part in parts or ["rule"]:
            routed[part].add(key)
    return Routes(**{part: frozenset(keys) for part, keys in routed.items()})


_WORDS = {
    "rule": "the rule's function",
    "objective": "the objective",
    "start": "the function that makes x0",
    "run": "the run itself",
}


def _keyword_only(function: Callable[..., object] | None) -> set[str]:
    return {name for name, x in parameters_of(function).items() if x.kind == x.KEYWORD_ONLY}


def _listed(function: Callable[..., object] | None, follow_wrapped: bool) -> list[Parameter]:
    if function is None:
        return []
    try:
        return list(inspect.signature(function, follow_wrapped=follow_wrapped).parameters.values())
    except ValueError:  # a function written in C may have no signature but that which it wraps
        return [] if follow_wrapped else _listed(function, follow_wrapped=True)

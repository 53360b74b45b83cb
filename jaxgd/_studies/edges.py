"""Find the settings that lie at an edge of their search, beyond which a better one may lie."""

import dataclasses
import math

import numpy as np

from jaxgd._studies.candidates import Candidate, ranked
from jaxgd._studies.search import Search
from jaxgd._studies.settings import Settings, columns, is_number

_FEWEST_FOR_A_TREND = 8  # points that are not a full grid
_OUTER_SHARE = 0.25


def with_edges(
    candidates: dict[int, Candidate], search: Search, target: float | None
) -> dict[int, Candidate]:
    """The candidates of a search with their `edges` filled in.

    Of scattered points, the best is often extreme by chance. Only it is then marked, and only
    where the second best lies towards the same edge.
    """
    tried = _Tried(search.points)
    if search.is_grid:
        return {i: _marked(each, tried.edges(each.settings)) for i, each in candidates.items()}
    if len(candidates) < _FEWEST_FOR_A_TREND:
        return candidates
    best, second, *_ = ranked(list(candidates.values()), target)
    edges = {
        key: side
        for key, side in tried.edges(best.settings).items()
        if tried.lies_towards(second.settings, key, side)
    }
    return {i: _marked(each, edges) if each is best else each for i, each in candidates.items()}


class _Tried:
    """The numbers that a search tries for each setting."""

    def __init__(self, points: list[Settings]) -> None:
        self._numbers = {key: list(filter(is_number, x)) for key, x in columns(points).items()}
        self._numbers["steps"] = []  # that the longest run is the best is no news
        self._sides = {key: _sides(numbers) for key, numbers in self._numbers.items()}

    def edges(self, point: Settings) -> dict[str, str]:
        """By setting, "lowest" or "highest" where the point has such a number."""
        sides = {key: self._sides[key].get(x) for key, x in point.items() if is_number(x)}
        return {key: side for key, side in sides.items() if side}

    def lies_towards(self, point: Settings, key: str, side: str) -> bool:
        """Whether a point lies in the outer quarter of a setting's numbers, on this side."""
        own = point.get(key)
        if not is_number(own):
            return False
        numbers = np.array(self._numbers[key])
        beyond = numbers <= own if side == "lowest" else numbers >= own
        return bool(np.mean(beyond) <= _OUTER_SHARE)


def _sides(numbers: list[float]) -> dict[float, str]:
    """The two ends of a setting's range, unless nothing lies beyond them."""
    if len(set(numbers)) < 2:
        return {}
    sides = {min(numbers): "lowest", max(numbers): "highest"}
    return {x: side for x, side in sides.items() if x not in (0, math.inf)}


def _marked(candidate: Candidate, edges: dict[str, str]) -> Candidate:
    words = [f"{key}={candidate.labels[key]} is the {x} value tried" for key, x in edges.items()]
    return dataclasses.replace(candidate, edges=words)

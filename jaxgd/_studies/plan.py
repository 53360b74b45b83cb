"""What a study is to run: its problem, its searches and its seeds, all checked."""

import dataclasses
from typing import Any

import numpy as np

from jaxgd._core import checks, precision
from jaxgd._studies.problem import StudyProblem
from jaxgd._studies.search import Search
from jaxgd._studies.starts import Starts, starts_of, takes_key, unused_seeds


@dataclasses.dataclass(frozen=True)
class StudyPlan:
    problem: StudyProblem
    searches: list[Search]
    starts: list[Starts]
    seeds: list[int]
    test_seeds: list[int]
    is_random: bool
    target: float | None
    runs_at_once: int | None

    @property
    def distinct_seeds(self) -> list[int]:
        """The seeds that are run. Where they make no difference, the rest repeat the first."""
        return self.seeds if self.is_random else self.seeds[:1]

    def runs_of(self, search: Search) -> int:
        return len(search.points) * len(self.distinct_seeds) + len(self.test_seeds)

    @property
    def runs(self) -> int:
        return sum(map(self.runs_of, self.searches))

    def scope(self) -> Any:
        return precision.scope(self.starts[0].layout.float64)


def plan_of(
    problem: StudyProblem,
    x0: Any,
    searches: list[Search],
    seeds: list[int],
    test_seeds: Any,
    target: Any,
    runs_at_once: Any = None,
) -> StudyPlan:
    if target is not None:
        target = checks.number_between("target", target, -np.inf, np.inf)
    runs_at_once = checks.optional_count("runs_at_once", runs_at_once)
    is_random = takes_key(x0) or bool(problem.tables)
    tested = unused_seeds(test_seeds, seeds) * is_random
    drawn = seeds + tested if is_random else seeds[:1]
    starts = starts_of(x0, drawn, problem.options.get("trainable"))
    with precision.scope(starts[0].layout.float64):
        problem = problem.on_device()
    searches = [search.for_budget(problem.budget) for search in searches]
    return StudyPlan(problem, searches, starts, seeds, tested, is_random, target, runs_at_once)

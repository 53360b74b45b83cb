"""What a study is to run: its problem, its searches and its seeds, all checked."""

import dataclasses
from typing import Any

import numpy as np

from jaxgd._core import checks, precision
from jaxgd._runs.study.search import Search
from jaxgd._runs.study.starts import Starts, starts_of, takes_key, unused_seeds
from jaxgd._runs.study.workload import Workload


@dataclasses.dataclass(frozen=True)
class StudyPlan:
    workload: Workload
    searches: list[Search]
    families: list[Starts]
    seeds: list[int]
    test_seeds: list[int]
    is_random: bool
    target: float | None
    runs_at_once: int | None = None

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
        return precision.scope(self.families[0].layout.float64)


def plan_of(
    workload: Workload,
    x0: Any,
    searches: list[Search],
    seeds: list[int],
    test_seeds: Any,
    target: Any,
) -> StudyPlan:
    if target is not None:
        target = checks.number_between("target", target, -np.inf, np.inf)
    is_random = takes_key(x0) or bool(workload.tables)
    tested = unused_seeds(test_seeds, seeds) * is_random
    drawn = seeds + tested if is_random else seeds[:1]
    families = starts_of(x0, drawn, workload.options.get("trainable"))
    with precision.scope(families[0].layout.float64):
        workload = workload.on_device()
    searches = [search.for_budget(workload.budget) for search in searches]
    return StudyPlan(workload, searches, families, seeds, tested, is_random, target)

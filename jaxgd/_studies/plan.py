"""What a study is to run: its problem, its searches and its seeds, all checked."""

import dataclasses
from contextlib import AbstractContextManager

import numpy as np

from jaxgd._core import checks, precision
from jaxgd._core.layout import takes_key
from jaxgd._core.trees import PyTree
from jaxgd._studies.problem import StudyProblem
from jaxgd._studies.routes import picked
from jaxgd._studies.search import Search
from jaxgd._studies.starts import Starts, starts_by_point, unused_seeds


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyPlan:
    """Everything that decides a study's runs.

    Attributes:
        starts: By the name of a rule, the starts of each of its points.
        is_random: Whether the runs depend on their seeds.
        tunes_lengths: Whether a rule that is made from `steps` also tries fewer of them.
    """

    problem: StudyProblem
    searches: list[Search]
    starts: dict[str, list[list[Starts]]]
    seeds: list[int]
    test_seeds: list[int]
    is_random: bool
    target: float | None
    runs_at_once: int | None
    tunes_lengths: bool

    @property
    def distinct_seeds(self) -> list[int]:
        """The seeds that are run. Where they make no difference, the rest repeat the first."""
        return self.seeds if self.is_random else self.seeds[:1]

    def runs_of(self, search: Search) -> int:
        """How many runs tune and test one rule."""
        return len(search.points) * len(self.distinct_seeds) + len(self.test_seeds)

    @property
    def runs(self) -> int:
        """How many runs tune and test all the rules."""
        return sum(map(self.runs_of, self.searches))

    def scope(self) -> AbstractContextManager[object]:
        """A context in which JAX has the precision of the starts."""
        return precision.scope(self.starts[self.searches[0].name][0][0].layout.float64)


def plan_of(
    problem: StudyProblem,
    x0: PyTree,
    searches: list[Search],
    *,
    seeds: list[int],
    test_seeds: int,
    target: float | None,
    runs_at_once: int | None = None,
    tunes_lengths: bool = False,
) -> StudyPlan:
    """Check the remaining arguments of a study, draw its starts and move its data to the device."""
    if target is not None:
        target = checks.number_between("target", target, -np.inf, np.inf)
    runs_at_once = checks.optional_count("runs_at_once", runs_at_once)
    is_random = takes_key(x0) or bool(problem.tables)
    tested = unused_seeds(test_seeds, seeds)
    drawn = seeds + tested if is_random else seeds[:1]
    searches = [search.routed(problem.takers(x0)) for search in searches]
    for search in searches:
        problem.check_settings(search)
    keywords = [picked(point, x.routes.start) for x in searches for point in x.points]
    starts = starts_by_point(x0, drawn, problem.options.get("trainable"), keywords)
    in_turn = iter(starts)
    with precision.scope(starts[0][0].layout.float64):
        problem = problem.on_device()
    return StudyPlan(
        problem=problem,
        searches=searches,
        starts={x.name: [next(in_turn) for _ in x.points] for x in searches},
        seeds=seeds,
        test_seeds=tested if is_random else [],
        is_random=is_random,
        target=target,
        runs_at_once=runs_at_once,
        tunes_lengths=tunes_lengths,
    )

"""Make and save the runs that tune and test one rule, a group at a time."""

import contextlib
import dataclasses
import time
import traceback
from collections.abc import Iterator

from jaxgd._core.status import MESSAGES, Cause
from jaxgd._core.trees import total_bytes
from jaxgd._studies.candidates import Candidate
from jaxgd._studies.groups import Cell, Group, run_groups
from jaxgd._studies.plan import StudyPlan
from jaxgd._studies.program import StudyProgram, programs_of
from jaxgd._studies.rule_folder import RuleFolder
from jaxgd._studies.run import StudyRun
from jaxgd._studies.scores import HeldOutScore
from jaxgd._studies.search import Search
from jaxgd._studies.shapes import shape_of


class RuleRuns:
    """The runs of some points of a search, which are made a group at a time and saved.

    Attributes:
        runs: Those that are finished, on the tuning seeds and on the test seeds.
        error: What the rule raised, if errors are caught.
    """

    def __init__(
        self, plan: StudyPlan, search: Search, points: list[int], catch_errors: bool
    ) -> None:
        self.search, self.points = search, points
        self._plan, self._catch_errors = plan, catch_errors
        self.runs: dict[Cell, StudyRun] = {}
        self.error: str | None = None
        self._programs: list[StudyProgram] = []
        self._folder: RuleFolder | None = None
        self._inherited: set[int] = set()  # the points that a smaller search has finished
        self._tracing_seconds = 0.0  # not yet counted in any group's compilation

    def prepare(self, folder: RuleFolder | None) -> None:
        """Trace the rule, and take up its saved runs."""
        plan, search, began = self._plan, self.search, time.perf_counter()
        with self._recording_errors():
            for point in (search.points[i] for i in self.points):
                search.check_rule(point, plan.problem.at(point, search.routes).budget)
            self._programs = programs_of(plan, search, self.points)
        self._tracing_seconds = time.perf_counter() - began
        if folder and self._programs:
            self._folder = folder
            inherited: set[Cell] = set()
            for saved in folder.groups(self._programs):
                self._add_runs(saved.program, saved.group)
                inherited.update(saved.group.places if saved.inherited else ())
            self._inherited = {i for i in self.points if inherited.issuperset(self._cells(i))}

    @property
    def bytes_of_a_run(self) -> int:
        """The most memory that the result of one run takes."""
        return max((total_bytes(program.run.out_shape) for program in self._programs), default=0)

    def tune(self) -> Iterator[None]:
        """Make the runs that the points lack on the tuning seeds, and yield after each group."""
        # Groups are laid out as if none had been saved but the inherited ones, so that a study
        # that was killed rounds like an unbroken one.
        points = [i for i in self.points if i not in self._inherited]
        return self._run(points, self._plan.distinct_seeds)

    def test(self, point: int) -> Iterator[None]:
        """Make the runs that a point lacks on the test seeds, and yield after each group."""
        return self._run([point], self._plan.test_seeds)

    def candidates(self) -> dict[int, Candidate]:
        """The candidates that have run on every seed, by the numbers of their points."""
        search, found = self.search, {}
        for i in () if self.error else self.points:
            if all(cell in self.runs for cell in self._cells(i)):
                runs = [self.runs[cell] for cell in self._cells(i)]
                found[i] = Candidate(search.name, search.points[i], search.labels[i], runs, [])
        return found

    def score(self, point: int) -> HeldOutScore | None:
        """The score of a point on the test seeds, once it has run on all of them."""
        cells = [Cell(point, seed) for seed in self._plan.test_seeds]
        if self.error or not all(cell in self.runs for cell in cells):
            return None
        return HeldOutScore([self.runs[cell] for cell in cells], self._plan.target)

    def _cells(self, point: int) -> list[Cell]:
        return [Cell(point, seed) for seed in self._plan.distinct_seeds]

    def _run(self, points: list[int], seeds: list[int]) -> Iterator[None]:
        """Run and save each point on each seed, and yield after each group."""
        for program in self._programs:
            groups = self._groups(program, points, seeds)
            while group := self._next(groups):
                seconds = group.compile_seconds + self._tracing_seconds / len(group.places)
                group = dataclasses.replace(group, compile_seconds=seconds)
                self._tracing_seconds = 0.0
                self._add_runs(program, group)
                if self._folder:
                    self._folder.add(program, group)
                yield

    def _groups(
        self, program: StudyProgram, points: list[int], seeds: list[int]
    ) -> Iterator[Group]:
        """The groups of those points and seeds that the program serves, run as they are read."""
        plan, served = self._plan, set(program.seeds)
        points = sorted(set(points) & set(program.points))
        seeds = [seed for seed in seeds if seed in served]
        if self.error or not (points and seeds):
            return iter(())
        shape = shape_of(
            program,
            plan.problem,
            points=len(set(program.points) - self._inherited) or len(program.points),
            seeds=len(served.intersection(plan.distinct_seeds)),
            test_seeds=len(served.intersection(plan.test_seeds)),
            runs_at_once=plan.runs_at_once,
        )
        return run_groups(program, plan.problem.tables, shape, points, seeds, self.runs)

    def _next(self, groups: Iterator[Group]) -> Group | None:
        """Run the next group. `None` if there is none, or if its error was recorded."""
        with self._recording_errors():
            if group := next(groups, None):
                _refuse_bad_start(group)
                _refuse_other_means(group)
            return group
        return None

    def _add_runs(self, program: StudyProgram, group: Group) -> None:
        for cell, run in group.runs(program.layout).items():
            self.runs.setdefault(cell, run)

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._catch_errors:
                raise
            self.error = "".join(traceback.format_exception_only(error)).strip()


def _refuse_other_means(group: Group) -> None:
    """Raise what `train` would for microbatches of a loss that is not a mean over rows."""
    if (group.results.cause == Cause.NOT_A_MEAN).any():
        raise ValueError(MESSAGES[Cause.NOT_A_MEAN])


def _refuse_bad_start(group: Group) -> None:
    """Raise if no setting of some seed could take a first step."""
    causes = {cell: group.results.cause[place] for cell, place in group.places.items()}
    started = {cell.seed for cell, cause in causes.items() if cause != Cause.BAD_START}
    if bad := [cell.seed for cell in causes if cell.seed not in started]:
        raise ValueError(
            f"the value or the gradient at x0 is not finite, for seed {bad[0]}. "
            "Check args for missing values, or choose another start."
        )

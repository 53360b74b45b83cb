"""Tune each rule and test its best setting, a group at a time, with the host between groups."""

import contextlib
import dataclasses
import time
import traceback
from collections.abc import Iterator

from jaxgd._core import checks
from jaxgd._core.driver import Driver
from jaxgd._core.status import MESSAGES, Cause
from jaxgd._core.trees import total_bytes
from jaxgd._studies.candidates import Candidate, ranked
from jaxgd._studies.checkpoint import RuleFolder, StudyCheckpoint
from jaxgd._studies.edges import with_edges
from jaxgd._studies.groups import Cell, Group, run_groups
from jaxgd._studies.plan import StudyPlan
from jaxgd._studies.program import StudyProgram, programs_of
from jaxgd._studies.run import StudyRun
from jaxgd._studies.scores import HeldOutScore
from jaxgd._studies.search import Search
from jaxgd._studies.shapes import shape_of
from jaxgd._studies.study import Study


def run_study(
    plan: StudyPlan,
    driver: Driver,
    checkpoint: StudyCheckpoint | None,
    *,
    done: int = 0,
    catch_errors: bool = False,
) -> Study:
    """Make the study, or as much as is finished when the driver is interrupted.

    The driver has counted `done` runs. With `catch_errors`, a rule that raises is left out.
    """
    tunings = [_Tuning(plan, search, catch_errors) for search in plan.searches]
    try:
        _prepare(tunings, driver, checkpoint)
        _work(tunings, driver, done)
    except KeyboardInterrupt:  # a second Ctrl-C gives up the current group, but not the others
        driver.interrupted = True
    tests = {x.search.name: score for x in tunings if (score := x.score())}
    return Study(
        candidates=[each for tuning in tunings for each in tuning.candidates().values()],
        scored_on=plan.problem.scored_on,
        target=plan.target,
        tests={name: tests[name] for name in sorted(tests, key=lambda name: tests[name].median)},
        errors={x.search.name: x.error for x in tunings if x.error},
        is_random=plan.is_random,
    )


class _Tuning:
    """One rule's part of a study.

    Attributes:
        runs: Those that are finished, on the tuning seeds and on the test seeds.
        error: What the rule raised, if errors are caught.
    """

    def __init__(self, plan: StudyPlan, search: Search, catch_errors: bool) -> None:
        self.search, self._plan, self._catch_errors = search, plan, catch_errors
        self.runs: dict[Cell, StudyRun] = {}
        self.error: str | None = None
        self._programs: list[StudyProgram] = []
        self._folder: RuleFolder | None = None
        self._tracing_seconds = 0.0  # not yet counted in any group's compilation
        self._winner: int | None = None

    def prepare(self, checkpoint: StudyCheckpoint | None) -> None:
        """Trace the rule, and take up its saved runs."""
        began = time.perf_counter()
        with self._recording_errors():
            self.search.check_rules()
            self._programs = programs_of(self._plan.problem, self.search, self._plan.starts)
        self._tracing_seconds = time.perf_counter() - began
        if checkpoint and self._programs:
            self._folder = RuleFolder(checkpoint, self.search, self._programs)
            for program, group in self._folder.groups():
                self._add_runs(program, group)

    @property
    def planned_runs(self) -> int:
        """How many runs it has once it is finished."""
        return self._plan.runs_of(self.search)

    @property
    def result_bytes(self) -> int:
        """The most memory that the results of those runs take."""
        sizes = (total_bytes(program.run.out_shape) for program in self._programs)
        return max(sizes, default=0) * self.planned_runs

    def work(self) -> Iterator[None]:
        """Make the runs that are missing. It yields before the first group, and after each."""
        yield
        yield from self._run(list(range(len(self.search.points))), self._plan.distinct_seeds)
        if self._plan.test_seeds and (candidates := self.candidates()):
            best = ranked(list(candidates.values()), self._plan.target)[0]
            if not best.failures:
                self._winner = next(i for i, each in candidates.items() if each is best)
                yield from self._run([self._winner], self._plan.test_seeds)

    def candidates(self) -> dict[int, Candidate]:
        """The candidates that have run on every seed, by the numbers of their points."""
        if self.error:
            return {}
        plan, search, seeds = self._plan, self.search, set(self._plan.distinct_seeds)
        # The first group pays for the compilation that all of them use.
        spent = [run.compile_seconds for cell, run in self.runs.items() if cell.seed in seeds]
        share = sum(spent) / max(1, len(spent))
        found = {}
        for i, point in enumerate(search.points):
            cells = [Cell(i, seed) for seed in plan.distinct_seeds]
            if not all(cell in self.runs for cell in cells):
                continue
            runs = [dataclasses.replace(self.runs[x], compile_seconds=share) for x in cells]
            for seed in plan.seeds[len(runs) :]:  # these make no difference, so were not run
                runs.append(dataclasses.replace(runs[0], seed=seed, compile_seconds=0.0))
            found[i] = Candidate(search.name, point, search.labels[i], runs, edges=[])
        return with_edges(found, search, plan.target)

    def score(self) -> HeldOutScore | None:
        """The score of the best setting on the test seeds, once it has run on all of them."""
        if self.error or self._winner is None:
            return None
        cells = [Cell(self._winner, seed) for seed in self._plan.test_seeds]
        if not all(cell in self.runs for cell in cells):
            return None
        return HeldOutScore([self.runs[cell] for cell in cells], self._plan.target)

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
        plan, served = self._plan, set(program.starts.params)
        points = sorted(set(points) & set(program.points))
        seeds = [seed for seed in seeds if seed in served]
        if self.error or not (points and seeds):
            return iter(())
        shape = shape_of(
            program,
            plan.problem,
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
        for cell, run in group.runs(program.starts.layout).items():
            self.runs.setdefault(cell, run)

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._catch_errors:
                raise
            self.error = "".join(traceback.format_exception_only(error)).strip()


def _prepare(tunings: list[_Tuning], driver: Driver, checkpoint: StudyCheckpoint | None) -> None:
    """Refuse a rule that cannot run, or that has changed, before any other has spent time."""
    for tuning in tunings:
        if not driver.interrupted:
            tuning.prepare(checkpoint)
    checks.fits_in_memory(
        "the results of all runs",
        sum(tuning.result_bytes for tuning in tunings),
        "raise record_every, or split the study",
    )


def _work(tunings: list[_Tuning], driver: Driver, done: int) -> None:
    """Run the rules in turn, until all are finished or the driver is interrupted."""
    for tuning in tunings:
        for _ in tuning.work():
            driver.end_chunk(done + len(tuning.runs))
            if driver.interrupted:
                return
        done += tuning.planned_runs
        driver.end_chunk(done)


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

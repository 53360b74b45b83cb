"""Tune each rule and test its best setting, a group at a time, with the host between groups."""

import contextlib
import dataclasses
import time
import traceback
from collections.abc import Iterator

from jaxgd._core import checks
from jaxgd._core.driver import Driver
from jaxgd._core.status import Cause
from jaxgd._core.trees import total_bytes
from jaxgd._studies.checkpoint import StudyCheckpoint
from jaxgd._studies.groups import Cell, Group, run_groups, shape_of
from jaxgd._studies.plan import StudyPlan
from jaxgd._studies.program import StudyProgram, programs_of
from jaxgd._studies.runs import Candidate, StudyRun, ranked
from jaxgd._studies.scores import HeldOutScore
from jaxgd._studies.search import Search
from jaxgd._studies.study import Study

_FEWEST_FOR_A_TREND = 8


def run_study(
    plan: StudyPlan,
    driver: Driver,
    done: int,
    checkpoint: StudyCheckpoint | None,
    catch_errors: bool,
) -> Study:
    """Make the study, or as much as is finished when the driver is interrupted.

    The driver has counted `done` runs. With `catch_errors`, a rule that raises is left out.
    """
    tunings = [_Tuning(plan, search, checkpoint, catch_errors) for search in plan.searches]
    try:
        # A rule that cannot run, or that has changed, is refused before any other has spent time.
        for tuning in tunings:
            if not driver.interrupted:
                tuning.prepare()
        checks.fits_in_memory(
            "the results of all runs",
            sum(tuning.result_bytes for tuning in tunings),
            "raise record_every, or split the study",
        )
        for tuning in tunings:
            for _ in tuning.work():
                driver.end_chunk(done + len(tuning.runs))
                if driver.interrupted:
                    raise KeyboardInterrupt
            driver.end_chunk(done := done + plan.runs_of(tuning.search))
    except KeyboardInterrupt:  # a second Ctrl-C gives up the current group, but not the others
        driver.interrupted = True
    tests = {x.search.name: score for x in tunings if (score := x.score())}
    return Study(
        [each for tuning in tunings for each in tuning.candidates().values()],
        plan.problem.scored_on,
        plan.target,
        dict(sorted(tests.items(), key=lambda pair: pair[1].median)),
        {x.search.name: x.error for x in tunings if x.error},
        plan.is_random,
    )


class _Tuning:
    """One rule's part of a study."""

    def __init__(
        self,
        plan: StudyPlan,
        search: Search,
        checkpoint: StudyCheckpoint | None,
        catch_errors: bool,
    ) -> None:
        self.search, self._plan = search, plan
        self.runs: dict[Cell, StudyRun] = {}
        self.error: str | None = None
        self._checkpoint, self._catch_errors = checkpoint, catch_errors
        self._programs: list[StudyProgram] = []
        self._tracing_seconds = 0.0
        self._winner: int | None = None

    def prepare(self) -> None:
        """Trace the rule, and take up its saved runs."""
        began = time.perf_counter()
        with self._attempt():
            self.search.check_rules()
            self._programs = programs_of(self._plan.problem, self.search, self._plan.starts)
        self._tracing_seconds = time.perf_counter() - began
        if self._checkpoint and self._programs:
            for program, group in self._checkpoint.groups(self.search, self._programs):
                self._enter(program, group)

    @property
    def result_bytes(self) -> int:
        sizes = (total_bytes(program.run.out_shape) for program in self._programs)
        return max(sizes, default=0) * self._plan.runs_of(self.search)

    def work(self) -> Iterator[None]:
        """Pause before the first group, and after each."""
        yield
        yield from self._run(list(range(len(self.search.points))), self._plan.distinct_seeds)
        if self._plan.test_seeds and (candidates := self.candidates()):
            best = ranked(list(candidates.values()), self._plan.target)[0]
            if not best.failures:
                self._winner = next(i for i, each in candidates.items() if each is best)
                yield from self._run([self._winner], self._plan.test_seeds)

    def candidates(self) -> dict[int, Candidate]:
        """Those that have run on every seed, by their points."""
        plan, search, found = self._plan, self.search, {}
        seeds = set(plan.distinct_seeds)
        tuned = {cell: run for cell, run in self.runs.items() if cell[1] in seeds}
        # The first group pays for the compilation that all of them use.
        share = sum(run.compile_seconds for run in tuned.values()) / max(1, len(tuned))
        for i, point in enumerate(search.points):
            runs = [tuned[i, seed] for seed in plan.distinct_seeds if (i, seed) in tuned]
            runs = [dataclasses.replace(run, compile_seconds=share) for run in runs]
            if len(runs) == len(plan.distinct_seeds) and not self.error:
                for seed in plan.seeds[len(runs) :]:
                    runs.append(dataclasses.replace(runs[0], seed=seed, compile_seconds=0.0))
                found[i] = Candidate(search.name, point, search.labels[i], runs, [])
        for i, edges in self._edges(found).items():
            words = "{}={} is the {} value tried".format
            texts = [words(key, search.labels[i][key], side) for key, side in edges.items()]
            found[i] = dataclasses.replace(found[i], edges=texts)
        return found

    def score(self) -> HeldOutScore | None:
        runs = [run for (i, _), run in self.runs.items() if i == self._winner]
        by_seed = {run.seed: run for run in runs}
        if self.error or not runs or not by_seed.keys() >= set(self._plan.test_seeds):
            return None
        return HeldOutScore([by_seed[seed] for seed in self._plan.test_seeds], self._plan.target)

    def _edges(self, found: dict[int, Candidate]) -> dict[int, dict[str, str]]:
        """Of scattered points, the best is often extreme by chance, so the second must lean too."""
        search = self.search
        if search.is_grid:
            return {i: search.edges(i) for i in found}
        if len(found) < _FEWEST_FOR_A_TREND:
            return {}
        point = {each: i for i, each in found.items()}
        best, second = (point[each] for each in ranked(list(point), self._plan.target)[:2])
        return {best: {k: x for k, x in search.edges(best).items() if search.leans(second, k, x)}}

    def _run(self, points: list[int], seeds: list[int]) -> Iterator[None]:
        plan, tables = self._plan, self._plan.problem.tables
        for program in self._programs:
            own = set(program.starts.seeds)
            its_points = sorted(set(points) & set(program.points))
            its_seeds = [seed for seed in seeds if seed in own]
            if self.error or not (its_points and its_seeds):
                continue
            shape = shape_of(
                program,
                plan.problem,
                seeds=len(own.intersection(plan.distinct_seeds)),
                test_seeds=len(own.intersection(plan.test_seeds)),
                runs_at_once=plan.runs_at_once,
            )
            groups = run_groups(program, tables, shape, its_points, its_seeds, self.runs)
            while group := self._next(groups):
                seconds = group.compile_seconds + self._tracing_seconds / len(group.places)
                group = dataclasses.replace(group, compile_seconds=seconds)
                self._tracing_seconds = 0.0
                self._enter(program, group)
                if self._checkpoint:
                    self._checkpoint.add(self.search, program, group)
                yield

    def _next(self, groups: Iterator[Group]) -> Group | None:
        with self._attempt():
            if group := next(groups, None):
                _refuse_bad_start(group)
            return group
        return None

    def _enter(self, program: StudyProgram, group: Group) -> None:
        for cell, run in group.runs(program.starts.layout).items():
            self.runs.setdefault(cell, run)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._catch_errors:
                raise
            self.error = "".join(traceback.format_exception_only(error)).strip()


def _refuse_bad_start(group: Group) -> None:
    causes = [(seed, group.results.cause[place]) for (_, seed), place in group.places.items()]
    sound = {seed for seed, cause in causes if cause != Cause.BAD_START}
    if bad := [seed for seed, _ in causes if seed not in sound]:
        raise ValueError(
            f"the value or the gradient at x0 is not finite, for seed {bad[0]}. "
            "Check args for missing values, or choose another start."
        )

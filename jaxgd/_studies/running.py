"""Carry out a study: tune each rule and test its best setting, with the host between groups."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxgd._core import checks
from jaxgd._core.driver import Driver
from jaxgd._studies.candidates import Candidate, ranked
from jaxgd._studies.checkpoint import StudyCheckpoint
from jaxgd._studies.edges import with_edges
from jaxgd._studies.lengths import LengthSearch, fewest_steps, worth_retrying
from jaxgd._studies.plan import StudyPlan
from jaxgd._studies.rule_folder import RuleFolder
from jaxgd._studies.scores import HeldOutScore
from jaxgd._studies.search import Search
from jaxgd._studies.study import Study
from jaxgd._studies.tuning import RuleRuns


class _Entry(NamedTuple):
    """A candidate, and the part of a tuning that made its runs."""

    candidate: Candidate
    part: RuleRuns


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
    tunings = [_Tuning(plan, search, checkpoint, catch_errors) for search in plan.searches]
    try:
        _prepare(tunings, driver)
        _work(tunings, driver, done)
    except KeyboardInterrupt:  # a second Ctrl-C gives up the current group, but not the others
        driver.interrupted = True
    tests = {x.search.name: x.score for x in tunings if x.score}
    return Study(
        candidates=[each for tuning in tunings for each in tuning.candidates().values()],
        scored_on=plan.problem.scored_on,
        target=plan.target,
        tests={name: tests[name] for name in sorted(tests, key=lambda name: tests[name].median)},
        errors={x.search.name: x.full.error for x in tunings if x.full.error},
        is_random=plan.is_random,
    )


class _Tuning:
    """One rule's part of a study: its settings, perhaps at shorter lengths too, and its test.

    Attributes:
        full: The runs at the length that the caller gave.
        score: That of the best setting on the test seeds, once it has run on all of them.
    """

    def __init__(
        self,
        plan: StudyPlan,
        search: Search,
        checkpoint: StudyCheckpoint | None,
        catch_errors: bool,
    ) -> None:
        self.search, self._plan, self._checkpoint = search, plan, checkpoint
        self.full = RuleRuns(plan, search, list(range(len(search.points))), catch_errors)
        self._shorter: list[RuleRuns] = []
        self._dropped: list[RuleRuns] = []  # those that missed the target on the test seeds
        self.score: HeldOutScore | None = None

    def prepare(self) -> None:
        """Trace the rule, and take up its saved runs."""
        self.full.prepare(self._folder(self.search, length=None))

    @property
    def planned_runs(self) -> int:
        """How many runs it has once it is finished, apart from shorter ones."""
        return self._plan.runs_of(self.search)

    def work(self) -> Iterator[None]:
        """Make the runs that are missing. It yields before the first group, and after each."""
        yield
        yield from self.full.tune()
        if self._tunes_length:
            yield from self._shorten()
        if self._plan.test_seeds:
            yield from self._test()

    def candidates(self) -> dict[int, Candidate]:
        """The candidates that have run on every seed, by the numbers of their points."""
        plan, found = self._plan, {i: x.candidate for i, x in self._best_lengths().items()}
        if self._tunes_length:  # the settings are then all that the rule's function needs
            search = self.search.at_length(plan.problem.budget)
            for i, each in found.items():
                if "steps" not in each.settings:
                    point, labels = search.points[i], search.labels[i]
                    found[i] = dataclasses.replace(each, settings=point, labels=labels)
        # The first group pays for the compilation that all of them use.
        seeds, parts = set(plan.distinct_seeds), (self.full, *self._shorter, *self._dropped)
        tuned = (run for part in parts for cell, run in part.runs.items() if cell.seed in seeds)
        share = sum(run.compile_seconds for run in tuned) / max(1, len(found) * len(seeds))
        for i, each in found.items():
            runs = [dataclasses.replace(run, compile_seconds=share) for run in each.runs]
            for seed in plan.seeds[len(runs) :]:  # these make no difference, so were not run
                runs.append(dataclasses.replace(runs[0], seed=seed, compile_seconds=0.0))
            found[i] = dataclasses.replace(each, runs=runs)
        return with_edges(found, self.search, plan.target)

    @property
    def _tunes_length(self) -> bool:
        routes = self.search.routes
        # With `steps` among its settings, the caller has chosen the lengths.
        return self._plan.tunes_lengths and self.search.takes_steps and "steps" not in routes.run

    def _best_lengths(self) -> dict[int, _Entry]:
        """Each finished point, at the length with which it reaches the target soonest."""
        target = self._plan.target
        best = {i: _Entry(each, self.full) for i, each in self.full.candidates().items()}
        for part in self._shorter:
            for i, each in self._arrivals(part).items():
                if each.score(target) < best[i].candidate.score(target):
                    best[i] = _Entry(each, part)
        return best

    def _arrivals(self, part: RuleRuns) -> dict[int, Candidate]:
        """The candidates that reach the target on every seed, and so not by luck."""
        target = self._plan.target
        return {
            i: each
            for i, each in part.candidates().items()
            if all(math.isfinite(run.score(target)) for run in each.runs)
        }

    def _shorten(self) -> Iterator[None]:
        """Run the best settings at other lengths, to find the shortest that reaches the target."""
        plan, problem, candidates = self._plan, self._plan.problem, self.full.candidates()
        needed = fewest_steps(candidates, plan.target)
        if math.isinf(needed):
            return
        points, stride = worth_retrying(candidates, plan.target), problem.validation_stride or 1
        lengths = LengthSearch(stride=stride, reached=problem.budget, needed=needed)
        while length := lengths.next_length():
            # A rule may refuse a length, as one that is shorter than its warm-up. That is a miss.
            part = RuleRuns(plan, self.search.at_length(length), points, catch_errors=True)
            part.prepare(self._folder(part.search, length))
            yield from part.tune()
            self._shorter.append(part)
            lengths.note(length, fewest_steps(self._arrivals(part), plan.target))

    def _test(self) -> Iterator[None]:
        """Test the best setting. A shortened one that then misses the target gives way."""
        while candidates := self.candidates():
            best = ranked(list(candidates.values()), self._plan.target)[0]
            if best.failures:
                return
            winner = next(i for i, each in candidates.items() if each is best)
            part = self._best_lengths()[winner].part
            yield from part.test(winner)
            score = part.score(winner)
            if part is self.full or (score and math.isfinite(score.median)):
                self.score = score
                return
            self._shorter.remove(part)
            self._dropped.append(part)

    def _folder(self, search: Search, length: int | None) -> RuleFolder | None:
        return RuleFolder(self._checkpoint, search, length) if self._checkpoint else None


def _prepare(tunings: list[_Tuning], driver: Driver) -> None:
    """Refuse a rule that cannot run, or that has changed, before any other has spent time."""
    for tuning in tunings:
        if not driver.interrupted:
            tuning.prepare()
    checks.fits_in_memory(
        "the results of all runs",
        sum(tuning.full.bytes_of_a_run * tuning.planned_runs for tuning in tunings),
        "raise record_every, or split the study",
    )


def _work(tunings: list[_Tuning], driver: Driver, done: int) -> None:
    """Run the rules in turn, until all are finished or the driver is interrupted."""
    for tuning in tunings:
        for _ in tuning.work():
            driver.end_chunk(done + min(len(tuning.full.runs), tuning.planned_runs))
            if driver.interrupted:
                return
        done += tuning.planned_runs
        driver.end_chunk(done)

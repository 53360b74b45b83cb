"""`jaxgd.benchmark`: race rules to the targets of several problems."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxgd._core import checks, precision
from jaxgd._core.driver import Driver
from jaxgd._core.status import Interrupted
from jaxgd._studies.checkpoint import StudyCheckpoint, folder_name, locked
from jaxgd._studies.plan import StudyPlan, plan_of
from jaxgd._studies.problem import problem_of
from jaxgd._studies.program import plain_problem
from jaxgd._studies.report import Report
from jaxgd._studies.running import run_study
from jaxgd._studies.search import DEFAULT_TRIALS, GivenRule, Search, searches_of
from jaxgd._studies.starts import TEST_SEEDS, seeds_of
from jaxgd._studies.study import Study
from jaxgd.problems import Problem, suite


def benchmark(
    rules: Mapping[str, GivenRule],
    problems: Iterable[Problem] | Mapping[str, Problem] | None = None,
    *,
    trials: int = DEFAULT_TRIALS,
    seeds: int | Sequence[int] = 3,
    test_seeds: int = TEST_SEEDS,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Report:
    """Tune each rule on each problem with one budget, and score it by its time to the targets.

    Each problem is a `compare(..., target=)`. A rule's cost there is the median, over the test
    seeds, of the gradient evaluations that its best setting needs. It is infinite if half of them
    never reach the target.

    A rule that is made from `steps` also tries shorter runs, so that a long budget does not slow
    its schedule. The best quarter of its settings, and at least five, run again at three or four
    lengths, which find the shortest to within 25% or one interval between validations. Each length
    compiles, and none counts as a trial. A length is dropped if a tuning seed misses the target, if
    half of the test seeds do, or if the rule's function raises for it. Each setting is reported
    once, with its best length as `settings["steps"]`. To choose the lengths yourself, put `steps`
    among the settings. To keep one schedule, bind `steps` with `functools.partial`.

    A rule that raises or diverges on a problem fails there, and the rest goes on. One that raises
    gives a `RuntimeWarning`, and has one row in the table, with the status `ERROR`. A problem that
    cannot be traced, or a setting that nothing takes, is an error before any run.

    Args:
        rules: As for `compare`. A function that needs only `steps` races untuned.
            `jaxgd.problems.baselines()` gives optax's rules, to race against.
        problems: `Problem`s, in a list or by name. The default is `jaxgd.problems.suite()`.
        trials: The settings that each rule may try on each problem.
        seeds: A count, or the seeds themselves, on which the settings are tried.
        test_seeds: How many other seeds score the best setting. With 0 the tuning seeds do, and
            the printed report gives no interval or verdict.
        checkpoint: A folder. Repeating the call resumes from it, and runs only the rules, trials
            and problems that are new. One that has changed is refused.
        progress: Show a bar; `None` shows one after two seconds in a terminal or a notebook.

    Returns:
        A `Report`, with `.scores`, `.summary()`, `.table()`, `.failures` and `.studies`. It prints
        as a table, and `jaxgd.plot.profile` draws it.

    Raises:
        Interrupted: On Ctrl-C, once the current group ends. Its `result` is the report of the
            problems that were finished.
    """
    checks.host_only(**{"a benchmark": precision.under_transformation()})
    seeds = seeds_of(seeds)
    searches = searches_of(rules, trials, len(seeds))
    problems = _by_name(suite() if problems is None else problems)
    with locked(checkpoint) as folder:
        prepared = {}
        for name, problem in problems.items():
            with _naming(name):
                plan = _plan(problem, searches, seeds, test_seeds)
                own_folder = None if folder is None else folder / folder_name(name)
                prepared[name] = _prepare(plan, own_folder)
        runs = sum(each.plan.runs for each in prepared.values())
        with Driver(runs, progress, unit="run", saves=folder is not None) as driver:
            return _race(prepared, driver)


class _Prepared(NamedTuple):
    plan: StudyPlan
    checkpoint: StudyCheckpoint | None


def _plan(problem: Problem, searches: list[Search], seeds: list[int], test_seeds: int) -> StudyPlan:
    checked = problem_of(problem.objective, problem.budget, problem.data, problem.options)
    return plan_of(
        checked,
        problem.start,
        searches,
        seeds=seeds,
        test_seeds=test_seeds,
        target=problem.target,
        tunes_lengths=True,
    )


def _prepare(plan: StudyPlan, folder: Path | None) -> _Prepared:
    """Open a problem's folder. One that cannot run is refused now, and not blamed on every rule."""
    with plan.scope():
        plain = plain_problem(plan)
        return _Prepared(plan, None if folder is None else StudyCheckpoint(folder, plan, plain))


def _race(prepared: dict[str, _Prepared], driver: Driver) -> Report:
    """Make each problem's study in turn, and warn of the rules that raise."""
    studies: dict[str, Study] = {}
    done = 0
    for name, (plan, checkpoint) in prepared.items():
        with _naming(name), plan.scope():
            study = run_study(plan, driver, checkpoint, done=done, catch_errors=True)
        if driver.interrupted:
            raise Interrupted(Report(studies))
        studies[name] = study
        done += plan.runs
        for rule, cause in study.errors.items():
            warnings.warn(f"{rule} on {name} raised {cause}", RuntimeWarning, stacklevel=3)
    return Report(studies)


def _by_name(problems: Iterable[Problem] | Mapping[str, Problem]) -> dict[str, Problem]:
    """Read the caller's problems, which may also be a single one."""
    given = problems.values() if isinstance(problems, Mapping) else problems
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not listed or not all(isinstance(x, Problem) for x in listed):
        raise TypeError(
            "problems must hold at least one jaxgd.problems.Problem and nothing else, as "
            f"jaxgd.problems.suite('mlp') does; got {problems!r}"
        )
    names = list(map(str, problems)) if isinstance(problems, Mapping) else [x.name for x in listed]
    if len(set(names)) < len(names):
        raise ValueError(f"the problems' names must all differ, got {names}; pass name= to each")
    return dict(zip(names, listed, strict=True))


@contextlib.contextmanager
def _naming(problem: str) -> Iterator[None]:
    """Add the problem's name to any error."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in the problem {problem!r}")
        raise

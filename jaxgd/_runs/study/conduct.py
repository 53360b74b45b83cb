"""Run every rule's groups in turn, with the host between them."""

import dataclasses
import itertools
import time
from collections.abc import Iterator

import numpy as np

from jaxgd._core import checks
from jaxgd._core.status import Cause, Interrupted
from jaxgd._core.trees import total_bytes
from jaxgd._engine.driver import Driver
from jaxgd._runs.study.grid import Grid
from jaxgd._runs.study.groups import Group, run_groups
from jaxgd._runs.study.program import Program, programs_of
from jaxgd._runs.study.runs import Candidate, Run
from jaxgd._runs.study.starts import Starts
from jaxgd._runs.study.study import Study
from jaxgd._runs.study.task import Task

_Runs = dict[int, dict[int, Run]]  # of one rule, by point and seed


def conduct(
    task: Task,
    grids: list[Grid],
    families: list[Starts],
    seeds: list[int],
    runs_at_once: int | None,
    progress: bool | None,
) -> Study:
    """Make the study. Seeds that `families` leave out repeat the run of the first."""
    task = task.on_device()
    distinct = sum(len(starts.seeds) for starts in families)
    driver = Driver(sum(grid.size for grid in grids) * distinct, progress, unit="run")
    # A rule that cannot run is refused before any other has spent time.
    queues = [_timed(programs_of(task, grid, families)) for grid in grids]
    firsts = [next(queue) for queue in queues]
    sizes = (total_bytes(program.run.out_shape) * distinct for program, _ in firsts)
    checks.fits_in_memory(
        "the results of all runs",
        sum(size * grid.size for size, grid in zip(sizes, grids, strict=True)),
        "raise record_every, or split the study",
    )
    finished: list[_Runs] = [{} for _ in grids]

    def work() -> Iterator[int]:
        for runs, first, queue in zip(finished, firsts, queues, strict=True):
            for program, tracing in itertools.chain([first], queue):
                for group in run_groups(program, task.tables, runs_at_once):
                    _refuse_bad_start(group)
                    _enter(runs, group, program.starts, tracing)
                    tracing = 0.0
                    yield len(group.seeds) * len(group.points)

    with driver:
        driver.end_chunk(0)
        try:
            for done in itertools.accumulate(work()):
                driver.end_chunk(done)
                if driver.interrupted:
                    break
        except KeyboardInterrupt:  # a second Ctrl-C gives up the current group, but not the others
            driver.interrupted = True
    candidates = [
        Candidate(grid.name, point, grid.text(point), _for_each(seeds, runs[i]), grid.edges(point))
        for grid, runs in zip(grids, finished, strict=True)
        for i, point in enumerate(grid.points())
        if len(runs.get(i, ())) == distinct
    ]
    study = Study(candidates, scored_on=next(reversed(task.tables), None))
    if driver.interrupted:
        raise Interrupted(study)
    return study


def _timed(programs: Iterator[Program]) -> Iterator[tuple[Program, float]]:
    began = time.perf_counter()
    for program in programs:
        yield program, time.perf_counter() - began
        began = time.perf_counter()


def _refuse_bad_start(group: Group) -> None:
    bad = np.all(group.results.cause == Cause.BAD_START, axis=1)
    if bad.any():
        raise ValueError(
            f"the value or the gradient at x0 is not finite, for seed {group.seeds[bad.argmax()]}. "
            "Check args for missing values, or choose another start."
        )


def _enter(runs: _Runs, group: Group, starts: Starts, tracing: float) -> None:
    count = len(group.seeds) * len(group.points)
    shares = group.seconds / count, (group.compile_seconds + tracing) / count
    for (i, seed), (j, point) in itertools.product(enumerate(group.seeds), enumerate(group.points)):
        runs.setdefault(point, {})[seed] = Run(seed, *shares, group.results, (i, j), starts.layout)


def _for_each(seeds: list[int], runs: dict[int, Run]) -> list[Run]:
    first = runs[seeds[0]]
    return [runs.get(s) or dataclasses.replace(first, seed=s, compile_seconds=0.0) for s in seeds]

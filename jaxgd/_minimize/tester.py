"""The optimality tests of an ordinary call.

They are hosted, so they compile little and Ctrl-C can end them. But the host takes some tens of
microseconds for each call of the objective. So a run that keeps on testing a cheap objective gets
its tests compiled whole. That goes by counts and not by the clock, so that runs repeat bit for bit.
"""

import collections
import contextlib
import functools
from typing import Any

from jaxgd._core.driver import Driver
from jaxgd._jax.hosting import launch_hosted, plan_hosted
from jaxgd._jax.launch import launch
from jaxgd._minimize.base import EXAMINE, LOOK_CLOSELY, Goal
from jaxgd._minimize.solver import Solver, SolverState, work_of

HOSTED_CALLS = 20_000  # by one kind of test, which then has cost about what compiling it would
CALLS_PER_TEST = 600  # more than its arithmetic takes, since a repeat of the run pays for it again
CHEAP_WORK = 2**17  # an evaluation then takes about as long as the host's call


class _Abandoned(Exception):
    """Ctrl-C has come during a test."""


class Tester:
    def __init__(self, solver: Solver, driver: Driver, cpu_options: tuple[Any, ...]) -> None:
        self._solver, self._driver, self._options = solver, driver, cpu_options
        self._calls: collections.Counter[Any] = collections.Counter()

    def prepare(self, carry: SolverState) -> None:
        """Start compiling the quick test, if the run is sure to need it."""
        if self._solver.method.goal is Goal.PRECISION:
            plan_hosted(Solver.examine, self._solver, carry, cpu_options=self._options)

    def finish(self, carry: SolverState) -> SolverState:
        """Run the tests that `carry` waits for. After Ctrl-C it may go on waiting."""
        with contextlib.suppress(_Abandoned):
            for cause, test in (EXAMINE, Solver.examine), (LOOK_CLOSELY, Solver.look_closely):
                if int(carry.cause) == cause:
                    carry = self._launch(test, carry)
        return carry

    def _launch(self, test: Any, carry: SolverState) -> SolverState:
        if self._calls[test] >= HOSTED_CALLS and self._is_cheap:
            return launch(test, self._solver, carry, cpu_options=self._options)
        self._calls[test] += CALLS_PER_TEST
        before, step, value = self._calls[test], int(carry.step), float(carry.iterate.value)

        def observer() -> None:
            self._calls[test] += 1
            self._driver.end_chunk(step, value=value, testing=self._calls[test] - before)
            if self._driver.interrupted:
                raise _Abandoned

        return launch_hosted(
            test, self._solver, carry, cpu_options=self._options, observer=observer
        )

    @functools.cached_property
    def _is_cheap(self) -> bool:
        return sum(work_of(x.program.jaxpr) for x in self._solver.functions) <= CHEAP_WORK

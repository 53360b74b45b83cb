"""The optimality tests of an ordinary call.

They are hosted, so they compile little and Ctrl-C can end them. But the host takes some tens of
microseconds for each call of the objective. So a run that keeps on testing a cheap objective gets
its tests compiled whole. That goes by counts and not by the clock, so that runs repeat bit for bit.
"""

import collections
import contextlib
import functools

from jaxgd._core.driver import Driver
from jaxgd._jax import callback_errors, cost
from jaxgd._jax.launch import launch
from jaxgd._jax.two_programs import has_two_programs
from jaxgd._minimize.base import EXAMINE, LOOK_CLOSELY, Goal
from jaxgd._minimize.host import Host, Transition
from jaxgd._minimize.solver import Solver, SolverState

HOSTED_CALLS = 20_000  # by one kind of test, which then has cost about what compiling it would
CALLS_PER_TEST = 600  # more than its arithmetic takes, since a repeat of the run pays for it again
CHEAP_ELEMENTS = 2**17  # an evaluation then takes about as long as the host's call


class _Abandoned(Exception):
    """Ctrl-C has come during a test."""


class Tester:
    """Runs the tests that a method asks for between chunks, and shows them on the progress bar."""

    def __init__(self, host: Host, driver: Driver) -> None:
        self._host, self._solver, self._driver = host, host.solver, driver
        self._calls: collections.Counter[Transition] = collections.Counter()

    def prepare(self, carry: SolverState) -> None:
        """Start compiling the quick test, if the run is sure to need it."""
        if self._solver.method.goal is Goal.PRECISION:
            self._host.compile_ahead(Solver.examine, carry)

    def run_pending(self, carry: SolverState) -> SolverState:
        """Run the tests that `carry` waits for. After Ctrl-C it may go on waiting."""
        with contextlib.suppress(_Abandoned):
            if int(carry.cause) == EXAMINE:
                carry = self._run(Solver.examine, carry)
            if int(carry.cause) == LOOK_CLOSELY:
                carry = self._run(Solver.look_closely, carry)
        return carry

    def _run(self, test: Transition, carry: SolverState) -> SolverState:
        if self._calls[test] >= HOSTED_CALLS and self._may_compile_whole:
            return launch(test, self._solver, carry, cpu_options=self._host.cpu_options)
        self._calls[test] += CALLS_PER_TEST
        calls_before, step, value = self._calls[test], int(carry.step), float(carry.iterate.value)

        def after_each_call() -> None:
            self._calls[test] += 1
            self._driver.end_chunk(step, value=value, testing=self._calls[test] - calls_before)
            if self._driver.interrupted:
                raise _Abandoned

        return self._host.apply(test, carry, after_each_call)

    @functools.cached_property
    def _may_compile_whole(self) -> bool:
        return may_compile_whole(self._solver)


def may_compile_whole(solver: Solver) -> bool:
    """Whether the caller's code is so cheap and safe that its tests can do without the host."""
    elements = sum(cost.count_elements(x.program.jaxpr) for x in solver.functions)
    is_safe = not (callback_errors.may_raise(solver) or has_two_programs(solver))
    return elements <= CHEAP_ELEMENTS and is_safe

"""The optimality tests of an ordinary call.

They are hosted, so they compile little and Ctrl-C can end them. But the host takes some tens of
microseconds for each call of the objective. So a run that keeps on testing a cheap objective gets
its tests compiled whole. That goes by counts and not by the clock, so that runs repeat bit for bit.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

from jax.extend.core import jaxprs_in_params

from jaxgd._core.hosting import launch_hosted, plan_hosted
from jaxgd._core.launch import launch
from jaxgd._engine.batch.run import Carry, Run
from jaxgd._methods.base import EXAMINE, LOOK_CLOSELY, Goal

HOSTED_CALLS = 2000  # by one kind of test, which then has cost a tenth of what compiling it would
CALLS_PER_TEST = 30  # as many as would take the time of its own arithmetic
CHEAP_ELEMENTS = 2**17  # computed in one evaluation


class _Abandoned(Exception):
    """The watcher has asked for the test to end."""


class Tester:
    def __init__(self, run: Run, cpu_options: tuple[tuple[str, Any], ...]) -> None:
        self._run, self._options = run, cpu_options
        self._calls: collections.Counter[Any] = collections.Counter()

    def prepare(self, carry: Carry) -> None:
        """Start compiling the quick test, if the run is sure to need it."""
        if self._run.method.goal is Goal.PRECISION:
            plan_hosted(_examine, self._run, carry, cpu_options=self._options)

    def finish(self, carry: Carry, watcher: Callable[[Carry, int], bool]) -> Carry:
        """Run the tests that `carry` waits for. It goes on waiting if `watcher` returns `True`.

        `watcher` is told often how many pieces of the test in progress have been computed.
        """
        try:
            for cause, test in (EXAMINE, _examine), (LOOK_CLOSELY, _look_closely):
                if int(carry.cause) == cause:
                    carry = self._launch(test, carry, watcher)
        except _Abandoned:
            pass
        return carry

    def _launch(self, test: Any, carry: Carry, watcher: Callable[[Carry, int], bool]) -> Carry:
        if self._calls[test] >= HOSTED_CALLS and self._is_cheap:
            return launch(test, self._run, carry, cpu_options=self._options)
        self._calls[test] += CALLS_PER_TEST
        before = self._calls[test]

        def observer() -> None:
            self._calls[test] += 1
            if watcher(carry, self._calls[test] - before):
                raise _Abandoned

        return launch_hosted(test, self._run, carry, cpu_options=self._options, observer=observer)

    @functools.cached_property
    def _is_cheap(self) -> bool:
        return sum(_elements(x.program.jaxpr) for x in self._run.functions) <= CHEAP_ELEMENTS


def _elements(jaxpr: Any) -> float:
    """The sum of each operation's largest array. A loop or a callback may take any time."""
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("while", "scan", "pure_callback", "io_callback", "ffi_call"):
            return float("inf")
        total += max((x.aval.size for x in (*equation.invars, *equation.outvars)), default=0)
        total += sum(map(_elements, jaxprs_in_params(equation.params)))
    return total


def _examine(run: Run, carry: Carry) -> Carry:
    return run.examine(carry)


def _look_closely(run: Run, carry: Carry) -> Carry:
    return run.look_closely(carry)

"""An ordinary call: compiled chunks of steps, with the host between them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxgd._core import hardware, in_study
from jaxgd._core.driver import Driver, asks_to_stop
from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause, Status
from jaxgd._core.trees import PyTree, in_half_precision, total_bytes
from jaxgd._jax.two_programs import has_two_programs
from jaxgd._jax.xla_options import QUICK_TO_COMPILE
from jaxgd._minimize.base import EXAMINE, LOOK_CLOSELY, NEXT_ROUND, Goal
from jaxgd._minimize.chunks import Chunks, has_tiny_steps, without_shared_arrays
from jaxgd._minimize.history_log import HistoryLog
from jaxgd._minimize.host import Host
from jaxgd._minimize.hosted_steps import HostedSteps
from jaxgd._minimize.logging import Log, Logger
from jaxgd._minimize.solver import Solver, as_table
from jaxgd._minimize.tester import Tester

TINY_PARAMS_BYTES = 512  # up to this size, a tiny problem's tests are not worth optimising


def fell_short(result: Result) -> bool:
    """Whether an ordinary call has ended by itself without what was asked of it."""
    return result.status in (Status.STALLED, Status.DIVERGED) or result.cause == Cause.OUT_OF_STEPS


class EagerRun:
    """One ordinary call. Making it evaluates the start, and `run` takes the steps.

    Args:
        export: Joins a result and its history into what the caller is given.

    Attributes:
        host: Runs all but the chunks, and knows the errors that trial points gave.
        start: The point, value and gradient norm at step 0.
    """

    def __init__(
        self,
        solver: Solver,
        params: PyTree,
        rule_state: PyTree = None,
        *,
        record_every: int | None = None,
        callback: Callable[[Result], object] | None = None,
        log: Log | None = None,
        export: Callable[[Result, History], Result] = lambda result, _: result,
    ) -> None:
        self._solver, self._export = solver, export
        self._record_every, self._callback = record_every, callback
        self._logger = None if log is None else Logger(log)
        device = hardware.computing_on(params)
        is_tiny = has_tiny_steps(solver, device) and total_bytes(params) <= TINY_PARAMS_BYTES
        self.host = Host(solver, cpu_options=QUICK_TO_COMPILE if is_tiny else ())
        self._carry = self.host.begin(params, rule_state)
        self.start = self._carry.point
        self._tester: Tester | None = None
        self._log = HistoryLog(jax.tree.map(np.array, solver.record(self._carry)), record_every)
        calls_at_each_record = callback is not None and record_every is not None
        self._chunks: Chunks | HostedSteps
        if has_two_programs(solver):
            self._chunks = HostedSteps(self.host, self._log)
        else:
            self._chunks = Chunks(
                self.host,
                self._log,
                device,
                records=1 if calls_at_each_record else self._log.chunk_rows,
                in_use=(solver, params, rule_state, self.start),
            )

    @property
    def cause(self) -> int:
        """A `Cause`, or the method's request for a test or a new round."""
        return int(self._carry.cause)

    def run(self, progress: bool | None) -> Result:
        """Run to the end. Ctrl-C gives a result whose cause is `CTRL_C`.

        An exception that ends the run gets the result so far as its `.result`.
        """
        with Driver(int(self._solver.max_steps), progress) as driver:
            try:
                result = self.resume(driver)
            except Exception:
                driver.finish(succeeded=False)
                raise
            assert result is not None
            driver.finish(succeeded=not fell_short(result) and result.cause != Cause.CTRL_C)
        return result

    def resume(self, driver: Driver, pause_at: float = np.inf) -> Result | None:
        """`run`, with the caller's driver. `None` if it has paused, at that step or soon after."""
        try:
            if (cause := self._loop(driver, pause_at)) is Cause.RUNNING:
                return None
            if self._logger is not None:
                self._logger.send(as_table(jax.device_get(self._solver.record(self._carry))))
            return self._result(cause)
        except Exception as error:
            self._attach_result(error)
            raise

    def _loop(self, driver: Driver, pause_at: float) -> Cause | None:
        """Alternate tests and chunks. Gives the cause of the end, unless the solver knows it."""
        tester = self._tester = self._tester or Tester(self.host, driver)
        while True:
            self._carry = tester.run_pending(self._carry)
            if self.cause in (EXAMINE, LOOK_CLOSELY):  # Ctrl-C has cut the test short
                return Cause.CTRL_C
            if self.cause > NEXT_ROUND or self._log.step == self._solver.max_steps:
                return None
            if driver.interrupted:
                return Cause.CTRL_C
            if self._log.step >= pause_at:
                return Cause.RUNNING
            if self.cause == NEXT_ROUND:
                self._carry = self.host.apply(Solver.next_round, self._carry)
            prepare_test = functools.partial(tester.prepare, self._carry)
            self._carry = self._chunks.take(self._carry, driver.start_chunk(), prepare_test)
            driver.end_chunk(self._log.step, value=float(self._carry.iterate.value))
            if self._logger is not None and self._log.newest is not None:
                self._logger.send(self._log.newest)
            if self._callback_stops() and self.cause <= NEXT_ROUND:
                return Cause.CALLBACK

    def _callback_stops(self) -> bool:
        """Call the callback if it is due, and tell whether it asks for the end."""
        if self._callback is None or self._log.step % (self._record_every or 1):
            return False
        return asks_to_stop(self._callback(self._result(Cause.RUNNING)))

    def _result(self, cause: Cause | None) -> Result:
        """The result so far, with `cause` in place of the solver's own."""
        last = jax.device_get(self._solver.record(self._carry))
        history = self._log.history(last)
        if self._solver.record_hyperparameters:  # they were recorded for the log alone
            metrics = in_study.without_injected(history.metrics, self._carry.iterate.metrics)
            history = dataclasses.replace(history, metrics=metrics)
        # Most runs have plainly moved, and are spared compiling the objective once more.
        seems_still = last.value == history.value[0] or in_half_precision(self.start.params)
        may_be_frozen = bool(seems_still) and self._solver.method.goal is Goal.BUDGET
        result = self.host.conclude(self._carry, self.start, may_be_frozen)
        if cause is Cause.RUNNING:  # the next chunk will reuse the carry's buffers
            result = without_shared_arrays(result, self._carry)
        if cause is not None:
            result = dataclasses.replace(result, cause=np.int32(cause))
        return self._export(result, history)

    def _attach_result(self, error: Exception) -> None:
        # A device that fails within a chunk takes the state with it. `error` is still the news.
        with contextlib.suppress(Exception):
            error.result = self._result(Cause.ERROR)  # type: ignore[attr-defined]
            steps = self._log.step
            error.add_note(f"This exception's .result holds the run's first {steps:,} steps.")

"""An ordinary call: compiled chunks of steps, with the host between them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import jax
import numpy as np

from jaxgd._core import hardware
from jaxgd._core.driver import Driver, asks_to_stop
from jaxgd._core.recording import default_stride
from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, in_half_precision, total_bytes
from jaxgd._jax.columns import by_columns
from jaxgd._jax.hosting import launch_hosted
from jaxgd._jax.kernel import as_one_kernel, fits_one_kernel
from jaxgd._jax.launch import launch
from jaxgd._jax.xla_options import ONE_KERNEL_OPTIONS, QUICK_TO_COMPILE
from jaxgd._minimize.base import EXAMINE, LOOK_CLOSELY, NEXT_ROUND, Goal
from jaxgd._minimize.loop import Span, take_steps
from jaxgd._minimize.methods.rule_method import RuleMethod
from jaxgd._minimize.solver import Solver, SolverState, ValuedPoint, as_table
from jaxgd._minimize.tester import Tester

SMALL_CHUNK = 1024  # steps that need no timing first, if each takes microseconds
CHUNK_RECORDS = 4096
CHUNK_RECORD_BYTES = 2**24


def run_eagerly(
    solver: Solver,
    params: PyTree,
    rule_state: PyTree,
    *,
    record_every: int | None,
    progress: bool | None,
    callback: Callable[[Result], Any] | None,
    export: Callable[[Result, History], Result],
    refuse_start: Callable[[ValuedPoint], NoReturn],
) -> Result:
    """Run to the end. Ctrl-C gives a result whose cause is `CTRL_C`."""
    max_steps = int(solver.max_steps)
    kind = hardware.computing_on(params)
    tiny = kind.is_host and all(map(fits_one_kernel, solver.functions))
    seldom = QUICK_TO_COMPILE if tiny and total_bytes(params) <= 512 else ()
    hosted = functools.partial(launch_hosted, cpu_options=seldom)
    carry = hosted(Solver.begin, solver, params, rule_state)
    start = carry.point
    if int(carry.cause) == Cause.BAD_START:
        refuse_start(start)
    log = _Log(jax.tree.map(np.array, solver.record(carry)), record_every)
    small = tiny and isinstance(solver.method, RuleMethod)
    ahead = 1 if callback is not None and record_every else log.chunk_rows  # records in a chunk
    if ahead < kind.steps_in_group:  # most of a group would be dropped at the end of each chunk
        kind = replace(kind, steps_in_group=1)
    advance = functools.partial(
        launch,
        _advance,
        donate=(1,),
        cpu_options=ONE_KERNEL_OPTIONS * small,
        rows=log.chunk_rows,
        small=small,
        kind=kind,
    )

    def result(cause: Cause | None = None) -> Result:
        last = jax.device_get(solver.record(carry))
        history = log.history(last)
        # Most runs have plainly moved, and are spared compiling the objective once more.
        level = last.value == history.value[0] or in_half_precision(params)
        may_be_frozen = bool(level) and solver.method.goal is Goal.BUDGET
        so_far = hosted(Solver.conclude, solver, carry, start, may_be_frozen=may_be_frozen)
        if cause is Cause.RUNNING:  # the next chunk will reuse the carry's buffers
            so_far = _unshared(so_far, carry)
        ending = so_far.cause if cause is None else np.int32(cause)
        return export(replace(so_far, cause=ending), history)

    with Driver(max_steps, progress) as driver:
        tester = Tester(solver, driver, seldom)
        while True:
            carry = tester.finish(carry)
            if int(carry.cause) in (EXAMINE, LOOK_CLOSELY):
                return result(Cause.CTRL_C)
            if int(carry.cause) > NEXT_ROUND or log.step == max_steps:
                return result()
            if driver.interrupted:
                return result(Cause.CTRL_C)
            if int(carry.cause) == NEXT_ROUND:
                carry = hosted(Solver.next_round, solver, carry)
            until = min(max_steps, log.step + max(driver.start_chunk(), SMALL_CHUNK * tiny))
            carry = _unshared(carry, (solver, params, rule_state, start))
            prepare_test = functools.partial(tester.prepare, carry)
            carry, rows = advance(solver, carry, log.span(until, ahead), meanwhile=prepare_test)
            log.add(rows, int(carry.step))
            driver.end_chunk(log.step, value=float(carry.iterate.value))
            if callback is not None and (record_every is None or log.step % record_every == 0):
                answer = callback(result(Cause.RUNNING))
                if int(carry.cause) <= NEXT_ROUND and asks_to_stop(answer):
                    return result(Cause.CALLBACK)


def _unshared(tree: PyTree, others: PyTree) -> PyTree:
    """`tree`, with a copy of each device array that occurs earlier in it, or in `others`."""
    seen = set(map(id, jax.tree.leaves(others)))

    def own(x: Any) -> Any:
        if isinstance(x, jax.Array) and id(x) in seen:
            return jax.device_put(x, may_alias=False)
        seen.add(id(x))
        return x

    return jax.tree.map(own, tree)


def _advance(
    solver: Solver,
    carry: SolverState,
    span: jax.Array,
    rows: int,
    small: bool,
    kind: hardware.Hardware,
) -> tuple[SolverState, History]:
    if small:
        method: Any = solver.method
        problem = replace(method.problem, objective=by_columns(method.problem.objective))
        solver = replace(solver, method=replace(method, problem=problem))
    limits = Span(*span)

    def loop(carry: SolverState) -> tuple[SolverState, History]:
        # Unlike zeros, these lie on the mesh of the records that replace them.
        blank = jax.tree.map(lambda x: jax.lax.broadcast(x, (rows,)), solver.record(carry))
        return take_steps(solver, carry, blank, limits, kind, one_kernel=small)

    return as_one_kernel(loop, carry) if small else loop(carry)


class _Log:
    """The records at each multiple of the stride, which doubles unless the caller chose it."""

    def __init__(self, first: History, record_every: int | None) -> None:
        self.step, self._stride = 0, record_every or 1
        self.chunk_rows = max(1, min(CHUNK_RECORDS, CHUNK_RECORD_BYTES // total_bytes(first)))
        self._thins = record_every is None
        self._blocks = [as_table(first)]

    def span(self, until: int, records: int) -> np.ndarray:
        """A `Span` up to step `until`, or to the last of the next `records` records if sooner."""
        done = self.step // self._stride
        until = min(until, (done + records) * self._stride)
        return np.array([until, self._stride, done + 1], np.int32)

    def add(self, rows: History, step: int) -> None:
        if count := step // self._stride - self.step // self._stride:
            self._blocks.append(jax.tree.map(lambda x: np.asarray(x)[:count].copy(), rows))
        if self._thins and (factor := default_stride(step) // self._stride) > 1:
            self._blocks = [jax.tree.map(lambda x: x[::factor].copy(), _joined(self._blocks))]
            self._stride *= factor
        self.step = step

    def history(self, last: History) -> History:
        self._blocks = [_joined(self._blocks)]
        earlier = self._blocks[0].step < last.step
        return _joined([jax.tree.map(lambda x: x[earlier], self._blocks[0]), as_table(last)])


def _joined(blocks: list[History]) -> History:
    return blocks[0] if len(blocks) == 1 else jax.tree.map(lambda *xs: np.concatenate(xs), *blocks)

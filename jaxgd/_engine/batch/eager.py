"""An ordinary call: compiled chunks of steps, with the host between them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.launch import QUICK_TO_COMPILE, compile_ahead, launch, on_cpu
from jaxgd._core.recording import default_stride
from jaxgd._core.result import Result
from jaxgd._core.staging import Staged
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, in_half_precision, total_bytes
from jaxgd._engine.batch.columns import by_columns
from jaxgd._engine.batch.run import Carry, Point, Record, Run
from jaxgd._engine.driver import Driver, asks_to_stop
from jaxgd._engine.kernel import ONE_KERNEL_OPTIONS, as_one_kernel, as_one_step, fits_one_kernel
from jaxgd._methods.base import EXAMINE, LOOK_CLOSELY, Goal
from jaxgd._methods.rule_method import RuleMethod

SMALL_CHUNK = 1024  # steps that need no timing first, if each takes microseconds
CHUNK_RECORDS = 4096
CHUNK_RECORD_BYTES = 2**24


def run_eagerly(
    run: Run,
    params: PyTree,
    rule_state: PyTree,
    *,
    record_every: int | None,
    progress: bool | None,
    callback: Callable[[Result], Any] | None,
    export: Callable[[Result], Result],
    refuse_start: Callable[[Point], NoReturn],
) -> Result:
    """Run to the end. Ctrl-C gives a result whose cause is `CTRL_C`."""
    max_steps = int(run.max_steps)
    tiny = on_cpu(params) and all(map(fits_one_kernel, _pieces(run)))
    seldom = QUICK_TO_COMPILE if tiny and total_bytes(params) <= 512 else ()
    carry = launch(_begin, run, params, rule_state, cpu_options=seldom)
    start = carry.point
    if int(carry.cause) == Cause.BAD_START:
        refuse_start(start)
    if run.method.goal is Goal.PRECISION:  # such a run ends with a test
        compile_ahead(_examine, run, carry, cpu_options=seldom)
    log = _Log(jax.device_get(run.record(carry)), record_every)
    small = tiny and isinstance(run.method, RuleMethod)
    options: dict[str, Any] = {"rows": log.chunk_rows, "small": small}

    def result(cause: Cause | None = None) -> Result:
        last = jax.device_get(run.record(carry))
        history = log.history(step, last)
        # Most runs have plainly moved, and are spared compiling the objective once more.
        level = last.value == history.value[0] or in_half_precision(params)
        so_far = launch(
            _conclude,
            run,
            carry,
            start,
            cpu_options=seldom,
            may_be_frozen=bool(level) and run.method.goal is Goal.BUDGET,
        )
        ending = so_far.cause if cause is None else np.int32(cause)
        return export(dataclasses.replace(so_far, history=history, cause=ending))

    step = 0
    with Driver(max_steps, progress) as driver:
        while True:
            if int(carry.cause) == EXAMINE:
                carry = launch(_examine, run, carry, cpu_options=seldom)
            if int(carry.cause) == LOOK_CLOSELY:
                carry = launch(_look_closely, run, carry, cpu_options=seldom)
            if int(carry.cause) != Cause.RUNNING or step == max_steps:
                return result()
            if driver.interrupted:
                return result(Cause.CTRL_C)
            ahead = 1 if callback is not None and record_every else log.chunk_rows
            until = min(
                max_steps,
                step + max(driver.start_chunk(), SMALL_CHUNK * small),
                log.limit(step, ahead),
            )
            span = np.array([until, log.stride, step // log.stride + 1], np.int32)
            carry, rows = launch(
                _advance, run, carry, span, cpu_options=ONE_KERNEL_OPTIONS * small, **options
            )
            before, step = step, int(carry.step)
            log.add(rows, before, step)
            driver.end_chunk(step, value=float(carry.iterate.value))
            on_record = record_every is None or step % record_every == 0
            going = int(carry.cause) in (Cause.RUNNING, EXAMINE, LOOK_CLOSELY)
            if callback is not None and on_record:
                answer = callback(result(Cause.RUNNING))
                if going and asks_to_stop(answer):
                    return result(Cause.CALLBACK)


def _pieces(run: Run) -> list[Staged]:
    nodes = jax.tree.leaves(run, is_leaf=lambda x: isinstance(x, Staged))
    return [x for x in nodes if isinstance(x, Staged)]


def _begin(run: Run, params: PyTree, rule_state: PyTree) -> Carry:
    return run.begin(params, rule_state)


def _examine(run: Run, carry: Carry) -> Carry:
    return run.examine(carry)


def _look_closely(run: Run, carry: Carry) -> Carry:
    return run.look_closely(carry)


def _conclude(run: Run, carry: Carry, start: Point, may_be_frozen: bool) -> Result:
    return run.conclude(carry, start, may_be_frozen)


def _advance(
    run: Run, carry: Carry, span: jax.Array, rows: int, small: bool
) -> tuple[Carry, Record]:
    """Take steps up to `span[0]`. Each overwrites the row of the next record, with no branch."""
    until, stride, first_row = span
    run = _with_columns(run) if small else run

    def body(state: tuple[Carry, Record]) -> tuple[Carry, Record]:
        row = jax.lax.div(state[0].step, stride) + 1 - first_row
        carry = run.step(state[0])
        return carry, jax.tree.map(
            lambda table, x: jax.lax.dynamic_update_index_in_dim(
                table, x, row, 0, allow_negative_indices=False
            ),
            state[1],
            run.record(carry),
        )

    def loop(carry: Carry) -> tuple[Carry, Record]:
        blank = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), run.record(carry))
        return jax.lax.while_loop(
            lambda state: (state[0].cause == Cause.RUNNING) & (state[0].step < until),
            as_one_step(body) if small else body,
            (carry, blank),
        )

    return as_one_kernel(loop, carry) if small else loop(carry)


def _with_columns(run: Run) -> Run:
    method: Any = run.method
    problem = dataclasses.replace(method.problem, objective=by_columns(method.problem.objective))
    return dataclasses.replace(run, method=dataclasses.replace(method, problem=problem))


class _Log:
    """The records at each multiple of the stride, which doubles unless the caller chose it."""

    def __init__(self, first: Record, record_every: int | None) -> None:
        self.stride = record_every or 1
        self.chunk_rows = max(1, min(CHUNK_RECORDS, CHUNK_RECORD_BYTES // total_bytes(first)))
        self._thins = record_every is None
        self._blocks = [first.as_block()]

    def limit(self, step: int, records: int) -> int:
        """The step of the last of the next `records` records."""
        return (step // self.stride + records) * self.stride

    def add(self, rows: Record, before: int, step: int) -> None:
        if count := step // self.stride - before // self.stride:
            self._blocks.append(jax.tree.map(lambda x: np.asarray(x)[:count].copy(), rows))
        if self._thins and (factor := default_stride(step) // self.stride) > 1:
            self._blocks = [jax.tree.map(lambda x: x[::factor].copy(), _joined(self._blocks))]
            self.stride *= factor

    def history(self, step: int, last: Record) -> Any:
        self._blocks = [_joined(self._blocks)]
        steps = np.append(np.arange(0, step, self.stride), step).astype(np.int32)
        earlier = jax.tree.map(lambda x: x[: len(steps) - 1], self._blocks[0])
        return _joined([earlier, last.as_block()]).as_history(steps)


def _joined(blocks: list[Record]) -> Record:
    return blocks[0] if len(blocks) == 1 else jax.tree.map(lambda *xs: np.concatenate(xs), *blocks)

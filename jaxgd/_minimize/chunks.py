"""The steps of an ordinary call, taken in compiled chunks.

A compiled loop cannot catch an error. So a chunk that raises is halved until the step is found,
and that one step is hosted.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jaxgd._core.hardware import Hardware
from jaxgd._core.result import History
from jaxgd._core.trees import PyTree
from jaxgd._jax import callback_errors, cost
from jaxgd._jax.columns import by_columns
from jaxgd._jax.kernel import as_one_kernel, fits_one_kernel
from jaxgd._jax.launch import launch
from jaxgd._jax.xla_options import ONE_KERNEL_OPTIONS
from jaxgd._minimize.flow import Flow
from jaxgd._minimize.history_log import HistoryLog
from jaxgd._minimize.host import Host
from jaxgd._minimize.loop import Span, take_steps
from jaxgd._minimize.methods.rule_method import RuleMethod
from jaxgd._minimize.solver import Solver, SolverState, as_table

TINY_STEPS_IN_CHUNK = 1024  # they need no timing first, since each takes microseconds

_Tree = TypeVar("_Tree")


def has_tiny_steps(solver: Solver, hardware: Hardware) -> bool:
    """Whether all of the caller's code is small enough to run on a CPU as a single kernel."""
    return hardware.is_host and all(map(fits_one_kernel, solver.functions))


class Chunks:
    """Takes steps in a compiled loop, and adds their records to `log`.

    Args:
        host: Takes any step in which the objective raises, since that ends a compiled loop.
        records: The most records in a chunk.
        in_use: Arrays that outlive a chunk, which must therefore not reuse their buffers.
    """

    def __init__(
        self, host: Host, log: HistoryLog, hardware: Hardware, *, records: int, in_use: PyTree
    ) -> None:
        self._host, self._solver, self._log = host, host.solver, log
        self._records, self._in_use = records, in_use
        if records < hardware.steps_in_group:  # most of a group would be dropped in each chunk
            hardware = dataclasses.replace(hardware, steps_in_group=1)
        is_tiny = has_tiny_steps(self._solver, hardware)
        one_kernel = is_tiny and isinstance(self._solver.method, RuleMethod)
        self._least_steps = TINY_STEPS_IN_CHUNK if is_tiny else _group_size(self._solver, hardware)
        self._may_raise = callback_errors.may_raise(self._solver)
        self._launch = functools.partial(
            launch,
            _compiled_chunk,
            donate=() if self._may_raise else (1,),  # a chunk that fails starts again from `carry`
            cpu_options=ONE_KERNEL_OPTIONS if one_kernel else (),
            rows=log.chunk_rows,
            one_kernel=one_kernel,
            hardware=hardware,
        )

    def take(
        self, carry: SolverState, steps: int, while_compiling: Callable[[], None]
    ) -> SolverState:
        """Take about `steps` steps, or fewer if the run ends or needs the host.

        The arrays of `carry` may be deleted.
        """
        log = self._log
        until = min(
            log.step + max(steps, self._least_steps),
            (log.next_record + self._records - 1) * log.stride,
            int(self._solver.max_steps),
        )
        carry = without_shared_arrays(carry, self._in_use)
        # Only the step that raises is hosted, so a run's rounding does not depend on its chunks.
        while (taken := self._try_compiled(carry, until, while_compiling)) is None:
            if until == log.step + 1:
                carry = self._host.apply(_single_step, carry)
                taken = carry, as_table(self._solver.record(carry))
                break
            until = (log.step + until) // 2
        carry, table = taken
        log.add(table, int(carry.step))
        return carry

    def _try_compiled(
        self, carry: SolverState, until: int, while_compiling: Callable[[], None]
    ) -> tuple[SolverState, History] | None:
        """The state at step `until` and the records, or `None` if a callback raises on the way."""
        span = np.array([until, self._log.stride, self._log.next_record], np.int32)
        try:
            carry, table = self._launch(self._solver, carry, span, meanwhile=while_compiling)
            jax.block_until_ready(carry.step)
        except Exception as error:
            if self._may_raise and callback_errors.is_callback_error(error):
                return None
            raise
        return carry, table


def without_shared_arrays(tree: _Tree, others: PyTree) -> _Tree:
    """`tree`, with a copy of each device array that occurs earlier in it, or in `others`."""
    seen = set(map(id, jax.tree.leaves(others)))

    def own(x: object) -> object:
        if isinstance(x, jax.Array) and id(x) in seen:
            return jax.device_put(x, may_alias=False)
        seen.add(id(x))
        return x

    return jax.tree.map(own, tree)


def _group_size(solver: Solver, hardware: Hardware) -> int:
    """The steps that may be computed as a group, even if the chunk needs fewer."""
    if hardware.steps_in_group == 1:
        return 1
    jaxprs = [x.program.jaxpr for x in solver.functions]
    if all(cost.is_cheap(x, hardware) and cost.count_elements(x) < math.inf for x in jaxprs):
        return hardware.steps_in_group
    return 1


def _single_step(solver: Solver, carry: SolverState) -> SolverState:
    return solver.step(carry, Flow())


def _compiled_chunk(
    solver: Solver,
    carry: SolverState,
    span: jax.Array,
    rows: int,
    one_kernel: bool,
    hardware: Hardware,
) -> tuple[SolverState, History]:
    """The state after a `Span` of steps, and a table of `rows` rows with their records."""
    if hardware.is_host:
        solver = solver.with_objective(by_columns(solver.method.problem.objective))
    limits = Span(*span)

    def loop(carry: SolverState) -> tuple[SolverState, History]:
        # Unlike zeros, these lie on the mesh of the records that replace them.
        blank = jax.tree.map(lambda x: jax.lax.broadcast(x, (rows,)), solver.record(carry))
        return take_steps(solver, carry, blank, limits, hardware, one_kernel=one_kernel)

    return as_one_kernel(loop, carry) if one_kernel else loop(carry)

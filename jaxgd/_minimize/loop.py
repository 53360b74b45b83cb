"""The loop of steps, for ordinary and transformed calls alike."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxgd._core.hardware import Hardware
from jaxgd._core.lanes import any_lane
from jaxgd._core.result import History
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, select
from jaxgd._jax import cost
from jaxgd._jax.kernel import as_one_step
from jaxgd._minimize.flow import Flow, StraightFlow
from jaxgd._minimize.solver import Solver, SolverState


class Span(NamedTuple):
    """Go on up to step `until`. Row 0 of the table is record number `first_record`."""

    until: ArrayLike
    stride: ArrayLike  # steps from one record to the next
    first_record: ArrayLike

    def lets_step(self, carry: SolverState) -> jax.Array:
        return (carry.cause == Cause.RUNNING) & (carry.step < self.until)


class _LoopState(NamedTuple):
    carry: SolverState
    table: History
    progress: PyTree  # a `StraightFlow`'s, through the step under way; `None` unless grouped


def take_steps(
    solver: Solver,
    carry: SolverState,
    table: History,
    span: Span,
    hardware: Hardware,
    *,
    has_lanes: bool = False,
    one_kernel: bool = False,
) -> tuple[SolverState, History]:
    """Take steps until the span or the run ends, or the method asks for a test or a new round.

    Returns the new state, and `table` with the records written into it. `has_lanes` says that the
    call may be under `vmap`, where the loop goes on until every run has stopped.

    Cheap steps run in groups on an accelerator. A turn is then one pass of a `StraightFlow`, so
    a step whose search rejects a point takes several turns.
    """

    def turn(state: _LoopState) -> _LoopState:
        old, progress = state.carry, state.progress
        if progress is None:
            new = solver.step(old, Flow())
            if has_lanes:
                new = select(span.lets_step(old), new, old)
        else:
            flow = StraightFlow(progress)
            new = solver.step(old, flow)
            new, progress = select(span.lets_step(old) & flow.finished, new, old), flow.progress
        # Each turn overwrites the row of the next record, which needs no branch.
        row = lax.div(old.step, span.stride) + 1 - span.first_record
        return _LoopState(new, _with_row(state.table, row, solver.record(new)), progress)

    def unfinished(state: _LoopState) -> jax.Array:
        lets_step = span.lets_step(state.carry)
        return any_lane(lets_step) if has_lanes else lets_step

    start = _LoopState(carry, table, _first_progress(solver, carry, hardware))
    loop = lax.while_loop if start.progress is None else hardware.loop_in_groups
    end = loop(unfinished, as_one_step(turn) if one_kernel else turn, start)
    return end.carry, end.table


def _with_row(table: History, row: jax.Array, record: History) -> History:
    def put(column: jax.Array, entry: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(column, entry, row, 0, allow_negative_indices=False)

    return jax.tree.map(put, table, record)


def _first_progress(solver: Solver, carry: SolverState, hardware: Hardware) -> PyTree:
    """A `StraightFlow`'s progress before a step, or `None` if steps are not to be grouped.

    A group's turns past the run's end are computed and dropped, so they must be cheap and have no
    effects. And nothing is gained if a loop is left in the step, such as one of the caller's.
    """
    if hardware.steps_in_group == 1 or jax.config.jax_disable_jit:
        return None
    if not all(cost.is_cheap(x.program.jaxpr, hardware) for x in solver.functions):
        return None

    def one_pass() -> PyTree:
        flow = StraightFlow(None)
        solver.step(carry, flow)
        return flow.progress

    closed, shapes = jax.make_jaxpr(one_pass, return_shape=True)()
    seconds = cost.count_elements(closed.jaxpr) * hardware.seconds_per_element
    return jax.tree.map(jnp.zeros_like, shapes) if seconds < hardware.cheap_step_seconds else None

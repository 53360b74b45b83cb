"""The loop of steps, for ordinary and transformed calls alike."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.hardware import Hardware
from jaxgd._core.result import History
from jaxgd._core.status import Cause
from jaxgd._core.trees import select
from jaxgd._jax.kernel import as_one_step
from jaxgd._minimize.flow import Flow, StraightFlow
from jaxgd._minimize.lanes import any_lane
from jaxgd._minimize.solver import Solver, SolverState, work_of


class Span(NamedTuple):
    """Go on up to step `until`. Row 0 of the table is record number `first_record`."""

    until: Any
    stride: Any
    first_record: Any

    def lets_step(self, carry: SolverState) -> jax.Array:
        return (carry.cause == Cause.RUNNING) & (carry.step < self.until)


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

    Brief steps run in groups on an accelerator. A turn is then one pass of a `StraightFlow`, so
    a step whose search rejects a point takes several turns.
    """
    progress = _progress_if_brief(solver, carry, hardware)

    def turn(state: tuple[SolverState, History, Any]) -> tuple[SolverState, History, Any]:
        old, table, progress = state
        if progress is None:
            new = solver.step(old, Flow())
            new = select(span.lets_step(old), new, old) if has_lanes else new
        else:
            new = solver.step(old, flow := StraightFlow(progress))
            new, progress = select(span.lets_step(old) & flow.finished, new, old), flow.progress
        # Each turn overwrites the row of the next record, which needs no branch.
        row = lax.div(old.step, span.stride) + 1 - span.first_record
        put = functools.partial(
            lax.dynamic_update_index_in_dim, index=row, axis=0, allow_negative_indices=False
        )
        return new, jax.tree.map(put, table, solver.record(new)), progress

    def unfinished(state: tuple[SolverState, History, Any]) -> jax.Array:
        return any_lane(span.lets_step(state[0])) if has_lanes else span.lets_step(state[0])

    loop = lax.while_loop if progress is None else hardware.loop_in_groups
    return loop(unfinished, as_one_step(turn) if one_kernel else turn, (carry, table, progress))[:2]


def _progress_if_brief(solver: Solver, carry: SolverState, hardware: Hardware) -> Any:
    """The progress of a new step, or `None` if steps are not to be grouped.

    A group's turns past the run's end are computed and dropped, so they must be brief and have no
    effects. And nothing is gained if a loop is left in the step, such as one of the caller's.
    """
    if hardware.steps_in_group == 1 or jax.config.jax_disable_jit:
        return None
    if not all(hardware.is_brief(x.program.jaxpr) for x in solver.functions):
        return None

    def one_pass() -> Any:
        solver.step(carry, flow := StraightFlow(None))
        return flow.progress

    closed, shapes = jax.make_jaxpr(one_pass, return_shape=True)()
    if work_of(closed.jaxpr) * hardware.number_seconds >= hardware.brief_seconds:
        return None
    return jax.tree.map(jnp.zeros_like, shapes)

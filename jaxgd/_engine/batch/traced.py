"""A call under `jit`, `vmap` or `grad`: one program, with a history of fixed length.

A run that ends early repeats its last record to the end of the history.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import hardware
from jaxgd._core.result import Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, select
from jaxgd._engine.batch.implicit import with_implicit_derivatives, without_derivatives
from jaxgd._engine.batch.loop import Span, take_steps
from jaxgd._engine.batch.solver import Record, Solver, SolverState
from jaxgd._methods.augmented_lagrangian import AugmentedLagrangian
from jaxgd._methods.base import EXAMINE, LOOK_CLOSELY, NEXT_ROUND, Goal
from jaxgd._methods.flow import Flow
from jaxgd._methods.lanes import any_lane, when
from jaxgd._methods.optax_rule import line_searches
from jaxgd._methods.rule_method import RuleMethod

_State = tuple[SolverState, Record]

_CANNOT_UNROLL = (
    "the default method cannot be differentiated step by step. Give a rule, such as "
    "optax.sgd(0.1), or differentiate the minimum: tol=None with adjoint='implicit'."
)
_CANNOT_UNROLL_SEARCH = (
    "a rule with a line search cannot be differentiated step by step. Give a rule without one, "
    "or differentiate the minimum: tol=None with adjoint='implicit'."
)


def run_traced(
    solver: Solver, params: PyTree, rule_state: PyTree, steps: int, stride: int, unrolled: bool
) -> Result:
    """Run to the end, with derivatives through the steps if `unrolled`, else implicit ones."""
    leaves, structure = jax.tree.flatten((solver, params, rule_state))

    @jax.jit  # under `grad` or `vmap` alone, JAX would compile each operation by itself
    def minimize(leaves: list[jax.Array]) -> Result:
        solver, params, rule_state = inputs = jax.tree.unflatten(structure, leaves)
        if unrolled and isinstance(solver.method, RuleMethod):
            if line_searches(solver.method.rule.init.out_shape):
                solver, params, rule_state = without_derivatives(inputs, _CANNOT_UNROLL_SEARCH)
            return _by_scan(solver, params, rule_state, steps, stride)
        inputs = (
            without_derivatives(inputs, _CANNOT_UNROLL) if unrolled else lax.stop_gradient(inputs)
        )
        result = _by_while(inputs[0], inputs[1], inputs[2], steps, stride)
        return result if unrolled else with_implicit_derivatives(result, solver.method)

    return minimize(leaves)


def _by_scan(solver: Solver, params: PyTree, rule_state: PyTree, steps: int, stride: int) -> Result:
    """A `scan` over the whole budget, which reverse mode can pass."""

    def examined(carry: SolverState) -> SolverState:
        if not solver.method.examines:
            return carry
        seen = _tested(*lax.stop_gradient((solver, carry))).iterate
        state = carry.iterate.state._replace(monitor=seen.state.monitor)
        news = {"cause": seen.cause, "evaluations": seen.evaluations, "state": state}
        return carry._replace(iterate=carry.iterate._replace(**news))

    def step(carry: SolverState, _: None) -> tuple[SolverState, None]:
        running = carry.cause == Cause.RUNNING
        if solver.method.goal is Goal.BUDGET and solver.stop is None:  # it seldom ends early
            return select(running, solver.step(carry, Flow()), carry), None
        return examined(when(running, lambda: solver.step(carry, Flow()), carry)), None

    def stretch(carry: SolverState, length: int) -> _State:
        carry = step(carry, None)[0] if length == 1 else lax.scan(step, carry, length=length)[0]
        return carry, solver.record(carry)

    first = examined(solver.begin(params, rule_state))
    carry, rows = lax.scan(lambda c, _: stretch(c, stride), first, length=steps // stride)
    blocks = [solver.record(first).as_block(), rows]
    if steps % stride:
        carry, last = stretch(carry, steps % stride)
        blocks.append(last.as_block())
    table = jax.tree.map(lambda *xs: jnp.concatenate(xs), *blocks)
    return _result(solver, first, carry, table, stride)


def _by_while(
    solver: Solver, params: PyTree, rule_state: PyTree, steps: int, stride: int
) -> Result:
    """`while_loop`s that end with the run. Under `vmap`, lanes share each optimality test."""
    span, kind = Span(steps, np.int32(stride), 0), hardware.of(hardware.default_device())

    def stretch(state: _State) -> _State:
        return take_steps(solver, *state, span, kind, has_lanes=True)

    def stretch_then_test(state: _State) -> _State:
        carry, table = stretch(state)
        carry = _tested(solver, carry)
        if isinstance(solver.method, AugmentedLagrangian):
            due = (carry.cause == NEXT_ROUND) & (carry.step < steps)
            return when(due, lambda: solver.next_round(carry), carry), table
        return carry, table

    def unfinished(state: _State) -> jax.Array:
        return any_lane((state[0].goes_on & (state[0].step < steps)) | state[0].awaits_test)

    first = solver.begin(params, rule_state)
    # `vmap` traces a loop again whenever it finds another part of the carry to vary by lane.
    first = select(first.cause == Cause.RUNNING, first, first)
    count = -(-steps // stride) + 1
    table = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), solver.record(first))
    if solver.method.examines:
        carry, table = lax.while_loop(unfinished, stretch_then_test, (first, table))
    else:
        carry, table = stretch((first, table))
    reached = jnp.arange(count) * stride < carry.step
    table = jax.vmap(select, (0, 0, None))(reached, table, solver.record(carry))
    return _result(solver, first, carry, table, stride)


def _tested(solver: Solver, carry: SolverState) -> SolverState:
    examined = when(carry.cause == EXAMINE, lambda: solver.examine(carry), carry)
    return when(examined.cause == LOOK_CLOSELY, lambda: solver.look_closely(examined), examined)


def _result(
    solver: Solver, first: SolverState, carry: SolverState, table: Record, stride: int
) -> Result:
    step = jnp.minimum(
        jnp.arange(len(table.value), dtype=jnp.uint32) * stride, carry.step.astype(jnp.uint32)
    )
    history = table.as_history(step.astype(jnp.int32))
    return dataclasses.replace(solver.conclude(carry, first.point), history=history)

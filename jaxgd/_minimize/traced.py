"""A call under `jit`, `vmap` or `grad`: one program, with a history of fixed length.

A run that ends early repeats its last record to the end of the history.
"""

import dataclasses
import math
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import hardware
from jaxgd._core.lanes import any_lane, when
from jaxgd._core.optax_rule import line_searches
from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, select
from jaxgd._minimize.base import EXAMINE, LOOK_CLOSELY, NEXT_ROUND, Goal
from jaxgd._minimize.flow import Flow
from jaxgd._minimize.implicit import with_implicit_derivatives
from jaxgd._minimize.loop import Span, take_steps
from jaxgd._minimize.methods.augmented_lagrangian import AugmentedLagrangian
from jaxgd._minimize.methods.rule_method import RuleMethod
from jaxgd._minimize.solver import Solver, SolverState, as_table


class _Run(NamedTuple):
    carry: SolverState
    table: History


def run_traced(
    solver: Solver, params: PyTree, rule_state: PyTree, steps: int, stride: int, unrolled: bool
) -> Result:
    """Run to the end, with derivatives through the steps if `unrolled`, else implicit ones."""
    leaves, structure = jax.tree.flatten((solver, params, rule_state))

    @jax.jit  # under `grad` or `vmap` alone, JAX would compile each operation by itself
    def minimize(leaves: list[jax.Array]) -> Result:
        solver, params, rule_state = inputs = jax.tree.unflatten(structure, leaves)
        if not unrolled:
            fixed, params, rule_state = lax.stop_gradient(inputs)
            result = run_by_while(fixed, params, rule_state, steps, stride)
            return with_implicit_derivatives(result, solver.method)
        method = solver.method
        if isinstance(method, RuleMethod) and not line_searches(method.rule.init.out_shape):
            return _by_scan(solver, params, rule_state, steps, stride)
        solver, params, rule_state = jax.tree.unflatten(structure, _not_differentiable(leaves))
        return run_by_while(solver, params, rule_state, steps, stride)

    return minimize(leaves)


@jax.custom_jvp
def _not_differentiable(leaves: list[jax.Array]) -> list[jax.Array]:
    """The identity, which raises a clear error if it is differentiated."""
    return leaves


@_not_differentiable.defjvp
def _refuse(*_: object) -> NoReturn:
    raise ValueError(
        "a line search, as the default method has, cannot be differentiated step by step. Give a "
        "rule without one, such as optax.sgd(0.1), or differentiate the minimum: tol=None with "
        "adjoint='implicit'."
    )


def _by_scan(solver: Solver, params: PyTree, rule_state: PyTree, steps: int, stride: int) -> Result:
    """Run as a `scan` over the whole budget, which reverse mode can pass."""

    def examined(carry: SolverState) -> SolverState:
        """Run any pending test, and take its verdict alone, so that no derivative is lost."""
        if not solver.method.examines:
            return carry
        tested = _tested(*lax.stop_gradient((solver, carry))).iterate
        iterate = carry.iterate._replace(
            cause=tested.cause,
            evaluations=tested.evaluations,
            state=carry.iterate.state._replace(monitor=tested.state.monitor),
        )
        return carry._replace(iterate=iterate)

    def step(carry: SolverState, _: None) -> tuple[SolverState, None]:
        running = carry.cause == Cause.RUNNING
        if solver.method.goal is Goal.BUDGET and solver.stop is None:  # it seldom ends early
            return select(running, solver.step(carry, Flow()), carry), None
        return examined(when(running, lambda: solver.step(carry, Flow()), carry)), None

    def to_next_record(carry: SolverState, length: int) -> tuple[SolverState, History]:
        carry = step(carry, None)[0] if length == 1 else lax.scan(step, carry, length=length)[0]
        return carry, solver.record(carry)

    first = examined(solver.begin(params, rule_state))
    carry, rows = lax.scan(lambda c, _: to_next_record(c, stride), first, length=steps // stride)
    blocks = [as_table(solver.record(first)), rows]
    if steps % stride:
        carry, last = to_next_record(carry, steps % stride)
        blocks.append(as_table(last))
    table = jax.tree.map(lambda *xs: jnp.concatenate(xs), *blocks)
    return dataclasses.replace(solver.conclude(carry, first.point), history=table)


def run_by_while(
    solver: Solver, params: PyTree, rule_state: PyTree, steps: int, stride: int
) -> Result:
    """Run as `while_loop`s that end with the run. Under `vmap`, lanes share each test."""
    span = Span(until=steps, stride=np.int32(stride), first_record=0)
    device = hardware.of(hardware.default_device())

    def steps_and_test(run: _Run) -> _Run:
        carry, table = take_steps(solver, run.carry, run.table, span, device, has_lanes=True)
        if solver.method.examines:
            carry = _tested(solver, carry)
        if isinstance(solver.method, AugmentedLagrangian):
            due = (carry.cause == NEXT_ROUND) & (carry.step < steps)
            carry = when(due, lambda: solver.next_round(carry), carry)
        return _Run(carry, table)

    def unfinished(run: _Run) -> jax.Array:
        return any_lane((run.carry.goes_on & (run.carry.step < steps)) | run.carry.awaits_test)

    first = solver.begin(params, rule_state)
    # `vmap` traces a loop again whenever it finds another part of the carry to vary by lane.
    first = select(first.cause == Cause.RUNNING, first, first)
    count = math.ceil(steps / stride) + 1
    table = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), solver.record(first))
    if solver.method.examines:
        carry, table = lax.while_loop(unfinished, steps_and_test, _Run(first, table))
    else:
        carry, table = steps_and_test(_Run(first, table))
    reached = jnp.arange(count) * stride < carry.step
    table = jax.vmap(select, (0, 0, None))(reached, table, solver.record(carry))
    return dataclasses.replace(solver.conclude(carry, first.point), history=table)


def _tested(solver: Solver, carry: SolverState) -> SolverState:
    """Run the optimality tests that `carry` waits for."""
    examined = when(carry.cause == EXAMINE, lambda: solver.examine(carry), carry)
    return when(examined.cause == LOOK_CLOSELY, lambda: solver.look_closely(examined), examined)

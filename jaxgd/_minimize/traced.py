"""A call under `jit`, `vmap` or `grad`: one program, with a history of fixed length.

A run that ends early repeats its last record to the end of the history.
"""

import dataclasses
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import hardware
from jaxgd._core.optax_rule import line_searches
from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, select
from jaxgd._minimize.base import EXAMINE, LOOK_CLOSELY, NEXT_ROUND, Goal
from jaxgd._minimize.flow import Flow
from jaxgd._minimize.implicit import with_implicit_derivatives
from jaxgd._minimize.lanes import any_lane, when
from jaxgd._minimize.loop import Span, take_steps
from jaxgd._minimize.methods.augmented_lagrangian import AugmentedLagrangian
from jaxgd._minimize.methods.rule_method import RuleMethod
from jaxgd._minimize.solver import Solver, SolverState, as_table

_State = tuple[SolverState, History]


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
            result = _by_while(fixed, params, rule_state, steps, stride)
            return with_implicit_derivatives(result, solver.method)
        method = solver.method
        if isinstance(method, RuleMethod) and not line_searches(method.rule.init.out_shape):
            return _by_scan(solver, params, rule_state, steps, stride)
        solver, params, rule_state = jax.tree.unflatten(structure, _not_differentiable(leaves))
        return _by_while(solver, params, rule_state, steps, stride)

    return minimize(leaves)


@jax.custom_jvp
def _not_differentiable(leaves: list[jax.Array]) -> list[jax.Array]:
    return leaves


@_not_differentiable.defjvp
def _refuse(*_: object) -> NoReturn:
    raise ValueError(
        "a line search, as the default method has, cannot be differentiated step by step. Give a "
        "rule without one, such as optax.sgd(0.1), or differentiate the minimum: tol=None with "
        "adjoint='implicit'."
    )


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
    blocks = [as_table(solver.record(first)), rows]
    if steps % stride:
        carry, last = stretch(carry, steps % stride)
        blocks.append(as_table(last))
    table = jax.tree.map(lambda *xs: jnp.concatenate(xs), *blocks)
    return dataclasses.replace(solver.conclude(carry, first.point), history=table)


def _by_while(
    solver: Solver, params: PyTree, rule_state: PyTree, steps: int, stride: int
) -> Result:
    """`while_loop`s that end with the run. Under `vmap`, lanes share each optimality test."""
    span, kind = Span(steps, np.int32(stride), 0), hardware.of(hardware.default_device())

    def stretch(state: _State) -> _State:
        carry, table = take_steps(solver, *state, span, kind, has_lanes=True)
        carry = _tested(solver, carry) if solver.method.examines else carry
        if isinstance(solver.method, AugmentedLagrangian):
            due = (carry.cause == NEXT_ROUND) & (carry.step < steps)
            carry = when(due, lambda: solver.next_round(carry), carry)
        return carry, table

    def unfinished(state: _State) -> jax.Array:
        return any_lane((state[0].goes_on & (state[0].step < steps)) | state[0].awaits_test)

    first = solver.begin(params, rule_state)
    # `vmap` traces a loop again whenever it finds another part of the carry to vary by lane.
    first = select(first.cause == Cause.RUNNING, first, first)
    count = -(-steps // stride) + 1
    table = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), solver.record(first))
    if solver.method.examines:
        carry, table = lax.while_loop(unfinished, stretch, (first, table))
    else:
        carry, table = stretch((first, table))
    reached = jnp.arange(count) * stride < carry.step
    table = jax.vmap(select, (0, 0, None))(reached, table, solver.record(carry))
    return dataclasses.replace(solver.conclude(carry, first.point), history=table)


def _tested(solver: Solver, carry: SolverState) -> SolverState:
    examined = when(carry.cause == EXAMINE, lambda: solver.examine(carry), carry)
    return when(examined.cause == LOOK_CLOSELY, lambda: solver.look_closely(examined), examined)

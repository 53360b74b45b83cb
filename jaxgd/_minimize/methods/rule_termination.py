"""When a run by a caller's rule gets the optimality test.

The test is costly, so it waits until the gradient is below a threshold. Each failed test tells how
far the gradient must still fall, and sets the threshold there.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.optax_rule import states_named
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, max_abs
from jaxgd._minimize.base import LOOK_CLOSELY, CompositeProblem, Iterate, first_that_holds
from jaxgd._minimize.flat import Flat
from jaxgd._minimize.optimality import verdict as optimality
from jaxgd._minimize.optimality.newton import NewtonStep, Standard, TestedPoint

IDLE_BEFORE_TEST = 5
PATIENCE = 200  # steps without movement, since a schedule may rest at zero for a while
CLOSE = 200  # a gradient within this factor of the threshold may be the best that a rule can do


class RuleMonitor(NamedTuple):
    start: PyTree
    start_value: jax.Array
    threshold: jax.Array
    idle: jax.Array
    countdown: jax.Array  # falls with each step close to the threshold, and rises with each other
    stall_cause: jax.Array  # to give if the params stop moving


def first_monitor(
    problem: CompositeProblem, params: PyTree, value: jax.Array, grad_norm: jax.Array
) -> RuleMonitor:
    threshold = grad_norm * Flat(problem, params).tol.tight ** 0.7
    return RuleMonitor(
        params, value, threshold, jnp.int32(0), jnp.int32(50), jnp.int32(Cause.NO_PROGRESS)
    )


def after_step(
    monitor: RuleMonitor, before: PyTree, after: PyTree, grad_norm: jax.Array, rule_state: PyTree
) -> RuleMonitor:
    gathering = [state.mini_step > 0 for state in states_named(rule_state, "MultiStepsState")]
    counts = ~functools.reduce(jnp.logical_or, gathering, jnp.array(False))
    close = grad_norm <= CLOSE * monitor.threshold
    return monitor._replace(
        idle=jnp.where(same(before, after), monitor.idle + counts, 0),
        countdown=jnp.where(close, monitor.countdown - 1, monitor.countdown + 1),
    )


def same(params: PyTree, other: PyTree) -> jax.Array:
    equal = jax.tree.map(lambda a, b: jnp.all(a == b), params, other)
    return functools.reduce(jnp.logical_and, jax.tree.leaves(equal))


def is_due(monitor: RuleMonitor, grad_norm: jax.Array, last: jax.Array) -> jax.Array:
    close = grad_norm <= CLOSE * monitor.threshold
    stopped = monitor.idle == IDLE_BEFORE_TEST
    return (grad_norm < monitor.threshold) | stopped | (close & (last | (monitor.countdown <= 0)))


def examine(
    problem: CompositeProblem, monitor: RuleMonitor, iterate: Iterate, grad: PyTree, last: jax.Array
) -> tuple[RuleMonitor, Iterate]:
    flat = Flat(problem, iterate.params)
    newton, tol = NewtonStep(flat, _candidate(flat, monitor, iterate, grad)), flat.tol
    # A rule that can still get nearer must do so.
    final = last | (monitor.idle >= IDLE_BEFORE_TEST) | (monitor.countdown <= 0)
    distance = jnp.where(final, tol.loose, tol.tight)
    arrived = optimality.is_stationary(newton, Standard(distance, distance))
    optimal, products = optimality.is_strict_minimum(newton, arrived)
    unclear = (newton.fall <= newton.value_noise) | ~newton.model.finite
    doubtful = arrived | (final & unclear) | (iterate.grad_norm == 0)
    cause = first_that_holds(
        (optimal, Cause.OPTIMAL), (doubtful, LOOK_CLOSELY), otherwise=Cause.RUNNING
    )

    # Large residuals blur the gradient, and the threshold must not lie below that.
    blur = tol.grain * jnp.sqrt(abs(newton.value)) / newton.model.scale
    room = newton.tolerance(Standard(tol.tight, tol.tight))
    room += jnp.where(newton.model.curved, blur, 0)
    to_go = 2 * max_abs(jnp.where(newton.step == 0, 0, newton.step / room))
    to_go = jnp.where(newton.level & ~arrived, jnp.nan_to_num(to_go, nan=1e3), 1e3)
    threshold = iterate.grad_norm / jnp.clip(to_go, 2, 1 / tol.tight)
    monitor = monitor._replace(
        threshold=threshold.astype(monitor.threshold.dtype),
        countdown=jnp.maximum(monitor.countdown, 50 + iterate.evaluations // 4),
        stall_cause=jnp.int32(Cause.NO_PROGRESS),
    )
    evaluations = iterate.evaluations + newton.evaluations + products
    return monitor, iterate._replace(cause=cause, evaluations=evaluations)


def look_closely(
    problem: CompositeProblem, monitor: RuleMonitor, iterate: Iterate, grad: PyTree
) -> tuple[RuleMonitor, Iterate]:
    flat = Flat(problem, iterate.params)
    candidate = _candidate(flat, monitor, iterate, grad)
    verdict = optimality.look_closely(flat, candidate, Standard(flat.tol.loose, flat.tol.loose))
    # A rule that stops on a slope has failed to move; it has not searched for a way down.
    stall_cause = jnp.where(verdict.cause == Cause.NO_DESCENT, Cause.NO_PROGRESS, verdict.cause)
    stopped = (monitor.idle >= IDLE_BEFORE_TEST) | jnp.all(candidate.x == candidate.start)
    ends = (verdict.cause == Cause.OPTIMAL) | (stopped & (iterate.grad_norm == 0))
    cause = first_that_holds((ends, stall_cause), otherwise=Cause.RUNNING)
    iterate = iterate._replace(cause=cause, evaluations=iterate.evaluations + verdict.evaluations)
    return monitor._replace(stall_cause=stall_cause.astype(jnp.int32)), iterate


def _candidate(flat: Flat, monitor: RuleMonitor, iterate: Iterate, grad: PyTree) -> TestedPoint:
    x, start = flat.ravel(iterate.params), flat.ravel(monitor.start)
    extent, budget = jnp.maximum(abs(x), abs(start)), 500 + iterate.evaluations
    value, grad = iterate.value, flat.ravel_grad(grad)
    return TestedPoint(x, value, grad, start, monitor.start_value, value, extent, budget)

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
from jaxgd._minimize.optimality import verdict
from jaxgd._minimize.optimality.newton import NewtonStep, Standard, TestedPoint

IDLE_BEFORE_TEST = 5
PATIENCE = 200  # steps without movement, since a schedule may rest at zero for a while
CLOSE = 200  # a gradient within this factor of the threshold may be the best that a rule can do


class RuleMonitor(NamedTuple):
    """What a run by a rule remembers in order to time its tests."""

    start: PyTree
    start_value: jax.Array
    threshold: jax.Array  # the gradient below which a test is due
    idle: jax.Array  # steps in a row that have not moved the params
    countdown: jax.Array  # falls with each step close to the threshold, and rises with each other
    stall_cause: jax.Array  # to give if the params stop moving


def first_monitor(
    problem: CompositeProblem, params: PyTree, value: jax.Array, grad_norm: jax.Array
) -> RuleMonitor:
    """The monitor of a run that starts at `params`."""
    threshold = grad_norm * Flat(problem, params).tol.tight ** 0.7
    return RuleMonitor(
        start=params,
        start_value=value,
        threshold=threshold,
        idle=jnp.int32(0),
        countdown=jnp.int32(50),
        stall_cause=jnp.int32(Cause.NO_PROGRESS),
    )


def after_step(
    monitor: RuleMonitor, before: PyTree, after: PyTree, grad_norm: jax.Array, rule_state: PyTree
) -> RuleMonitor:
    """Note a step. One in which `optax.MultiSteps` only gathers gradients is not idle."""
    gathering = [state.mini_step > 0 for state in states_named(rule_state, "MultiStepsState")]
    counts = ~functools.reduce(jnp.logical_or, gathering, jnp.array(False))
    close = grad_norm <= CLOSE * monitor.threshold
    return monitor._replace(
        idle=jnp.where(same(before, after), monitor.idle + counts, 0),
        countdown=jnp.where(close, monitor.countdown - 1, monitor.countdown + 1),
    )


def same(params: PyTree, other: PyTree) -> jax.Array:
    """Whether two trees of arrays are equal in every entry."""
    equal = jax.tree.map(lambda a, b: jnp.all(a == b), params, other)
    return functools.reduce(jnp.logical_and, jax.tree.leaves(equal))


def is_due(monitor: RuleMonitor, grad_norm: jax.Array, last: jax.Array) -> jax.Array:
    """Whether the point is worth a test now. `last` says that the budget ends here."""
    close = grad_norm <= CLOSE * monitor.threshold
    stopped = monitor.idle == IDLE_BEFORE_TEST
    return (grad_norm < monitor.threshold) | stopped | (close & (last | (monitor.countdown <= 0)))


def examine(
    problem: CompositeProblem, monitor: RuleMonitor, iterate: Iterate, grad: PyTree, last: jax.Array
) -> tuple[RuleMonitor, Iterate]:
    """Run the quick test, and set the threshold of the next one."""
    flat = Flat(problem, iterate.params)
    newton, tol = NewtonStep(flat, _candidate(flat, monitor, iterate, grad)), flat.tol
    # A rule that can still get nearer must do so.
    final = last | (monitor.idle >= IDLE_BEFORE_TEST) | (monitor.countdown <= 0)
    distance = jnp.where(final, tol.loose, tol.tight)
    arrived = verdict.is_stationary(newton, Standard(distance, distance))
    optimal, products = verdict.is_strict_minimum(newton, arrived)
    unclear = (newton.fall <= newton.value_noise) | ~newton.model.finite
    doubtful = arrived | (final & unclear) | (iterate.grad_norm == 0)
    cause = first_that_holds(
        (optimal, Cause.OPTIMAL), (doubtful, LOOK_CLOSELY), otherwise=Cause.RUNNING
    )

    # Large residuals blur the gradient, and the threshold must not lie below that.
    blur = tol.param_rounding * jnp.sqrt(abs(newton.value)) / newton.model.scale
    room = newton.tolerance(Standard(tol.tight, tol.tight))
    room += jnp.where(newton.model.curved, blur, 0)
    to_go = 2 * max_abs(jnp.where(newton.step == 0, 0, newton.step / room))
    to_go = jnp.where(newton.is_level & ~arrived, jnp.nan_to_num(to_go, nan=1e3), 1e3)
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
    """Run the full test. A rule cannot be advised, so a failure only names a later stall."""
    flat = Flat(problem, iterate.params)
    candidate = _candidate(flat, monitor, iterate, grad)
    found = verdict.look_closely(flat, candidate, Standard(flat.tol.loose, flat.tol.loose))
    # A rule that stops on a slope has failed to move; it has not searched for a way down.
    stall_cause = jnp.where(found.cause == Cause.NO_DESCENT, Cause.NO_PROGRESS, found.cause)
    stopped = (monitor.idle >= IDLE_BEFORE_TEST) | jnp.all(candidate.x == candidate.start)
    ends = (found.cause == Cause.OPTIMAL) | (stopped & (iterate.grad_norm == 0))
    cause = first_that_holds((ends, stall_cause), otherwise=Cause.RUNNING)
    iterate = iterate._replace(cause=cause, evaluations=iterate.evaluations + found.evaluations)
    return monitor._replace(stall_cause=stall_cause.astype(jnp.int32)), iterate


def _candidate(flat: Flat, monitor: RuleMonitor, iterate: Iterate, grad: PyTree) -> TestedPoint:
    x, start = flat.ravel(iterate.params), flat.ravel(monitor.start)
    extent, budget = jnp.maximum(abs(x), abs(start)), 500 + iterate.evaluations
    value, grad = iterate.value, flat.ravel_grad(grad)
    return TestedPoint(
        x=x,
        value=value,
        grad=grad,
        start=start,
        start_value=monitor.start_value,
        lowest_value=value,
        extent=extent,
        budget=budget,
    )

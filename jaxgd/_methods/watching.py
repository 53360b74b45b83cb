"""When a run by a caller's rule gets the optimality test, and what passes it.

The test is costly, so the gradient serves as its alarm. Each failed test tells how far the
gradient must still fall, and sets the alarm there.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, max_abs
from jaxgd._methods.base import Iterate, Problem, first_that_holds
from jaxgd._methods.flat import Flat
from jaxgd._methods.optax_rule import states_named
from jaxgd._methods.optimality import SMALL_FALL, Inspection

IDLE_BEFORE_TEST = 5
PATIENCE = 200  # steps without movement, since a schedule may rest at zero for a while
CLOSE = 200  # a gradient within this factor of the alarm may pass as the best that a rule can do


class Watch(NamedTuple):
    start: PyTree
    alarm: jax.Array
    idle: jax.Array
    credit: jax.Array  # rises with each step far from the alarm, and falls with each one close
    complaint: jax.Array  # the cause to give if the params stop moving


def first_watch(problem: Problem, params: PyTree, grad_norm: jax.Array) -> Watch:
    alarm = grad_norm * Flat(problem, params).tol.tight ** 0.7
    return Watch(params, alarm, jnp.int32(0), jnp.int32(50), jnp.int32(Cause.NO_PROGRESS))


def after_step(
    watch: Watch, before: PyTree, after: PyTree, grad_norm: jax.Array, rule_state: PyTree
) -> Watch:
    gathering = [state.mini_step > 0 for state in states_named(rule_state, "MultiStepsState")]
    counts = ~functools.reduce(jnp.logical_or, gathering, jnp.array(False))
    return watch._replace(
        idle=jnp.where(same(before, after), watch.idle + counts, 0),
        credit=jnp.where(grad_norm <= CLOSE * watch.alarm, watch.credit - 1, watch.credit + 1),
    )


def same(params: PyTree, other: PyTree) -> jax.Array:
    equal = jax.tree.map(lambda a, b: jnp.all(a == b), params, other)
    return functools.reduce(jnp.logical_and, jax.tree.leaves(equal))


def is_due(watch: Watch, grad_norm: jax.Array, last: jax.Array) -> jax.Array:
    close = grad_norm <= CLOSE * watch.alarm
    stopped = watch.idle == IDLE_BEFORE_TEST
    return (grad_norm < watch.alarm) | stopped | (close & (last | (watch.credit <= 0)))


def examine(
    problem: Problem, watch: Watch, iterate: Iterate, grad: PyTree, last: jax.Array
) -> tuple[Watch, Iterate]:
    flat = Flat(problem, iterate.params)
    x, start, tol = flat.ravel(iterate.params), flat.ravel(watch.start), flat.tol
    extent = jnp.maximum(abs(x), abs(start))
    budget = 500 + iterate.evaluations
    seen = Inspection(flat, x, iterate.value, flat.ravel_grad(grad), extent, budget)

    def excess(share: float, sharp: jax.Array | bool = seen.sharp) -> jax.Array:
        blur = jnp.where(sharp, 0, tol.grain * jnp.sqrt(abs(seen.value)) / seen.model.scale)
        noise = jnp.where(seen.model.curved, seen.rounding + blur, 0)
        noise += tol.grain * jnp.minimum(extent, 1)
        # A parameter whose minimum is at zero has no size of its own to measure the step against.
        size = jnp.where(abs(x + seen.step) <= noise, jnp.minimum(extent, 1), 0) + abs(x)
        return max_abs(jnp.where(seen.step == 0, 0, seen.step / (share * size + noise)))

    value = abs(seen.value)
    little_lower = (seen.fall <= seen.negligible + SMALL_FALL * value) | (seen.fall >= 0.9 * value)
    final = last | (watch.idle >= IDLE_BEFORE_TEST) | (watch.credit <= 0)
    close = (excess(tol.tight) <= 1) | (final & (excess(tol.loose) <= 1))
    arrived = seen.level & close & little_lower
    probe = seen.probe(start, arrived)

    complaint = jnp.where(probe.objection != 0, probe.objection, jnp.int32(Cause.NO_PROGRESS))
    motionless = (iterate.grad_norm == 0) & (final | jnp.all(x == start))
    cause = first_that_holds(
        (arrived & (probe.objection == 0), Cause.OPTIMAL),
        (motionless, complaint),
        otherwise=Cause.RUNNING,
    )
    # The gradient may blur further on, and the alarm must not lie below that.
    to_go = jnp.where(seen.level & (probe.objection == 0), 2 * excess(tol.tight, False), 1e3)
    alarm = iterate.grad_norm / jnp.clip(jnp.nan_to_num(to_go, nan=1e3), 2, 1 / tol.tight)
    watch = watch._replace(
        alarm=alarm.astype(watch.alarm.dtype),
        credit=jnp.maximum(watch.credit, 50 + iterate.evaluations // 4),
        complaint=complaint,
    )
    evaluations = iterate.evaluations + seen.products + probe.products
    return watch, iterate._replace(cause=cause, evaluations=evaluations)

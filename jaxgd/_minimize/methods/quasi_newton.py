"""The default method: BFGS with a Wolfe search, projected on to the bounds if there are any."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, all_finite, max_abs, select
from jaxgd._minimize.base import EXAMINE, Iterate, first_that_holds
from jaxgd._minimize.flat import DENSE_LIMIT, Evaluation, Flat, Vector, inner, or_one
from jaxgd._minimize.flow import Flow
from jaxgd._minimize.methods import termination
from jaxgd._minimize.methods.descent import Descent
from jaxgd._minimize.methods.inverse_hessian import InverseHessian, first_estimate
from jaxgd._minimize.methods.line_search import FEW_PARAMETERS, search
from jaxgd._minimize.methods.termination import Advice, Monitor
from jaxgd._minimize.optimality.newton import CAUTIOUS_MOVE, NewtonStep
from jaxgd._minimize.optimality.probes import looks_settled

LONG_STEP = 0.5  # of the parameters' size


class Memory(NamedTuple):
    """What the method has learnt from its steps, with which a later run can go on.

    Attributes:
        last_fall: That of the value in the step before.
        extent: The largest size that each parameter has had, if they are few, and else empty.
    """

    inverse: InverseHessian
    last_fall: jax.Array
    extent: Vector


class _State(NamedTuple):
    grad: Vector
    own: Memory
    monitor: Monitor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuasiNewton(Descent):
    """BFGS, or L-BFGS above `DENSE_LIMIT` parameters. A failed test restarts its estimate."""

    def first_rule_state(self, params: PyTree) -> Memory:
        flat = Flat(self.problem, params)
        x = flat.ravel(params)
        extent = abs(x) if flat.size <= FEW_PARAMETERS else x[:0]
        return Memory(first_estimate(flat, x), jnp.zeros((), x.dtype), extent)

    def init(self, params: PyTree, rule_state: Memory | None) -> Iterate:
        flat = Flat(self.problem, params)
        here = flat.evaluate(flat.ravel(params))
        memory = self.first_rule_state(params) if rule_state is None else rule_state
        interval = 50 + 2 * flat.size if flat.size <= DENSE_LIMIT else 100
        monitor = termination.first_monitor(here.x, here.value, interval)
        state = _State(here.grad, memory, monitor)
        settled = looks_settled(flat, here.x, here.value, -flat.free_grad(here))
        cause = first_that_holds((settled, EXAMINE), otherwise=Cause.RUNNING)
        return flat.iterate(here, jnp.int32(1), state)._replace(cause=cause)

    def descend(self, iterate: Iterate, last: jax.Array, flow: Flow) -> Iterate:
        flat = Flat(self.problem, iterate.params)
        grad, memory, monitor = iterate.state
        inverse = memory.inverse
        x = flat.ravel(iterate.params)
        here = Evaluation(x, iterate.value.astype(flat.dtype), grad, iterate.metrics)
        direction = _direction(flat, here, inverse, monitor)
        there, trials = search(
            flat,
            here,
            direction,
            allowed_rise=termination.allowed_rise(flat, monitor, here.value),
            jump=monitor.jumps,
            target=monitor.move,
            first_length=_first_length(here, direction, monitor, memory),
            flow=flow,
        )
        step = there.x - x
        change = jnp.where(flat.held(x, grad) & (step == 0), 0, there.grad - grad)
        usable = (inner(step, change) > 0) & ~monitor.jumps
        usable &= jnp.isfinite(inner(change, change / inner(step, change)))
        inverse = flow.when(usable, functools.partial(inverse.updated, step, change), inverse)
        after = flat.iterate(there, iterate.evaluations + trials, None)
        patience = 3 if flat.size <= DENSE_LIMIT else 10
        monitor, cause = termination.after_step(flat, monitor, iterate, after, last, patience)
        extent = jnp.maximum(memory.extent, abs(there.x[: memory.extent.size]))
        memory = Memory(inverse, (here.value - there.value).astype(x.dtype), extent)
        return after._replace(cause=cause, state=_State(there.grad, memory, monitor))

    def learn(self, own: Memory, newton: NewtonStep, monitor: Monitor) -> Memory:
        # Along kinks the Hessian is blind, and what BFGS has learnt is worth more.
        inverse = own.inverse
        restart = newton.is_level | (monitor.fruitless > 0) | (newton.flat.size > DENSE_LIMIT)
        restart = (restart & newton.model.finite) | ~all_finite(inverse)
        return own._replace(inverse=select(restart, inverse.restarted(newton.model), inverse))


def _first_length(
    here: Evaluation, direction: Vector, monitor: Monitor, memory: Memory
) -> jax.Array:
    """The share of `direction` to try first: all of it, unless that is a leap.

    After a step over level ground BFGS takes the curvature for nearly zero. So a step that is long
    beside the parameters is cut to where it would repeat the last fall (Nocedal and Wright, 3.60).
    """
    last_fall = memory.last_fall
    if direction.size > FEW_PARAMETERS:
        return jnp.ones_like(last_fall)
    size = jnp.linalg.norm(direction / or_one(memory.extent))
    length = jnp.maximum(2 * last_fall / -inner(direction, here.grad), LONG_STEP / size)
    is_leap = (last_fall > 0) & (length < 1) & (length > 0) & (monitor.advice != Advice.NEWTON)
    return jnp.where(is_leap, length, 1)


def _direction(flat: Flat, here: Evaluation, inverse: InverseHessian, monitor: Monitor) -> Vector:
    """The test's Newton step if it leads down, else BFGS's. The very first is a short one."""
    grad = flat.free_grad(here)
    direction = jnp.where(flat.held(here.x, here.grad), 0, -inverse.times(grad))
    first = CAUTIOUS_MOVE * (direction / or_one(max_abs(direction / flat.units(here.x))))
    advised = jnp.where(flat.held(here.x, -monitor.move), 0, monitor.move)
    follows = (monitor.advice == Advice.NEWTON) & (inner(advised, here.grad) < 0)
    return jnp.where(follows, advised, jnp.where(inverse.scaled, direction, first))

"""When jaxgd's own methods run the optimality test, and what they do if it fails.

A test that fails is not wasted: its Newton step, or the lower point that it found, is the next
step. A run ends as stalled only when several close looks in a row bring nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.status import Cause
from jaxgd._core.trees import max_abs
from jaxgd._minimize.base import EXAMINE, LOOK_CLOSELY, Goal, Iterate, first_that_holds
from jaxgd._minimize.flat import DENSE_LIMIT, Flat, Vector
from jaxgd._minimize.lanes import when
from jaxgd._minimize.optimality import probes
from jaxgd._minimize.optimality import verdict as optimality
from jaxgd._minimize.optimality.newton import SMALL_FALL, NewtonStep, Standard, TestedPoint

FRUITLESS_LOOKS = 4
STEPS_BETWEEN_NEWTON_STEPS = 20
# A look counts as this much of a fruitless one if the gradient leads on where the value is blind.
UNSEEN_TRAVEL = 1 / 16

# Advice for the next step. `POLISH` is a jump that only another close look can judge.
NO_ADVICE, NEWTON, JUMP, POLISH, REST = range(5)


class Best(NamedTuple):
    """The lowest value, and the smallest fall still promised, that a kind of test has seen."""

    value: jax.Array
    fall: jax.Array

    def beaten_by(
        self, value: jax.Array, fall: jax.Array, least_gain: jax.Array
    ) -> tuple[jax.Array, "Best"]:
        beaten = (value < self.value - least_gain) | (fall < self.fall / 2)
        fall = jnp.where(beaten, fall, jnp.minimum(fall, self.fall))
        return beaten, Best(jnp.minimum(value, self.value), fall)


class Monitor(NamedTuple):
    advice: jax.Array
    move: Vector  # the Newton step, or the point to jump to
    start: Vector
    start_value: jax.Array
    extent: Vector
    value_noise: jax.Array
    lowest_grad_norm: jax.Array
    # Since the last test:
    steps: jax.Array
    interval: jax.Array
    idle: jax.Array
    # Since the last close look:
    travelled: jax.Array
    # Since a close look last saw progress:
    fruitless: jax.Array
    # Over the whole run:
    best_tested: Best
    best_looked_at: Best

    @property
    def jumps(self) -> jax.Array:
        return (self.advice == JUMP) | (self.advice == POLISH)


def first_monitor(x: Vector, value: jax.Array, interval: int) -> Monitor:
    count, zero, never = jnp.int32(0), jnp.zeros((), x.dtype), jnp.full((), jnp.inf, x.dtype)
    return Monitor(
        advice=jnp.int32(NO_ADVICE),
        move=jnp.zeros_like(x),
        start=x,
        start_value=value.astype(x.dtype),
        extent=abs(x),
        value_noise=zero,
        lowest_grad_norm=never,
        steps=count,
        interval=jnp.int32(interval),
        idle=count,
        travelled=jnp.array(False),
        fruitless=zero,
        best_tested=Best(never, never),
        best_looked_at=Best(never, never),
    )


def slack(flat: Flat, monitor: Monitor, value: jax.Array, noise: Any = 0) -> jax.Array:
    """A rise in the value that rounding could explain, and that keeps it below the start's.

    `noise` is what the method knows of that rounding before any test has measured it.
    """
    headroom = monitor.start_value + SMALL_FALL * abs(monitor.start_value) - value
    return flat.tol.value * abs(value) + jnp.clip(
        headroom, 0, jnp.maximum(monitor.value_noise, noise)
    )


def after_step(
    flat: Flat, monitor: Monitor, before: Iterate, after: Iterate, last: jax.Array, patience: int
) -> tuple[Monitor, jax.Array]:
    """Note a step. The cause is `EXAMINE` if the method seems done, or is slow, or is stuck."""
    x, limits = flat.ravel(after.params), jnp.finfo(flat.dtype)
    move, extent = abs(x - flat.ravel(before.params)), jnp.maximum(monitor.extent, abs(x))
    value, grad_norm = after.value.astype(x.dtype), after.grad_norm.astype(x.dtype)
    fell = value < before.value - slack(flat, monitor, value)
    idle = jnp.where(fell | (grad_norm < 0.9 * monitor.lowest_grad_norm), 0, monitor.idle + 1)

    def moved_under(share: float) -> jax.Array:
        return jnp.all(move <= share * abs(x) + flat.tol.eps * extent)

    due = moved_under(flat.tol.tight) | (last & moved_under(flat.tol.loose**0.5))
    due |= (idle >= patience) | (monitor.steps + 1 >= monitor.interval)
    due |= grad_norm < flat.least_slope
    huge = float(limits.max) ** 0.8
    cause = first_that_holds(
        (fell & ((value < -huge) | (max_abs(x) > huge)), Cause.UNBOUNDED),
        (monitor.advice == POLISH, LOOK_CLOSELY),
        (due, EXAMINE),
        otherwise=Cause.RUNNING,
    )
    return monitor._replace(
        advice=jnp.int32(NO_ADVICE),
        extent=extent,
        value_noise=jnp.where(fell, monitor.value_noise / 2, monitor.value_noise),
        steps=monitor.steps + 1,
        idle=idle,
        travelled=monitor.travelled | ~moved_under(flat.tol.loose),
        lowest_grad_norm=jnp.minimum(monitor.lowest_grad_norm, grad_norm),
    ), cause


def examine(
    flat: Flat, monitor: Monitor, iterate: Iterate, grad: Vector, goal: Goal, last: jax.Array
) -> tuple[NewtonStep, Monitor, Iterate]:
    """Run the quick test: its model, the advice, and the iterate with its new cause."""
    newton, tol = NewtonStep(flat, _candidate(flat, monitor, iterate, grad)), flat.tol
    # Along a kink, where the model is blind, the value can creep down for ever.
    least_gain = newton.value_noise + jnp.where(newton.level, 0, tol.tight * abs(newton.value))
    advancing, best = monitor.best_tested.beaten_by(newton.value, newton.fall, least_gain)
    # A run that can still get nearer must do so.
    final = ~advancing | last
    standard = _standard(flat, jnp.where(final, tol.loose, tol.tight))
    arrived = optimality.is_stationary(newton, standard) & (final | newton.is_last(standard))
    if goal is Goal.GRADIENT:
        arrived &= ~advancing
    optimal, products = optimality.is_strict_minimum(newton, arrived)
    origin, to_origin = _snapped_to_zero(newton, standard, advancing & ~arrived)
    doubtful = arrived | ~advancing | ~newton.model.finite
    cause = first_that_holds(
        (optimal, _ENDINGS[goal]), (doubtful & ~to_origin, LOOK_CLOSELY), otherwise=Cause.RUNNING
    )
    # Conjugate gradients break off at a negative curvature, with a step worse than BFGS's.
    broken_off = ~newton.convex & advancing & (flat.size > DENSE_LIMIT)
    advice = first_that_holds(
        (optimal, REST), (to_origin, JUMP), (broken_off, NO_ADVICE), otherwise=NEWTON
    )
    # Once Newton's method closes in, a large problem gains more by its next step than by waiting.
    closing_in = newton.level & newton.convex & (newton.fall < monitor.best_tested.fall / 2)
    closing_in &= flat.size > DENSE_LIMIT
    due_by_count = (monitor.steps >= monitor.interval) & ~closing_in
    monitor = monitor._replace(
        advice=advice,
        move=jnp.where(to_origin, origin, newton.bold_step),
        value_noise=newton.value_noise,
        steps=jnp.where(closing_in, monitor.interval - STEPS_BETWEEN_NEWTON_STEPS, 0),
        interval=jnp.where(due_by_count, monitor.interval * 3 // 2, monitor.interval),
        idle=jnp.int32(0),
        best_tested=best,
    )
    evaluations = iterate.evaluations + newton.evaluations + products
    return newton, monitor, iterate._replace(cause=cause, evaluations=evaluations)


def look_closely(
    flat: Flat, monitor: Monitor, iterate: Iterate, grad: Vector, goal: Goal
) -> tuple[Monitor, Iterate]:
    """Run the full test: the advice, and the iterate with its new cause."""
    candidate = _candidate(flat, monitor, iterate, grad)
    standard = _standard(flat, flat.tol.loose)
    is_stuck = monitor.fruitless >= FRUITLESS_LOOKS / 2
    # Zero itself may be out of reach, as on the edge of a constraint that is barely active.
    zero = jnp.where(is_stuck, flat.tol.loose, standard.zero)
    verdict = optimality.look_closely(
        flat, candidate, standard._replace(zero=zero.astype(flat.dtype))
    )
    creep = jnp.where(verdict.cause == Cause.NO_DESCENT, flat.tol.tight * abs(verdict.value), 0)
    advancing, best = monitor.best_looked_at.beaten_by(
        verdict.value, verdict.fall, verdict.value_noise + creep
    )
    unseen = verdict.fall <= verdict.value_noise
    strike = jnp.where(unseen & monitor.travelled, UNSEEN_TRAVEL, 1)
    fruitless = jnp.where(advancing, 0, monitor.fruitless + strike)
    optimal, found_lower = verdict.cause == Cause.OPTIMAL, verdict.gain > 0
    nowhere_to_go = ~found_lower & jnp.all(verdict.step == 0)
    cause = first_that_holds(
        (optimal, _ENDINGS[goal]),
        (nowhere_to_go | (fruitless >= FRUITLESS_LOOKS), verdict.cause),
        otherwise=Cause.RUNNING,
    )
    # At the foot of a cliff the measured noise is the cliff's height, which no gain may exceed.
    worth_a_jump = (verdict.gain > verdict.value_noise) | (found_lower & is_stuck)
    advice = first_that_holds(
        (optimal, REST),
        (found_lower & (verdict.cause == Cause.SHALLOW), POLISH),
        # Two programs round differently, so `x` itself may seem lower than it is.
        (worth_a_jump & jnp.any(verdict.lowest != candidate.x), JUMP),
        otherwise=NEWTON,
    )
    monitor = monitor._replace(
        advice=advice,
        move=jnp.where(advice == NEWTON, verdict.step, verdict.lowest),
        value_noise=verdict.value_noise,
        travelled=jnp.array(False),
        fruitless=fruitless,
        best_looked_at=best,
    )
    evaluations = iterate.evaluations + verdict.evaluations
    return monitor, iterate._replace(cause=cause, evaluations=evaluations)


# The cause at a minimum. With a numeric `tol`, the loop would have ended the run if it were met.
_ENDINGS = {
    Goal.PRECISION: Cause.OPTIMAL,
    Goal.GRADIENT: Cause.TOL_TOO_SMALL,
    Goal.BUDGET: Cause.RUNNING,
}


def _candidate(flat: Flat, monitor: Monitor, iterate: Iterate, grad: Vector) -> TestedPoint:
    x, budget = flat.ravel(iterate.params), 100 + iterate.evaluations
    lowest = jnp.minimum(monitor.best_tested.value, iterate.value)
    return TestedPoint(
        x, iterate.value, grad, monitor.start, monitor.start_value, lowest, monitor.extent, budget
    )


def _standard(flat: Flat, distance: jax.typing.ArrayLike) -> Standard:
    # These methods can go to zero itself, unless the gradient there is NaN, as that of a norm is.
    return Standard(distance, zero=float(jnp.finfo(flat.dtype).tiny) ** 0.25)


def _snapped_to_zero(
    newton: NewtonStep, standard: Standard, wanted: jax.Array
) -> tuple[Vector, jax.Array]:
    """The point with its vanishing parameters at zero, and whether that is worth trying.

    No step is small beside a parameter that tends to zero, so such a run must be taken there.
    """
    x, extent = newton.x, newton.candidate.extent
    unsettled = (abs(newton.step) > newton.tolerance(standard)) | ~newton.level
    vanishing = unsettled & (x != 0) & (abs(x) <= newton.flat.tol.eps ** (1 / 3) * extent)
    # A large problem's Newton step took many products, so the other parameters take it.
    steps = newton.convex & (newton.fall > newton.value_noise) & (x.size > DENSE_LIMIT)

    def attempt() -> tuple[Vector, jax.Array]:
        others = jnp.where(steps, x + newton.step, x)
        point, value = probes.value_at(newton, jnp.where(vanishing, 0, others))
        return point, (value <= newton.value) & jnp.any(point != x)

    return when(wanted & jnp.any(vanishing), attempt, (x, jnp.array(False)))

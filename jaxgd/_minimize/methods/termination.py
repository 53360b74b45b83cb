"""When jaxgd's own methods run the optimality test, and what they do if it fails.

A test that fails is not wasted: its Newton step, or the lower point that it found, is the next
step. A run ends as stalled only when several close looks in a row bring nothing.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.lanes import when
from jaxgd._core.status import Cause
from jaxgd._core.trees import max_abs
from jaxgd._minimize.base import EXAMINE, LOOK_CLOSELY, Goal, Iterate, first_that_holds
from jaxgd._minimize.flat import DENSE_LIMIT, Flat, Vector
from jaxgd._minimize.optimality import probes, verdict
from jaxgd._minimize.optimality.newton import SMALL_FALL, NewtonStep, Standard, TestedPoint

FRUITLESS_LOOKS = 4
STEPS_BETWEEN_NEWTON_STEPS = 20
# A look counts as this much of a fruitless one if the gradient leads on where the value is blind.
UNSEEN_TRAVEL = 1 / 16


class Advice(enum.IntEnum):
    """What a test tells the method to do in its next step."""

    NONE = 0
    NEWTON = 1  # try the monitor's `move` first
    JUMP = 2  # go to the point in `move`
    POLISH = 3  # a jump that only another close look can judge
    REST = 4  # the point is a minimum


class Best(NamedTuple):
    """The lowest value, and the smallest fall still promised, that a kind of test has seen."""

    value: jax.Array
    fall: jax.Array

    def beaten_by(
        self, value: jax.Array, fall: jax.Array, least_gain: jax.Array
    ) -> tuple[jax.Array, "Best"]:
        """Whether a test's `value` or `fall` shows progress; and the best so far, with them."""
        beaten = (value < self.value - least_gain) | (fall < self.fall / 2)
        fall = jnp.where(beaten, fall, jnp.minimum(fall, self.fall))
        return beaten, Best(jnp.minimum(value, self.value), fall)


class Monitor(NamedTuple):
    """What a run remembers in order to time its tests, and the last test's advice."""

    advice: jax.Array
    move: Vector  # the Newton step, or the point to jump to
    start: Vector
    start_value: jax.Array
    extent: Vector  # the largest size that each parameter has had
    value_noise: jax.Array
    lowest_grad_norm: jax.Array
    # Since the last test:
    steps: jax.Array
    interval: jax.Array  # the steps after which the next is due
    idle: jax.Array  # steps in a row that lowered neither the value nor the gradient
    # Since the last close look:
    travelled: jax.Array
    # Since a close look last saw progress:
    fruitless: jax.Array
    # Over the whole run:
    best_tested: Best
    best_looked_at: Best

    @property
    def jumps(self) -> jax.Array:
        """Whether the next step goes straight to `move`."""
        return (self.advice == Advice.JUMP) | (self.advice == Advice.POLISH)


def first_monitor(x: Vector, value: jax.Array, interval: int) -> Monitor:
    """The monitor of a run that starts at `x`, with a test due after `interval` steps."""
    count, zero, never = jnp.int32(0), jnp.zeros((), x.dtype), jnp.full((), jnp.inf, x.dtype)
    return Monitor(
        advice=jnp.int32(Advice.NONE),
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


def allowed_rise(
    flat: Flat, monitor: Monitor, value: jax.Array, noise: jax.Array | float = 0
) -> jax.Array:
    """A rise in the value that rounding could explain, and that keeps it below the start's.

    `noise` is what the method knows of that rounding before any test has measured it.
    """
    headroom = monitor.start_value + SMALL_FALL * abs(monitor.start_value) - value
    return flat.tol.value_rounding * abs(value) + jnp.clip(
        headroom, 0, jnp.maximum(monitor.value_noise, noise)
    )


def after_step(
    flat: Flat, monitor: Monitor, before: Iterate, after: Iterate, last: jax.Array, patience: int
) -> tuple[Monitor, jax.Array]:
    """Note a step. The cause is `EXAMINE` if the method seems done, or is slow, or is stuck."""
    x, limits = flat.ravel(after.params), jnp.finfo(flat.dtype)
    move, extent = abs(x - flat.ravel(before.params)), jnp.maximum(monitor.extent, abs(x))
    value, grad_norm = after.value.astype(x.dtype), after.grad_norm.astype(x.dtype)
    fell = value < before.value - allowed_rise(flat, monitor, value)
    idle = jnp.where(fell | (grad_norm < 0.9 * monitor.lowest_grad_norm), 0, monitor.idle + 1)

    def moved_under(share: float) -> jax.Array:
        return jnp.all(move <= share * abs(x) + flat.tol.eps * extent)

    due = moved_under(flat.tol.tight) | (last & moved_under(flat.tol.loose**0.5))
    due |= (idle >= patience) | (monitor.steps + 1 >= monitor.interval)
    due |= grad_norm < flat.least_slope
    huge = float(limits.max) ** 0.8
    cause = first_that_holds(
        (fell & ((value < -huge) | (max_abs(x) > huge)), Cause.UNBOUNDED),
        (monitor.advice == Advice.POLISH, LOOK_CLOSELY),
        (due, EXAMINE),
        otherwise=Cause.RUNNING,
    )
    return monitor._replace(
        advice=jnp.int32(Advice.NONE),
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
    """Run the quick test. Returns its Newton step, the new monitor and the new iterate."""
    newton, tol = NewtonStep(flat, _candidate(flat, monitor, iterate, grad)), flat.tol
    # Along a kink, where the model is blind, the value can creep down for ever.
    least_gain = newton.value_noise + jnp.where(newton.is_level, 0, tol.tight * abs(newton.value))
    advancing, best = monitor.best_tested.beaten_by(newton.value, newton.fall, least_gain)
    # A run that can still get nearer must do so.
    final = ~advancing | last
    standard = _standard(flat, jnp.where(final, tol.loose, tol.tight))
    arrived = verdict.is_stationary(newton, standard) & (final | newton.is_last(standard))
    if goal is Goal.GRADIENT:
        arrived &= ~advancing
    optimal, products = verdict.is_strict_minimum(newton, arrived)
    origin, to_origin = _snapped_to_zero(newton, standard, advancing & ~arrived)
    doubtful = arrived | ~advancing | ~newton.model.finite
    cause = first_that_holds(
        (optimal, _ENDINGS[goal]), (doubtful & ~to_origin, LOOK_CLOSELY), otherwise=Cause.RUNNING
    )
    # Conjugate gradients break off at a negative curvature, with a step worse than BFGS's.
    broken_off = ~newton.convex & advancing & (flat.size > DENSE_LIMIT)
    advice = first_that_holds(
        (optimal, Advice.REST),
        (to_origin, Advice.JUMP),
        (broken_off, Advice.NONE),
        otherwise=Advice.NEWTON,
    )
    # Once Newton's method closes in, a large problem gains more by its next step than by waiting.
    closing_in = newton.is_level & newton.convex & (newton.fall < monitor.best_tested.fall / 2)
    closing_in &= flat.size > DENSE_LIMIT
    due_by_count = (monitor.steps >= monitor.interval) & ~closing_in
    monitor = monitor._replace(
        advice=advice,
        move=jnp.where(to_origin, origin, newton.downhill_step),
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
    """Run the full test. Returns the monitor with its advice, and the iterate with its cause."""
    candidate = _candidate(flat, monitor, iterate, grad)
    standard = _standard(flat, flat.tol.loose)
    is_stuck = monitor.fruitless >= FRUITLESS_LOOKS / 2
    # Zero itself may be out of reach, as on the edge of a constraint that is barely active.
    zero = jnp.where(is_stuck, flat.tol.loose, standard.zero)
    found = verdict.look_closely(flat, candidate, standard._replace(zero=zero.astype(flat.dtype)))
    creep = jnp.where(found.cause == Cause.NO_DESCENT, flat.tol.tight * abs(found.value), 0)
    advancing, best = monitor.best_looked_at.beaten_by(
        found.value, found.fall, found.value_noise + creep
    )
    unseen = found.fall <= found.value_noise
    weight = jnp.where(unseen & monitor.travelled, UNSEEN_TRAVEL, 1)
    fruitless = jnp.where(advancing, 0, monitor.fruitless + weight)
    optimal, found_lower = found.cause == Cause.OPTIMAL, found.gain > 0
    nowhere_to_go = ~found_lower & jnp.all(found.step == 0)
    cause = first_that_holds(
        (optimal, _ENDINGS[goal]),
        (nowhere_to_go | (fruitless >= FRUITLESS_LOOKS), found.cause),
        otherwise=Cause.RUNNING,
    )
    # At the foot of a cliff the measured noise is the cliff's height, which no gain may exceed.
    worth_a_jump = (found.gain > found.value_noise) | (found_lower & is_stuck)
    advice = first_that_holds(
        (optimal, Advice.REST),
        (found_lower & (found.cause == Cause.SHALLOW), Advice.POLISH),
        # Two programs round differently, so `x` itself may seem lower than it is.
        (worth_a_jump & jnp.any(found.lowest != candidate.x), Advice.JUMP),
        otherwise=Advice.NEWTON,
    )
    monitor = monitor._replace(
        advice=advice,
        move=jnp.where(advice == Advice.NEWTON, found.step, found.lowest),
        value_noise=found.value_noise,
        travelled=jnp.array(False),
        fruitless=fruitless,
        best_looked_at=best,
    )
    evaluations = iterate.evaluations + found.evaluations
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
        x=x,
        value=iterate.value,
        grad=grad,
        start=monitor.start,
        start_value=monitor.start_value,
        lowest_value=lowest,
        extent=monitor.extent,
        budget=budget,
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
    unsettled = (abs(newton.step) > newton.tolerance(standard)) | ~newton.is_level
    vanishing = unsettled & (x != 0) & (abs(x) <= newton.flat.tol.eps ** (1 / 3) * extent)
    # A large problem's Newton step took many products, so the other parameters take it.
    steps = newton.convex & (newton.fall > newton.value_noise) & (x.size > DENSE_LIMIT)

    def attempt() -> tuple[Vector, jax.Array]:
        others = jnp.where(steps, x + newton.step, x)
        point, value = probes.value_at(newton, jnp.where(vanishing, 0, others))
        return point, (value <= newton.value) & jnp.any(point != x)

    return when(wanted & jnp.any(vanishing), attempt, (x, jnp.array(False)))

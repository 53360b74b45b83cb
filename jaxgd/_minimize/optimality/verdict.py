"""What `CONVERGED` asserts, and the test that shows it. No choice of units changes the verdict.

The claim is that `x` is a local minimum, to within the rounding of its dtype. It has three parts.

1. **Stationary.** The Newton step leads to the stationary point of the quadratic model, so it says
   how far off that is, and how much lower. Both must be negligible. A longer step is excused only
   if it is made of rounding: the gradient along it is within the gradient's measured scatter.
   A short one is also excused if the value contradicts it, as with an adaptive solver inside.
2. **Lowest.** No trial point is lower than the model explains, and no curvature is negative.
3. **Seen.** Where the objective is flat, it is flat by its structure, as with a redundant
   parameter, and not because its slope has underflowed.

If every curvature is clearly positive, part 1 implies the other two: that is the second-order
sufficient condition. `is_strict_minimum` checks this cheaply, and most runs end with it.

Otherwise the model is blind in some direction, and a saddle, an inflection, a plateau, a shallow
valley and a flat minimum all look alike. `look_closely` tells them apart by checking each part by
itself. It works in float64, since those curvatures are below the rounding of a narrower dtype.

`x` is finite arithmetic's best evidence, not a proof for the reals: directions whose effect is
within the rounding of the parameters count as redundant, and trial points sample what lies around.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.lanes import when
from jaxgd._core.status import Cause
from jaxgd._core.trees import max_abs, select
from jaxgd._jax.widening import in_float64
from jaxgd._minimize.base import first_that_holds
from jaxgd._minimize.flat import Flat, Vector, inner, or_one
from jaxgd._minimize.optimality import probes
from jaxgd._minimize.optimality.newton import NewtonStep, Standard, TestedPoint

NOISE_MARGIN = 4  # times the largest of a few samples of rounding error
CANCELLATION = 3e-4  # the most that rounding may cost, of the value and of what the parameters fit
FADED = 1e3  # a slope is lost if it would be this many times larger without saturation
LEVEL = 1e-3  # of the value; a parameter is free if its whole size changes the value by less
INEXACT = 1e-4  # of each parameter: how far apart an inexact value and gradient may put the minimum
RUNAWAY = 1e3  # times a parameter's start


class Verdict(NamedTuple):
    """What a close look has found, and where a run could go next."""

    cause: jax.Array  # `OPTIMAL`, or the first part of the claim that fails
    value: jax.Array
    value_noise: jax.Array
    step: Vector  # the Newton step with its weakest curvatures
    fall: jax.Array  # what that step promises
    lowest: Vector  # of the trial points; `x` if none is lower
    gain: jax.Array  # how much lower that is
    evaluations: jax.Array


def is_stationary(newton: NewtonStep, standard: Standard) -> jax.Array:
    """Whether the Newton step and its fall are negligible, and no slope lacks a curvature."""
    return newton.is_level & newton.is_short(standard) & newton.is_small(newton.fall)


def is_strict_minimum(newton: NewtonStep, stationary: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether a stationary point has positive curvature all round; and the evaluations."""

    def check() -> tuple[jax.Array, jax.Array]:
        weakest = newton.model.weakest()
        suspect = jnp.any((_has_grown(newton) & _is_faint(newton)) | _may_have_underflowed(newton))
        clear = newton.model.finite & ~weakest.doubtful & ~suspect
        return clear & probes.values_confirm(newton, weakest), weakest.products

    return when(stationary, check, (jnp.array(False), jnp.int32(0)))


def look_closely(flat: Flat, candidate: TestedPoint, standard: Standard) -> Verdict:
    """Check each part of the claim by itself, for a point that the quick test left in doubt."""
    # These two are limits of the run's own arithmetic, so they are measured in it.
    scatter = probes.scatter_around(flat, candidate)
    lost_slope = probes.underflowed_slope(flat, candidate.x)

    def judge(point: TestedPoint) -> Verdict:
        return _Evidence(NewtonStep(flat, point), standard, scatter).verdict(lost_slope)

    def judge_afresh() -> Verdict:
        here = flat.evaluate(candidate.x)
        return judge(candidate._replace(value=flat.total(here.value, here.x), grad=here.grad))

    return in_float64(judge_afresh) if flat.is_narrow else judge(candidate)


class _Evidence:
    """What a close look gathers. Each method is one way in which the claim can fail."""

    def __init__(self, newton: NewtonStep, standard: Standard, scatter: probes.Scatter) -> None:
        self.newton, self.scatter, model = newton, scatter, newton.model
        self.value_noise = newton.negligible + newton.excusable(NOISE_MARGIN * scatter.value)
        self.grad_errors = NOISE_MARGIN * (scatter.grads - newton.candidate.grad)
        self.slope_noise = jnp.max(abs(self.grad_errors), axis=0)

        valley, self.weakest = newton.along_valleys(), model.weakest()
        self.step, self.fall = valley.step, valley.fall
        self.lines = probes.weak_lines(
            newton, self.weakest, valley.floor, jnp.any(_has_grown(newton))
        )
        self.trials = probes.try_points(newton, self.step, self.lines, self.weakest.negative)
        if valley.floor is not None and newton.flat.problem.penalty is None:
            self._take_if_lower(*probes.follow_valley(newton, valley.floor))
        self.evaluations = (
            newton.evaluations + valley.products + self.weakest.products + len(scatter.grads)
        )

        # What the model says of a move along each line, and of one all the way to zero.
        moves = jnp.vstack([self.lines, newton.x])
        rises = lax.map(lambda move: abs(inner(move, model.product(move))) / 2, moves)
        self.line_rises, self.rise_to_zero = rises[:-1], rises[-1]

        tolerance = newton.tolerance(standard) + _rounding_of_terms(newton)
        inexact = self._is_at_the_limit_of_its_accuracy(tolerance)
        tolerance += jnp.where(inexact, abs(newton.step), 0)
        self.short = jnp.all(abs(newton.step) <= tolerance)
        # The slope along each axis that its own curvature ends within the tolerance.
        self.settled_slope = model.curvature * tolerance + jnp.where(inexact, abs(newton.force), 0)

    def verdict(self, lost_slope: Vector) -> Verdict:
        """The first way in which the claim fails, or `OPTIMAL`."""
        stationary = first_that_holds(
            (self.falls_visibly(), Cause.NO_DESCENT),
            (self.falls_along_a_valley(), Cause.SHALLOW),
            (self.slope_leads_on(), Cause.ASYMPTOTE),
            otherwise=Cause.OPTIMAL,
        )
        cause = first_that_holds(
            (self.has_underflowed(lost_slope) | self.has_run_off(), Cause.ASYMPTOTE),
            ((stationary != Cause.OPTIMAL) & self.scatter.meets_nan, Cause.NAN_NEARBY),
            (stationary == Cause.NO_DESCENT, stationary),
            (self.has_a_way_down(), Cause.SADDLE),
            (self.is_constant(), Cause.FLAT),
            otherwise=stationary,
        )
        return Verdict(
            cause=cause,
            value=self.newton.value,
            value_noise=self.value_noise,
            step=self.step,
            fall=self.fall,
            lowest=self.trials.lowest,
            gain=self.newton.value - self.trials.value,
            evaluations=self.evaluations,
        )

    # 1. Stationary

    def falls_visibly(self) -> jax.Array:
        """A slope has no curvature to end it, or a long step would show in the value."""
        return ~self.newton.is_level | ~(self.short | (self.newton.fall <= self.value_noise))

    def falls_along_a_valley(self) -> jax.Array:
        """The weakest curvatures promise a fall, or huge parameters cancel and round one away."""
        param_noise, value = self.newton.param_noise, abs(self.newton.value)
        # Where the scale of `x` is redundant, as with a direction, there is nothing to cancel.
        cancelled = (param_noise > CANCELLATION * (value + self.rise_to_zero)) & (
            self.rise_to_zero > 4 * param_noise
        )
        return ~self.newton.is_small(self.fall) | cancelled

    def slope_leads_on(self) -> jax.Array:
        """The value shows nothing more, but the gradient is more than its rounding error."""
        force, step = self.newton.force, self.newton.step
        noise = jnp.max(abs(jax.vmap(inner, (0, None))(self.grad_errors, step)))
        along_axes = abs(force) > self.settled_slope + self.slope_noise
        return (~self.short & (inner(force, step) > noise)) | jnp.any(along_axes)

    # 2. Lowest

    def has_a_way_down(self) -> jax.Array:
        """A curvature is negative, or a trial point is lower than the model explains."""
        newton = self.newton
        # A bound may close a saddle's way down, and rounding bends the value of an exact fit.
        saddle = self.weakest.negative & (not newton.flat.constrained) & ~newton.is_exact_fit
        return saddle | (self.trials.value < newton.value - 2 * self.fall - self.value_noise)

    # 3. Seen

    def has_underflowed(self, lost_slope: Vector) -> jax.Array:
        """A slope that saturation hides would move a parameter that nothing else holds in place."""
        model, force = self.newton.model, abs(self.newton.force)
        lost = jnp.where(abs(lost_slope) > self.slope_noise, model.free(lost_slope), 0)
        faded = abs(lost) > FADED * jnp.max(abs(self.scatter.grads), axis=0)
        faded |= force <= self.slope_noise  # XLA's float32 tanh may stop short of 1, with a slope
        moving_slope = model.curvature * jnp.maximum(abs(self.newton.x), 1) / 100
        along_axes = faded & (abs(lost) > moving_slope) & (force >= self.settled_slope)
        # Float64 shows the slope of a power that the run's own dtype has lost.
        vanished = jnp.all(self.scatter.grads == 0, axis=0) & (lost_slope == 0)
        along_axes |= vanished & (force > moving_slope)
        # A redundancy of the model's structure stays at right angles to any such slope.
        cosines = jax.vmap(_cosine, (0, None))(self.lines * model.scale, lost / model.scale)
        along_lines = self._level_only_here() & (abs(cosines) > 0.01)
        unseen = probes.falls_with_no_slope(self.newton, self.scatter)
        return jnp.any(along_axes) | jnp.any(along_lines) | unseen

    def has_run_off(self) -> jax.Array:
        """A parameter has grown until the objective hardly depends on it, as in 1 + 1 / x."""
        newton, share = self.newton, abs(self.newton.x) / 100
        # The slope of a power underflows too, but only at an astronomical size.
        pushed = (abs(newton.force) > newton.model.curvature * share) | (share > 1e30)
        alone = _is_faint(newton) & pushed
        together = self._level_only_here()[:, None] & (abs(self.lines) > share)
        sinks = self._falls_outwards() | self._has_sunk_into_rounding()
        return jnp.any(_has_grown(newton) & (alone | together | sinks))

    def is_constant(self) -> jax.Array:
        """Nothing has shown that the objective depends on its parameters at all."""
        point, curved = self.newton.candidate, self.newton.model.curved
        unmoved = jnp.all((point.x == point.start) & (point.grad == 0) & ~curved)
        return unmoved & ~self.trials.changed & ~self.weakest.negative

    def _take_if_lower(self, point: Vector, value: jax.Array) -> None:
        """Count a point far along a valley, if it is lower than rounding explains."""
        newton = self.newton
        gain = newton.value - value
        # The data's rounding tilts a redundant valley, which must not lead a run outwards. Smaller
        # parameters have less rounding, so any gain that float64 shows there is worth having.
        inwards = max_abs(newton.model.scale * point) < max_abs(newton.model.scale * newton.x)
        inwards &= ~newton.is_exact_fit  # where nothing but rounding is left to gain
        rounding = jnp.where(inwards & newton.flat.is_narrow, 0, 2 * newton.negligible)
        counts = (gain > 2 * self.fall + rounding) & ~newton.is_small(gain / probes.VALLEY_MOVE)
        self.fall = jnp.where(counts, gain / probes.VALLEY_MOVE, self.fall)
        lowest, lowest_value = select(
            counts & (value < self.trials.value),
            (point, value),
            (self.trials.lowest, self.trials.value),
        )
        self.trials = self.trials._replace(lowest=lowest, value=lowest_value)

    def _is_at_the_limit_of_its_accuracy(self, tolerance: Vector) -> jax.Array:
        """Whether value and gradient disagree on where the minimum is, but by very little.

        An adaptive solver inside the objective does that: its steps move with the parameters, and
        its gradient holds them still. No part of the Newton step then gains what it promises.
        """
        newton = self.newton
        gain = newton.value - self.trials.along_step
        contradicted = (newton.fall > self.value_noise) & (gain < newton.fall / 4)
        # A parameter near zero is measured by the move that would double the value.
        size = abs(newton.x) + jnp.minimum(
            jnp.sqrt(abs(newton.value)) / newton.model.scale, newton.candidate.extent
        )
        near = jnp.all(abs(newton.step) <= tolerance + INEXACT * size)
        return contradicted & near & newton.is_level & newton.convex & newton.model.finite

    def _falls_outwards(self) -> jax.Array:
        """Whether a larger multiple of `x` is lower, on a slope that steep walls hide otherwise."""
        x = self.newton.x
        slope = inner(self.newton.force, x)
        noise = jnp.max(abs(jax.vmap(inner, (0, None))(self.grad_errors, x)))
        fall = slope * jnp.minimum(slope / (4 * self.rise_to_zero), 1)
        return (slope > noise) & ~self.newton.is_small(fall)

    def _has_sunk_into_rounding(self) -> jax.Array:
        """Whether a fall has gone on below zero until the last bits of `x` show in the value."""
        lowest = self.newton.candidate.lowest_value
        return (lowest < 0) & (self.scatter.value > CANCELLATION * (self.rise_to_zero - lowest))

    def _level_only_here(self) -> jax.Array:
        """Which of the weak lines the model takes for level, though their ends show otherwise."""
        level = self.line_rises <= LEVEL * abs(self.newton.value)
        return level & (self.trials.line_changes > 100 * self.line_rises + 2 * self.value_noise)


def _rounding_of_terms(newton: NewtonStep) -> Vector:
    """How sharp each parameter can be, even near zero, beside the terms that it enters."""
    tol, scale = newton.flat.tol, newton.model.scale
    plain = jnp.minimum(tol.param_rounding * jnp.sqrt(abs(newton.value)) / scale, tol.loose)
    # In an exact fit those terms cancel, and are far larger than the value says.
    cancelled = jnp.sqrt(newton.negligible) / scale
    cancelled = jnp.minimum(cancelled, tol.tight * jnp.minimum(newton.candidate.extent, 1))
    return plain + jnp.where(newton.is_exact_fit, cancelled, 0)


def _has_grown(newton: NewtonStep) -> jax.Array:
    """Which parameters are far larger than they were at the start."""
    return abs(newton.x) > RUNAWAY * jnp.maximum(abs(newton.candidate.start), 1)


def _is_faint(newton: NewtonStep) -> jax.Array:
    """Which parameters could move by their whole size, and hardly change the value."""
    return (jnp.sqrt(newton.model.curvature) * newton.x) ** 2 <= LEVEL * abs(newton.value)


def _may_have_underflowed(newton: NewtonStep) -> jax.Array:
    """Which parameters have grown, have no visible effect, and have lost their slope.

    A slope can vanish before its curvature does.
    """
    point = newton.candidate
    unseen = (newton.model.scale * point.x) ** 2 <= newton.negligible
    vanished = abs(point.grad) < newton.flat.least_slope
    return unseen & vanished & (abs(point.x) > abs(point.start))


def _cosine(a: Vector, b: Vector) -> jax.Array:
    a, b = a / or_one(max_abs(a)), b / or_one(max_abs(b))
    return inner(a, b) / or_one(jnp.sqrt(inner(a, a) * inner(b, b)))

"""When jaxgd's own methods run the optimality test, and what they make of its findings.

A test that fails is not wasted: its Newton step, or the lower point that it found, is the next
step. A run ends as stalled only when several of those in a row bring nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.status import Cause
from jaxgd._core.trees import max_abs
from jaxgd._methods.base import EXAMINE, Goal, Iterate, first_that_holds
from jaxgd._methods.flat import Flat, Vector
from jaxgd._methods.optimality import SMALL_FALL, Inspection

FRUITLESS_TESTS = 4
NO_ADVICE, NEWTON, JUMP, REST = range(4)


class Review(NamedTuple):
    advice: jax.Array  # for the next step; `move` is the Newton step or the jump
    move: Vector
    start: Vector
    extent: Vector
    value_noise: jax.Array
    # Since the last test:
    steps: jax.Array
    interval: jax.Array
    idle: jax.Array
    travelled: jax.Array
    lowest_grad_norm: jax.Array
    # The best that the tests have seen:
    value: jax.Array
    fall: jax.Array
    fruitless: jax.Array
    hidden_fall: jax.Array  # at the last test, since one can miss it


def first_review(x: Vector, interval: int) -> Review:
    zero, never = jnp.int32(0), jnp.full((), jnp.inf, x.dtype)
    return Review(
        advice=jnp.int32(NO_ADVICE),
        move=jnp.zeros_like(x),
        start=x,
        extent=abs(x),
        value_noise=jnp.zeros((), x.dtype),
        steps=zero,
        interval=jnp.int32(interval),
        idle=zero,
        travelled=jnp.array(False),
        lowest_grad_norm=never,
        value=never,
        fall=never,
        fruitless=zero,
        hidden_fall=jnp.array(False),
    )


def slack(flat: Flat, review: Review, value: jax.Array) -> jax.Array:
    """A rise in the value that rounding could explain."""
    return flat.tol.value * abs(value) + review.value_noise


def after_step(
    flat: Flat, review: Review, before: Iterate, after: Iterate, last: jax.Array, patience: int
) -> tuple[Review, jax.Array]:
    """Note a step. The cause is `EXAMINE` if the method seems done, or is slow, or is stuck."""
    x = flat.ravel(after.params)
    move, extent = abs(x - flat.ravel(before.params)), jnp.maximum(review.extent, abs(x))
    value, grad_norm = after.value.astype(x.dtype), after.grad_norm.astype(x.dtype)
    fell = value < before.value - slack(flat, review, value)
    idle = jnp.where(fell | (grad_norm < 0.9 * review.lowest_grad_norm), 0, review.idle + 1)

    def moved_under(share: float) -> jax.Array:
        return jnp.all(move <= share * abs(x) + flat.tol.eps * extent)

    due = moved_under(flat.tol.tight) | (last & moved_under(flat.tol.loose**0.5))
    due |= (idle >= patience) | (review.steps + 1 >= review.interval) | _underflows(flat, grad_norm)
    huge = float(jnp.finfo(x.dtype).max) ** 0.8
    cause = first_that_holds(
        (fell & ((value < -huge) | (max_abs(x) > huge)), Cause.UNBOUNDED),
        (due, EXAMINE),
        otherwise=Cause.RUNNING,
    )
    return review._replace(
        advice=jnp.int32(NO_ADVICE),
        extent=extent,
        value_noise=jnp.where(fell, review.value_noise / 2, review.value_noise),
        steps=review.steps + 1,
        idle=idle,
        travelled=review.travelled | ~moved_under(flat.tol.loose),
        lowest_grad_norm=jnp.minimum(review.lowest_grad_norm, grad_norm),
    ), cause


def examine(
    flat: Flat, review: Review, iterate: Iterate, grad: Vector, goal: Goal, last: jax.Array
) -> tuple[Inspection, Review, Iterate]:
    """Run the test: its findings, the advice, and the iterate with its new cause."""
    x, tol = flat.ravel(iterate.params), flat.tol
    seen = Inspection(flat, x, iterate.value, grad, review.extent, 100 + iterate.evaluations)
    # Along a kink, where the model is blind, the value can creep down for ever.
    least_gain = seen.value_noise + jnp.where(seen.level, 0, tol.tight * abs(seen.value))
    stuck = ~(seen.value < review.value - least_gain) & ~(seen.fall < review.fall / 2)
    stuck &= ~(seen.level & (seen.hidden_fall | review.hidden_fall) & review.travelled)
    unsettled = ~(abs(seen.step) <= tol.tight * abs(x) + seen.rounding)
    near, low = ~jnp.any(unsettled), seen.fall <= seen.negligible
    # Parameters that cancel each other have a rounding that shows in the value, so try once more.
    polished = (seen.fall <= SMALL_FALL * abs(seen.value)) | (abs(seen.value) <= seen.negligible)
    arrived = seen.level & ((near & low & polished) | (stuck & (near | low)) | (last & near))

    probe = seen.probe(review.start, arrived | stuck)
    optimal = arrived & (probe.objection == 0)
    origin, to_origin = _snapped_to_zero(flat, seen, unsettled | ~seen.level)
    fruitless = jnp.where(stuck, review.fruitless + 1, 0)
    shallow = probe.objection == Cause.SHALLOW
    gives_up = (fruitless >= FRUITLESS_TESTS) | (arrived & stuck & ~probe.found_lower & ~shallow)
    endings = {
        Goal.PRECISION: (optimal, Cause.OPTIMAL),
        Goal.GRADIENT: (optimal & stuck, Cause.TOL_TOO_SMALL),
        Goal.BUDGET: (False, Cause.RUNNING),
    }
    vanished = _underflows(flat, iterate.grad_norm) & (iterate.grad_norm > 0) & ~stuck & ~near
    cause = first_that_holds(
        endings[goal],
        (optimal | ((probe.found_lower | to_origin) & ~gives_up), Cause.RUNNING),
        (vanished, Cause.ASYMPTOTE),
        ((probe.objection == Cause.FLAT) | (gives_up & (arrived | shallow)), probe.objection),
        (gives_up, Cause.NO_DESCENT),
        otherwise=Cause.RUNNING,
    )
    advice = first_that_holds(
        (optimal & (goal is Goal.BUDGET), REST),
        (probe.found_lower | to_origin, JUMP),
        otherwise=NEWTON,
    )
    jump = jnp.where(probe.found_lower, probe.lowest, origin)
    trusted = (
        stuck & seen.level & jnp.all(abs(seen.step) <= 10 * tol.loose * abs(x) + seen.rounding)
    )
    review = review._replace(
        advice=advice,
        move=jnp.where(advice == JUMP, jump, probe.step),
        value_noise=seen.value_noise + jnp.where(trusted, seen.worst_noise, 0),
        steps=jnp.int32(0),
        interval=jnp.where(
            review.steps >= review.interval, review.interval * 3 // 2, review.interval
        ),
        idle=jnp.int32(0),
        travelled=jnp.array(False),
        value=jnp.minimum(seen.value, review.value),
        fall=jnp.where(stuck, jnp.minimum(seen.fall, review.fall), seen.fall),
        fruitless=fruitless,
        hidden_fall=seen.hidden_fall,
    )
    evaluations = iterate.evaluations + seen.products + probe.products
    return seen, review, iterate._replace(cause=cause, evaluations=evaluations)


def _snapped_to_zero(
    flat: Flat, seen: Inspection, unsettled: jax.Array
) -> tuple[Vector, jax.Array]:
    """The point with its vanishing parameters at zero, and whether it is lower.

    No step is small beside a parameter that tends to zero, so such a run must be taken there.
    """
    vanishing = unsettled & (abs(seen.x) <= flat.tol.eps ** (1 / 3) * seen.extent)
    point = flat.feasible(jnp.where(vanishing, 0, seen.x))
    if flat.problem.penalty is not None and flat.problem.penalty.even_out is None:
        point = flat.prox(point, flat.tol.eps * seen.model.steps)
    value = flat.total(flat.smooth_value(point), point)
    lower = jnp.isfinite(value) & (value < seen.value - seen.value_noise)
    return point, lower & jnp.any(vanishing & (seen.x != 0))


def _underflows(flat: Flat, grad_norm: jax.Array) -> jax.Array:
    limits = jnp.finfo(flat.dtype)
    return grad_norm < float(limits.tiny) / float(limits.eps)

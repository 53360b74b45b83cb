"""A Wolfe line search that stays within bounds, and still works where values are only noise.

Optax's search cannot follow a clipped path or hand back `aux`, and it needs a fall in the value
that rounding hides long before the gradient is exhausted.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.trees import select
from jaxgd._minimize.flat import Evaluation, Flat, Vector, inner
from jaxgd._minimize.flow import Flow

DECREASE, CURVATURE = 1e-4, 0.9  # Wolfe's c1 and c2
MAX_TRIALS = 60
# Among few parameters a search lengthens its step slowly at first, so as not to leap over a nearby
# minimum.
FEW_PARAMETERS = 16
CAUTIOUS_TRIALS, CAUTIOUS_GROWTH, GROWTH = 6, 3, 8
STRICT_TRIALS = 4  # after these, any flattening of the slope will do, as it must at a kink


class _BracketEnd(NamedTuple):
    length: jax.Array
    value: jax.Array
    slope: jax.Array


class _Search(NamedTuple):
    length: jax.Array
    low: _BracketEnd  # the slope is still negative here
    high: _BracketEnd  # a minimum lies before this; at infinity until one is seen
    best: Evaluation
    trials: jax.Array
    done: jax.Array


def search(
    flat: Flat,
    here: Evaluation,
    direction: Vector,
    *,
    allowed_rise: jax.Array,
    jump: jax.Array,
    target: Vector,
    first_length: jax.Array,
    flow: Flow,
) -> tuple[Evaluation, jax.Array]:
    """A better point along `direction`, or `here` again; and the number of evaluations.

    The first trial is `first_length` times `direction`. `allowed_rise` is a rise that rounding
    could explain. With `jump`, only `target` is tried, and then a point just short of it if its
    gradient is not finite.
    """

    def slope_at(there: Evaluation) -> jax.Array:
        return inner(jnp.where(flat.held(there.x, -direction), 0, direction), there.grad)

    first_slope = slope_at(here)

    def attempt(now: _Search) -> _Search:
        landing = target + now.trials * flat.tol.eps * (here.x - target)
        point = flat.feasible(jnp.where(jump, landing, here.x + now.length * direction))
        trial = flat.evaluate(point)
        end = _BracketEnd(now.length, trial.value, slope_at(trial))
        promised = jnp.minimum(DECREASE * inner(here.grad, point - here.x), 0)
        ceiling = jnp.where(jump, jnp.inf, jnp.minimum(here.value + promised, now.low.value))
        satisfies_armijo = trial.is_finite & (end.value <= ceiling + allowed_rise)
        fell = end.value < here.value - allowed_rise
        satisfies_curvature = end.slope >= CURVATURE * first_slope
        satisfies_strong_wolfe = (end.slope <= -CURVATURE * first_slope) | (
            fell & (now.trials >= STRICT_TRIALS)
        )
        accepted = satisfies_armijo & (jump | (satisfies_curvature & satisfies_strong_wolfe))

        overshoots = ~satisfies_armijo | (end.slope > 0)
        low, high = select(overshoots, now.low, end), select(overshoots, end, now.high)
        is_cautious = (now.trials < CAUTIOUS_TRIALS) & (flat.size <= FEW_PARAMETERS)
        growth = jnp.where(is_cautious, CAUTIOUS_GROWTH, GROWTH)
        length = _next_length(now.low, low, high, allowed_rise, growth)
        shorter, longer = (flat.feasible(here.x + side.length * direction) for side in (low, high))
        exhausted = jnp.isfinite(high.length) & (
            jnp.all(shorter == longer)
            | ((now.trials >= 8) & (-first_slope * high.length <= allowed_rise))
        )
        keep = accepted | (satisfies_armijo & (end.value < now.best.value))
        done = accepted | jnp.where(
            jump, now.trials > 0, exhausted | (now.trials + 1 >= MAX_TRIALS)
        )
        best = select(keep, trial, now.best)
        return _Search(
            length=length, low=low, high=high, best=best, trials=now.trials + 1, done=done
        )

    zero = jnp.zeros_like(first_slope)
    start = _Search(
        length=first_length,
        low=_BracketEnd(zero, here.value, first_slope),
        high=_BracketEnd(zero + jnp.inf, zero, zero),
        best=here,
        trials=jnp.int32(0),
        done=~(jump | (first_slope < 0)),
    )
    end = flow.while_loop(lambda now: ~now.done, attempt, start)
    return end.best, end.trials


def _next_length(
    earlier: _BracketEnd,
    low: _BracketEnd,
    high: _BracketEnd,
    allowed_rise: jax.Array,
    growth: jax.Array,
) -> jax.Array:
    """The next length to try: further on until a minimum is bracketed, then within the bracket."""
    onward = (low.length - earlier.length) * low.slope / (earlier.slope - low.slope)
    onward = jnp.where(low.slope > earlier.slope, onward, jnp.inf)
    further = low.length + jnp.clip(onward, low.length, (growth - 1) * low.length)

    # The minimum of the cubic through both ends, as a share of the bracket.
    width, rise = high.length - low.length, high.value - low.value
    size = jnp.maximum(jnp.maximum(-low.slope, abs(high.slope)), abs(rise / width))
    left, right = low.slope / size, high.slope / size
    bend = left + right - 3 * (rise / width) / size
    root = jnp.sqrt(bend**2 - left * right)
    cubic = (root - left + bend) / (right - left + 2 * root)
    secant = left / (left - right)
    share = jnp.where((abs(rise) <= 4 * allowed_rise) & (right > 0), secant, cubic)
    share = jnp.where(jnp.isfinite(share), jnp.clip(share, 0.05, 0.9), 0.1)
    return jnp.where(jnp.isfinite(high.length), low.length + share * width, further)

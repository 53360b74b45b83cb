"""Gradient descent with a rate that fits the last step's secant."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._core import checks
from jaxgd._core.trees import PyTree, cast_like, strongly_typed
from jaxgd.rules._vectors import (
    distance_scale,
    inner,
    norm,
    probe_rate,
    ratio,
    require,
    scalar,
    scaled,
)

# Going uphill now and then is how the rule gains its speed, so the radius shrinks gently.
SHRINK, GROW = 0.8, 2.0


class BarzilaiBorweinState(NamedTuple):
    """The state of `barzilai_borwein`."""

    previous_params: PyTree
    previous_grad: PyTree
    rate: jax.Array  # 0 before the first step
    radius: jax.Array  # the longest step allowed
    was_cut: jax.Array  # whether the radius shortened the last step


def barzilai_borwein(variant: str = "short") -> optax.GradientTransformationExtraArgs:
    """Gradient descent with two-point rates: no tuning, and one gradient a step.

    With `s = x[k] - x[k-1]` and `y = g[k] - g[k-1]`, the step is `-rate * g[k]`, where

        rate = s . y / y . y      ("short")
        rate = s . s / s . y      ("long")

    The first step is a short probe of the curvature. The bare rule can cycle or blow up, even on a
    convex function, so it has two safeguards. Where `s . y <= 0` the rate is `|s| / |y|`. And a
    step is cut to a radius, which starts at `max(|x[0]|, 1)`, doubles when a cut step ends still
    heading downhill, and shrinks by a fifth when the two gradients say that a step went uphill.

    The value does not fall at each step. The rule is meant for exact gradients, and `update` needs
    `params`.

    Args:
        variant: "short" or "long". The short rate is the steadier one.

    Example:
        >>> result = jaxgd.minimize(lambda x: (x - 3) ** 2, 0.0, jaxgd.rules.barzilai_borwein())
        >>> print(round(result.params, 6))
        3.0

    References:
        Barzilai and Borwein (1988), "Two-point step size gradient methods", IMA Journal of
        Numerical Analysis 8, 141-148. The safeguards follow Burdakov, Dai and Huang (2019),
        "Stabilized Barzilai-Borwein method", whose radius is fixed.
    """
    checks.choice("variant", variant, ("short", "long"))

    def init(params: PyTree) -> BarzilaiBorweinState:
        zeros, zero = optax.tree.zeros_like(params), scalar(0, params)
        return strongly_typed(BarzilaiBorweinState(zeros, zeros, zero, zero, jnp.array(False)))

    def update(
        grads: PyTree, state: BarzilaiBorweinState, params: PyTree = None, **_: object
    ) -> tuple[PyTree, BarzilaiBorweinState]:
        require("barzilai_borwein", params=params)
        s = optax.tree.sub(params, state.previous_params)
        y = optax.tree.sub(grads, state.previous_grad)
        curvature, end_slope, grad_norm = inner(s, y), inner(s, grads), norm(grads)

        # With no change in the gradient there is no curvature to see, so stride further.
        rate = ratio(norm(s), norm(y), GROW * state.rate)
        if variant == "short":
            rate = jnp.where(curvature > 0, ratio(curvature, inner(y, y), rate), rate)
        else:
            rate = ratio(inner(s, s), curvature, rate)

        went_uphill = 2 * end_slope > curvature  # the trapezoid rule, exact on a quadratic
        fell_short = state.was_cut & (end_slope < 0)  # 0 if a bound undid the step
        radius = state.radius * jnp.where(went_uphill, SHRINK, jnp.where(fell_short, GROW, 1))

        first = state.rate == 0
        radius = jnp.where(first, distance_scale(params), radius)
        rate = jnp.where(first, probe_rate(params, grad_norm), rate)
        highest = ratio(radius, grad_norm, state.rate)
        was_cut = (rate > highest) & (grad_norm > 0)
        rate = jnp.minimum(rate, highest)
        new_state = BarzilaiBorweinState(params, grads, rate, radius, was_cut)
        return scaled(-rate, grads), cast_like(strongly_typed(new_state), state)

    return optax.GradientTransformationExtraArgs(init, update)

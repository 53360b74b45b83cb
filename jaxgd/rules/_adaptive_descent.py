"""Gradient descent whose rate follows the local curvature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._core.trees import PyTree, cast_like, strongly_typed
from jaxgd.rules._vectors import (
    PROBE,
    distance_scale,
    norm,
    probe_rate,
    ratio,
    require,
    scalar,
    scaled,
)

_AFTER_PROBE = PROBE**-2  # stands in for the paper's infinite first growth


class AdaptiveDescentState(NamedTuple):
    """The state of `adaptive_descent`."""

    previous_params: PyTree
    previous_grad: PyTree
    rate: jax.Array  # 0 before the first step
    growth: jax.Array  # rate[k] / rate[k-1]


def adaptive_descent() -> optax.GradientTransformationExtraArgs:
    """Gradient descent with no rate to tune, no line search and no use of the objective's value.

    With gradients `g`, the step is `-rate[k] * g[k]`, where

        rate[k] = min(sqrt(1 + rate[k-1] / rate[k-2]) * rate[k-1],
                      |x[k] - x[k-1]| / (2 * |g[k] - g[k-1]|))

    The first step is a short probe of the curvature. The next two rates are held lower than the
    paper asks: to about 1,000 times the probe's, and then to a rise of `sqrt(2)`.

    The rule converges on every convex function whose gradient is locally Lipschitz, such as `x**4`,
    where no fixed rate suits all starts. The value need not fall at each step. It is meant for
    exact gradients, and `update` needs `params`.

    Example:
        >>> result = jaxgd.minimize(lambda x: (x - 3) ** 2, 0.0, jaxgd.rules.adaptive_descent())
        >>> print(round(result.params, 6))
        3.0

    Reference:
        Malitsky and Mishchenko (2020), "Adaptive gradient descent without descent", ICML.
    """

    def init(params: PyTree) -> AdaptiveDescentState:
        zeros, zero = optax.tree.zeros_like(params), scalar(0, params)
        return strongly_typed(AdaptiveDescentState(zeros, zeros, zero, zero))

    def update(
        grads: PyTree, state: AdaptiveDescentState, params: PyTree = None, **_: object
    ) -> tuple[PyTree, AdaptiveDescentState]:
        require("adaptive_descent", params=params)
        step_length = norm(optax.tree.sub(params, state.previous_params))
        grad_change = norm(optax.tree.sub(grads, state.previous_grad))
        grad_norm = norm(grads)
        ceiling = jnp.sqrt(1 + state.growth) * state.rate
        # Where a bound undoes the step or the gradient vanishes, a growing rate would overflow.
        without_curvature = jnp.where(
            step_length > 0, ceiling, ratio(distance_scale(params), grad_norm, ceiling)
        )
        rate = jnp.minimum(ceiling, ratio(step_length, 2 * grad_change, without_curvature))
        rate = jnp.where(grad_norm > 0, rate, state.rate)
        growth = ratio(rate, state.rate, 1)
        # A leap from the probe to the first real rate is no trend to follow.
        growth = jnp.where(state.growth == _AFTER_PROBE, jnp.minimum(growth, 1), growth)

        first = state.rate == 0
        rate = jnp.where(first, probe_rate(params, grad_norm), rate)
        growth = jnp.where(first, _AFTER_PROBE, growth)
        new_state = AdaptiveDescentState(params, grads, rate, growth)
        return scaled(-rate, grads), cast_like(strongly_typed(new_state), state)

    return optax.GradientTransformationExtraArgs(init, update)

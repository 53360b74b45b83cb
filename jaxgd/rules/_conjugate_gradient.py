"""Nonlinear conjugate gradients, with optax's line search."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._core.trees import PyTree, cast_like, select, strongly_typed
from jaxgd.rules._vectors import distance_scale, inner, norm, ratio, require, scalar, scaled

# The search starts beyond the expected minimum, so that its second point is an interpolation,
# which is exact on a quadratic.
OVERSHOOT = 3.0


class ConjugateGradientState(NamedTuple):
    """The state of `conjugate_gradient`."""

    direction: PyTree
    previous_grad: PyTree
    rate: jax.Array  # how far the last search went along `direction`; 0 before the first
    line_search: optax.OptState


def conjugate_gradient(
    linesearch: optax.GradientTransformationExtraArgs | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Nonlinear conjugate gradients: no tuning, and three vectors of memory.

    With `y = g[k] - g[k-1]`, a line search runs along

        d[k] = -g[k] + beta * d[k-1]
        beta = max(0, g[k] . y / d[k-1] . y)

    This is the Hestenes-Stiefel formula, kept non-negative so that the rule restarts itself after
    a poor step. A direction that does not lead downhill is replaced by `-g[k]`. On a quadratic the
    rule is linear conjugate gradients, which ends in as many steps as the Hessian has distinct
    eigenvalues.

    Like `optax.lbfgs`, `update` needs `params`, `value=`, `grad=` and `value_fn=`, and
    `optax.value_and_grad_from_state` saves an evaluation a step. jaxgd does both for you.

    Args:
        linesearch: An optax line search whose first guess is 1. The default is
            `optax.scale_by_zoom_linesearch`, with the strict curvature test that the rule needs.

    Example:
        >>> result = jaxgd.minimize(lambda x: (x - 3) ** 2, 0.0, jaxgd.rules.conjugate_gradient())
        >>> print(round(result.params, 6))
        3.0

    References:
        Hestenes and Stiefel (1952), "Methods of conjugate gradients for solving linear systems".
        Gilbert and Nocedal (1992), "Global convergence properties of conjugate gradient methods
        for optimization", SIAM Journal on Optimization 2, 21-42.
    """
    search = linesearch or optax.scale_by_zoom_linesearch(
        max_linesearch_steps=30, curv_rtol=0.01, initial_guess_strategy="one"
    )

    def init(params: PyTree) -> ConjugateGradientState:
        zeros = optax.tree.zeros_like(params)
        state = ConjugateGradientState(zeros, zeros, scalar(0, params), search.init(params))
        return strongly_typed(state)

    def update(
        grads: PyTree,
        state: ConjugateGradientState,
        params: PyTree = None,
        *,
        value: jax.Array | None = None,
        grad: PyTree = None,
        value_fn: Callable[..., jax.Array] | None = None,
        **extra: object,
    ) -> tuple[PyTree, ConjugateGradientState]:
        require("conjugate_gradient", params=params, value=value, grad=grad, value_fn=value_fn)
        y = optax.tree.sub(grads, state.previous_grad)
        slope_change = inner(state.direction, y)
        beta = ratio(jnp.maximum(inner(grads, y), 0), slope_change, 0)
        direction = optax.tree.sub(scaled(beta, state.direction), grads)
        direction = select(inner(direction, grad) < 0, direction, scaled(-1, grads))

        # Expect the curvature that the last search saw, or failing that, a step of like length.
        last = norm(state.direction)
        shortest = jnp.sqrt(jnp.finfo(last.dtype).eps) * distance_scale(params)
        length = jnp.where(
            last > 0, jnp.maximum(state.rate * last, shortest), distance_scale(params)
        )
        curvature = ratio(slope_change, state.rate * last**2, 0)
        guess = ratio(
            -OVERSHOOT * inner(direction, grad),
            curvature * inner(direction, direction),
            ratio(length, norm(direction), 0),
        )
        step, line_search = search.update(
            scaled(guess, direction),
            state.line_search,
            params,
            value=value,
            grad=grad,
            value_fn=value_fn,
            **extra,
        )
        rate = ratio(norm(step), norm(direction), 0)
        new_state = ConjugateGradientState(direction, grads, rate, line_search)
        return step, cast_like(strongly_typed(new_state), state)

    return optax.GradientTransformationExtraArgs(init, update)

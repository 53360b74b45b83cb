"""Nesterov's accelerated gradient, with its momentum dropped whenever it points uphill."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._core.trees import PyTree, cast_like, strongly_typed
from jaxgd.rules._vectors import inner, scalar, scaled


class RestartedNesterovState(NamedTuple):
    """The state of `restarted_nesterov`."""

    count: jax.Array  # type: ignore[assignment]  # optax's name, though tuples have a `count`
    lead: PyTree  # y - x: how far the parameters are ahead of the last gradient step
    weight: jax.Array  # t


def restarted_nesterov(
    learning_rate: optax.ScalarOrSchedule,
) -> optax.GradientTransformationExtraArgs:
    """Accelerated gradient descent that needs no momentum to be tuned.

    The parameters are `y`, where the gradient `g` is taken. From `t = 1` and `x = y`,

        x' = y - learning_rate * g
        t' = (1 + sqrt(1 + 4 * t**2)) / 2
        y' = x' + (t - 1) / t' * (x' - x)

    But if `g . (x' - x) > 0`, the rule starts afresh from `x'`, with `t' = 1` and `y' = x'`.

    On a strongly convex function the restarts recover the linear rate of the best fixed momentum,
    in the order of sqrt(condition number) steps, without knowing the condition number.

    Args:
        learning_rate: A number or a schedule. The theory asks for at most 1/L, where L is the
            largest curvature.

    Example:
        >>> rule = jaxgd.rules.restarted_nesterov(0.1)
        >>> print(round(jaxgd.minimize(lambda x: (x - 3) ** 2, 0.0, rule).params, 6))
        3.0

    Reference:
        O'Donoghue and Candès (2015), "Adaptive restart for accelerated gradient schemes",
        Foundations of Computational Mathematics 15, 715-732. This is their gradient scheme.
    """

    def init(params: PyTree) -> RestartedNesterovState:
        count, lead = jnp.zeros((), jnp.int32), optax.tree.zeros_like(params)
        return strongly_typed(RestartedNesterovState(count, lead, scalar(1, params)))

    def update(
        grads: PyTree, state: RestartedNesterovState, params: PyTree = None, **_: object
    ) -> tuple[PyTree, RestartedNesterovState]:
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        descent = scaled(-rate, grads)
        velocity = optax.tree.add(state.lead, descent)
        uphill = inner(grads, velocity) > 0
        weight = jnp.where(uphill, 1, (1 + jnp.sqrt(1 + 4 * state.weight**2)) / 2)
        lead = scaled(jnp.where(uphill, 0, (state.weight - 1) / weight), velocity)
        new_state = RestartedNesterovState(optax.safe_increment(state.count), lead, weight)
        return optax.tree.add(descent, lead), cast_like(new_state, state)

    return optax.GradientTransformationExtraArgs(init, update)

"""Newton's method inside compiled code, for parameters that are fitted in full."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

MAX_ROUNDS, MAX_HALVINGS = 100, 60


def minimum(
    fun: Callable[[jax.Array], jax.Array],
    start: jax.Array,
    direction: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """A local minimum of a smooth function of a vector. Flat directions stay as they start.

    `direction(x, value)` gives Newton's step, for a Hessian that is too large to form.
    """

    def improve(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        x, value, rounds, _ = carry
        step = direction(x, value) if direction else _newton_step(fun, x)
        rounding = 1e-14 * jnp.abs(value)

        def too_long(trial: tuple[Any, ...]) -> jax.Array:
            return ~(trial[1] <= value + rounding) & (trial[0] > 0.5**MAX_HALVINGS)

        def halve(trial: tuple[Any, ...]) -> tuple[Any, ...]:
            return trial[0] / 2, fun(x + trial[0] / 2 * step)

        length, reached = lax.while_loop(too_long, halve, (jnp.array(2.0), jnp.array(jnp.inf)))
        x = jnp.where(reached <= value + rounding, x + length * step, x)
        return x, reached, rounds + 1, value - reached > 100 * rounding

    first = start, fun(start), 0, jnp.array(True)
    return lax.while_loop(lambda carry: carry[3] & (carry[2] < MAX_ROUNDS), improve, first)[0]


def _newton_step(fun: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """It goes downhill where the curvature is negative too, and does not depend on units."""
    slope, bend = jax.linearize(jax.grad(fun), x)
    hessian = jax.vmap(bend)(jnp.eye(len(x)))
    diagonal = jnp.abs(jnp.diag(hessian))
    unit = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)
    sizes, axes = jnp.linalg.eigh(hessian * unit * unit[:, None])
    inverse = jnp.where(jnp.abs(sizes) > 1e-12, 1 / jnp.abs(sizes), 0)
    return -unit * (axes @ (inverse * ((unit * slope) @ axes)))

"""Newton's method inside compiled code, for parameters that are fitted in full."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

MAX_ROUNDS, MAX_HALVINGS = 100, 60


class _Iterate(NamedTuple):
    x: jax.Array
    value: jax.Array
    rounds: jax.Array
    is_falling: jax.Array


class _Trial(NamedTuple):
    length: jax.Array
    value: jax.Array


def minimum(
    fun: Callable[[jax.Array], jax.Array],
    start: jax.Array,
    direction: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """A local minimum of a smooth function of a vector. Flat directions stay as they start.

    `direction(x, value)` gives Newton's step, for a Hessian that is too large to form.
    """

    def improve(last: _Iterate) -> _Iterate:
        x, value = last.x, last.value
        step = direction(x, value) if direction else _newton_step(fun, x)
        rounding = 1e-14 * jnp.abs(value)

        def too_long(trial: _Trial) -> jax.Array:
            return ~(trial.value <= value + rounding) & (trial.length > 0.5**MAX_HALVINGS)

        def halve(trial: _Trial) -> _Trial:
            return _Trial(trial.length / 2, fun(x + trial.length / 2 * step))

        found = lax.while_loop(too_long, halve, _Trial(jnp.array(2.0), jnp.array(jnp.inf)))
        x = jnp.where(found.value <= value + rounding, x + found.length * step, x)
        is_falling = value - found.value > 100 * rounding
        return _Iterate(x, found.value, last.rounds + 1, is_falling)

    first = _Iterate(start, fun(start), rounds=jnp.array(0), is_falling=jnp.array(True))
    return lax.while_loop(lambda x: x.is_falling & (x.rounds < MAX_ROUNDS), improve, first).x


def _newton_step(fun: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Newton's step in any units, turned downhill where the curvature is negative."""
    slope, hessian_times = jax.linearize(jax.grad(fun), x)
    hessian = jax.vmap(hessian_times)(jnp.eye(len(x)))
    diagonal = jnp.abs(jnp.diag(hessian))
    unit = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)
    sizes, axes = jnp.linalg.eigh(hessian * unit * unit[:, None])
    inverse = jnp.where(jnp.abs(sizes) > 1e-12, 1 / jnp.abs(sizes), 0)
    return -unit * (axes @ (inverse * ((unit * slope) @ axes)))

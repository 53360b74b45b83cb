"""Linear conjugate gradients that stop at a negative curvature, and by the caller's own test."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._minimize.flat import Operator, Vector, inner


class ConjugateState(NamedTuple):
    """Where conjugate gradients have got to."""

    solution: Vector
    residual: Vector
    direction: Vector
    square: jax.Array  # of the residual's length
    curvature: jax.Array  # along the last direction
    iterations: jax.Array


def conjugate_gradients(
    operator: Operator,
    rhs: Vector,
    unfinished: Callable[[ConjugateState], jax.Array],
    budget: jax.Array | int,
) -> ConjugateState:
    """Solve `operator(x) = rhs` while `unfinished` holds, in at most `budget` iterations.

    It ends early, with that direction, on meeting a curvature that is not positive.
    """

    def iterate(now: ConjugateState) -> ConjugateState:
        product = operator(now.direction)
        curvature = inner(now.direction, product)
        rate = jnp.where(curvature > 0, now.square / curvature, 0)
        residual = now.residual - rate * product
        square = inner(residual, residual)
        turned = residual + square / now.square * now.direction
        return ConjugateState(
            now.solution + rate * now.direction,
            residual,
            jnp.where(curvature > 0, turned, now.direction),
            square,
            curvature / inner(now.direction, now.direction),
            now.iterations + 1,
        )

    square = inner(rhs, rhs)
    start = ConjugateState(
        jnp.zeros_like(rhs), rhs, rhs, square, jnp.ones_like(square), jnp.int32(0)
    )
    return lax.while_loop(
        lambda now: unfinished(now) & (now.curvature > 0) & (now.iterations < budget),
        iterate,
        start,
    )

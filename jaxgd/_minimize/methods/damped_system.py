"""Solve Levenberg-Marquardt's damped linear problem, for any strength of the damping."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.trees import max_abs
from jaxgd._minimize.conjugate_gradients import conjugate_gradients
from jaxgd._minimize.flat import Vector, inner, or_one
from jaxgd._minimize.optimality.curvature import fixed_noise
from jaxgd._minimize.residuals import Linearised

FADING = 0.5  # of D at each step, lest a column that was once huge hold its parameter back
FEW_PARAMETERS = 6
LENGTH_SAMPLES = 12  # the scatter of fewer costs conjugate gradients more products than it saves
MAX_ITERATIONS = 500  # of conjugate gradients, in one trial


class DampedSystem(NamedTuple):
    """The linear problem of one step.

    `step(strength)` gives the damped step, the fall that it promises, and its Jacobian products.
    `lengths` is the new D, and `products` is what building the system took.
    """

    step: Callable[[jax.Array], tuple[Vector, jax.Array, jax.Array | int]]
    lengths: Vector
    products: int


def system_by_qr(linear: Linearised, free: jax.Array, lengths: Vector) -> DampedSystem:
    """The system by one QR of the Jacobian, and then a small one for each damping."""
    columns = linear.columns()
    size, columns = len(columns), jnp.where(jnp.isfinite(columns), columns, 0)
    # The triangle's columns have the lengths and the angles of the Jacobian's and the residuals'.
    triangle = jnp.linalg.qr(jnp.vstack([columns, -linear.residuals]).T, mode="r").T
    columns, target = triangle[:size], triangle[size]
    largest = or_one(jnp.max(abs(columns), axis=1))
    lengths = jnp.maximum(
        FADING * lengths, largest * jnp.linalg.norm(columns / largest[:, None], axis=1)
    )
    scaled = jnp.vstack([columns * jnp.where(free, 1 / or_one(lengths), 0)[:, None], target])

    def step(strength: jax.Array) -> tuple[Vector, jax.Array, int]:
        solve = _damped_by_gram_schmidt if size <= FEW_PARAMETERS else _damped_by_qr
        move, fall = solve(scaled, jnp.sqrt(strength))
        return move / or_one(lengths), fall + strength * inner(move, move), 0

    return DampedSystem(step, lengths, size)


def _with_ridge(rows: jax.Array, ridge: jax.Array) -> jax.Array:
    """`rows`, with further columns that penalise each coefficient by `ridge`."""
    return jnp.hstack([rows, ridge * jnp.eye(len(rows), len(rows) - 1, dtype=rows.dtype)])


def _damped_by_qr(rows: jax.Array, ridge: jax.Array) -> tuple[Vector, jax.Array]:
    """The ridge regression of the last row on the others, and the fall in its objective."""
    size = len(rows) - 1
    damped = jnp.linalg.qr(_with_ridge(rows, ridge).T, mode="r")[:size]
    move = jax.scipy.linalg.solve_triangular(damped[:, :size], damped[:, size])
    return move, inner(damped[:, size], damped[:, size])


def _damped_by_gram_schmidt(rows: jax.Array, ridge: jax.Array) -> tuple[Vector, jax.Array]:
    """What `_damped_by_qr` gives, with no library call, which is slow under `vmap`."""
    size, rest, fall = len(rows) - 1, _with_ridge(rows, ridge), jnp.zeros_like(ridge)
    for _ in range(size):
        products = jnp.sum(rest * rest[0], axis=1)
        shares = products[1:] / products[0]
        rest, fall = rest[1:] - shares[:, None] * rest[0], fall + shares[-1] * products[-1]
    # What is left is the regression's residual, which ends with the ridge's part.
    return -rest[0, -size:] / ridge, fall


def system_by_products(linear: Linearised, free: jax.Array, lengths: Vector) -> DampedSystem:
    """The system by conjugate gradients, with D estimated from random sums of the rows."""
    rows, dtype = linear.residuals.size, lengths.dtype
    sums = lax.map(
        lambda index: linear.transposed_times(fixed_noise(rows, dtype, index)),
        jnp.arange(LENGTH_SAMPLES, dtype=jnp.int32),
    )
    lengths = jnp.maximum(FADING * lengths, jnp.nan_to_num(jnp.mean(abs(sums), axis=0), posinf=0))
    units = jnp.where(free, 1 / or_one(lengths), 0)
    rhs = -units * linear.transposed_times(linear.residuals)
    size = or_one(max_abs(rhs))
    rhs /= size

    def step(strength: jax.Array) -> tuple[Vector, jax.Array, jax.Array]:
        def product(v: Vector) -> Vector:
            return units * linear.transposed_times(linear.times(units * v)) + strength * v

        enough = 1e-4 * inner(rhs, rhs)
        end = conjugate_gradients(product, rhs, lambda now: now.square > enough, MAX_ITERATIONS)
        promised = inner(end.solution, rhs + strength * end.solution) * size * size
        return size * units * end.solution, promised, end.iterations

    return DampedSystem(step, lengths, LENGTH_SAMPLES + 1)

"""The covariance and the standard errors of a least-squares fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._jax.hosting import outlined
from jaxgd._jax.products import dot
from jaxgd._jax.widening import in_float64
from jaxgd._minimize.flat import Flat, Vector, or_one
from jaxgd._minimize.residuals import JACOBIAN_LIMIT, Linearised, SumOfSquares

COVARIANCE_LIMIT = 2048  # parameters


class Errors(NamedTuple):
    """Each is computed by itself, since a dtype may hold an error but not its square."""

    covariance: jax.Array
    standard_errors: Vector


class _Inverse(NamedTuple):
    """(JᵀJ)⁻¹ = rootᵀ root, in the directions that J determines."""

    root: jax.Array
    rank: jax.Array
    undetermined: jax.Array  # which parameters have a part in the other directions


def errors_at(flat: Flat, x: Vector, absolute_sigma: jax.typing.ArrayLike) -> Errors | None:
    """s² (JᵀJ)⁻¹ and the roots of its diagonal, or `None` if J is too large to store.

    With `absolute_sigma`, s² is 1. Otherwise it is the value over the degrees of freedom, in which
    a residual that is 0 and that no parameter moves does not count. A parameter that the residuals
    do not determine gets infinity, and one that its bounds fix gets 0.
    """
    objective = flat.problem.objective
    assert isinstance(objective, SumOfSquares)
    if flat.size > COVARIANCE_LIMIT or flat.size * objective.rows > JACOBIAN_LIMIT:
        return None

    @outlined
    def linearise(x: Vector) -> tuple[Vector, jax.Array, bool]:
        linear = Linearised(flat, x)
        return linear.residuals, linear.columns(), linear.is_exact

    def compute() -> Errors:
        fixed = jnp.zeros(x.shape, bool) if flat.bounds is None else jnp.equal(*flat.bounds)
        residuals, columns, is_exact = linearise(x)
        columns = jnp.where(fixed[:, None], 0, columns)
        lengths = _row_lengths(columns)
        rounding = max(4 * flat.tol.eps, max(columns.shape) * float(np.finfo(np.float64).eps))
        cutoff = jnp.where(is_exact, rounding, flat.tol.eps**0.5).astype(columns.dtype)
        inverse = _invert(columns / lengths[:, None], cutoff)

        observations = jnp.sum((residuals != 0) | jnp.any(columns != 0, axis=0))
        degrees_of_freedom = observations - inverse.rank
        sigma = jnp.where(absolute_sigma, 1, jnp.sqrt(flat.smooth_value(x) / degrees_of_freedom))
        unknown = inverse.undetermined | jnp.where(absolute_sigma, False, degrees_of_freedom == 0)

        units = sigma / lengths
        covariance = dot(inverse.root.T, inverse.root) * (units[:, None] * units)
        covariance = jnp.where(unknown[:, None] | unknown, jnp.inf, covariance)
        errors = jnp.where(unknown, jnp.inf, jnp.linalg.norm(inverse.root, axis=0) * units)
        return Errors(jnp.where(fixed[:, None] | fixed, 0, covariance), jnp.where(fixed, 0, errors))

    return in_float64(compute) if flat.is_narrow else compute()


def _row_lengths(matrix: jax.Array) -> Vector:
    """Each row's Euclidean norm, even if its square is out of range; 1 for a row of zeros."""
    largest = or_one(jnp.max(abs(matrix), axis=1))
    return or_one(largest * jnp.linalg.norm(matrix / largest[:, None], axis=1))


def _invert(columns: jax.Array, cutoff: jax.Array) -> _Inverse:
    """Invert JᵀJ by an SVD, without the singular values below `cutoff` times the largest."""
    size, rows = columns.shape
    # Rows of zeros leave a singular vector for each parameter, however few the residuals are.
    jacobian = jnp.pad(columns.T, ((0, max(size - rows, 0)), (0, 0)))
    _, values, vectors = jnp.linalg.svd(jnp.linalg.qr(jacobian, mode="r"))
    kept = ~(values <= cutoff * values[0])
    in_null_space = jnp.linalg.norm(jnp.where(kept[:, None], 0, vectors), axis=0)
    return _Inverse(
        root=vectors * jnp.where(kept, 1 / values, 0)[:, None],
        rank=jnp.sum(kept),
        undetermined=in_null_space > cutoff**0.5,
    )

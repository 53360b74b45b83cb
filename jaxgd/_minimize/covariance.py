"""The covariance and the standard errors of a least-squares fit."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import debugging, precision
from jaxgd._core.deferred import Deferred
from jaxgd._core.layout import Layout
from jaxgd._core.tracers import outside_transformations
from jaxgd._core.trees import PyTree, to_numpy
from jaxgd._jax import callback_errors
from jaxgd._jax.hosting import launch_hosted, outlined
from jaxgd._jax.products import dot
from jaxgd._jax.snapshot import runs_callers_python, snapshot
from jaxgd._jax.two_programs import has_two_programs
from jaxgd._jax.widening import in_float64
from jaxgd._minimize.base import CompositeProblem
from jaxgd._minimize.flat import Flat, Vector, or_one
from jaxgd._minimize.residuals import JACOBIAN_LIMIT, Linearised, SumOfSquares

COVARIANCE_LIMIT = 2048  # parameters
MOST_PULLED_ROWS = 1024  # of a costly Jacobian, beyond which it comes from differences


class Errors(NamedTuple):
    """Each is computed by itself, since a dtype may hold an error but not its square."""

    covariance: jax.Array
    standard_errors: Vector
    degrees_of_freedom: jax.Array


class _Inverse(NamedTuple):
    """(JᵀJ)⁻¹ = rootᵀ root, in the directions that J determines."""

    root: jax.Array
    rank: jax.Array
    undetermined: jax.Array  # which parameters have a part in the other directions


def error_fields(
    problem: CompositeProblem, params: PyTree, absolute_sigma: jax.typing.ArrayLike
) -> dict[str, PyTree]:
    """The fields of a `Result` that `Errors` names; none if J is too large to store."""
    flat = Flat(problem, params)
    if not _can_store_jacobian(flat):
        return {}
    errors = _errors_at(flat, flat.ravel(params), absolute_sigma)
    return errors._replace(standard_errors=flat.unravel(errors.standard_errors))._asdict()


def deferred_errors(
    problem: CompositeProblem, layout: Layout, absolute_sigma: bool
) -> Callable[[PyTree], dict[str, PyTree]]:
    """The function that gives those fields for an ordinary call's params, to compute when read.

    They are computed at once if that runs the caller's Python, whose variables may change.
    """
    may_wait = not (runs_callers_python(problem) or any(debugging.active_checks()))
    problem, float64 = snapshot(problem), precision.x64_enabled()
    device, matmul_precision = jax.default_device.value, jax.default_matmul_precision.value

    def compute(params: PyTree) -> dict[str, PyTree]:
        with (
            outside_transformations(),
            precision.scope(float64),
            jax.default_device(device),
            jax.default_matmul_precision(matmul_precision),
            callback_errors.unlogged(),
        ):
            known = np.bool_(absolute_sigma)  # an input, so both values share one program
            fields = launch_hosted(error_fields, problem, params, known, on_error=lambda _: None)
            return to_numpy(fields) if layout.returns_numpy else jax.device_put(fields)

    def fields_at(params: PyTree) -> dict[str, PyTree]:
        if not _can_store_jacobian(Flat(dataclasses.replace(problem, bounds=None), params)):
            return {}
        if not may_wait:
            return compute(params)
        return dict.fromkeys(Errors._fields, Deferred(functools.partial(compute, params)))

    return fields_at


def _can_store_jacobian(flat: Flat) -> bool:
    objective = flat.problem.objective
    assert isinstance(objective, SumOfSquares)
    return flat.size <= COVARIANCE_LIMIT and flat.size * objective.rows <= JACOBIAN_LIMIT


def _errors_at(flat: Flat, x: Vector, absolute_sigma: jax.typing.ArrayLike) -> Errors:
    """s² (JᵀJ)⁻¹ and the roots of its diagonal.

    With `absolute_sigma`, s² is 1. Otherwise it is the value over the degrees of freedom, in which
    a residual that is 0 and that no parameter moves does not count. A parameter that the residuals
    do not determine gets infinity, and one that its bounds fix gets 0.
    """

    @outlined
    def linearise(x: Vector) -> tuple[Vector, jax.Array, bool]:
        linear = Linearised(flat, x)
        if has_two_programs(flat.problem) and linear.residuals.size <= MOST_PULLED_ROWS:
            return linear.residuals, linear.columns_by_rows(), True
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
        return Errors(
            covariance=jnp.where(fixed[:, None] | fixed, 0, covariance),
            standard_errors=jnp.where(fixed, 0, errors),
            degrees_of_freedom=jnp.where(
                absolute_sigma, jnp.inf, degrees_of_freedom.astype(errors.dtype)
            ),
        )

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

"""Tell that a constrained problem has no lower limit.

A free run shows that by reaching the dtype's limit. One that hugs a constraint cannot: far out,
the wall of the constraint's penalty is so steep that every step is short. So once a run has gone
a long way, the ray from its start through its point is followed to that limit instead.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.lanes import when
from jaxgd._core.trees import max_abs
from jaxgd._minimize.constraints import Constraints
from jaxgd._minimize.flat import Flat, Vector
from jaxgd._minimize.optimality.curvature import fixed_noise

FAR = 1e3  # times a parameter's start
RAY_POINTS = 24
NUDGES = 4  # that measure the constraints' rounding at each point
ROUNDINGS = 64  # by which a point may miss a constraint


def falls_without_limit(
    flat: Flat, constraints: Constraints, start: Vector, x: Vector
) -> tuple[jax.Array, jax.Array]:
    """Whether the value falls ever further along a feasible ray; and the evaluations.

    Only the parameters that have gone far move along the ray. It ends at the dtype's limit, or
    where the value overflows downwards.
    """
    gone_far = abs(x) > FAR * jnp.maximum(abs(start), 1)
    huge = float(jnp.finfo(flat.dtype).max) ** 0.8

    def visit(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
        point = flat.feasible(jnp.where(gone_far, factor * x, x))
        value = flat.total(flat.smooth_value(point), point).astype(flat.dtype)
        return value, _is_feasible(flat, constraints, point)

    def follow() -> tuple[jax.Array, jax.Array]:
        shares = jnp.linspace(0, 1, RAY_POINTS, dtype=flat.dtype)
        values, feasible = lax.map(visit, jnp.maximum(huge / max_abs(x), FAR) ** shares)
        falls = values[:-1] - values[1:]
        # A fall that shrinks, as towards an asymptote, is no proof.
        keeps_up = (falls > 0) & (falls >= jnp.append(0, falls[:-1]) / 2)
        has_overflowed = jnp.cumsum(values[:-1] < -huge) > 0
        endless = jnp.all((keeps_up & feasible[1:]) | has_overflowed) & feasible[0]
        return endless, jnp.int32(RAY_POINTS)

    return when(jnp.any(gone_far), follow, (jnp.array(False), jnp.int32(0)))


def _is_feasible(flat: Flat, constraints: Constraints, point: Vector) -> jax.Array:
    """Whether `point` meets the constraints, to within what its last bits do to them."""
    patterns = [
        jnp.zeros_like(point),
        *(fixed_noise(flat.size, flat.dtype, i) for i in range(NUDGES)),
    ]
    nudged = point * (1 + ROUNDINGS * flat.tol.eps * jnp.stack(patterns))
    values = lax.map(lambda x: constraints.values(flat.unravel(flat.feasible(x))), nudged)
    rounding = jnp.max(abs(values - values[0]), axis=0)
    violations = constraints.violations(values[0])
    return jnp.all((violations == 0) | (jnp.isfinite(violations) & (violations <= rounding)))

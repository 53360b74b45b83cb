"""The objective of one round of the augmented Lagrangian, and the weights of its terms."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.trees import PyTree, max_abs
from jaxgd._minimize.base import (
    CompositeProblem,
    Objective,
)
from jaxgd._minimize.constraints import Constraints
from jaxgd._minimize.flat import Flat, Vector, or_one
from jaxgd._minimize.optimality.curvature import fixed_noise

FIRST_STIFFNESS = 10.0
PROBE, PROBES = 0.1, 4  # the length and the number of the moves that measure sizes
EXTREME_SIZE = 1e9  # a weight holds a size's square, which would soon overflow float32


class Terms(NamedTuple):
    """What a round holds fixed, with an entry for each constraint."""

    multipliers: Vector
    weights: Vector  # of its squared gap, which is measured in `units`
    units: Vector  # 1, or its size if that is extreme
    sizes: Vector  # its change when the parameters move by their own size
    tolerances: Vector  # its rounding, with that of the parameters
    is_remote: jax.Array  # whether any weight makes up for a constraint that is far from met

    @property
    def shifts(self) -> Vector:
        """Each multiplier over its weight: how far it moves the constraint's side."""
        return self.multipliers * self.units / self.weights * self.units


class RoundMetrics(NamedTuple):
    """What a round's objective reports beside the caller's `aux`."""

    value: jax.Array  # of the caller's objective
    gap: jax.Array  # the largest, in the constraints' own units
    relative_gap: jax.Array
    excess: jax.Array  # the largest gap, in units of its tolerance


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lagrangian:
    """The caller's objective, plus each constraint's weighted square of its shifted gap."""

    objective: Objective
    constraints: Constraints
    terms: Terms

    @property
    def out_shape(self) -> PyTree:
        return self.objective.out_shape[0], None

    def __call__(self, params: PyTree) -> tuple[jax.Array, PyTree]:
        (value, aux), (gaps, _), terms = self.objective(params), self.gaps(params), self.terms
        price = jnp.sum(terms.weights * ((gaps + terms.shifts) / terms.units) ** 2) / 2
        excess = max_abs(jnp.where(gaps == 0, 0, gaps / terms.tolerances))
        measured = RoundMetrics(value, max_abs(gaps), max_abs(gaps / terms.sizes), excess)
        return value + price.astype(value.dtype), (aux, measured)

    def gaps(self, params: PyTree) -> tuple[Vector, jax.Array]:
        """Each constraint's gap, and whether it has an active side."""
        limits, values = self.constraints, self.constraints.values(params)
        shift = self.terms.shifts
        above = (values - limits.upper > -shift) | (limits.lower == limits.upper)
        # A NaN counts as active, so that it reaches the value.
        below = ~(values - limits.lower >= -shift)
        side = jnp.where(above, limits.upper, jnp.where(below, limits.lower, 0))
        return jnp.where(above | below, values - side, -shift), above | below

    def next_multipliers(self, params: PyTree) -> Vector:
        """The multipliers for the next round, if this one ends at `params`."""
        (gaps, active), terms = self.gaps(params), self.terms
        change = terms.weights * (gaps / terms.units) / terms.units
        return jnp.where(active, terms.multipliers + change, 0)


class Dual(NamedTuple):
    """What a constrained run hands on as `rule_state`."""

    multipliers: Vector
    stiffness: jax.Array  # the weights, in units of the objective's size and the constraints'


def weigh_constraints(
    problem: CompositeProblem, constraints: Constraints, params: PyTree, start: Vector, dual: Dual
) -> Terms:
    """Weigh each constraint against the objective, by how both change around `params`."""
    flat = Flat(problem, params)
    x = flat.ravel(params)
    # A parameter at zero has no size of its own.
    reach = jnp.maximum(abs(x), jnp.minimum(or_one(abs(start)), 1))
    moves = [reach * fixed_noise(flat.size, x.dtype, i) for i in range(PROBES)]

    def measure(move: Vector) -> Vector:
        there = flat.unravel(flat.feasible(x + PROBE * move))
        value = problem.with_penalty(problem.value(there), there)
        return jnp.append(constraints.values(there), value).astype(dual.stiffness.dtype)

    seen = lax.map(measure, jnp.stack([jnp.zeros_like(x), *moves]))
    changes = jnp.mean(jnp.nan_to_num(abs(seen[1:] - seen[0]) / PROBE, posinf=0), axis=0)
    values = seen[0, :-1]
    sizes = or_one(jnp.maximum(changes[:-1], constraints.violations(values)))
    # A constraint that is missed by far more than it changes pulls too weakly to move the
    # point. If a round has fallen short, the weight makes up for that.
    lags = (dual.stiffness > FIRST_STIFFNESS) & (changes[:-1] > 0)
    remoteness = jnp.where(lags, jnp.minimum(sizes / changes[:-1], flat.tol.eps**-1.5), 1)
    is_extreme = (sizes > EXTREME_SIZE) | (sizes < 1 / EXTREME_SIZE)
    units, in_units = jnp.where(is_extreme, sizes, 1), jnp.where(is_extreme, 1, sizes)
    weights = dual.stiffness * (or_one(changes[-1]) / in_units) / (in_units / remoteness)
    tolerances = flat.tol.param_rounding * (changes[:-1] + abs(values))
    is_remote = jnp.any((remoteness > 1) & (sizes > 1e4 * tolerances))
    return Terms(
        multipliers=dual.multipliers,
        weights=weights,
        units=units,
        sizes=sizes,
        tolerances=tolerances,
        is_remote=is_remote,
    )

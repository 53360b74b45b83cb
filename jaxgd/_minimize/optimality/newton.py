"""The Newton step from a point, and what counts as negligible beside it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.trees import max_abs
from jaxgd._minimize.flat import DENSE_LIMIT, Flat, Vector, inner, or_one
from jaxgd._minimize.optimality.curvature import QuadraticModel, Valley
from jaxgd._minimize.optimality.dense_model import DenseModel
from jaxgd._minimize.optimality.iterative_model import IterativeModel

SMALL_FALL = 1e-5  # of the value
CAUTIOUS_MOVE = 0.1  # of the parameters' size; a longer one can land on a plateau or beyond a pole


class TestedPoint(NamedTuple):
    """A point to be tested. `value` includes the penalty, and `grad` does not."""

    x: Vector
    value: jax.Array
    grad: Vector
    start: Vector
    start_value: jax.Array
    lowest_value: jax.Array  # that a test has seen; later steps may have risen by rounding
    extent: Vector  # the size that each parameter has had in this run
    budget: jax.Array  # of Hessian products, for each linear solve


class Standard(NamedTuple):
    """How near to the minimum a run must come."""

    distance: jax.typing.ArrayLike  # as a share of each parameter
    # A parameter whose minimum is at zero has no size of its own, so this is a share of its extent.
    zero: jax.typing.ArrayLike


def model_at(
    flat: Flat, x: Vector, value: jax.Array, grad: Vector, extent: Vector
) -> QuadraticModel:
    """The quadratic model at `x`, of the kind that suits the number of parameters."""
    kind = DenseModel if flat.size <= DENSE_LIMIT else IterativeModel
    return kind(flat, x, value, grad, extent)


class NewtonStep:
    """The quadratic model's account of a point: `step` would lower the value by `fall`.

    `force` is minus the projected or proximal gradient. `downhill_step` also follows the slopes
    that have no curvature. `negligible`, `value_noise` and `worst_noise` are ever larger estimates
    of the value's rounding, and `param_noise` is what the parameters' last bits add to it at a
    minimum.
    """

    def __init__(self, flat: Flat, candidate: TestedPoint) -> None:
        self.flat, self.candidate, self.x = flat, candidate, candidate.x
        self.value = value = candidate.value.astype(flat.dtype)
        x, grad, tol = candidate.x, candidate.grad, flat.tol
        self.model = model = model_at(flat, x, value, grad, candidate.extent)
        scaled = jnp.where(model.curved, model.scale * x, 0)
        self._scaled_size = or_one(max_abs(scaled)) * jnp.linalg.norm(
            scaled / or_one(max_abs(scaled))
        )
        # The rounding of the value, and the effect on it of the parameters' rounding.
        self.negligible = self.excusable(
            tol.value_rounding * abs(value) + (tol.param_rounding * self._scaled_size) ** 2
        )
        # A sum of squares is rounded like its data, which may be far larger than its residuals.
        self.value_noise = (
            self.negligible + tol.value_rounding * jnp.sqrt(abs(value)) * self._scaled_size
        )
        # The value may be a small difference of terms this large, as in x**2 - 6 * x + 9.
        self.worst_noise = tol.value_rounding * (abs(value) + self._scaled_size**2)
        self.param_noise = self.excusable((tol.eps * self._scaled_size / 4) ** 2)
        self._rounding = tol.param_rounding * model.coupling / model.scale
        self.is_exact_fit = (value >= 0) & (value <= 4 * self.negligible)

        self.force = force = -flat.mapped_gradient(x, grad, model.steps)
        self._rhs = model.right_side(force)
        solution = model.solve(self._rhs, self.negligible, candidate.budget)
        pinned = model.displacement(force, jnp.zeros_like(x))
        self._curved_fall = solution.fall + inner(force, pinned) / 2
        self.step = model.displacement(force, solution.step)
        self.fall = self._curved_fall + solution.flat_fall
        # Whether the directions with no curvature have no slope either.
        self.is_level = solution.flat_fall <= self.negligible + self._curved_fall
        downhill = model.free(solution.flat_step / model.scale)
        onward = self.step + jnp.where(self.is_level, 0, downhill)
        # A model with negative curvature has no minimum, so it does not say how far to go.
        overreach = max_abs(onward / flat.units(candidate.extent)) / CAUTIOUS_MOVE
        self.downhill_step = onward / jnp.where(solution.convex, 1, jnp.maximum(overreach, 1))
        self.convex = solution.convex
        self.evaluations = model.products + solution.products

    def excusable(self, rounding: jax.Array) -> jax.Array:
        """The part of a rounding error that may hide a fall.

        A close fit is mostly rounding, but it cannot sink below zero. A negative value that is
        mostly rounding is on its way down a singularity, as when a variance collapses.
        """
        size = jnp.maximum(-self.value, self.candidate.start_value - self.value)
        return jnp.where(self.value < 0, jnp.minimum(rounding, SMALL_FALL * size), rounding)

    def tolerance(self, standard: Standard) -> Vector:
        """The negligible move of each parameter: its share, or what the others' rounding causes."""
        return standard.distance * abs(self.x) + self._rounding + self._zero(standard)

    def is_short(self, standard: Standard) -> jax.Array:
        """Whether the step is negligible in every parameter."""
        return jnp.all(abs(self.step) <= self.tolerance(standard))

    def is_small(self, fall: jax.Array) -> jax.Array:
        """Whether so much more of a fall is of no interest.

        It is a small part of the value, unless the value itself is only a remainder on its way to
        zero, as in a close fit. There the parameters' last bits may outweigh it.
        """
        all_that_is_left = (self.value >= 0) & (self.value <= 2 * self.fall)
        exact = (self.is_exact_fit | all_that_is_left) & (fall <= 2 * self.fall + self.param_noise)
        rounding = 4 * self.param_noise
        if self.flat.is_narrow:  # in float64 a valley's fall is no artefact of rounding
            rounding = jnp.minimum(rounding, 2 * self.fall)
        return exact | (fall <= SMALL_FALL * abs(self.value) + rounding)

    def is_last(self, standard: Standard) -> jax.Array:
        """Whether the step would gain nothing that the value can show."""
        remnant = self.model.scale * jnp.where(self.model.curved, self._zero(standard), 0)
        return self.fall <= self.negligible + inner(remnant, remnant)

    def along_valleys(self) -> Valley:
        """The step, in the parameters' units, and its fall, with curvatures too weak for `step`."""
        little = SMALL_FALL * abs(self.value) / 4 + (0 if self.flat.is_narrow else self.param_noise)
        valley = self.model.valley(self._rhs, little, self.candidate.budget)
        deeper = self.is_level & (valley.fall > jnp.minimum(2 * self.fall, little))
        step = jnp.where(
            deeper, self.model.free(valley.step / self.model.scale), self.downhill_step
        )
        return valley._replace(step=step, fall=jnp.maximum(valley.fall, self._curved_fall))

    def _zero(self, standard: Standard) -> Vector:
        """The size that counts as none, for each parameter that the step takes to zero."""
        unit = jnp.minimum(self.candidate.extent, 1)
        vanishes = abs(self.x + self.step) <= self._rounding + self.flat.tol.param_rounding * unit
        return jnp.where(vanishes, standard.zero * unit, 0)

"""The quadratic model of a problem at a point, and the Newton step that it gives.

With `P` the Jacobian of the prox (the identity if there is none), `H` the Hessian and `t` the
prox's steps, a minimum is a fixed point of `prox(x - t * grad)`. Moving it by `b + P q` takes

    (P H P + (P - P P) / t) q = P (b / t - H b)

which is symmetric. It is solved in units that give `H` a unit diagonal, so nothing here depends
on the units of the objective or of any parameter. Small problems use the eigenvalues of the whole
matrix; large ones use conjugate gradients, in memory proportional to the parameters.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxgd._minimize.flat import Flat, Operator, Vector, or_one
from jaxgd._minimize.optimality.hessian import hessian_at


class Solution(NamedTuple):
    """The Newton system's answer, in scaled units. Falls are in the objective's units."""

    step: Vector  # along the directions that have a curvature
    fall: jax.Array
    flat_step: Vector  # along the rest, as if their curvature were just too small to measure
    flat_fall: jax.Array
    convex: jax.Array  # whether no negative curvature was met
    products: jax.Array


class Weakest(NamedTuple):
    """The direction of least curvature, in scaled units, and a mixture of all the weak ones."""

    direction: Vector
    mixture: Vector
    doubtful: jax.Array  # whether that curvature is not clearly positive
    negative: jax.Array  # whether it is clearly negative
    curvature: jax.Array
    products: jax.Array


class ValleyFloor(NamedTuple):
    """The direction of least curvature, as exactly as it can be had, in scaled units."""

    direction: Vector  # zero if no curvature is weak
    inverse: jax.Array  # of the Hessian in all other directions; it leads back to the floor


class Valley(NamedTuple):
    """The Newton step, in scaled units, with curvatures that are too small for `solve`."""

    step: Vector
    fall: jax.Array
    products: jax.Array
    floor: ValleyFloor | None = None  # only a whole Hessian shows it


def fixed_noise(size: int, dtype: DTypeLike, index: int | jax.Array = 0) -> Vector:
    """Fixed numbers with no pattern, of either sign and from 0.5 to 1.5 in size."""
    bits = lax.iota(np.uint32, size) + (jnp.uint32(index) + 1) * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    uniform = (bits >> 8).astype(dtype) / 2**23 - 1
    return uniform + jnp.where(uniform < 0, -0.5, 0.5)


class QuadraticModel:
    """The objective to second order around `x`; what the dense and the iterative model share.

    `scale * x` is `x` in scaled units, in which each parameter's own curvature is 1.
    """

    products: jax.Array | int  # evaluations spent on building the model
    coupling: Vector  # about |H| |x| in scaled units, which sets the gradient's rounding error

    finite: jax.Array  # whether the Hessian was

    def __init__(
        self, flat: Flat, x: Vector, value: jax.Array, grad: Vector, extent: Vector
    ) -> None:
        self.flat = flat
        # `product` differentiates each time. `hessian` may use a stored matrix, which is coarser.
        self.product, self._is_exact = hessian_at(flat, x, extent)
        self._cost = 1 if self._is_exact else 2  # evaluations for each product
        self.hessian = self.product
        self.length = length = or_one(extent)
        measured = self._measure(lax.stop_gradient(length))
        self.curved, self.curvature = measured > 0, measured**2
        guess = jnp.sqrt(jnp.where(grad != 0, abs(grad) / length, or_one(abs(value)) / length**2))
        scale = jnp.where(self.curved, measured, guess)
        limit = float(jnp.finfo(flat.dtype).max) ** 0.49
        self.scale = lax.stop_gradient(jnp.clip(scale, 1 / limit, limit))
        self.steps = lax.stop_gradient(flat.even_out(self.scale**-2))
        # The prox's Jacobian, which keeps the part of a move that no bound or kink holds back.
        self.free: Operator = lambda v: v
        if flat.constrained:
            _, self.free = jax.linearize(lambda u: flat.prox(u, self.steps), x - self.steps * grad)
        self._prepare(x)

    def operator(self, scaled: Vector, hessian: Operator | None = None) -> Vector:
        """The scaled Newton matrix times a vector, with another `hessian` if one is given."""
        moved = self.free(scaled / self.scale)
        product = self.free((hessian or self.hessian)(moved))
        if self.flat.constrained:
            product += (moved - self.free(moved)) / self.steps
        return product / self.scale

    def right_side(self, force: Vector) -> Vector:
        """The scaled right-hand side for `b = steps * force`."""
        if self.flat.constrained:
            force = self.free(force - self.hessian(self._pinned_move(force)))
        return force / self.scale

    def displacement(self, force: Vector, solution: Vector) -> Vector:
        """The move of the parameters that a scaled `solution` stands for."""
        move = self.free(solution / self.scale)
        return move + self._pinned_move(force) if self.flat.constrained else move

    def _pinned_move(self, force: Vector) -> Vector:
        """The move that takes the entries that are not free on to their bounds or kinks."""
        return self.steps * (force - self.free(force))

    def _measure(self, length: Vector) -> Vector:
        """The square root of each parameter's curvature, or 0."""
        raise NotImplementedError

    def _prepare(self, x: Vector) -> None:
        """Set `coupling`, `finite` and whatever `solve` needs, now that the scale is known."""
        raise NotImplementedError

    def solve(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Solution:
        """Solve the Newton system, with at most `budget` Hessian products.

        `negligible` is a fall too small to matter.
        """
        raise NotImplementedError

    def exact_solver(self) -> Operator:
        """A function that solves the Newton system to full precision, or gives NaN.

        It needs float64 arithmetic.
        """
        raise NotImplementedError

    def weakest(self) -> Weakest:
        """The least curvature and its direction."""
        raise NotImplementedError

    def valley(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Valley:
        """Tell a shallow valley from the flat minimum that `solve` takes it for.

        A weak curvature is lost in the rounding of strong ones. A product with its own direction
        keeps it: for least squares, down to about the square of what `solve` resolves.
        """
        raise NotImplementedError


def finite_part(x: jax.Array) -> jax.Array:
    """`x` with 0 for what is not finite, which leaves the verdict to the probes."""
    return jnp.where(jnp.isfinite(x), x, 0)

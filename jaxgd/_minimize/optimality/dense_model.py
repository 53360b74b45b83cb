"""The quadratic model of a small problem, from the eigenvalues of its whole Hessian."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.lanes import when
from jaxgd._core.trees import all_finite, max_abs
from jaxgd._jax.products import dot
from jaxgd._minimize.flat import Operator, Vector, diagonal, inner
from jaxgd._minimize.optimality.curvature import (
    QuadraticModel,
    Solution,
    Valley,
    ValleyFloor,
    Weakest,
    finite_part,
    fixed_noise,
)
from jaxgd._minimize.optimality.hessian import gains_by_batching

HESSIAN_BATCH = 16  # columns computed together; each holds a copy of the objective's workspace


class DenseModel(QuadraticModel):
    """The model of up to `DENSE_LIMIT` parameters, which costs a Hessian product for each."""

    def _measure(self, length: Vector) -> Vector:
        matrix = self._each_row(self.hessian, jnp.eye(length.size, dtype=length.dtype))
        self.finite, matrix = all_finite(matrix), finite_part(matrix)
        self._matrix = matrix / 2 + matrix.T / 2
        self.hessian = lambda v: dot(self._matrix, v)
        self.products = 1 + length.size * self._cost
        return jnp.sqrt(abs(lax.stop_gradient(diagonal(matrix))))

    def _each_row(self, product: Operator, rows: jax.Array) -> jax.Array:
        """Apply `product` to each row of a square matrix, a few rows at a time."""
        # An objective with no second derivative may not batch either.
        if not (self._is_exact and gains_by_batching(self.flat)):
            return lax.map(product, rows)
        size = len(rows)
        batches = -(-size // HESSIAN_BATCH)
        rows = jnp.pad(rows, ((0, -size % batches), (0, 0))).reshape(batches, -1, size)
        return lax.map(jax.vmap(product), rows).reshape(-1, size)[:size]

    def _prepare(self, x: Vector) -> None:
        self.coupling = dot(abs(self._matrix), abs(x)) / self.scale
        scaled = jax.vmap(self.operator)(jnp.eye(x.size, dtype=x.dtype))
        self._values, self._vectors = jnp.linalg.eigh(finite_part(lax.stop_gradient(scaled)))
        largest = jnp.maximum(max_abs(self._values), 1)
        self._floor = self.flat.tol.flat * largest
        self._resolved = abs(self._values) > self._floor
        self._weak = abs(self._values) < self.flat.tol.eps**0.5 * largest

    def solve(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Solution:
        parts = dot(rhs, self._vectors)
        lengths = parts / jnp.maximum(abs(self._values), self._floor)
        curved, flat = jnp.where(self._resolved, lengths, 0), jnp.where(self._resolved, 0, lengths)
        return Solution(
            dot(self._vectors, curved),
            inner(parts, curved) / 2,
            dot(self._vectors, flat),
            inner(parts, flat) / 2,
            self._values[0] >= -self._floor,
            jnp.int32(0),
        )

    def exact_solver(self) -> Operator:
        basis, values, errors = self._measure_again()
        inverses = jnp.where(abs(values) > self._redundant_curvature + errors, 1 / values, 0)
        return lambda rhs: dot(inverses * dot(basis, rhs), basis)

    def weakest(self) -> Weakest:
        mixture = dot(
            self._vectors, jnp.where(self._weak, fixed_noise(self.flat.size, self.flat.dtype), 0)
        )
        negative = (self._values[0] < 0) & ~self._weak[0]
        doubtful = negative | self._weak[0]
        return Weakest(
            self._vectors[:, 0], mixture, doubtful, negative, self._values[0], jnp.int32(0)
        )

    def valley(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Valley:
        def measure() -> Valley:
            basis, values, errors = self._measure_again()
            parts, values = dot(basis, rhs), abs(values)
            floor = self._redundant_curvature + errors
            if self.flat.is_narrow:
                # Float64 sees below the floor. The data's rounding leaves such curvatures in a
                # redundant model, but they come with small falls.
                discounted = parts**2 * values / (values + 16 * self._redundant_curvature) ** 2 / 2
                floor = jnp.where(discounted > negligible, errors, floor)
            # Differences of gradients are too coarse to show that a direction is flat.
            unseen = (
                jnp.inf if self._is_exact else jnp.maximum(floor / 1000, self._redundant_curvature)
            )
            lengths = parts / jnp.where(values > floor, values, unseen)
            products = jnp.int32(rhs.size * self._cost)
            # The basis is not of unit length, so the weakest direction need not come first.
            curvatures = values / jnp.sum(basis**2, axis=1)
            along = jnp.arange(rhs.size) == jnp.argmin(curvatures)
            inverses = jnp.where(~along & (values > floor), 1 / values, 0)
            bottom = ValleyFloor(
                dot(along.astype(rhs.dtype), basis), dot(basis.T * inverses, basis)
            )
            return Valley(dot(lengths, basis), inner(parts, lengths) / 2, products, bottom)

        zeros = jnp.zeros_like(rhs)
        no_floor = ValleyFloor(zeros, jnp.zeros_like(self._vectors))
        nothing = Valley(zeros, jnp.zeros((), rhs.dtype), jnp.int32(0), no_floor)
        return when(jnp.any(self._weak) | (not self._is_exact), measure, nothing)

    @property
    def _redundant_curvature(self) -> float:
        """The curvature of a redundant direction, in the units of `_measure_again`."""
        return 8 * self.flat.tol.redundant / self.flat.tol.flat

    def _measure_again(self) -> tuple[jax.Array, Vector, Vector]:
        """Better eigenvectors, as rows; their curvatures; and those curvatures' errors.

        They come from new products along the first eigenvectors, scaled to a curvature of about 1.
        """
        basis = (self._vectors / jnp.sqrt(jnp.maximum(abs(self._values), self._floor / 8))).T
        images = self._each_row(lambda v: self.operator(v, self.product), basis)
        matrix = dot(basis, finite_part(lax.stop_gradient(images)).T)
        values, vectors = jnp.linalg.eigh(matrix)
        # Only rounding makes the matrix lopsided, and this much of a curvature may be that.
        skew = dot(vectors.T, dot(matrix - matrix.T, vectors))
        errors = dot(skew**2, 1 / jnp.maximum(abs(values), self._redundant_curvature))
        return dot(vectors.T, basis), values, errors

    def inverse(self) -> jax.Array:
        """A positive definite stand-in for the inverse Hessian."""
        vectors = self._vectors / self.scale[:, None]
        return dot(vectors / jnp.where(self._resolved, abs(self._values), 1), vectors.T)

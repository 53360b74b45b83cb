"""The quadratic model of a problem at a point, and the Newton step that it gives.

With `P` the Jacobian of the prox (the identity if there is none), `H` the Hessian and `t` the
prox's steps, a minimum is a fixed point of `prox(x - t * grad)`. Moving it by `b + P q` takes

    (P H P + (P - P P) / t) q = P (b / t - H b)

which is symmetric. It is solved in units that give `H` a unit diagonal, so nothing here depends
on the units of the objective or of any parameter. Small problems use the eigenvalues of the whole
matrix; large ones use conjugate gradients, in memory proportional to the parameters.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.products import dot
from jaxgd._core.trees import max_abs
from jaxgd._methods.flat import Flat, Operator, Vector, inner, or_one
from jaxgd._methods.lanes import when

DENSE_LIMIT = 256
HESSIAN_BATCH = 16  # columns computed together; each holds a copy of the objective's workspace
BALANCE_ROUNDS, BALANCE_SAMPLES = 7, 3
SADDLE_ITERATIONS = 60


class Solution(NamedTuple):
    """The Newton system's answer, in scaled units. Falls are in the objective's units."""

    step: Vector  # along the directions that have a curvature
    fall: jax.Array
    flat_step: Vector  # along the rest, as if their curvature were just too small to measure
    flat_fall: jax.Array
    products: jax.Array


class Weakest(NamedTuple):
    """The direction of least curvature, in scaled units, and a mixture of all the weak ones."""

    direction: Vector
    mixture: Vector
    curvature: jax.Array
    products: jax.Array


class Valley(NamedTuple):
    """The Newton step, in scaled units, with curvatures that are too small for `solve`."""

    step: Vector
    fall: jax.Array
    products: jax.Array


def noise(flat: Flat, index: int | jax.Array = 0) -> Vector:
    """Fixed numbers with no pattern, of either sign and from 0.5 to 1.5 in size."""
    bits = lax.iota(np.uint32, flat.size) + (jnp.uint32(index) + 1) * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    uniform = (bits >> 8).astype(flat.dtype) / 2**23 - 1
    return uniform + jnp.where(uniform < 0, -0.5, 0.5)


class Model:
    """What the dense and the iterative model share. `scale * x` is `x` in scaled units."""

    products: int  # evaluations spent on building the model
    coupling: Vector  # about |H| |x| in scaled units, which sets the gradient's rounding error

    def __init__(self, flat: Flat, x: Vector, value: jax.Array, grad: Vector, extent: Vector):
        self.flat = flat
        self.hessian, self._cost = flat.hessian_at(x, extent)
        length = or_one(extent)
        measured = self._measure(lax.stop_gradient(length))
        self.curved = measured > 0
        guess = jnp.sqrt(jnp.where(grad != 0, abs(grad) / length, or_one(abs(value)) / length**2))
        scale = jnp.where(self.curved, measured, guess)
        limit = float(jnp.finfo(flat.dtype).max) ** 0.49
        self.scale = lax.stop_gradient(jnp.clip(scale, 1 / limit, limit))
        self.steps = lax.stop_gradient(flat.even_out(self.scale**-2))
        self.free: Operator = lambda v: v
        if flat.constrained:
            _, self.free = jax.linearize(lambda u: flat.prox(u, self.steps), x - self.steps * grad)
        self._prepare(x)

    def operator(self, scaled: Vector, hessian: Operator | None = None) -> Vector:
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
        move = self.free(solution / self.scale)
        return move + self._pinned_move(force) if self.flat.constrained else move

    def _pinned_move(self, force: Vector) -> Vector:
        return self.steps * (force - self.free(force))

    def _measure(self, length: Vector) -> Vector:
        """The square root of each parameter's curvature, or 0."""
        raise NotImplementedError

    def _prepare(self, x: Vector) -> None:
        raise NotImplementedError

    def solve(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Solution:
        """`negligible` is a fall too small to matter; `budget` bounds the Hessian products."""
        raise NotImplementedError

    def solve_closely(self, rhs: Vector) -> Vector:
        """The solution to full precision, or NaN."""
        raise NotImplementedError

    def weakest(self) -> Weakest:
        raise NotImplementedError

    def valley(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Valley:
        """Tell a shallow valley from the flat minimum that `solve` takes it for.

        A weak curvature is lost in the rounding of strong ones. A product with its own direction
        keeps it: for least squares, down to about the square of what `solve` resolves.
        """
        raise NotImplementedError


class DenseModel(Model):
    def _measure(self, length: Vector) -> Vector:
        matrix = self._each_row(self.hessian, jnp.eye(length.size, dtype=length.dtype))
        self._matrix = matrix / 2 + matrix.T / 2
        self._differentiated, self.hessian = self.hessian, lambda v: dot(self._matrix, v)
        self.products = 1 + length.size * self._cost
        return jnp.sqrt(abs(lax.stop_gradient(jnp.diag(matrix))))

    def _each_row(self, product: Operator, rows: jax.Array) -> jax.Array:
        if self._cost > 1:  # an objective with no second derivative may not batch either
            return _finite(lax.map(product, rows))
        size = len(rows)
        batches = -(-size // HESSIAN_BATCH)
        rows = jnp.pad(rows, ((0, -size % batches), (0, 0))).reshape(batches, -1, size)
        return _finite(lax.map(jax.vmap(product), rows).reshape(-1, size)[:size])

    def _prepare(self, x: Vector) -> None:
        self.coupling = dot(abs(self._matrix), abs(x)) / self.scale
        scaled = jax.vmap(self.operator)(jnp.eye(x.size, dtype=x.dtype))
        self._values, self._vectors = jnp.linalg.eigh(_finite(lax.stop_gradient(scaled)))
        self._floor = self.flat.tol.flat * jnp.maximum(max_abs(self._values), 1)
        self._resolved = abs(self._values) > self._floor

    def solve(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Solution:
        parts = dot(rhs, self._vectors)
        lengths = parts / jnp.maximum(abs(self._values), self._floor)
        curved, flat = jnp.where(self._resolved, lengths, 0), jnp.where(self._resolved, 0, lengths)
        return Solution(
            dot(self._vectors, curved),
            inner(parts, curved) / 2,
            dot(self._vectors, flat),
            inner(parts, flat) / 2,
            jnp.int32(0),
        )

    def solve_closely(self, rhs: Vector) -> Vector:
        inverses = jnp.where(self._resolved, 1 / self._values, 0)
        return dot(self._vectors, inverses * dot(rhs, self._vectors))

    def weakest(self) -> Weakest:
        relative = self._values / jnp.maximum(max_abs(self._values), 1)
        weak = abs(relative) < self.flat.tol.eps**0.5
        mixture = dot(self._vectors, jnp.where(weak, noise(self.flat), 0))
        return Weakest(self._vectors[:, 0], mixture, relative[0], jnp.int32(0))

    def valley(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Valley:
        """Measure the Hessian again, along its eigenvectors."""
        tol = self.flat.tol

        def measure() -> Valley:
            basis = (self._vectors / jnp.sqrt(jnp.maximum(abs(self._values), self._floor / 8))).T
            images = self._each_row(lambda v: self.operator(v, self._differentiated), basis)
            matrix = dot(basis, images.T)
            values, vectors = jnp.linalg.eigh(matrix)
            # Only rounding makes the matrix lopsided, and this much of a curvature may be that.
            skew = dot(vectors.T, dot(matrix - matrix.T, vectors))
            floor = tol.flat + dot(skew**2, 1 / jnp.maximum(abs(values), tol.flat))
            basis = dot(vectors.T, basis)
            parts = dot(basis, rhs)
            # Differences of gradients are too coarse to show that a direction is flat.
            unseen = jnp.inf if self._cost == 1 else jnp.maximum(floor / 1000, tol.flat)
            lengths = parts / jnp.where(abs(values) > floor, abs(values), unseen)
            products = jnp.int32(rhs.size * self._cost)
            return Valley(dot(lengths, basis), inner(parts, lengths) / 2, products)

        nothing = Valley(jnp.zeros_like(rhs), jnp.zeros((), rhs.dtype), jnp.int32(0))
        return when(~jnp.all(self._resolved) | (self._cost > 1), measure, nothing)

    def inverse(self) -> jax.Array:
        """A positive definite stand-in for the inverse Hessian."""
        vectors = self._vectors / self.scale[:, None]
        return dot(vectors / jnp.where(self._resolved, abs(self._values), 1), vectors.T)


class _Conjugate(NamedTuple):
    solution: Vector
    residual: Vector
    direction: Vector
    square: jax.Array
    curvature: jax.Array
    iterations: jax.Array


class IterativeModel(Model):
    def _measure(self, length: Vector) -> Vector:
        """Rescale until each row of the Hessian has about unit length, judged by random sums."""

        def balance(index: jax.Array, carry: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
            scale = carry[0]
            rows = self._row_lengths(1 / scale, index) / scale
            return scale * jnp.sqrt(or_one(rows)), rows

        # The first guess is the same for all, since a start near zero says nothing of the units.
        start = jnp.full_like(length, 1 / jnp.max(length))
        scale, rows = lax.fori_loop(0, BALANCE_ROUNDS, balance, (start, start))
        self.products = 1 + (BALANCE_ROUNDS + 1) * BALANCE_SAMPLES * self._cost
        return jnp.where(rows > 0, scale, 0)

    def _row_lengths(self, weights: Vector, index: jax.Array | int) -> Vector:
        def add(sample: jax.Array, total: Vector) -> Vector:
            mixed = weights * noise(self.flat, index * BALANCE_SAMPLES + sample)
            return total + abs(_finite(lax.stop_gradient(self.hessian(mixed))))

        return lax.fori_loop(0, BALANCE_SAMPLES, add, jnp.zeros_like(weights)) / BALANCE_SAMPLES

    def _prepare(self, x: Vector) -> None:
        self.coupling = self._row_lengths(x, 0) / self.scale

    def solve(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Solution:
        # A residual r leaves a fall of at most r.r / (2 * floor), whatever the curvatures are.
        floor, size = self.flat.tol.flat, or_one(max_abs(rhs))
        rhs, negligible = rhs / size, negligible / size / size

        def unfinished(now: _Conjugate) -> jax.Array:
            return now.square > floor * (negligible + inner(rhs, now.solution) / 2)

        end = self._conjugate_gradients(rhs, unfinished, budget)
        return Solution(
            size * end.solution,
            size * (size * inner(rhs, end.solution)) / 2,
            size * end.residual,
            size * (size * end.square / floor) / 2,
            end.iterations * self._cost,
        )

    def solve_closely(self, rhs: Vector) -> Vector:
        eps, size = self.flat.tol.eps, or_one(max_abs(rhs))
        budget = min(20 * rhs.size, 100_000)
        end = self._conjugate_gradients(rhs / size, lambda now: now.square > eps**1.75, budget)
        return jnp.where(end.square <= eps, size * end.solution, jnp.nan)

    def weakest(self) -> Weakest:
        # From a random right-hand side, the weakest directions come to dominate the solution.
        start = self.free(noise(self.flat))
        small = self.flat.tol.eps * inner(start, start)
        end = self._conjugate_gradients(start, lambda now: now.square > small, SADDLE_ITERATIONS)
        direction = jnp.where(end.curvature <= 0, end.direction, end.solution)
        curvature = jnp.where(end.square > small, jnp.minimum(end.curvature, 0), 1)
        return Weakest(direction, end.solution, curvature, end.iterations * self._cost)

    def valley(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Valley:
        """Solve with a far smaller shift. What only the shift holds back is flat, and no fall."""
        shift, size = 8 * self.flat.tol.flat**2, or_one(max_abs(rhs))
        rhs, negligible = rhs / size, negligible / size / size

        def fall(now: _Conjugate) -> jax.Array:
            return (inner(rhs, now.solution) - shift * inner(now.solution, now.solution)) / 2

        def unfinished(now: _Conjugate) -> jax.Array:
            return now.square > shift * (negligible + fall(now) / 10)

        end = self._conjugate_gradients(rhs, unfinished, budget, shift)
        return Valley(size * end.solution, size * (size * fall(end)), end.iterations * self._cost)

    def _conjugate_gradients(
        self,
        rhs: Vector,
        unfinished: Callable[[_Conjugate], jax.Array],
        budget: jax.Array | int,
        shift: float | None = None,
    ) -> _Conjugate:
        """Ends early, with that direction, on meeting a curvature that is not positive."""
        shift = shift or self.flat.tol.flat

        def iterate(now: _Conjugate) -> _Conjugate:
            product = _finite(self.operator(now.direction)) + shift * now.direction
            bend = inner(now.direction, product)
            rate = jnp.where(bend > 0, now.square / bend, 0)
            residual = now.residual - rate * product
            square = inner(residual, residual)
            turned = residual + square / now.square * now.direction
            return _Conjugate(
                now.solution + rate * now.direction,
                residual,
                jnp.where(bend > 0, turned, now.direction),
                square,
                bend / inner(now.direction, now.direction),
                now.iterations + 1,
            )

        square = inner(rhs, rhs)
        start = _Conjugate(
            jnp.zeros_like(rhs), rhs, rhs, square, jnp.ones_like(square), jnp.int32(0)
        )
        return lax.while_loop(
            lambda now: unfinished(now) & (now.curvature > 0) & (now.iterations < budget),
            iterate,
            start,
        )


def model_at(flat: Flat, x: Vector, value: jax.Array, grad: Vector, extent: Vector) -> Model:
    kind = DenseModel if flat.size <= DENSE_LIMIT else IterativeModel
    return kind(flat, x, value, grad, extent)


def _finite(x: jax.Array) -> jax.Array:
    """An infinite or undefined curvature counts as none, which leaves the verdict to probes."""
    return jnp.where(jnp.isfinite(x), x, 0)

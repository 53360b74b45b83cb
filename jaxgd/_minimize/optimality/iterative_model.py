"""The quadratic model of a large problem, by conjugate gradients on Hessian products."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.trees import all_finite, max_abs
from jaxgd._minimize.conjugate_gradients import ConjugateState, conjugate_gradients
from jaxgd._minimize.flat import Operator, Vector, inner, or_one
from jaxgd._minimize.optimality.curvature import (
    QuadraticModel,
    Solution,
    Valley,
    Weakest,
    finite_part,
    fixed_noise,
)

BALANCE_ROUNDS, BALANCE_SAMPLES = 7, 3
SADDLE_ITERATIONS = 60
_EPS = float(np.finfo(np.float64).eps)


class _Balance(NamedTuple):
    """A round of scaling the Hessian's rows and columns to like lengths."""

    scale: Vector
    curved: jax.Array
    settled: jax.Array  # whether the last round changed all scales alike, as no later one need do
    rounds: jax.Array


class IterativeModel(QuadraticModel):
    """The model of many parameters, which never forms the Hessian."""

    def _measure(self, length: Vector) -> Vector:
        """Rescale until each row of the Hessian has about unit length, judged by random sums."""

        def balance(now: _Balance) -> _Balance:
            rows = finite_part(self._row_lengths(1 / now.scale, now.rounds)) / now.scale
            factor = jnp.sqrt(or_one(rows))
            # A narrow dtype has no digits to spare for rough scales, which could hide a valley.
            settled = (
                _alike(factor, rows > 0, 2.5)[0] & jnp.any(rows > 0) & (not self.flat.is_narrow)
            )
            return _Balance(now.scale * factor, rows > 0, settled, now.rounds + 1)

        # The first guess is the same for all, since a start near zero says nothing of the units.
        guess = jnp.full_like(length, 1 / jnp.max(length))
        scale, curved, _, rounds = lax.while_loop(
            lambda now: ~now.settled & (now.rounds < BALANCE_ROUNDS),
            balance,
            _Balance(guess, guess > 0, jnp.array(False), jnp.int32(0)),
        )
        self.products = 1 + (rounds + 1) * BALANCE_SAMPLES * self._cost
        # Scatter in the scales would spread out eigenvalues that conjugate gradients could take
        # together. So parameters whose scales differ by little more than that share one.
        alike, common = _alike(scale, curved, 4)
        return jnp.where(curved, jnp.where(alike, common, scale), 0)

    def _row_lengths(self, weights: Vector, index: jax.Array | int) -> Vector:
        """Estimate the length of each row of the Hessian, with its columns times `weights`."""

        def add(sample: jax.Array, total: Vector) -> Vector:
            mixed = weights * fixed_noise(
                self.flat.size, self.flat.dtype, index * BALANCE_SAMPLES + sample
            )
            return total + abs(lax.stop_gradient(self.hessian(mixed)))

        return lax.fori_loop(0, BALANCE_SAMPLES, add, jnp.zeros_like(weights)) / BALANCE_SAMPLES

    def _prepare(self, x: Vector) -> None:
        coupling = self._row_lengths(x, 0)
        self.finite, self.coupling = all_finite(coupling), finite_part(coupling) / self.scale

    def solve(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Solution:
        # A residual r leaves a fall of at most r.r / (2 * floor), whatever the curvatures are.
        floor, size = self.flat.tol.flat, or_one(max_abs(rhs))
        rhs, negligible = rhs / size, negligible / size / size

        def unfinished(now: ConjugateState) -> jax.Array:
            return now.square > floor * (negligible + inner(rhs, now.solution) / 2)

        end = self._conjugate_gradients(rhs, unfinished, budget)
        # What is left gains nothing, yet it may take a parameter of little effect a long way.
        rest = jnp.where(self.curved & ~unfinished(end), size * end.residual, 0)
        is_long = abs(rest) > self.flat.tol.loose * self.length * self.scale
        return Solution(
            size * end.solution + jnp.where(is_long, rest, 0),
            size * (size * inner(rhs, end.solution)) / 2,
            size * end.residual,
            size * (size * end.square / floor) / 2,
            end.curvature > 0,
            end.iterations * self._cost,
        )

    def exact_solver(self) -> Operator:
        return self._solve_exactly

    def _solve_exactly(self, rhs: Vector) -> Vector:
        tol, size = self.flat.tol, or_one(max_abs(rhs))
        budget, shift = min(20 * rhs.size, 100_000), max(tol.redundant, 16 * _EPS)
        end = self._conjugate_gradients(
            rhs / size, lambda now: now.square > _EPS**1.75, budget, shift
        )
        unbiased = shift * max_abs(end.solution) < 1e-3
        return jnp.where((end.square <= _EPS) & unbiased, size * end.solution, jnp.nan)

    def weakest(self) -> Weakest:
        # From a random right-hand side, the weakest directions come to dominate the solution.
        # Each direction has about 1 of it, so a residual far below that has missed none.
        mixture, clear = fixed_noise(self.flat.size, self.flat.dtype), self.flat.tol.eps**0.5
        start = self.free(mixture)
        start = jnp.where(jnp.any(start != 0), start, mixture)  # at a corner nothing is free
        end = self._conjugate_gradients(start, lambda now: now.square > 1e-8, SADDLE_ITERATIONS)
        direction = jnp.where(end.curvature <= 0, end.direction, end.solution)
        curvature = inner(start, end.solution) / inner(end.solution, end.solution)
        doubtful, negative = ~(curvature >= clear) | (end.square > 1e-8), end.curvature < -clear
        products = end.iterations * self._cost
        return Weakest(direction, end.solution, doubtful, negative, curvature, products)

    def valley(self, rhs: Vector, negligible: jax.Array, budget: jax.Array) -> Valley:
        """Solve with a far smaller shift. What only the shift holds back is flat, and no fall."""
        shift, size = 16 * self.flat.tol.redundant, or_one(max_abs(rhs))
        rhs, negligible = rhs / size, negligible / size / size

        def fall(now: ConjugateState) -> jax.Array:
            return (inner(rhs, now.solution) - shift * inner(now.solution, now.solution)) / 2

        def unfinished(now: ConjugateState) -> jax.Array:
            return now.square > shift * (negligible + fall(now) / 10)

        end = self._conjugate_gradients(rhs, unfinished, budget, shift)
        # The shift shortens the step as well, so one that matters is stretched to the minimum.
        stretch = jnp.clip(inner(rhs, end.solution) / or_one(2 * fall(end)), 1, 64)
        step = size * jnp.where(fall(end) > 4 * negligible, stretch, 1) * end.solution
        return Valley(step, size * (size * fall(end)), end.iterations * self._cost)

    def _conjugate_gradients(
        self,
        rhs: Vector,
        unfinished: Callable[[ConjugateState], jax.Array],
        budget: jax.Array | int,
        shift: float | None = None,
    ) -> ConjugateState:
        """Solve the Newton system with `shift` added to each curvature, so that none is zero."""

        def shifted(v: Vector) -> Vector:
            return finite_part(self.operator(v)) + (shift or self.flat.tol.flat) * v

        return conjugate_gradients(shifted, rhs, unfinished, budget)


def _alike(sizes: Vector, counted: jax.Array, widest: float) -> tuple[jax.Array, jax.Array]:
    """Whether the sizes' logarithms scatter as random sums do; and their geometric mean."""
    logs, count = jnp.where(counted, jnp.log(sizes), 0), or_one(jnp.sum(counted))
    mean = jnp.sum(logs) / count
    offsets = jnp.where(counted, logs - mean, 0)
    return (inner(offsets, offsets) < count / 4) & (max_abs(offsets) < widest), jnp.exp(mean)

"""BFGS's estimate of the inverse Hessian: a whole matrix, or the last few steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.trees import max_abs
from jaxgd._jax.products import dot
from jaxgd._minimize.flat import DENSE_LIMIT, Flat, Vector, inner, or_one
from jaxgd._minimize.optimality.curvature import QuadraticModel
from jaxgd._minimize.optimality.dense_model import DenseModel

MEMORY = 10


class FullMatrix(NamedTuple):
    """BFGS's estimate as a whole matrix."""

    matrix: jax.Array
    scaled: jax.Array  # whether its overall size has been measured

    def times(self, grad: Vector) -> Vector:
        """The estimate times `grad`."""
        return dot(self.matrix, grad)

    def updated(self, step: Vector, change: Vector) -> "FullMatrix":
        """Learn that `step` changed the gradient by `change`."""
        curvature, image = inner(step, change), self.times(change)
        # BFGS soon shrinks an estimate that is too large, but is slow to grow one too small.
        ratio = curvature / inner(change, image)
        factor = jnp.where(self.scaled, jnp.maximum(ratio, 1), ratio)
        cross = jnp.outer(step / curvature, factor * image)
        outer = (1 + factor / ratio) * jnp.outer(step / curvature, step)
        return FullMatrix(factor * self.matrix - (cross + cross.T) + outer, jnp.array(True))

    def restarted(self, model: QuadraticModel) -> "FullMatrix":
        """The inverse of the Hessian that a test has measured."""
        assert isinstance(model, DenseModel)
        return FullMatrix(model.inverse(), jnp.array(True))


class RecentSteps(NamedTuple):
    """L-BFGS's estimate: a diagonal, and the last steps with their changes of the gradient.

    Each pair is scaled so that `step . change` is 1, and an unused row is zero.
    """

    steps: jax.Array
    changes: jax.Array
    next_row: jax.Array
    diagonal: Vector
    scaled: jax.Array

    def times(self, grad: Vector) -> Vector:
        """The estimate times `grad`, by the two-loop recursion."""

        def backward(vector: Vector, age: jax.Array) -> tuple[Vector, jax.Array]:
            row = (self.next_row - 1 - age) % MEMORY
            share = inner(self.steps[row], vector)
            return vector - share * self.changes[row], share

        def forward(vector: Vector, item: tuple[jax.Array, jax.Array]) -> tuple[Vector, None]:
            age, share = item
            row = (self.next_row - 1 - age) % MEMORY
            return vector + (share - inner(self.changes[row], vector)) * self.steps[row], None

        ages = jnp.arange(MEMORY, dtype=jnp.int32)
        vector, shares = lax.scan(backward, grad, ages)
        return lax.scan(forward, self.diagonal * vector, (ages, shares), reverse=True)[0]

    def updated(self, step: Vector, change: Vector) -> "RecentSteps":
        """Learn that `step` changed the gradient by `change`, and forget the oldest pair."""
        root, row = jnp.sqrt(inner(step, change)), self.next_row % MEMORY
        step, change = step / root, change / root
        return RecentSteps(
            self.steps.at[row].set(step),
            self.changes.at[row].set(change),
            row + 1,
            _updated_diagonal(self.diagonal, step, change),
            jnp.array(True),
        )

    def restarted(self, model: QuadraticModel) -> "RecentSteps":
        """The same pairs, over the diagonal that a test has measured."""
        return self._replace(diagonal=model.scale**-2, scaled=jnp.array(True))


InverseHessian = FullMatrix | RecentSteps


def first_estimate(flat: Flat, x: Vector) -> InverseHessian:
    """A diagonal estimate from the sizes in the start: each by itself, or leaf by leaf."""
    unscaled = jnp.array(False)
    if flat.size <= DENSE_LIMIT:
        return FullMatrix(jnp.diag(_squared_units(abs(x))), unscaled)
    units = flat.leafwise(jnp.mean, abs(x))
    empty = jnp.zeros((MEMORY, flat.size), flat.dtype)
    return RecentSteps(empty, empty, jnp.int32(0), _squared_units(units), unscaled)


def _updated_diagonal(diagonal: Vector, step: Vector, change: Vector) -> Vector:
    """Gilbert and Lemaréchal's update: rescale, then keep the diagonal of BFGS's new Hessian."""
    scaled = diagonal / inner(change, diagonal * change)
    shares = step * (step / scaled)
    new = scaled / (1 - shares / jnp.sum(shares) + change * (scaled * change))
    new = jnp.where(jnp.isfinite(new) & (new > 0), new, scaled)
    # Nothing corrects the entry of a parameter at rest, so the rescaling could inflate it for ever.
    ceiling = jnp.maximum(diagonal, jnp.max(jnp.where(change != 0, new, 0)))
    return jnp.minimum(new, ceiling)


def _squared_units(size: Vector) -> Vector:
    units = or_one(size)
    return jnp.maximum((units / max_abs(units)) ** 2, jnp.finfo(size.dtype).tiny ** 0.5)

"""A problem seen as a function of one real vector, for jaxgd's own linear algebra."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, all_finite, max_abs
from jaxgd._jax.hosting import outlined
from jaxgd._minimize.base import CompositeProblem, Iterate, clip, held, metrics_of
from jaxgd._minimize.raveling import Raveling, Vector
from jaxgd._minimize.tolerances import Tolerances

DENSE_LIMIT = 256  # parameters, up to which whole matrices are kept

Operator = Callable[[Vector], Vector]


class Evaluation(NamedTuple):
    """The smooth part of the objective at `x`."""

    x: Vector
    value: jax.Array
    grad: Vector
    metrics: PyTree

    @property
    def is_finite(self) -> jax.Array:
        """Whether a method could go on from here."""
        return all_finite((self.x, self.value, self.grad))


def inner(a: Vector, b: Vector) -> jax.Array:
    """The inner product, as a sum that XLA fuses with its neighbours."""
    return jnp.sum(a * b)


def diagonal(matrix: jax.Array) -> Vector:
    """A matrix's diagonal. Unlike `jnp.diag`, this needs no gather."""
    return jnp.sum(jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, 0), axis=0)


def or_one(x: jax.Array) -> jax.Array:
    """`x` where it is positive, else 1: the only scale left when the problem offers none."""
    return jnp.where(x > 0, x, 1)


class Flat(Raveling):
    """A problem as a function of one real vector: its value, gradient, bounds and prox."""

    def __init__(self, problem: CompositeProblem, params: PyTree) -> None:
        value = problem.objective.out_shape[0]
        formats = [jnp.finfo(x.dtype) for x in (*jax.tree.leaves(params), value)]
        super().__init__(params, np.float64 if max(f.bits for f in formats) > 32 else np.float32)
        self.problem, self._value_dtype = problem, value.dtype
        self.tol = Tolerances.of(max(float(f.eps) for f in formats))
        self.is_narrow = self.tol.eps > 1e-10  # some dtype has fewer than 64 bits
        self.bounds = problem.bounds and tuple(self.ravel(side) for side in problem.bounds)
        self.constrained = problem.bounds is not None or problem.penalty is not None

    @property
    def least_slope(self) -> float:
        """The size below which a gradient is losing its digits to underflow."""
        limits = jnp.finfo(self.dtype)
        return float(limits.tiny) / float(limits.eps)

    def units(self, x: Vector) -> Vector:
        """The size of each parameter. Among many, it is that of the largest in its leaf."""
        return or_one(abs(x) if self.size <= DENSE_LIMIT else self.leafwise(max_abs, x))

    def feasible(self, x: Vector) -> Vector:
        """The nearest vector within the bounds that the params' dtypes can hold."""
        x = x if self.bounds is None else clip(x, *self.bounds)
        return self.rounded(x) if self.is_narrow else x

    def held(self, x: Vector, grad: Vector) -> jax.Array:
        """Which entries lie on a bound that `grad` pushes them against."""
        return jnp.zeros(x.shape, bool) if self.bounds is None else held(x, grad, *self.bounds)

    def smooth_value(self, x: Vector) -> jax.Array:
        """The value without the penalty."""
        return self.problem.value(self.unravel(x)).astype(self.dtype)

    def total(self, smooth_value: jax.Array, x: Vector) -> jax.Array:
        """The value with the penalty, in the objective's dtype."""
        return self.problem.with_penalty(smooth_value.astype(self._value_dtype), self.unravel(x))

    def evaluate(self, x: Vector) -> Evaluation:
        """The smooth part's value, gradient and metrics at `x`."""

        def objective(x: Vector) -> tuple[jax.Array, PyTree]:
            value, aux = self.problem.objective(self.unravel(x))
            return value.astype(self.dtype), metrics_of(aux)

        (value, metrics), grad = outlined(
            self.problem.guarded(jax.value_and_grad(objective, has_aux=True))
        )(x)
        if self.bounds is not None:  # such as a square root that rests on its bound at zero
            grad = jnp.where(self.held(x, grad) & jnp.isinf(grad), jnp.sign(grad), grad)
        return Evaluation(x, value, grad, metrics)

    def free_grad(self, there: Evaluation) -> Vector:
        """The gradient, with zeros for the entries that a bound holds."""
        return jnp.where(self.held(there.x, there.grad), 0, there.grad)

    def iterate(self, there: Evaluation, evaluations: jax.Array, state: PyTree) -> Iterate:
        """A running method's answer at `there`."""
        value, grad_norm = self.total(there.value, there.x), max_abs(self.free_grad(there))
        params, cause = self.unravel(there.x), jnp.int32(Cause.RUNNING)
        return Iterate(
            params=params,
            value=value,
            grad_norm=grad_norm,
            metrics=there.metrics,
            evaluations=evaluations,
            cause=cause,
            state=state,
        )

    def prox(self, x: Vector, steps: Vector, bounded: bool = True) -> Vector:
        """The penalty's prox, then the bounds. `steps` must have passed through `even_out`."""
        if (penalty := self.problem.penalty) is not None:
            step = steps[0] if penalty.even_out is None else self.unravel_steps(steps)
            x = self.ravel(penalty.apart(penalty.prox)(self.unravel(x), step))
        return clip(x, *self.bounds) if bounded and self.bounds is not None else x

    def even_out(self, steps: Vector) -> Vector:
        """The longest steps, within `steps`, that the penalty's prox can take."""
        if (penalty := self.problem.penalty) is None:
            return steps
        if penalty.even_out is None:
            return jnp.full_like(steps, jnp.min(steps))
        return self.ravel(penalty.apart(penalty.even_out)(self.unravel_steps(steps)))

    def mapped_gradient(
        self, x: Vector, grad: Vector, steps: Vector, bounded: bool = True
    ) -> Vector:
        """`(x - prox(x - steps * grad)) / steps`, which is zero at a minimum.

        Where it can, this avoids the subtraction, which would round a small gradient to zero.
        """
        penalty = self.problem.penalty
        moved = x - steps * grad
        if penalty is not None and penalty.even_out is None:
            # One step length serves all, so a parameter in small units loses its move to rounding.
            lost = (x - moved) - steps * grad
            z, regained = jax.jvp(lambda u: self.prox(u, steps), (moved,), (lost,))
            return ((x - z) - jnp.where(jnp.isfinite(regained), regained, 0)) / steps
        z = self.prox(moved, steps, bounded)
        pinned = jnp.zeros(x.shape, bool)
        if penalty is not None:
            grad = grad + jax.grad(lambda z: self.total(jnp.zeros(()), z))(z)
            pinned = z == 0
        if bounded and self.bounds is not None:
            pinned |= ((z == self.bounds[0]) & (grad >= 0)) | ((z == self.bounds[1]) & (grad <= 0))
        return jnp.where(pinned, (x - z) / steps, grad)

    def difference(self, fun: Operator, x: Vector, v: Vector, extent: Vector) -> Vector:
        """A central difference along `v`, one-sided in the entries that are near a bound."""
        scale = or_one(jnp.maximum(abs(x), 1e-3 * extent))
        length = self.tol.eps ** (1 / 3) / or_one(max_abs(v / scale))
        ahead = self.feasible(x + length * v / 2)
        behind = self.feasible(ahead - length * v)
        ahead = self.feasible(behind + length * v)
        return (fun(ahead) - fun(behind)) / length

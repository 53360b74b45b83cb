"""A problem seen as a function of one real vector, for jaxgd's own linear algebra."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, conjugate, max_abs
from jaxgd._jax.hosting import is_outlining, outlined
from jaxgd._minimize.base import CompositeProblem, Iterate, clip, held, metrics_of

DENSE_LIMIT = 256  # parameters, up to which whole matrices are kept

Vector = jax.Array
Operator = Callable[[Vector], Vector]


class Evaluation(NamedTuple):
    """The smooth part of the objective at `x`."""

    x: Vector
    value: jax.Array
    grad: Vector
    metrics: PyTree


class Tolerances(NamedTuple):
    """What counts as nothing, relatively, in the coarsest dtype of a problem."""

    eps: float
    grain: float  # the rounding of a parameter
    value: float  # the rounding of the value
    flat: float  # a curvature, against the largest
    redundant: float  # the same, when it is measured along its own direction
    tight: float  # a distance to the minimum that ends a run
    loose: float  # one that is accepted from a run that can get no closer

    @classmethod
    def of(cls, eps: float) -> "Tolerances":
        if eps < 1e-10:
            return cls(eps, 4 * eps, 16 * eps, 16 * eps, 32 * eps**2, 1e-9, 5e-8)
        if eps < 1e-5:
            return cls(eps, 4 * eps, 16 * eps, 16 * eps, 2 * eps**2, 2e-6, 3e-4)
        # In half precision a few roundings are already several per cent.
        return cls(eps, eps / 4, 1e-5, 1e-4, 1e-9, eps / 2, eps / 2)


def inner(a: Vector, b: Vector) -> jax.Array:
    return jnp.sum(a * b)


def diagonal(matrix: jax.Array) -> Vector:
    """Unlike `jnp.diag`, this needs no gather."""
    return jnp.sum(jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, 0), axis=0)


def or_one(x: jax.Array) -> jax.Array:
    """`x` where it is positive, else 1: the only scale left when the problem offers none."""
    return jnp.where(x > 0, x, 1)


class Flat:
    """Lays the params end to end. A complex leaf gives its real, then its imaginary parts."""

    def __init__(self, problem: CompositeProblem, params: PyTree) -> None:
        self.problem = problem
        leaves = jax.tree.leaves(params)
        self._treedef: Any = jax.tree.structure(params)
        self._leaves = [(x.shape, x.dtype, jnp.iscomplexobj(x)) for x in leaves]
        self._sizes = [x.size * (1 + jnp.iscomplexobj(x)) for x in leaves]
        self._value_dtype = problem.objective.out_shape[0].dtype
        formats = [jnp.finfo(x.dtype) for x in (*leaves, problem.objective.out_shape[0])]
        self.size = sum(self._sizes)
        self.dtype = jnp.dtype(np.float64 if max(f.bits for f in formats) > 32 else np.float32)
        self.tol = Tolerances.of(max(float(f.eps) for f in formats))
        self.is_narrow = self.tol.eps > 1e-10
        self.bounds = problem.bounds and tuple(self.ravel(side) for side in problem.bounds)
        self.constrained = problem.bounds is not None or problem.penalty is not None

    @property
    def least_slope(self) -> float:
        """Below this, a gradient is losing its digits to underflow."""
        limits = jnp.finfo(self.dtype)
        return float(limits.tiny) / float(limits.eps)

    def ravel(self, tree: PyTree) -> Vector:
        parts = []
        for x, (shape, _, is_complex) in zip(jax.tree.leaves(tree), self._leaves, strict=True):
            x = jnp.broadcast_to(x, shape).ravel()
            parts += [x.real, x.imag if jnp.iscomplexobj(x) else x] if is_complex else [x]
        return jnp.concatenate([x.astype(self.dtype) for x in parts])

    def unravel(self, x: Vector) -> PyTree:
        return self._treedef.unflatten(
            (jax.lax.complex(*jnp.split(part, 2)) if is_complex else part)
            .reshape(shape)
            .astype(dtype)
            for part, (shape, dtype, is_complex) in zip(self._split(x), self._leaves, strict=True)
        )

    def ravel_grad(self, grad: PyTree) -> Vector:
        return self.ravel(conjugate(grad))

    def units(self, x: Vector) -> Vector:
        """The size of each parameter. Among many, it is that of the largest in its leaf."""
        return or_one(abs(x) if self.size <= DENSE_LIMIT else self.leafwise(max_abs, x))

    def leafwise(self, reduce: Operator, x: Vector) -> Vector:
        """Each entry replaced by a summary of its leaf."""
        return jnp.concatenate([jnp.full_like(p, reduce(p)) for p in self._split(x) if p.size])

    def feasible(self, x: Vector) -> Vector:
        """The nearest vector within the bounds that the params' dtypes can hold."""
        x = x if self.bounds is None else clip(x, *self.bounds)
        if not self.is_narrow:
            return x
        # Unlike a cast, this still rounds when the arithmetic is widened.
        formats = [jnp.finfo(dtype) for _, dtype, _ in self._leaves]
        parts = zip(self._split(x), formats, strict=True)
        return jnp.concatenate([jax.lax.reduce_precision(p, f.nexp, f.nmant) for p, f in parts])

    def held(self, x: Vector, grad: Vector) -> jax.Array:
        return jnp.zeros(x.shape, bool) if self.bounds is None else held(x, grad, *self.bounds)

    def smooth_value(self, x: Vector) -> jax.Array:
        return self.problem.value(self.unravel(x)).astype(self.dtype)

    def total(self, smooth_value: jax.Array, x: Vector) -> jax.Array:
        """The value with the penalty, in the objective's dtype."""
        return self.problem.with_penalty(smooth_value.astype(self._value_dtype), self.unravel(x))

    def evaluate(self, x: Vector) -> Evaluation:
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
        return jnp.where(self.held(there.x, there.grad), 0, there.grad)

    def iterate(self, there: Evaluation, evaluations: jax.Array, state: Any) -> Iterate:
        value, grad_norm = self.total(there.value, there.x), max_abs(self.free_grad(there))
        params, cause = self.unravel(there.x), jnp.int32(Cause.RUNNING)
        return Iterate(params, value, grad_norm, there.metrics, evaluations, cause, state)

    def hessian_at(self, x: Vector, extent: Vector) -> tuple[Operator, int]:
        """Products with the smooth part's Hessian, and the evaluations that each one costs."""
        gradient = jax.grad(self.smooth_value)

        def linearise(x: Vector) -> Any:
            """Reverse mode twice, since forward mode cannot pass a `custom_vjp`."""
            return self.problem.guarded(lambda x: jax.vjp(gradient, x)[1])(x)

        def pull(pullback: Any, v: Vector) -> Vector:
            return self.problem.guarded(pullback)(v)[0]

        try:
            jax.eval_shape(outlined(lambda x: linearise(x)(x)), x)
        except (ValueError, TypeError, NotImplementedError):
            return lambda v: self.difference(
                outlined(self.problem.guarded(gradient)), x, v, extent
            ), 2
        if is_outlining() and self.size <= DENSE_LIMIT:
            # Each array that passes between two pieces is a kernel to compile, and a batch of
            # products hides the cost of linearising again.
            return outlined(lambda v: pull(linearise(x), v)), 1
        return functools.partial(outlined(pull), outlined(linearise)(x)), 1

    def prox(self, x: Vector, steps: Vector, bounded: bool = True) -> Vector:
        """The penalty's prox, then the bounds. `steps` must have passed through `even_out`."""
        if (penalty := self.problem.penalty) is not None:
            step = steps[0] if penalty.even_out is None else self._as_real_tree(steps)
            x = self.ravel(penalty.apart(penalty.prox)(self.unravel(x), step))
        return clip(x, *self.bounds) if bounded and self.bounds is not None else x

    def even_out(self, steps: Vector) -> Vector:
        if (penalty := self.problem.penalty) is None:
            return steps
        if penalty.even_out is None:
            return jnp.full_like(steps, jnp.min(steps))
        return self.ravel(penalty.apart(penalty.even_out)(self._as_real_tree(steps)))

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

    def _split(self, x: Vector) -> list[Vector]:
        return jnp.split(x, list(itertools.accumulate(self._sizes))[:-1])

    def _as_real_tree(self, steps: Vector) -> Any:
        return self._treedef.unflatten(
            (jnp.min(part.reshape(2, -1), axis=0) if is_complex else part)
            .reshape(shape)
            .astype(jnp.finfo(dtype).dtype)
            for part, (shape, dtype, is_complex) in zip(
                self._split(steps), self._leaves, strict=True
            )
        )

    def difference(self, fun: Operator, x: Vector, v: Vector, extent: Vector) -> Vector:
        """A central difference along `v`, one-sided in the entries that are near a bound."""
        scale = or_one(jnp.maximum(abs(x), 1e-3 * extent))
        length = self.tol.eps ** (1 / 3) / or_one(max_abs(v / scale))
        ahead = self.feasible(x + length * v / 2)
        behind = self.feasible(ahead - length * v)
        ahead = self.feasible(behind + length * v)
        return (fun(ahead) - fun(behind)) / length

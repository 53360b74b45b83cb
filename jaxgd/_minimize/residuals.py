"""A sum of squared residuals as an objective, and its Jacobian."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core import checks
from jaxgd._core.layout import Layout
from jaxgd._core.trees import PyTree, is_inexact, named_leaves, static, unsharded
from jaxgd._jax.hosting import outlined
from jaxgd._jax.staging import Staged
from jaxgd._jax.two_programs import TwoPrograms
from jaxgd._minimize.flat import Flat, Operator, Vector, or_one
from jaxgd._minimize.problem import stage_objective

LOSSES = ("squared", "huber", "cauchy")
JACOBIAN_BATCH = 16  # columns computed together; each holds a copy of the residuals' workspace
JACOBIAN_LIMIT = 2**27  # entries


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SumOfSquares:
    """An `Objective`: the sum of the losses of `residuals(params)[0]`, with its `aux`.

    A robust loss departs from the square at `scale`.
    """

    residuals: Staged | TwoPrograms
    scale: jax.Array
    loss: str = static()

    @property
    def rows(self) -> int:
        return int(self.residuals.out_shape[0].size)

    @property
    def out_shape(self) -> PyTree:
        residuals, aux = self.residuals.out_shape
        return jax.ShapeDtypeStruct((), residuals.dtype), aux

    def __call__(self, params: PyTree) -> tuple[jax.Array, PyTree]:
        residuals, aux = self.residuals(params)
        return jnp.sum(self._losses(residuals)), aux

    def root_weights(self, residuals: Vector) -> Vector:
        """The factors on the residuals with which plain squares have the robust loss's gradient."""
        size = abs(residuals / self.scale)
        if self.loss == "huber":
            return lax.rsqrt(jnp.maximum(size, 1))
        return 1 / jnp.hypot(1, size) if self.loss == "cauchy" else jnp.ones_like(size)

    def _losses(self, residuals: Vector) -> Vector:
        if self.loss == "huber":
            size = abs(residuals)
            return jnp.where(size <= self.scale, residuals**2, self.scale * (2 * size - self.scale))
        if self.loss == "cauchy":
            return self.scale**2 * jnp.log1p((residuals / self.scale) ** 2)
        return residuals**2


def stage_residuals(
    fun: Callable[[PyTree], PyTree], layout: Layout, params: PyTree, has_aux: bool
) -> Staged | TwoPrograms:
    """Check and trace the caller's residuals into a function that gives a real vector and `aux`."""

    def as_vector(params: PyTree) -> tuple[Vector, PyTree]:
        out = fun(layout.merge(params))
        tree, aux = checks.pair("residuals", out, "(residuals, aux)") if has_aux else (out, None)
        parts = []
        for path, leaf in named_leaves(tree, "residuals(x0)"):
            if not (is_inexact(leaf) or isinstance(leaf, float | complex)):
                got = getattr(leaf, "dtype", type(leaf).__name__)
                raise TypeError(f"{path} must be a floating array, got {got}")
            leaf = jnp.ravel(jnp.asarray(leaf))
            parts += [leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf]
        if not sum(x.size for x in parts):
            raise ValueError("residuals(x0) is empty, so there is nothing to fit")
        return jnp.concatenate(list(map(unsharded, parts))), aux

    return stage_objective(as_vector, params, derivatives=2)


class Linearised:
    """The weighted residuals at `x`, and products with their Jacobian."""

    def __init__(self, flat: Flat, x: Vector) -> None:
        self.flat, objective = flat, flat.problem.objective
        assert isinstance(objective, SumOfSquares)

        def residuals_at(x: Vector) -> Vector:
            return objective.residuals(flat.unravel(x))[0].astype(flat.dtype)

        residuals, pull = jax.vjp(residuals_at, x)
        self._pull = flat.problem.guarded(pull)
        self._weights = objective.root_weights(residuals).astype(flat.dtype)
        self.residuals = self._weights * residuals
        try:
            # Reverse mode twice, since forward mode cannot pass a `custom_vjp`.
            push = jax.vjp(lambda v: pull(v)[0], jnp.zeros_like(residuals))[1]
            jax.eval_shape(push, x)
            self._push: Operator = lambda move: flat.problem.guarded(push)(move)[0]
            self.is_exact = True
        except (ValueError, TypeError, NotImplementedError):
            self._push = lambda move: flat.difference(
                outlined(residuals_at), x, move, or_one(abs(x))
            )
            self.is_exact = False

    def times(self, move: Vector) -> Vector:
        """J move: how the residuals change."""
        return self._weights * self._push(move)

    def transposed_times(self, change: Vector) -> Vector:
        """Jᵀ change, for a vector with an entry for each residual."""
        return self._pull(self._weights * change)[0]

    def columns(self) -> jax.Array:
        """The Jacobian, with a row for each parameter."""
        axes = jnp.eye(self.flat.size, dtype=self.flat.dtype)
        if not self.is_exact:  # residuals that JAX cannot differentiate twice may not batch either
            return lax.map(self.times, axes)
        if self.flat.size <= JACOBIAN_BATCH:
            return jax.vmap(self.times)(axes)
        return lax.map(self.times, axes, batch_size=JACOBIAN_BATCH)

    def columns_by_rows(self) -> jax.Array:
        """`columns`, from one pullback for each residual. It is exact even if `times` is not."""
        rows = self.residuals.size
        return lax.map(self.transposed_times, jnp.eye(rows, dtype=self.flat.dtype)).T

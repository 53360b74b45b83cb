"""A caller's constraints, checked and laid end to end."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks
from jaxgd._core.layout import Layout
from jaxgd._core.spread import spread
from jaxgd._core.trees import PyTree, static
from jaxgd._jax.hosting import outlined
from jaxgd._jax.staging import Staged
from jaxgd._minimize.bounds import check_order, in_dtype
from jaxgd._minimize.flat import Vector
from jaxgd._minimize.problem import stage_differentiable


@dataclasses.dataclass(frozen=True, eq=False)
class Constraint:
    """`lower <= g(params, *args) <= upper`, for `minimize`. Equal sides make an equality.

    `g` returns a real scalar or array. Each side is `None`, a scalar, or an array that fits it.

        on_the_circle = jaxgd.Constraint(lambda p: p @ p, 1, 1)
    """

    g: Callable[..., Any]
    lower: Any = None
    upper: Any = None

    def __post_init__(self) -> None:
        checks.function("a Constraint's g", self.g)
        if self.lower is None and self.upper is None:
            raise ValueError("a Constraint needs lower, upper or both")
        if callable(self.lower) or callable(self.upper):
            raise TypeError("a Constraint's sides must be numbers; move a function into its g")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constraints:
    """`lower <= values(params) <= upper`. `shapes` says how the vector splits into the caller's."""

    staged: Staged
    lower: Vector
    upper: Vector
    shapes: tuple[tuple[int, ...], ...] = static()

    def values(self, params: PyTree) -> Vector:
        return outlined(self.staged)(params)[0]

    def violations(self, values: Vector) -> Vector:
        return jnp.maximum(jnp.maximum(self.lower - values, values - self.upper), 0)

    def split(self, vector: Vector) -> list[jax.Array]:
        ends = list(itertools.accumulate(int(np.prod(shape)) for shape in self.shapes))
        parts = jnp.split(vector, ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]


def as_list(constraints: Any) -> Sequence[Constraint]:
    given = constraints if isinstance(constraints, list | tuple) else [constraints]
    for constraint in given:
        if not isinstance(constraint, Constraint):
            raise TypeError(
                "constraints must be a jaxgd.Constraint(g, lower, upper) or a list of them, "
                f"got {constraint!r}"
            )
    return given


def stage_constraints(
    given: Sequence[Constraint], args: tuple[Any, ...], layout: Layout, params: PyTree, dtype: Any
) -> Constraints:
    shapes: dict[int, tuple[int, ...]] = {}

    def as_vector(params: PyTree) -> tuple[Vector, None]:
        parts = []
        for index, constraint in enumerate(given):
            values = _real_array(index, constraint.g(layout.merge(params), *args))
            shapes[index] = values.shape
            parts.append(values.ravel().astype(dtype))
        return jnp.concatenate(parts), None

    staged = stage_differentiable(as_vector, params, derivatives=2)
    sides = [_sides(f"constraints[{i}]", x, shapes[i]) for i, x in enumerate(given)]
    lower, upper = (_joined(side, dtype) for side in zip(*sides, strict=True))
    return Constraints(staged, lower, upper, tuple(shapes.values()))


def _real_array(index: int, out: Any) -> jax.Array:
    try:
        values = jnp.asarray(out)
    except (TypeError, ValueError):
        got = jax.tree.map(np.shape, out)
        raise TypeError(f"constraints[{index}] must return one array, got {got}") from None
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise TypeError(
            f"constraints[{index}] must return real floating numbers, got dtype {values.dtype}; "
            "return the quantity itself, and give its limits as lower and upper"
        )
    if not values.size:
        raise ValueError(f"constraints[{index}] returns an empty array")
    return values


def _sides(name: str, constraint: Constraint, shape: tuple[int, ...]) -> list[Any]:
    sides, like = [], np.broadcast_to(0.0, shape)
    for side, fill in (("lower", -np.inf), ("upper", np.inf)):
        (limit,) = spread(f"the {side} side of {name}", getattr(constraint, side), like, fill)
        xp = np if isinstance(limit, np.ndarray) else jnp
        sides.append(xp.broadcast_to(limit, shape).ravel())
    if all(isinstance(side, np.ndarray) for side in sides):
        check_order(f"the limits of {name} leave no room", *sides)
    return sides


def _joined(parts: Sequence[Any], dtype: Any) -> Vector:
    xp = np if all(isinstance(x, np.ndarray) for x in parts) else jnp
    return in_dtype(xp.concatenate(parts), dtype)

"""A caller's constraints, checked and laid end to end."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgd._core import checks
from jaxgd._core.layout import Layout
from jaxgd._core.spread import spread
from jaxgd._core.trees import Array, PyTree, static
from jaxgd._jax.hosting import outlined
from jaxgd._jax.staging import Staged
from jaxgd._minimize.bounds import check_order, in_dtype
from jaxgd._minimize.flat import Vector
from jaxgd._minimize.problem import stage_differentiable

Limit: TypeAlias = ArrayLike | Sequence[float | None] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Constraint:
    """`lower <= g(params, *args) <= upper`, for `minimize`. Equal sides make an equality.

    `g` returns a real scalar or array. Each side is `None`, a scalar, or an array that fits it.

        on_the_circle = jaxgd.Constraint(lambda p: p @ p, 1, 1)
    """

    g: Callable[..., ArrayLike]
    lower: Limit = None
    upper: Limit = None

    def __post_init__(self) -> None:
        checks.function("a Constraint's g", self.g)
        if self.lower is None and self.upper is None:
            raise ValueError("a Constraint needs lower, upper or both")
        if callable(self.lower) or callable(self.upper):
            raise TypeError("a Constraint's sides must be numbers; move a function into its g")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constraints:
    """All the constraints as one: `lower <= values(params) <= upper`.

    `shapes` says how that vector splits into the caller's arrays.
    """

    staged: Staged
    lower: Vector
    upper: Vector
    shapes: tuple[tuple[int, ...], ...] = static()

    def values(self, params: PyTree) -> Vector:
        return outlined(self.staged)(params)[0]

    def violations(self, values: Vector) -> Vector:
        """How far each of `values` lies outside its limits."""
        return jnp.maximum(jnp.maximum(self.lower - values, values - self.upper), 0)

    def split(self, vector: Vector) -> list[jax.Array]:
        """A vector with an entry for each constraint, in the shapes that the caller's have."""
        ends = list(itertools.accumulate(int(np.prod(shape)) for shape in self.shapes))
        parts = jnp.split(vector, ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]


def as_list(constraints: Constraint | Sequence[Constraint]) -> Sequence[Constraint]:
    """One constraint or several, checked, as a sequence."""
    checked = []
    for constraint in constraints if isinstance(constraints, list | tuple) else [constraints]:
        if not isinstance(constraint, Constraint):
            raise TypeError(
                "constraints must be a jaxgd.Constraint(g, lower, upper) or a list of them, "
                f"got {constraint!r}"
            )
        checked.append(constraint)
    return checked


def stage_constraints(
    given: Sequence[Constraint],
    args: tuple[PyTree, ...],
    layout: Layout,
    params: PyTree,
    dtype: DTypeLike,
) -> Constraints:
    """Trace the constraints into one function that gives a vector of `dtype`."""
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


def _real_array(index: int, out: ArrayLike) -> jax.Array:
    """What constraint number `index` returned, unless it is not one real, floating array."""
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


def _sides(name: str, constraint: Constraint, shape: tuple[int, ...]) -> list[Array]:
    """A constraint's lower and upper limits as vectors, with infinity where it has none."""
    sides, like = [], np.broadcast_to(0.0, shape)
    for side, fill in (("lower", -np.inf), ("upper", np.inf)):
        (limit,) = spread(f"the {side} side of {name}", getattr(constraint, side), like, fill)
        xp = np if isinstance(limit, np.ndarray) else jnp
        sides.append(xp.broadcast_to(limit, shape).ravel())
    if all(isinstance(side, np.ndarray) for side in sides):
        check_order(f"the limits of {name} leave no room", *sides)
    return sides


def _joined(parts: Sequence[Array], dtype: DTypeLike) -> Vector:
    xp = np if all(isinstance(x, np.ndarray) for x in parts) else jnp
    return in_dtype(xp.concatenate(parts), dtype)

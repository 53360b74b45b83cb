"""The operations that read whole rows of an array, computed from those rows alone."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._jax.jaxprs import JaxprEqn, array_type

_MODES = lax.GatherScatterMode
_SPARSE_PRODUCT = "bcoo_dot_general"


class RowGather(NamedTuple):
    """An operation on a table, taken apart.

    Attributes:
        source: The rows to fetch, as a vector of valid row numbers.
        counts: Whether each gets a gradient. As in JAX, one whose id was out of range does not,
            unless the operation clips its ids.
        finish: From the fetched rows to the operation's result.
    """

    source: jax.Array
    counts: jax.Array
    finish: Callable[[jax.Array], jax.Array]


def rows_read(equation: JaxprEqn, operand: int) -> int | None:
    """How many whole rows of an operand an equation reads, or `None` if it does something else."""
    name, params = equation.primitive.name, equation.params
    shape = array_type(equation.invars[operand]).shape
    one_row = (1, *shape[1:])
    if name == _SPARSE_PRODUCT and operand == 2:
        (contracted, batch), places = params["dimension_numbers"], array_type(equation.invars[1])
        axes = len(params["lhs_spinfo"].shape)
        is_plain = axes <= 2 and places.shape[1:] == (axes,) and not batch[0]
        return places.shape[0] if is_plain and tuple(contracted[1]) == (0,) else None
    if operand != 0 or name not in ("gather", "dynamic_slice", "slice"):
        return None
    if name != "gather":
        is_strided = name == "slice" and any(x != 1 for x in params["strides"] or ())
        return 1 if array_type(equation.outvars[0]).shape == one_row and not is_strided else None
    numbers = params["dimension_numbers"]
    is_by_row = 0 in numbers.start_index_map and not numbers.operand_batching_dims
    if is_by_row and tuple(params["slice_sizes"]) == one_row and params["mode"] != _MODES.ONE_HOT:
        return math.prod(array_type(equation.invars[1]).shape[:-1])
    return None


def taken_apart(equation: JaxprEqn, others: Sequence[jax.Array], length: int) -> RowGather:
    """An equation that `rows_read` accepts, given its other operands and its table's length."""
    name = equation.primitive.name
    if name == "gather":
        return _gather(equation, others[0], length)
    if name == _SPARSE_PRODUCT:
        return _sparse_product(equation, others[0], others[1], length)
    start = equation.params["start_indices"][0] if name == "slice" else others[0]
    source, _ = _clipped(jnp.reshape(start, 1), length)
    return RowGather(source, jnp.ones(1, bool), lambda rows: rows)


def _gather(equation: JaxprEqn, indices: jax.Array, length: int) -> RowGather:
    params = equation.params
    numbers, mode = params["dimension_numbers"], params["mode"]
    starts = dict(
        zip(numbers.start_index_map, indices.reshape(-1, indices.shape[-1]).T, strict=True)
    )
    source, inside = _clipped(starts.pop(0), length)
    for start in starts.values():  # a whole row fits only from column 0
        inside &= start == 0

    def finish(rows: jax.Array) -> jax.Array:
        if mode == _MODES.FILL_OR_DROP:
            rows = where_row(inside, rows, jnp.asarray(params["fill_value"], rows.dtype))
        sizes = enumerate(params["slice_sizes"])
        kept = [size for axis, size in sizes if axis not in numbers.collapsed_slice_dims]
        rows = rows.reshape(*indices.shape[:-1], *kept)
        return jnp.moveaxis(rows, tuple(range(indices.ndim - 1, rows.ndim)), numbers.offset_dims)

    return RowGather(source, inside | (mode == _MODES.CLIP), finish)


def _sparse_product(
    equation: JaxprEqn, values: jax.Array, places: jax.Array, length: int
) -> RowGather:
    """A BCOO vector or matrix times a table. An entry whose place is out of range is padding."""
    (((axis,), _), _), shape = (
        equation.params["dimension_numbers"],
        equation.params["lhs_spinfo"].shape,
    )
    result = array_type(equation.outvars[0])
    places = _wide_enough(places)
    places = jnp.where(places < 0, places + jnp.array(shape, places.dtype), places)
    source, inside = _clipped(places[:, axis], length)
    if len(shape) == 2:
        target, is_entry = _clipped(places[:, 1 - axis], shape[1 - axis])
        inside &= is_entry

    def finish(rows: jax.Array) -> jax.Array:
        factors = values.astype(result.dtype).reshape(-1, *[1] * (rows.ndim - 1))
        terms = where_row(inside, factors, 0) * where_row(inside, rows.astype(result.dtype), 0)
        if len(shape) == 1:
            return terms.sum(0)
        return jnp.zeros(result.shape, result.dtype).at[target].add(terms)

    return RowGather(source, inside, finish)


def where_row(chosen: jax.Array, rows: jax.Array, other: jax.Array | float) -> jax.Array:
    """`rows`, with `other` in place of each that is not `chosen`."""
    return jnp.where(chosen.reshape(-1, *[1] * (rows.ndim - 1)), rows, other)


def after_reading(ids: jax.Array, numbers: jax.Array) -> jax.Array:
    """`ids`, which must not be negative, made to depend on `numbers`.

    No id changes, but XLA cannot know that, so it reads the numbers before it uses the ids.
    """
    return jnp.maximum(ids, -jnp.isnan(numbers).any().astype(ids.dtype))


def _clipped(ids: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """The nearest valid row numbers, and whether each id was one."""
    ids = _wide_enough(ids)
    nearest = jnp.clip(ids, 0, length - 1)
    return nearest.astype(jnp.int32), nearest == ids


def _wide_enough(ids: jax.Array) -> jax.Array:
    return ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids

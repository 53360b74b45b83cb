"""Rows of the Gram matrix: the weighted products of a few learners with every learner."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._jax.products import dot, sum_by_cell
from jaxgd.boosting._engine.parts import Part, Parts, Splines, lines_of

_STRETCH_ROWS, _STRETCH_ENTRIES = 2**15, 2**18


def bounds(parts: Parts) -> list[int]:
    """Where each part begins, and the last one ends, with their coefficients end to end."""
    return [0, *itertools.accumulate(part.count * part.width for part in parts)]


def parts_with_rows(parts: Parts) -> int:
    """How many parts have rows in the matrix. They are the first: the lines and plain splines."""
    return 1 + sum(isinstance(part, Splines) for part in parts)


def for_lines(gram: jax.Array, parts: Parts, share: jax.Array, chosen: jax.Array) -> jax.Array:
    """`gram` with the rows of the `chosen` linear learners filled in."""
    lines, rows = lines_of(parts), len(share)
    # A stretch of rows at a time, so that no temporary grows with X.
    length = min(rows, _STRETCH_ROWS, max(512, _STRETCH_ENTRIES // len(lines.values)))

    def add_stretch(i: jax.Array, sums: jax.Array) -> jax.Array:
        first = jnp.minimum(i * length, rows - length)  # the last stretch overlaps the one before
        new = first + jnp.arange(length) >= i * length
        values = lax.dynamic_slice_in_dim(lines.values, first, length, axis=1)
        curves = (values[chosen] - lines.centre[chosen, None]) * lines.scale[chosen, None]
        weighted = new * lax.dynamic_slice_in_dim(share, first, length) * curves
        return sums + dot(weighted.astype(values.dtype), values.T)

    def with_blocks(part: Part) -> jax.Array:
        return lax.map(lambda i: part.correlate(share * lines.curve(i, jnp.ones(1))), chosen)

    zero = jnp.zeros((len(chosen), len(lines.values)))
    sums = lax.fori_loop(0, -(-rows // length), add_stretch, zero)
    products = [(sums - lines.centre * sums[:, :1]) * lines.scale, *map(with_blocks, parts[1:])]
    joined = jnp.hstack([x.reshape(len(chosen), -1) for x in products])
    return gram.at[chosen].set(joined.astype(gram.dtype))


def for_block(
    gram: jax.Array,
    parts: Parts,
    share: jax.Array,
    known: jax.Array,
    j: jax.Array,
    k: int,
) -> jax.Array:
    """`gram` with the rows of block j of part k filled in. It holds the `known` ones already."""
    lines, own, starts, with_rows = lines_of(parts), parts[k], bounds(parts), parts_with_rows(parts)
    assert isinstance(own, Splines)
    width, weighted, cell = own.width, own.powers(j) * share[:, None], own.cell[j]
    first = starts[k] + j * width

    def with_line(i: jax.Array) -> jax.Array:
        terms = weighted * lines.curve(i, jnp.ones(1))[:, None]
        return own.from_moments(j, sum_by_cell(terms, cell, own.cells))

    def with_blocks(other: Splines, start: int) -> jax.Array:
        def compute(i: jax.Array) -> jax.Array:
            terms = weighted[:, :, None] * other.powers(i)[:, None, :]
            moments = sum_by_cell(terms, other.cell[i] * own.cells + cell, other.cells * own.cells)
            moments = moments.reshape(other.cells, own.cells, *terms.shape[1:])
            half = own.from_moments(j, moments.transpose(1, 2, 0, 3).reshape(own.cells, -1, flat))
            return other.from_moments(i, half.T.reshape(other.cells, -1, width))

        def one(i: jax.Array) -> jax.Array:
            corner, shape = (start + i * other.width, first), (other.width, width)
            return lax.cond(
                known[corner[0]],  # the matrix is symmetric
                lambda: lax.dynamic_slice(gram, corner, shape).astype(share.dtype),
                lambda: compute(i),
            )

        flat = other.cells * (other.degree + 1)
        return lax.map(one, jnp.arange(other.count)).reshape(-1, width)

    def with_others(other: Part) -> jax.Array:
        moments = other.correlate_by_cell(weighted, cell, own.cells)
        return own.from_moments(j, moments.reshape(*moments.shape[:2], -1)).T

    products = [lax.map(with_line, jnp.arange(lines.count))]
    products += [
        with_blocks(part, start)
        for part, start in zip(parts, starts[:-1], strict=True)
        if isinstance(part, Splines)
    ]
    products += map(with_others, parts[with_rows:])
    rows = jnp.vstack(products).T.astype(gram.dtype)
    return lax.dynamic_update_slice_in_dim(gram, rows, first, 0)

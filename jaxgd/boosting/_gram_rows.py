"""Rows of the Gram matrix: the weighted products of a few learners with every learner."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.boosting._parts import Bands, dot, sum_by_cell


def ends(parts: tuple[Any, ...]) -> list[int]:
    """Where each part begins, and the last one ends, with their coefficients end to end."""
    return [0, *itertools.accumulate(part.shape[0] * part.shape[1] for part in parts)]


def for_lines(
    cache: jax.Array, parts: tuple[Any, ...], share: jax.Array, chosen: jax.Array, rows: jax.Array
) -> jax.Array:
    """The cache with the `chosen` linear learners in these `rows`."""
    lines = parts[0]
    curves = (lines.values[chosen] - lines.centre[chosen, None]) * lines.scale[chosen, None]
    weighted = (share * curves).astype(cache.dtype)
    sums = dot(weighted, lines.values.T)
    products = [(sums - lines.centre * sums[:, :1]) * lines.scale]
    products += [lax.map(bands.correlate, weighted * jnp.ones(())) for bands in parts[1:]]
    joined = jnp.hstack([x.reshape(len(chosen), -1) for x in products])
    return cache.at[rows].set(joined.astype(cache.dtype))


def for_block(
    cache: jax.Array,
    parts: tuple[Any, ...],
    share: jax.Array,
    rows: jax.Array,
    j: jax.Array,
    row: jax.Array,
    k: int,
) -> jax.Array:
    """The cache with block j of part k from `row` on. `rows` says what it holds already."""
    lines, own, starts = parts[0], parts[k], ends(parts)
    width, weighted, cell = own.shape[1], own.powers(j) * share[:, None], own.cell[j]

    def with_line(i: jax.Array) -> jax.Array:
        terms = weighted * lines.curve(i, jnp.ones(1))[:, None]
        return own.from_moments(j, sum_by_cell(terms, cell, own.cells))

    def with_blocks(other: Bands, start: int) -> jax.Array:
        def compute(i: jax.Array) -> jax.Array:
            terms = weighted[:, :, None] * other.powers(i)[:, None, :]
            moments = sum_by_cell(terms, other.cell[i] * own.cells + cell, other.cells * own.cells)
            moments = moments.reshape(other.cells, own.cells, *terms.shape[1:])
            half = own.from_moments(j, moments.transpose(1, 2, 0, 3).reshape(own.cells, -1, flat))
            return other.from_moments(i, half.T.reshape(other.cells, -1, width))

        def one(i: jax.Array) -> jax.Array:
            held = rows[start + i * other.shape[1]]
            corner, shape = (held, starts[k] + j * width), (other.shape[1], width)
            return lax.cond(
                held >= 0,  # the matrix is symmetric
                lambda: lax.dynamic_slice(cache, corner, shape).astype(share.dtype),
                lambda: compute(i),
            )

        flat = other.cells * (other.degree + 1)
        return lax.map(one, jnp.arange(other.shape[0])).reshape(-1, width)

    products = [lax.map(with_line, jnp.arange(lines.shape[0]))]
    products += [with_blocks(part, starts[i]) for i, part in enumerate(parts) if i]
    return lax.dynamic_update_slice_in_dim(
        cache, jnp.vstack(products).T.astype(cache.dtype), row, 0
    )

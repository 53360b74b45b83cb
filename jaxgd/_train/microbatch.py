"""A batch's loss and gradient, computed a few rows at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd._core.trees import PyTree, at_least_float32, cast_like, is_inexact, strongly_typed

# `(state, first row, rows)` gives `((value, (state, aux)), gradient or None)`.
Piece = Callable[[PyTree, Any, int], tuple[Any, PyTree]]


def in_pieces(
    evaluate: Piece, state: PyTree, grad_like: PyTree, whole: Any, rows: int, size: int
) -> tuple[Any, PyTree]:
    """What `evaluate` gives for all `rows`, whose `(value, (state, aux))` has the shapes `whole`.

    The model state passes from piece to piece.
    """
    count, rest = divmod(rows, size)

    def add(carry: Any, first: Any, size: int) -> tuple[Any, Any]:
        (value, (state, aux)), grad = evaluate(carry[0], first, size)
        total = jax.tree.map(lambda a, b: a + b.astype(a.dtype) * (size / rows), carry[1], grad)
        return (cast_like(strongly_typed(state), carry[0]), total), strongly_typed((value, aux))

    state = jax.tree.map(lambda x, new: x.astype(jnp.result_type(x, new)), state, whole[1][0])
    carry = state, jax.tree.map(lambda x: at_least_float32(jnp.zeros_like(x)), grad_like)
    firsts = jnp.arange(count, dtype=jnp.int32) * size
    carry, seen = jax.lax.scan(lambda carry, first: add(carry, first, size), carry, firsts)
    last: list[Any] = []
    if rest:
        carry, *last = add(carry, count * size, rest)

    def joined(like: Any, pieces: jax.Array, *last: jax.Array) -> jax.Array:
        if pieces.shape[1:] != like.shape:  # it has an entry for each row
            if pieces.size + sum(x.size for x in last) != like.size:
                raise ValueError(
                    "with microbatch, an entry of aux must have a fixed shape or one axis of rows, "
                    f"got {like.shape} for {rows} rows and {pieces.shape[1:]} for {size}"
                )
            axis = next(i for i, n in enumerate(like.shape) if pieces.shape[1:][i : i + 1] != (n,))
            shape = *like.shape[:axis], -1, *like.shape[axis + 1 :]
            stacked = jnp.moveaxis(pieces, 0, axis).reshape(shape)
            return jnp.concatenate([stacked, *(x.reshape(shape) for x in last)], axis)
        if not (is_inexact(pieces) or is_metric(like)):
            return last[0] if last else pieces[-1]
        mean = at_least_float32(pieces).sum(0) * (size / rows)
        mean += sum(x * (rest / rows) for x in last)
        return mean.astype(like.dtype) if is_inexact(pieces) else mean

    value, aux = jax.tree.map(joined, (whole[0], whole[1][1]), seen, *last)
    return (value, (carry[0], aux)), cast_like(carry[1], grad_like)


def is_metric(leaf: Any) -> bool:
    """Whether a leaf of the aux is averaged into the history."""
    kinds = jnp.floating, jnp.integer, jnp.bool_
    return leaf.shape == () and any(jnp.issubdtype(leaf.dtype, kind) for kind in kinds)

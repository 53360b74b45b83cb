"""Evaluate a loss on a batch piece by piece, and join the results into the whole batch's."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.scalars import is_metric
from jaxgd._core.trees import (
    PyTree,
    at_least_float32,
    cast_like,
    is_inexact,
    is_key_dtype,
    strongly_typed,
)
from jaxgd._jax.dependence import trace_dependence
from jaxgd._train.loss import Batch, Evaluation, TableRows

# From the model state, some rows as the loss gets them, and a key.
Evaluate = Callable[[PyTree, PyTree, jax.Array | None], Evaluation]


class _Totals(NamedTuple):
    state: PyTree
    grad: PyTree


class Pieces:
    """A batch in pieces of `size` rows and a shorter last one.

    The model state passes from piece to piece, and each piece has its own key. `forward` is traced
    but never run, to show what shapes the joined results must have. It sees the whole batch, unless
    it `gives_scalars` alone.
    """

    def __init__(
        self,
        forward: Evaluate,
        state: PyTree,
        batch: Batch,
        key: jax.Array | None,
        size: int,
        gives_scalars: bool = False,
    ) -> None:
        self._state, self._batch, self._key, self._size = state, batch, key, size
        self._count, self._rest = divmod(batch.size, size)
        rows = size if gives_scalars else None
        self._whole = trace_dependence(
            lambda leaves: forward(state, batch.schema.batch(leaves, 0, rows), key), batch.leaves
        )
        self._constants = self._whole.shapes.aux
        aux = self._whole.shapes.aux, self._whole.depends.aux
        if not gives_scalars and any(jax.tree.leaves(jax.tree.map(_is_constant, *aux))):
            # XLA drops all of this but those entries, which read no row.
            self._constants = strongly_typed(forward(state, batch.whole(), key).aux)

    def evaluate(self, evaluate: Evaluate, grad_like: PyTree = None) -> Evaluation:
        """What `evaluate` gives for all rows. `grad_like` has the shapes of any gradient."""
        size, rest, whole = self._size, self._rest, self._whole.shapes

        def add_piece(totals: _Totals, first: jax.Array | int, rows: int) -> tuple[_Totals, PyTree]:
            key = None if self._key is None else jax.random.fold_in(self._key, first)
            seen = evaluate(totals.state, self._batch.piece(first, rows), key)
            share = rows / self._batch.size if seen.weight is None else seen.weight
            grad = jax.tree.map(
                lambda a, b: a + (b.astype(a.dtype) * share).astype(a.dtype), totals.grad, seen.grad
            )
            state = cast_like(strongly_typed(seen.state), totals.state)
            return _Totals(state, grad), strongly_typed(seen._replace(state=None, grad=None))

        totals = _Totals(
            jax.tree.map(
                lambda x, new: x.astype(jnp.result_type(x, new)), self._state, whole.state
            ),
            jax.tree.map(lambda x: at_least_float32(jnp.zeros_like(x)), grad_like),
        )
        firsts = jnp.arange(self._count, dtype=jnp.int32) * size
        totals, full = lax.scan(
            lambda totals, first: add_piece(totals, first, size), totals, firsts
        )
        stacks = [full]
        if rest:
            totals, last = add_piece(totals, self._count * size, rest)
            stacks.append(jax.tree.map(lambda x: x[None], last))
        return self._joined(stacks, totals, grad_like)

    def _joined(self, stacks: list[Evaluation], totals: _Totals, grad_like: PyTree) -> Evaluation:
        """`stacks` has the full pieces, and any short one. Their leaves have an axis of pieces."""
        weight, grad = None, totals.grad
        weights = [x.weight for x in stacks if x.weight is not None]
        shares: list[jax.Array | float]
        if not weights:
            shares = [rows / self._batch.size for rows in (self._size, self._rest) if rows]
        else:
            weight = jnp.concatenate(weights).sum()
            divisor = jnp.where(weight == 0, 1, weight)
            shares = [x / divisor for x in weights]
            grad = jax.tree.map(lambda x: x / divisor, grad)

        def entry(
            path: PyTree,
            like: jax.ShapeDtypeStruct,
            reads_rows: bool,
            constant: PyTree,
            *pieces: jax.Array,
        ) -> jax.Array:
            name = "aux" + jax.tree_util.keystr(path)
            if _is_constant(like, reads_rows) and isinstance(constant, jax.Array):
                return constant
            if pieces[0].shape[1:] != like.shape:
                return _concatenated(name, like, pieces)
            if is_count(like, reads_rows):
                return jnp.concatenate(pieces).sum(0, dtype=like.dtype)
            if is_inexact(pieces[0]) or is_metric(like):
                return _mean(pieces, shares)
            if reads_rows and not is_key_dtype(like.dtype):
                raise ValueError(
                    f"with microbatch, {name} cannot be put together from the pieces of a batch: "
                    "it is an array of booleans. Return one entry for each row, or counts."
                )
            return pieces[-1][-1]

        shapes, reads_rows = self._whole.shapes.aux, self._whole.depends.aux
        return Evaluation(
            value=_mean([x.value for x in stacks], shares),
            state=totals.state,
            aux=jax.tree.map_with_path(
                entry, shapes, reads_rows, self._constants, *(x.aux for x in stacks)
            ),
            grad=cast_like(grad, grad_like),
            weight=weight,
            row_grads=stacks[0].row_grads and _joined_rows([x.row_grads for x in stacks], shares),
        )


def is_count(like: jax.ShapeDtypeStruct, reads_rows: bool) -> bool:
    """Whether an entry of the aux that has a fixed shape is added up over the pieces."""
    return reads_rows and jnp.issubdtype(like.dtype, jnp.integer)


def _is_constant(like: jax.ShapeDtypeStruct, reads_rows: bool) -> bool:
    """Whether an entry of the aux is integers that need no row's values, as `len(batch)` is."""
    return not reads_rows and jnp.issubdtype(like.dtype, jnp.integer)


def _mean(stacks: PyTree, shares: list[jax.Array | float]) -> jax.Array:
    """The mean over stacks of pieces. Each stack has one share for all, or one for each."""
    total: jax.Array | int = 0
    for stack, share in zip(stacks, shares, strict=True):
        total += _scaled(stack, share).sum(0)
    return jnp.asarray(total, stacks[0].dtype if is_inexact(stacks[0]) else None)


def _scaled(stack: jax.Array, share: jax.Array | float) -> jax.Array:
    share = share if isinstance(share, float) else share.reshape(-1, *[1] * (stack.ndim - 1))
    return at_least_float32(stack) * share


def _joined_rows(stacks: PyTree, shares: list[jax.Array | float]) -> dict[int, TableRows]:
    """For each table, the gathered rows of all pieces end to end, each with its piece's share."""
    joined = {}
    for table in stacks[0]:
        parts = [x[table] for x in stacks]
        values = [_scaled(x.values, share) for x, share in zip(parts, shares, strict=True)]
        joined[table] = TableRows(
            jnp.concatenate([x.ids.ravel() for x in parts]),
            jnp.concatenate([lax.collapse(x, 0, 2) for x in values]),
        )
    return joined


def _concatenated(
    name: str, like: jax.ShapeDtypeStruct, stacks: tuple[jax.Array, ...]
) -> jax.Array:
    """An entry that has a value for each row, along whichever of its axes that is."""
    piece_shape = stacks[0].shape[1:]
    if sum(x.size for x in stacks) != like.size:
        raise ValueError(
            f"with microbatch, an entry of aux must have a fixed shape or one axis of rows, got "
            f"{like.shape} for the batch and {piece_shape} for a piece, in {name}"
        )
    axis = next(i for i, n in enumerate(like.shape) if piece_shape[i : i + 1] != (n,))
    shape = *like.shape[:axis], -1, *like.shape[axis + 1 :]
    full = jnp.moveaxis(stacks[0], 0, axis).reshape(shape)
    return jnp.concatenate([full, *(x.reshape(shape) for x in stacks[1:])], axis)

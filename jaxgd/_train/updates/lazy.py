"""The update of `rules.lazy`, which reads and writes only the rows of a table that a batch uses."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxgd._core.trees import PyTree, at_least_float32
from jaxgd._jax.tables import TracedLoss
from jaxgd._train.loss import Batch, Evaluation, Loss, TableRows
from jaxgd._train.pieces import Pieces
from jaxgd._train.state import TrainState
from jaxgd._train.updates import advice
from jaxgd._train.updates.dense import DenseUpdate
from jaxgd._train.updates.microbatch import MicrobatchUpdate
from jaxgd._train.updates.row_rule import RowRule


@dataclasses.dataclass(frozen=True)
class LazyUpdate:
    """One step of the rule on the rows that the loss gathered, and on all other leaves.

    Attributes:
        explains: Whether to warn of a large leaf that is no table.
    """

    rule: optax.GradientTransformation
    microbatch: int | None = None
    explains: bool = True
    kind = "lazy"

    def __call__(
        self, old: TrainState, loss: Loss, batch: Batch, key: jax.Array | None
    ) -> tuple[TrainState, Evaluation]:
        size = min(batch.size, self.microbatch or batch.size)
        first = batch.whole() if size == batch.size else batch.piece(0, size)
        traced = _traced(loss, old.params, old.state, first, key)
        if self.explains:
            advice.explain_dense_leaves(traced, old.params)
        if not traced.tables:
            dense = (
                DenseUpdate(self.rule) if size == batch.size else MicrobatchUpdate(self.rule, size)
            )
            return dense(old, loss, batch, key)
        if old.average is not None:
            raise ValueError(
                "average cannot be used with lazy: the mean of a table moves in every row at every "
                "step. Leave one of them out; a rate that decays to zero does much the same."
            )
        if size == batch.size:
            seen = loss.weighed(_by_rows(traced, traced.tables, old.params), old.state, first)
        else:
            seen = _in_pieces(traced.tables, old, loss, batch, key, size)
        return self._applied(
            old, seen._replace(row_grads=batch.placement.constrain(seen.row_grads))
        )

    def _applied(self, old: TrainState, seen: Evaluation) -> tuple[TrainState, Evaluation]:
        assert seen.row_grads is not None
        leaves, structure = jax.tree.flatten(old.params)
        counts = _distinct_counts(seen.row_grads, leaves)
        rule = RowRule(self.rule, old.params, old.rule_state, counts)
        rows = {i: _summed(x, len(leaves[i]), counts[i]) for i, x in seen.row_grads.items()}
        grads = [
            rows[i].values.astype(leaves[i].dtype) if i in rows else x
            for i, x in enumerate(seen.grad)
        ]
        grad = jax.tree.unflatten(structure, grads)
        new = rule.apply(seen.value, grad, {i: x.ids for i, x in rows.items()})
        return (
            old._replace(params=new.params, rule_state=new.rule_state, state=seen.state),
            seen._replace(grad=grad, row_grads=None, written=new.written),
        )


def _traced(
    loss: Loss, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array | None
) -> TracedLoss:
    leaves, structure = jax.tree.flatten(params)
    return TracedLoss(
        lambda x: loss.evaluate(jax.tree.unflatten(structure, x), state, batch, key), leaves
    )


def _by_rows(traced: TracedLoss, tables: list[int], params: PyTree) -> Evaluation:
    """The loss, whose `grad` is a list of leaves with `None` for each table."""
    (value, (state, aux)), grad, rows = traced.differentiate(jax.tree.leaves(params), tables)
    return Evaluation(
        value, state, aux, grad, row_grads={i: TableRows(*x) for i, x in rows.items()}
    )


def _in_pieces(
    tables: list[int], old: TrainState, loss: Loss, batch: Batch, key: jax.Array | None, size: int
) -> Evaluation:
    """The same for a batch in pieces of at most `size` rows."""

    def evaluate(state: PyTree, piece: PyTree, key: jax.Array | None) -> Evaluation:
        traced = _traced(loss, old.params, state, piece, key)
        if not set(tables) <= set(traced.tables):
            raise ValueError(
                "with lazy and microbatch, the loss must read its tables by rows in every piece, "
                "but it does not in a batch's short last one. Let microbatch divide each batch."
            )
        return loss.weighed(_by_rows(traced, tables, old.params), state, piece)

    pieces = Pieces(functools.partial(loss.value, old.params), old.state, batch, key, size)
    dense = [None if i in tables else x for i, x in enumerate(jax.tree.leaves(old.params))]
    return pieces.evaluate(evaluate, dense)


def _distinct_counts(rows: Mapping[int, TableRows], leaves: list[jax.Array]) -> dict[int, int]:
    """For each table, room for the rows that a batch can read, in the form that `RowRule` needs.

    One more row is always empty, and stands for those that were not read, as in a maximum.
    """
    counts: dict[int, int] = {}
    for index, x in rows.items():
        count = min(len(x.ids), len(leaves[index])) + 1
        while count in (len(leaves[index]), *counts.values()):
            count += 1
        counts[index] = count
    return counts


def _summed(rows: TableRows, length: int, count: int) -> TableRows:
    """`count` rows with rising ids: the sum for each id of a table of this length, then zeros."""
    ids, order = lax.sort_key_val(rows.ids, lax.iota(jnp.int32, len(rows.ids)), is_stable=True)
    places = jnp.cumsum(ids != jnp.append(-1, ids)[:-1], dtype=jnp.int32) - 1
    places = jnp.where(ids < length, places, count)
    past_the_end = length + lax.iota(jnp.int32, count)
    values = at_least_float32(rows.values)[order]
    return TableRows(
        past_the_end.at[places].set(ids, mode="drop", indices_are_sorted=True),
        jax.ops.segment_sum(values, places, count, indices_are_sorted=True),
    )

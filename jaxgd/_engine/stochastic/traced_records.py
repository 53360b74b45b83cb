"""The history and the safeguards of a traced run, as arrays that its scan carries."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.result import History
from jaxgd._core.trees import PyTree, select
from jaxgd._engine.stochastic.records import history_of
from jaxgd._engine.stochastic.step import Outcome


class Seen(NamedTuple):
    """A row for each step of a block."""

    figures: jax.Array
    grad_norms: jax.Array
    spoils_state: jax.Array
    params: PyTree


class TracedRecords(NamedTuple):
    """A row for each record. `sums` holds the rows, then each figure times the rows."""

    sums: jax.Array
    grad_norms: jax.Array
    params: PyTree

    @classmethod
    def blank(cls, count: int, figures: jax.Array, start: PyTree) -> "TracedRecords":
        return cls(
            jnp.zeros((count, 1 + figures.size), figures.dtype),
            jnp.zeros(count, figures.dtype),
            jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), start),
        )

    def add(
        self, numbers: jax.Array, weighted: jax.Array, seen: Seen, stride: int, total: int
    ) -> "TracedRecords":
        """Take in the steps `numbers`. Those from `total` on must weigh nothing."""
        nowhere, record = len(self.sums), numbers // stride + 1
        closes = (numbers < total) & (((numbers + 1) % stride == 0) | (numbers + 1 == total))
        closed = jnp.where(closes, record, nowhere)
        opened = jnp.where(numbers[0] == 0, 0, nowhere)

        def close(records: jax.Array, steps: jax.Array) -> jax.Array:
            return records.at[closed].set(steps, mode="drop")

        sums = self.sums.at[record].add(weighted, mode="drop")
        grad_norms = close(self.grad_norms, seen.grad_norms)
        return TracedRecords(
            sums.at[opened].set(weighted[0], mode="drop"),
            grad_norms.at[opened].set(seen.grad_norms[0], mode="drop"),
            jax.tree.map(close, self.params, seen.params),
        )

    def history(self, stride: int, total: int, outcome: Outcome) -> History:
        marks = jnp.append(jnp.arange(len(self.sums) - 1) * stride, total)
        return history_of(jnp, outcome, marks, *self)


class TracedFallback(NamedTuple):
    """The best of the points at which stretches began, each judged by the stretch's batches."""

    point: PyTree
    score: jax.Array

    def consider(self, point: PyTree, weighted: jax.Array, healthy: jax.Array) -> "TracedFallback":
        rows, loss = lax.stop_gradient(weighted[:, :2].sum(0))
        score = loss / rows
        better = healthy & jnp.isfinite(score) & (score < self.score)
        return select(better, TracedFallback(point, score), self)

"""A stochastic run's records, made from the loop's reports: in NumPy, or in a traced scan."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.result import History
from jaxgd._core.trees import PyTree
from jaxgd._train.loop import BlockReport
from jaxgd._train.microbatch import is_metric

RECENT_STEPS = 32


class Columns(NamedTuple):
    """A row for each record. `sums` holds its rows of data, then each figure times the rows."""

    step: Any
    sums: Any
    gauges: Any
    params: list[Any]


class Records(NamedTuple):
    """Record 0 is the first batch at the start; each later one sums the steps since the last.

    Attributes:
        columns: They have spare rows. Until the run ends, the last record may be off the stride.
        used: The number of records.
        epoch_sums: The rows of the latest epoch, and the sum of their losses.
        last_batches: The same for each of the last few steps.
    """

    columns: Columns
    used: Any
    epoch_sums: Any
    last_batches: Any

    @classmethod
    def blank(cls, xp: Any, room: int, figures: Any, gauges: int, params: list[Any]) -> "Records":
        """From the shapes of a step's figures and of the recorded parameters."""
        whole, real = (np.int64, np.float64) if xp is np else (np.int32, figures.dtype)
        columns = Columns(
            xp.zeros(room, whole),
            xp.zeros((room, 1 + figures.size), real),
            xp.zeros((room, gauges), figures.dtype),
            [xp.zeros((room, *x.shape), x.dtype) for x in params],
        )
        return cls(columns, whole(0), xp.zeros(2, real), xp.zeros((RECENT_STEPS, 2), real))

    @property
    def xp(self) -> Any:
        return np if isinstance(self.epoch_sums, np.ndarray) else jnp

    def add(
        self, first: Any, taken: Any, rows: Any, report: BlockReport, stride: int, epoch_start: Any
    ) -> "Records":
        """Take in `taken` steps from `first` on. `rows` and `report` may go on past those.

        Columns in NumPy are changed in place.
        """
        xp, columns, slots = self.xp, self.columns, len(rows)
        figures, gauges = xp.split(report.rows, [columns.sums.shape[1] - 1], 1)
        rows = xp.asarray(rows, self.epoch_sums.dtype)
        width, most = min(stride, slots), records_touched(slots, stride)
        head = xp.minimum(stride - first % stride, slots)
        edges = xp.clip(head + width * xp.arange(-1, most, dtype=np.int32), 0, taken)
        ends, is_made = edges[1:], edges[:-1] < edges[1:]

        opening = xp.concatenate([xp.ones(1, rows.dtype), figures[0]])
        start = Columns(first, opening, gauges[0], [x[0] for x in report.kept])
        at = xp.maximum(self.used, 1) - ((self.used > 1) & (first % stride > 0))
        if xp is np and at + most > len(columns.step):
            columns = jax.tree.map(lambda x: _lengthened(x, 2 * (at + most)), columns)
        columns = jax.tree.map(
            lambda x, row: _put(x, 0, xp.asarray(row)[None], self.used == 0), columns, start
        )
        sums = _take(columns.sums, at, most) + _sums(rows, figures, head, width, most)
        kept = [x[1 : 1 + most] for x in report.kept]
        new = Columns(first + ends, sums, gauges[ends - 1], kept)
        columns = jax.tree.map(lambda x, rows: _put(x, at, rows, is_made), columns, new)

        since = xp.clip(epoch_start - first, 0, slots)
        earlier = xp.where((epoch_start < first) | (taken == 0), self.epoch_sums, 0)
        places = taken + xp.arange(-RECENT_STEPS, 0)
        sizes, losses = (x[xp.maximum(places, 0)] for x in (rows, figures[:, 0]))
        latest = xp.stack([sizes, sizes * losses], 1)
        older = self.last_batches[xp.minimum(places, -1)]
        return Records(
            columns,
            xp.maximum(self.used, at + is_made.sum(dtype=np.int32)),
            earlier + _sums(rows, figures[:, :1], since, slots, 2)[1],
            xp.where(places[:, None] < 0, older, latest),
        )

    def trimmed(self, used: int) -> "Records":
        return self._replace(columns=jax.tree.map(lambda x: x[:used], self.columns))

    def coarsened(self, stride: int) -> "Records":
        """NumPy records, merged down to those that a larger stride would have made."""
        if not self.used:
            return self
        columns = self.trimmed(self.used).columns
        on_stride = columns.step % stride == 0
        on_stride[[0, -1]] = True
        kept = np.flatnonzero(on_stride)
        sums = np.add.reduceat(columns.sums, np.append(0, kept[:-1] + 1))
        merged = jax.tree.map(lambda x: x[kept], columns)._replace(sums=sums)
        return self._replace(columns=merged, used=np.int64(len(kept)))

    @property
    def train_loss(self) -> Any:
        return self.epoch_sums[1] / self.epoch_sums[0]

    def recent_loss(self, steps: Any = None) -> Any:
        """The mean over the last `steps`: by default a tenth of the run, or at most the last 32."""
        xp = self.xp
        if steps is None:
            steps = xp.maximum(self.columns.step[self.used - 1] // 10, 1)
        is_recent = xp.arange(RECENT_STEPS, 0, -1) <= steps
        rows, loss = xp.where(is_recent[:, None], self.last_batches, 0).sum(0)
        return loss / rows

    def history(self, aux: PyTree, params: PyTree) -> History:
        """Of trimmed records. `aux` and `params` give shapes and structures."""
        step, sums, gauges, kept = self.columns
        means = iter((sums[:, 1:] / sums[:, :1]).T)
        value = next(means)
        metrics = jax.tree.map(lambda x: next(means) if is_metric(x) else None, aux)
        evaluations = step
        if next(means, None) is not None:
            trials = self.xp.rint(sums[:, -1]).astype(step.dtype)
            evaluations = step + self.xp.cumsum(trials) - trials[:1]
        params = jax.tree.unflatten(jax.tree.structure(params), kept) if kept else None
        metrics = metrics if jax.tree.leaves(metrics) else None
        return History(step, value, gauges[:, 0], params, evaluations, metrics)


def records_touched(steps: int, stride: int) -> int:
    """The most records that so many steps in a row can fall in."""
    return (steps + stride - 2) // stride + 1


def _sums(rows: Any, figures: Any, head: Any, width: int, count: int) -> Any:
    """The rows, then each figure times them: over the first `head` steps, and each `width` more."""
    if isinstance(rows, np.ndarray):
        edges = np.clip(head + width * np.arange(-1, count), 0, len(rows))
        is_filled, sums = edges[:-1] < edges[1:], np.zeros((count, 1 + figures.shape[1]))
        begins = edges[:-1][is_filled]
        if rows.strides == (0,):  # equal batches are weighted afterwards, in far fewer products
            plain = [np.add.reduceat(x, begins, dtype=float) for x in figures.T]
            sums[is_filled] = np.transpose([np.diff(edges)[is_filled], *plain]) * rows[0]
        else:
            terms = (rows, *(x * rows for x in figures.T))
            sums[is_filled] = np.transpose([np.add.reduceat(x, begins) for x in terms])
        return sums
    # A scatter would be shorter, but adds in no fixed order on a GPU.
    weighted = jnp.column_stack([rows, figures * rows[:, None]])
    room = jnp.zeros(((count + 1) * width, weighted.shape[1]), weighted.dtype)
    shifted = lax.dynamic_update_slice_in_dim(room, weighted, width - head, 0)
    return shifted.reshape(count + 1, width, -1).sum(1)[:count]


def _take(x: Any, at: Any, count: int) -> Any:
    return (
        x[at : at + count] if isinstance(x, np.ndarray) else lax.dynamic_slice_in_dim(x, at, count)
    )


def _put(x: Any, at: Any, rows: Any, where: Any) -> Any:
    shape = -1, *[1] * (x.ndim - 1)
    if isinstance(x, np.ndarray):
        np.copyto(x[at : at + len(rows)], rows, where=np.reshape(where, shape))
        return x
    rows = jnp.where(jnp.reshape(where, shape), rows, _take(x, at, len(rows))).astype(x.dtype)
    return lax.dynamic_update_slice_in_dim(x, rows, at, 0)


def _lengthened(x: np.ndarray, length: int) -> np.ndarray:
    longer = np.zeros((length, *x.shape[1:]), x.dtype)  # untouched pages take no memory
    longer[: len(x)] = x
    return longer

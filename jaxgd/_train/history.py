"""A stochastic run's records, made from the loop's reports: in NumPy, or in a traced scan."""

from types import ModuleType
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.result import History
from jaxgd._core.scalars import is_metric
from jaxgd._core.trees import PyTree, Shaped
from jaxgd._train.loop import BlockReport

RECENT_STEPS = 32

# An array or a number: NumPy's in an eager run, and traced in a transformed one. The same code
# serves both, through `xp`, which is NumPy or `jax.numpy`.
Values: TypeAlias = PyTree


class Columns(NamedTuple):
    """A row for each record.

    Attributes:
        sums: The total weight of its batches, then each of `Outcome.scalars` times the weight. A
            batch's weight is its rows, unless the caller gives `weight`.
        diagnostics: Those of its last step, as in `BlockReport.table`.
    """

    step: Values
    sums: Values
    diagnostics: Values
    params: list[Values]


class Records(NamedTuple):
    """Record 0 is the first batch at the start; each later one sums the steps since the last.

    Attributes:
        columns: They have spare rows. Until the run ends, the last record may be off the stride.
        used: The number of records.
        epoch_sums: The weight of the latest epoch, and the weighted sum of its losses.
        last_batches: The same for each of the last few steps.
        seconds: In an eager run, how long it had taken at each record. See `set_seconds`.
    """

    columns: Columns
    used: Values
    epoch_sums: Values
    last_batches: Values
    seconds: Values = None

    @classmethod
    def blank(
        cls,
        xp: ModuleType,
        room: int,
        scalars: Shaped,
        diagnostics: int,
        params: list[jax.ShapeDtypeStruct],
    ) -> "Records":
        """No records, with `room` for so many, from the shapes of what each is to hold."""
        whole, real = (np.int64, np.float64) if xp is np else (np.int32, scalars.dtype)
        columns = Columns(
            xp.zeros(room, whole),
            xp.zeros((room, 1 + scalars.size), real),
            xp.zeros((room, diagnostics), scalars.dtype),
            [xp.zeros((room, *x.shape), x.dtype) for x in params],
        )
        seconds = np.zeros(room) if xp is np else None
        return cls(columns, whole(0), xp.zeros(2, real), xp.zeros((RECENT_STEPS, 2), real), seconds)

    @property
    def xp(self) -> ModuleType:
        return np if isinstance(self.epoch_sums, np.ndarray) else jnp

    def add(
        self,
        first: Values,
        taken: Values,
        weights: Values,
        report: BlockReport,
        stride: int,
        epoch_start: Values,
    ) -> "Records":
        """The records after `taken` more steps, from step `first` on.

        `weights` and `report` may go on past those steps. Columns in NumPy are changed in place.
        """
        xp, columns, seconds = self.xp, self.columns, self.seconds
        weights = xp.asarray(weights, self.epoch_sums.dtype)
        scalars, diagnostics = xp.split(report.table, [columns.sums.shape[1] - 1], 1)
        # The steps fall into at most `count` records: `head` in the first, and `width` in others.
        width, count = min(stride, len(weights)), records_touched(len(weights), stride)
        head = xp.minimum(stride - first % stride, len(weights))
        edges = xp.clip(head + width * xp.arange(-1, count, dtype=np.int32), 0, taken)
        ends, has_steps = edges[1:], edges[:-1] < edges[1:]

        continues_last = (self.used > 1) & (first % stride > 0)
        at = xp.maximum(self.used, 1) - continues_last
        if xp is np and at + count > len(columns.step):
            room = 2 * (at + count)
            columns, seconds = jax.tree.map(lambda x: _lengthened(x, room), (columns, seconds))
        first_sums = xp.concatenate([xp.ones(1, weights.dtype), scalars[0]])
        if report.weights is not None:  # a first batch of no weight has no mean
            first_sums = first_sums * (weights[0] != 0)
        opening = Columns(first, first_sums, diagnostics[0], [x[0] for x in report.params])
        columns = jax.tree.map(
            lambda x, row: _put(x, 0, xp.asarray(row)[None], self.used == 0), columns, opening
        )
        sums = _take(columns.sums, at, count) + _sums(weights, scalars, head, width, count)
        params = [x[1 : 1 + count] for x in report.params]
        new = Columns(first + ends, sums, diagnostics[ends - 1], params)
        return Records(
            columns=jax.tree.map(lambda x, rows: _put(x, at, rows, has_steps), columns, new),
            used=xp.maximum(self.used, at + has_steps.sum(dtype=np.int32)),
            epoch_sums=self._epoch_sums(epoch_start - first, taken, weights, scalars[:, :1]),
            last_batches=self._last_batches(taken, weights, scalars[:, 0]),
            seconds=seconds,
        )

    def set_seconds(self, steps: tuple[int, int], seconds: tuple[float, float]) -> None:
        """Time the records of a chunk, from its `steps` and `seconds` at both ends.

        Nothing reads the clock inside a compiled loop, so the steps count as equally long.
        """
        recorded = self.columns.step[: self.used]
        new = slice(recorded.searchsorted(steps[0], "right"), self.used)
        self.seconds[new] = np.interp(recorded[new], steps, seconds)

    @property
    def elapsed(self) -> float:
        """The seconds up to the last record, or 0 if they are not known."""
        return float(np.nan_to_num(self.seconds[self.used - 1])) if self.used else 0.0

    def _epoch_sums(self, since: Values, taken: Values, weights: Values, losses: Values) -> Values:
        """`epoch_sums` after more steps, of which number `since` has begun the latest epoch."""
        xp, length = self.xp, len(weights)
        earlier = xp.where((since < 0) | (taken == 0), self.epoch_sums, 0)
        return earlier + _sums(weights, losses, xp.clip(since, 0, length), length, 2)[1]

    def _last_batches(self, taken: Values, weights: Values, losses: Values) -> Values:
        """`last_batches` after `taken` more steps."""
        xp = self.xp
        indices = taken + xp.arange(-RECENT_STEPS, 0)  # a negative one is of an earlier step
        weights, losses = (x[xp.maximum(indices, 0)] for x in (weights, losses))
        latest = xp.stack([weights, weights * losses], 1)
        return xp.where(indices[:, None] < 0, self.last_batches[xp.minimum(indices, -1)], latest)

    def trimmed(self, used: int) -> "Records":
        """The same records without spare rows."""
        columns, seconds = jax.tree.map(lambda x: x[:used], (self.columns, self.seconds))
        return self._replace(columns=columns, seconds=seconds)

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
        return self._replace(columns=merged, used=np.int64(len(kept)), seconds=self.seconds[kept])

    @property
    def train_loss(self) -> Values:
        """The mean loss of the latest epoch."""
        return self.epoch_sums[1] / self.epoch_sums[0]

    def recent_loss(self, steps: Values = None) -> Values:
        """The mean over the last `steps`: by default a tenth of the run, or at most the last 32."""
        xp = self.xp
        if steps is None:
            steps = xp.maximum(self.columns.step[self.used - 1] // 10, 1)
        is_recent = xp.arange(RECENT_STEPS, 0, -1) <= steps
        weight, loss = xp.where(is_recent[:, None], self.last_batches, 0).sum(0)
        return loss / weight

    def history(self, aux: PyTree, params: PyTree) -> History:
        """Trimmed records as the caller gets them. `aux` and `params` give the structures."""
        step, sums, diagnostics, kept = self.columns
        means = iter((sums[:, 1:] / sums[:, :1]).T)
        value = next(means)
        metrics = jax.tree.map(lambda x: next(means) if is_metric(x) else None, aux)
        evaluations = step
        if next(means, None) is not None:
            trials = self.xp.rint(sums[:, -1]).astype(step.dtype)
            evaluations = step + self.xp.cumsum(trials) - trials[:1]
        params = jax.tree.unflatten(jax.tree.structure(params), kept) if kept else None
        metrics = metrics if jax.tree.leaves(metrics) else None
        return History(
            step, value, diagnostics[:, 0], params, evaluations, metrics, seconds=self.seconds
        )


def records_touched(steps: int, stride: int) -> int:
    """The most records that so many steps in a row can fall in."""
    return (steps + stride - 2) // stride + 1


def _sums(weights: Values, scalars: Values, head: Values, width: int, count: int) -> Values:
    """Rows of `Columns.sums`: one for the first `head` steps, and one for each `width` more."""
    if isinstance(weights, np.ndarray):
        edges = np.clip(head + width * np.arange(-1, count), 0, len(weights))
        is_filled, sums = edges[:-1] < edges[1:], np.zeros((count, 1 + scalars.shape[1]))
        begins = edges[:-1][is_filled]
        if weights.strides == (0,):  # equal batches are weighted afterwards, in far fewer products
            plain = [np.add.reduceat(x, begins, dtype=float) for x in scalars.T]
            sums[is_filled] = np.transpose([np.diff(edges)[is_filled], *plain]) * weights[0]
        else:
            terms = (weights, *(x * weights for x in scalars.T))
            sums[is_filled] = np.transpose([np.add.reduceat(x, begins) for x in terms])
        return sums
    # A scatter would be shorter, but adds in no fixed order on a GPU.
    weighted = jnp.column_stack([weights, scalars * weights[:, None]])
    room = jnp.zeros(((count + 1) * width, weighted.shape[1]), weighted.dtype)
    shifted = lax.dynamic_update_slice_in_dim(room, weighted, width - head, 0)
    return shifted.reshape(count + 1, width, -1).sum(1)[:count]


def _take(x: Values, at: Values, count: int) -> Values:
    """`count` rows of `x`, from row `at` on."""
    return (
        x[at : at + count] if isinstance(x, np.ndarray) else lax.dynamic_slice_in_dim(x, at, count)
    )


def _put(x: Values, at: Values, rows: Values, where: Values) -> Values:
    """`x` with those of `rows` that `where` marks, from row `at` on."""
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

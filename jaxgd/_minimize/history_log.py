"""The history of an ordinary call, gathered on the host from each chunk's records."""

import jax
import numpy as np

from jaxgd._core.recording import default_stride
from jaxgd._core.result import History
from jaxgd._core.trees import total_bytes
from jaxgd._minimize.solver import as_table

CHUNK_RECORDS = 4096
CHUNK_RECORD_BYTES = 2**24


class HistoryLog:
    """Keeps a record at each multiple of `stride`, which doubles unless the caller chose it.

    Attributes:
        step: The last step that has been added.
        stride: The steps from one record to the next.
        chunk_rows: The most records that one chunk may make.
        newest: The records that the last `add` has made, if any.
    """

    def __init__(self, first: History, record_every: int | None) -> None:
        self.step, self.stride = 0, record_every or 1
        self.chunk_rows = max(1, min(CHUNK_RECORDS, CHUNK_RECORD_BYTES // total_bytes(first)))
        self.newest: History | None = None
        self._thins = record_every is None
        self._tables = [as_table(first)]

    @property
    def next_record(self) -> int:
        """The number of the next record, which is due at this multiple of `stride`."""
        return self.step // self.stride + 1

    def add(self, table: History, step: int) -> None:
        """Go on to `step`. `table` begins with the records that have fallen due up to there."""
        self.newest = None
        if count := step // self.stride - self.step // self.stride:
            self.newest = jax.tree.map(lambda x: np.asarray(x)[:count].copy(), table)
            self._tables.append(self.newest)
        if self._thins and (factor := default_stride(step) // self.stride) > 1:
            self._tables = [jax.tree.map(lambda x: x[::factor].copy(), _joined(self._tables))]
            self.stride *= factor
        self.step = step

    def history(self, last: History) -> History:
        """All records so far, ending with `last`, whether or not its step is due for one."""
        table = _joined(self._tables)
        self._tables = [table]
        earlier = table.step < last.step
        return _joined([jax.tree.map(lambda x: x[earlier], table), as_table(last)])


def _joined(tables: list[History]) -> History:
    return tables[0] if len(tables) == 1 else jax.tree.map(lambda *xs: np.concatenate(xs), *tables)

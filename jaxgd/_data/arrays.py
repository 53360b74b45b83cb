"""Blocks of minibatches from arrays: row numbers if the device holds the arrays, else rows."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgd._core.launch import launch
from jaxgd._core.trees import total_bytes
from jaxgd._data import block as blocks
from jaxgd._data import checksums
from jaxgd._data.block import Batches, Block
from jaxgd._data.checksums import Checksum
from jaxgd._data.order import Order
from jaxgd._data.placement import Placement
from jaxgd._data.prefetch import alongside, in_parts
from jaxgd._data.resident import Use, can_be_resident, resident
from jaxgd._data.shards import empty_aligned
from jaxgd._data.sparse import SparseRows
from jaxgd._data.table import Table, check_values, run_dtype

CHECKED_FIRST_BYTES = 2**30  # larger host data is checked as it is read, to spare a whole pass
_INDEXED_AT_ONCE = 2**17
_OPENING_SHARE = 16


class ArraySource:
    position = None  # the step's number says it all

    def __init__(
        self,
        table: Table,
        order: Order,
        words: Any,
        placement: Placement,
        allow_nan: bool,
        use: Use,
    ) -> None:
        self.order, self.schema = order, table.schema
        self.batch_shapes = table.batch_shapes(order.size)
        self._placement, self._allow_nan = placement, allow_nan
        self._words = np.asarray(words)
        self._known_indices = 0, np.empty((0, order.size), np.int32)
        self._is_resident = can_be_resident(table, order.size, placement, use)
        self.table = table if self._is_resident else table.on_host()
        self._checks_late = not (self._is_resident or any(table.schema.sparse)) and (
            placement.spans_processes or total_bytes(table.leaves) > CHECKED_FIRST_BYTES
        )
        if self._is_resident:
            self._held = resident(table, placement)
            self._capacity = blocks.block_steps(order.size, placement.hardware.indexed_rows)
        else:
            room = blocks.block_bytes(placement, table.rows * table.row_bytes)
            if use.hides_reading(table):  # what is left to save is the cost of each block
                room = placement.hardware.block_bytes[1]
            self._capacity = blocks.block_steps(order.size * table.row_bytes, room)

    def check(self) -> None:
        """Refuse missing values, and values that the run's precision cannot hold."""
        if not self._checks_late:
            self.table.check_values(self._allow_nan)
        self.table.check_spread()

    def blocks(self, step: int, stop: int, epoch: int = 0, epoch_start: int = 0) -> Iterator[Block]:
        """The batches of the steps from `step` up to `stop`."""
        order, capacity = self.order, self._capacity
        # A short first block gives the device work while the next is read.
        opening = max(1, capacity // _OPENING_SHARE) if stop - step > capacity else capacity
        count, sample = min(opening, stop - step), self._sample_checksums()
        while count > 0:
            batches = self._read(step, count, capacity)
            yield Block(batches, step, count, order.size, order.tail, order.epoch_steps, sample)
            step += count
            count = min(capacity, stop - step)

    def one_pass(self) -> Iterator[Block]:
        """An epoch in blocks of equal batches; the short batch is a block of its own."""
        order = self.order
        full = order.rows // order.size
        capacity, sample = min(self._capacity, full), self._sample_checksums()
        for first in range(0, full, capacity):
            count = min(capacity, full - first)
            batches = self._read(first, count, capacity)
            yield Block(batches, first, count, order.size, checksums=sample)
        if order.short_size:
            yield Block(self._read(full, 1, 1), full, 1, order.short_size)

    def in_background(self, steps: int) -> bool:
        """Whether a thread should read ahead for a run of this many steps."""
        return not self._is_resident and steps > self._capacity

    def facts(self) -> dict[str, Any]:
        return {
            "data's shape": [list(getattr(x, "matrix", x).shape) for x in self.table.leaves],
            "batch_size": self.order.batch_size,
            "sampling": self.order.sampling,
        }

    def checksums(self) -> tuple[dict[str, Checksum], list[str]]:
        """One for each leaf, by its path, and words for what they leave out."""
        leaves = dict(zip(self.table.paths, self.table.leaves, strict=True))
        sampled = [path for path, x in leaves.items() if checksums.is_sampled(x)]
        sums = {
            path: Checksum().add(x, run_dtype(x), sampled=path in sampled)
            for path, x in leaves.items()
        }
        return sums, [f"more than a sample of {path}, for its size" for path in sampled]

    def _sample_checksums(self) -> tuple[int, ...]:
        """Of a few rows, to notice processes that were each given a part of the data."""
        if not self._placement.spans_processes:
            return ()
        on_host = [x for x in self.table.leaves if isinstance(x, np.ndarray)]
        places = np.linspace(0, self.table.rows - 1, blocks.MAX_CHECKSUMS - 1).astype(int)
        rows = ([x[i : i + 1] for x in on_host] for i in places)
        sparse = Checksum().add_rows(x for x in self.table.leaves if isinstance(x, SparseRows))
        # A process need not hold the rows that it never reads.
        return sparse.whole, *(
            0 if any(np.isnan(x).any() for x in row) else Checksum().add_rows(row).whole
            for row in rows
        )

    def _read(self, first: int, count: int, capacity: int) -> Batches:
        placement, order = self._placement, self.order
        if not self._is_resident:
            indices, width = self._indices(first, count), placement.padded(order.size)
            if width > order.size:
                indices = np.pad(indices, ((0, 0), (0, width - order.size)), mode="edge")
            with self._indexing_ahead(first + count, count):
                take = functools.partial(self._take, first, indices, capacity)
                return blocks.send_rows(placement, width, take, count)
        if placement.hardware.is_host:
            indices = np.zeros((capacity, order.size), np.int32)
            indices[:count] = self._indices(first, count)
        else:
            sizes: Any = {"order": order, "count": capacity}
            indices = launch(_indices_on_device, self._words, np.int32(first), **sizes)
        return Batches(self._held.leaves, placement.put(indices))

    def _indices(self, first: int, count: int) -> np.ndarray:
        """Row numbers, computed for several blocks at once, which costs much less a row."""
        start, known = self._known_indices
        if not start <= first <= start + len(known) - count:
            several = max(1, _INDEXED_AT_ONCE // (self._capacity * self.order.size))
            steps = count * several if count == self._capacity else count
            start, known = self._known_indices = (
                first,
                self.order.indices(self._words, first, steps),
            )
        return known[first - start : first - start + count]

    def _indexing_ahead(self, first: int, count: int) -> contextlib.AbstractContextManager[None]:
        """Copying rows mostly waits for memory, so the next row numbers are found meanwhile."""
        start, known = self._known_indices
        if count < self._capacity or first < start + len(known):
            return contextlib.nullcontext()
        return alongside(lambda: self._indices(first, count))

    def _take(self, first: int, indices: np.ndarray, slots: int, at: slice) -> list[np.ndarray]:
        """The rows `at` of each step's batch."""
        (count, width), chosen = indices[:, at].shape, indices[:, at].astype(np.intp).ravel()
        taken = []
        for path, x in zip(self.table.paths, self.table.leaves, strict=True):
            if isinstance(x, SparseRows):
                sizes = blocks.batch_sizes(self.order, first, len(indices))
                taken.append(x.pack(indices, sizes, slots)[:, at])
                continue
            taken.append(empty_aligned((slots, width, *x.shape[1:]), run_dtype(x)))
            out = taken[-1][:count].reshape(len(chosen), *x.shape[1:])
            copy = functools.partial(self._copy, path, x, chosen, out)
            in_parts(copy, len(chosen), out.nbytes, self._placement)
        return taken

    def _copy(self, path: str, x: Any, chosen: np.ndarray, out: np.ndarray, at: slice) -> None:
        # np.take would first copy the whole of any other array.
        direct = x.flags.c_contiguous and x.flags.aligned and x.dtype == out.dtype
        values = np.take(x, chosen[at], 0, out[at], "clip") if direct else x[chosen[at]]
        if self._checks_late:
            check_values(path, values, self._allow_nan, chosen[at])
        if not direct:
            out[at] = values


def _indices_on_device(words: Any, first: Any, *, order: Order, count: int) -> Any:
    return order.indices(words, first, count)


def in_order(table: Table, batch_size: int, placement: Placement, allow_nan: bool) -> ArraySource:
    """A source that reads `table` from its first row to its last."""
    order = Order(table.rows, batch_size, "sequential")
    source = ArraySource(
        table, order, np.zeros(2, np.uint32), placement, allow_nan, Use(reread=True)
    )
    source.check()
    return source

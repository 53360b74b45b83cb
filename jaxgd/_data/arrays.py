"""Blocks of minibatches from arrays: row numbers if the device holds the arrays, else rows."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgd._core import precision
from jaxgd._core.launch import launch
from jaxgd._core.trees import total_bytes
from jaxgd._data import block as blocks
from jaxgd._data import checksums
from jaxgd._data.block import Batches, Block
from jaxgd._data.order import Order
from jaxgd._data.placement import Placement
from jaxgd._data.prefetch import alongside
from jaxgd._data.resident import Use, can_be_resident, resident
from jaxgd._data.table import Table, check_values, run_dtype

CHECKED_FIRST_BYTES = 2**30  # larger host data is checked as it is read, to spare a whole pass
_INDEXED_AT_ONCE = 2**17
_ROWS_IN_CPU_BLOCK = 2**18
_ROWS_IN_DEVICE_BLOCK = 2**23
_OPENING_SHARE = 16


class ArraySource:
    def __init__(
        self,
        table: Table,
        order: Order,
        words: Any,
        placement: Placement,
        allow_nan: bool,
        use: Use,
    ) -> None:
        self.order, self.structure = order, table.structure
        self._placement, self._allow_nan = placement, allow_nan
        self._words = np.asarray(words)
        self._known_indices = 0, np.empty((0, order.size), np.int32)
        self._is_resident = can_be_resident(table, order.size, placement, use)
        self._table = table if self._is_resident else table.on_host()
        self._checks_late = not self._is_resident and (
            placement.spans_processes or total_bytes(table.leaves) > CHECKED_FIRST_BYTES
        )
        self._given = self._table
        if self._is_resident:
            self._table = resident(table, placement)
            rows = _ROWS_IN_CPU_BLOCK if placement.on_cpu else _ROWS_IN_DEVICE_BLOCK
            self._capacity = blocks.block_steps(order.size, rows)
        else:
            room = blocks.block_bytes(placement, table.rows * table.row_bytes)
            if use.hides_reading(table):  # what is left to save is the cost of each block
                room = max(room, blocks.MAX_CPU_BLOCK_BYTES)
            self._capacity = blocks.block_steps(order.size * table.row_bytes, room)

    @property
    def row_bytes(self) -> int:
        return self._table.row_bytes

    @property
    def stored_bytes(self) -> int:
        return total_bytes(self._table.leaves)

    def check(self) -> None:
        """Refuse missing values, and values that the run's precision cannot hold."""
        if not self._checks_late:
            self._given.check_values(self._allow_nan)
        self._given.check_spread()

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

    def first_batch(self) -> list[np.ndarray]:
        return self.host_rows(self.order.indices(self._words, 0, 1)[0])

    def facts(self) -> dict[str, Any]:
        return {
            "data's shape": [list(x.shape) for x in self._table.leaves],
            "batch_size": self.order.batch_size,
            "sampling": self.order.sampling,
        }

    def checksums(self, whole: bool = False) -> tuple[dict[str, int], list[str]]:
        """One for each leaf, by its path, and words for what they leave out."""
        leaves = dict(zip(self._given.paths, self._given.leaves, strict=True))
        sampled = [path for path, x in leaves.items() if checksums.is_sampled(x)]
        sums = {
            path: checksums.checksum(x, run_dtype(x), sampled=path in sampled)
            for path, x in leaves.items()
        }
        return sums, [f"more than a sample of {path}, for its size" for path in sampled]

    def used(self, step: int, epoch: int) -> None:
        """Nothing: the checksums cover every batch."""

    def _sample_checksums(self) -> tuple[int, ...]:
        """Of a few rows, to notice processes that were each given a part of the data."""
        if not self._placement.spans_processes:
            return ()
        places = np.linspace(0, self._table.rows - 1, blocks.MAX_CHECKSUMS).astype(int)
        rows = ([x[i : i + 1] for x in self._table.leaves] for i in places)
        # A process need not hold the rows that it never reads.
        return tuple(
            0 if any(np.isnan(x).any() for x in row) else checksums.of_rows(row) for row in rows
        )

    def host_rows(self, indices: np.ndarray) -> list[np.ndarray]:
        table = self._given.on_host() if self._placement.on_cpu else self._table
        return [
            precision.narrowed(path, np.asarray(x[indices]))
            for path, x in zip(table.paths, table.leaves, strict=True)
        ]

    def _read(self, first: int, count: int, capacity: int) -> Batches:
        placement, width = self._placement, self._placement.padded(self.order.size)
        if not self._is_resident:
            indices = _widen(np, self._indices(first, count), width)
            with self._indexing_ahead(first + count, count):
                return blocks.send_rows(
                    placement, width, lambda at: self._take(indices[:, at], capacity), count
                )
        if placement.on_cpu:
            indices = np.zeros((capacity, width), np.int32)
            indices[:count] = _widen(np, self._indices(first, count), width)
        else:
            sizes: Any = {"order": self.order, "count": capacity, "width": width}
            indices = launch(_indices_on_device, self._words, np.int32(first), **sizes)
        return Batches(self._table.leaves, placement.block(width, lambda at: [indices[:, at]])[0])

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

    def _take(self, indices: np.ndarray, capacity: int) -> list[np.ndarray]:
        (count, width), chosen = indices.shape, indices.astype(np.intp).ravel()
        taken = []
        for path, x in zip(self._table.paths, self._table.leaves, strict=True):
            rows = blocks.empty_rows((capacity, width, *x.shape[1:]), run_dtype(x))
            out = rows[:count].reshape(len(chosen), *x.shape[1:])
            # np.take would first copy the whole of any other array.
            direct = x.flags.c_contiguous and x.flags.aligned and x.dtype == out.dtype
            values = np.take(x, chosen, axis=0, out=out, mode="clip") if direct else x[chosen]
            if self._checks_late:
                check_values(path, values, self._allow_nan, chosen)
            if not direct:
                out[...] = values
            taken.append(rows)
        return taken


def _indices_on_device(words: Any, first: Any, *, order: Order, count: int, width: int) -> Any:
    return _widen(jnp, order.indices(words, first, count), width)


def _widen(xp: Any, indices: Any, width: int) -> Any:
    missing = width - indices.shape[1]
    return xp.pad(indices, ((0, 0), (0, missing)), mode="edge") if missing else indices


def in_order(table: Table, batch_size: int, placement: Placement, allow_nan: bool) -> ArraySource:
    """A source that reads `table` from its first row to its last."""
    order = Order(table.rows, batch_size, "sequential")
    source = ArraySource(
        table, order, np.zeros(2, np.uint32), placement, allow_nan, Use(reread=True)
    )
    source.check()
    return source

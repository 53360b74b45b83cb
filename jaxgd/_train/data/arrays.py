"""Blocks of minibatches from arrays: row numbers if the device holds the arrays, else rows."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgd._core.trees import total_bytes
from jaxgd._jax.launch import launch
from jaxgd._train.data import block as blocks
from jaxgd._train.data.block import Batches, Block
from jaxgd._train.data.order import Order
from jaxgd._train.data.ordered import OrderedSource
from jaxgd._train.data.prefetch import in_parts
from jaxgd._train.data.resident import Use, can_be_resident, resident
from jaxgd._train.data.sparse import SparseRows
from jaxgd._train.data.table import Table, check_values, run_dtype
from jaxgd._train.devices import checksums
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.placement import Placement
from jaxgd._train.devices.shards import empty_aligned

CHECKED_FIRST_BYTES = 2**30  # larger host data is checked as it is read, to spare a whole pass


class ArraySource(OrderedSource):
    """The `Source` for a pytree of arrays."""

    def __init__(
        self,
        table: Table,
        order: Order,
        words: Any,
        placement: Placement,
        allow_nan: bool,
        use: Use,
    ) -> None:
        self.schema = table.schema
        self.batch_shapes = table.batch_shapes(order.size)
        self._allow_nan = allow_nan
        self._is_resident = can_be_resident(table, order.size, placement, use)
        self.table = table if self._is_resident else table.on_host()
        self._checks_late = not (self._is_resident or any(table.schema.sparse)) and (
            placement.spans_processes or total_bytes(table.leaves) > CHECKED_FIRST_BYTES
        )
        if self._is_resident:
            capacity = blocks.block_steps(order.size, placement.hardware.indexed_rows)
        else:
            room = blocks.block_bytes(placement, table.rows * table.row_bytes)
            if use.hides_reading(table):  # what is left to save is the cost of each block
                room = placement.hardware.block_bytes[1]
            capacity = blocks.block_steps(order.size * table.row_bytes, room)
        super().__init__(order, words, placement, capacity)

    def prepare(self) -> None:
        """Refuse values that are missing or lost in the run, and move what the device holds."""
        if not self._checks_late:
            self.table.check_values(self._allow_nan)
        self.table.check_spread()
        self._held = resident(self.table, self._placement) if self._is_resident else []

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

    def _blocks(self, step: int, stop: int, capacity: int, size: int) -> Iterator[Block]:
        order, sample = self.order, self._sample_checksums()
        for first in range(step, stop, capacity):
            count = min(capacity, stop - first)
            batches = self._read(first, count, capacity)
            yield Block(batches, first, count, size, order.tail, order.epoch_steps, sample)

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
        if self._is_resident and not placement.hardware.is_host:
            sizes: Any = {"order": order, "count": capacity}
            indices = launch(_indices_on_device, self._words, np.int32(first), **sizes)
            return Batches(self._held, placement.put(indices))
        if self._is_resident:
            indices = np.pad(
                order.indices(self._words, first, count), ((0, capacity - count), (0, 0))
            )
            return Batches(self._held, placement.put(indices))
        indices = self._padded_indices(first, count)
        take = functools.partial(self._take, first, indices, capacity)
        return blocks.send_rows(placement, indices.shape[1], take, count)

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

"""Blocks of minibatches from arrays: row numbers if the device holds the arrays, else rows."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgd._core.shards import empty_aligned
from jaxgd._core.trees import total_bytes
from jaxgd._jax.launch import launch
from jaxgd._train.data import block as blocks
from jaxgd._train.data.block import Batches, Block
from jaxgd._train.data.order import Order
from jaxgd._train.data.ordered import OrderedSource
from jaxgd._train.data.permutation import Words
from jaxgd._train.data.prefetch import in_parts
from jaxgd._train.data.resident import Use, can_be_resident, resident
from jaxgd._train.data.sparse import SparseRows
from jaxgd._train.data.table import Table
from jaxgd._train.data.values import check_values, run_dtype
from jaxgd._train.devices import checksums
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.placement import Placement

CHECKED_FIRST_BYTES = 2**30  # larger host data is checked as it is read, to spare a whole pass


class ArraySource(OrderedSource):
    """The `Source` for a pytree of arrays.

    If the device holds the arrays, a block is row numbers. Otherwise the host gathers its rows.
    """

    def __init__(
        self,
        table: Table,
        order: Order,
        seed_words: Words,
        placement: Placement,
        allow_nan: bool,
        use: Use,
    ) -> None:
        self.schema, self.batch_shapes = table.schema, table.batch_shapes(order.size)
        self._allow_nan = allow_nan
        self._is_resident = can_be_resident(table, order.size, placement, use)
        self._resident_leaves: list[jax.Array] = []
        self.table = table if self._is_resident else table.on_host()
        is_gathered = not (self._is_resident or any(table.schema.sparse))
        is_read_in_part = (
            placement.spans_processes or total_bytes(table.leaves) > CHECKED_FIRST_BYTES
        )
        self._checks_as_read = is_gathered and is_read_in_part
        if self._is_resident:
            capacity = blocks.block_steps(order.size, placement.hardware.indexed_rows)
        else:
            room = blocks.block_bytes(placement, table.rows * table.row_bytes)
            if use.hides_reading(table):  # what is left to save is the cost of each block
                room = max(placement.hardware.block_bytes)
            capacity = blocks.block_steps(order.size * table.row_bytes, room)
        super().__init__(order, seed_words, placement, capacity)

    def prepare(self) -> None:
        """Refuse values that are missing or lost in the run, and move what the device holds."""
        if not self._checks_as_read:
            self.table.check_values(self._allow_nan)
        self.table.check_spread()
        if self._is_resident:
            self._resident_leaves = resident(self.table, self._placement)

    def in_background(self, steps: int) -> bool:
        return not self._is_resident and steps > self._capacity

    def facts(self) -> dict[str, Any]:
        leaves = (x.matrix if isinstance(x, SparseRows) else x for x in self.table.leaves)
        return self._facts([x.shape for x in leaves])

    def checksums(self) -> tuple[dict[str, Checksum], list[str]]:
        leaves = dict(zip(self.table.paths, self.table.leaves, strict=True))
        sampled = [path for path, x in leaves.items() if checksums.is_sampled(x)]
        sums = {
            path: Checksum().add(x, run_dtype(x), sampled=path in sampled)
            for path, x in leaves.items()
        }
        return sums, [f"more than a sample of {path}, for its size" for path in sampled]

    def _blocks(self, step: int, stop: int, capacity: int, size: int) -> Iterator[Block]:
        shared = self._checksums_for_processes()
        for first in range(step, stop, capacity):
            count = min(capacity, stop - first)
            yield self._block(self._read(first, count, capacity), first, count, size, shared)

    def _checksums_for_processes(self) -> list[int]:
        """Checksums of a few rows, to notice processes that were each given a part of the data."""
        if not self._placement.spans_processes:
            return []
        leaves = self.table.leaves
        sums = [Checksum().add_rows(x for x in leaves if isinstance(x, SparseRows)).whole]
        for number in np.linspace(0, self.table.rows - 1, blocks.MAX_CHECKSUMS - 1).astype(int):
            row = [x[number : number + 1] for x in leaves if isinstance(x, np.ndarray)]
            # A process need not hold the rows that it never reads.
            is_missing = any(np.isnan(x).any() for x in row)
            sums.append(0 if is_missing else Checksum().add_rows(row).whole)
        return sums

    def _read(self, first: int, count: int, capacity: int) -> Batches:
        placement, order = self._placement, self.order
        if not self._is_resident:
            indices = self._padded_indices(first, count)
            take = functools.partial(self._take, first, indices, capacity)
            return blocks.send_rows(placement, indices.shape[1], take, count)
        if placement.hardware.is_host:
            indices = np.pad(
                order.indices(self._words, first, count), ((0, capacity - count), (0, 0))
            )
        else:
            indices = launch(
                _indices_on_device, self._words, np.int32(first), order=order, count=capacity
            )
        return Batches(self._resident_leaves, placement.put(indices))

    def _take(self, first: int, indices: np.ndarray, capacity: int, at: slice) -> list[np.ndarray]:
        """The rows `at` of each step's batch."""
        (count, width), chosen = indices[:, at].shape, indices[:, at].astype(np.intp).ravel()
        taken = []
        for path, x in zip(self.table.paths, self.table.leaves, strict=True):
            if isinstance(x, SparseRows):
                sizes = blocks.batch_sizes(self.order, first, len(indices))
                taken.append(x.pack(indices, sizes, capacity)[:, at])
                continue
            taken.append(empty_aligned((capacity, width, *x.shape[1:]), run_dtype(x)))
            out = taken[-1][:count].reshape(len(chosen), *x.shape[1:])
            copy = functools.partial(self._copy, path, x, chosen, out)
            in_parts(copy, len(chosen), out.nbytes, self._placement)
        return taken

    def _copy(
        self, path: str, x: np.ndarray, chosen: np.ndarray, out: np.ndarray, at: slice
    ) -> None:
        """Set `out[at]` to the rows `chosen[at]` of `x`."""
        # np.take would first copy the whole of any other array.
        is_direct = x.flags.c_contiguous and x.flags.aligned and x.dtype == out.dtype
        if is_direct:
            values = np.take(x, chosen[at], axis=0, out=out[at], mode="clip")
        else:
            values = x[chosen[at]]
        if self._checks_as_read:
            check_values(path, values, self._allow_nan, chosen[at])
        if not is_direct:
            out[at] = values


def _indices_on_device(words: jax.Array, first: jax.Array, *, order: Order, count: int) -> Words:
    return order.indices(words, first, count)

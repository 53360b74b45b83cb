"""Blocks of minibatches from a data set of rows, in the order that arrays would have."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgd._core import rounding
from jaxgd._core.shards import empty_aligned
from jaxgd._core.trees import total_bytes
from jaxgd._train.data import block as blocks
from jaxgd._train.data.block import Block
from jaxgd._train.data.order import Order
from jaxgd._train.data.ordered import OrderedSource
from jaxgd._train.data.permutation import Words
from jaxgd._train.data.rows import RowReader
from jaxgd._train.data.scope import IsolatedScope, Scope
from jaxgd._train.data.table import Schema, Table
from jaxgd._train.data.values import check_values
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.placement import Placement

COMPARED_ROWS = 1024  # a row may take long to make, as when an image is decoded
_COMPARED_BYTES = 2**26
_ROWS_COMPARED_BY_PROCESSES = 16


def outline(reader: RowReader) -> Table:
    """A table with the data set's shapes and dtypes, which takes no memory."""
    leaves = [np.broadcast_to(x, (reader.length, *x.shape)) for x in reader.example]
    return Table(leaves, reader.paths, Schema(reader.structure, (None,) * len(leaves)))


class RowSource(OrderedSource):
    """The `Source` for `jaxgd.rows`. Each process reads only its share of each batch.

    Args:
        scope: Runs the reading of batches.
        aside: Runs the reading of samples, which must not move the random generators.
    """

    def __init__(
        self,
        reader: RowReader,
        order: Order,
        seed_words: Words,
        placement: Placement,
        *,
        allow_nan: bool,
        scope: Scope,
        aside: IsolatedScope,
    ) -> None:
        self._reader, self._outline, self._allow_nan = reader, outline(reader), allow_nan
        self._scope, self._aside = scope, aside
        self.schema, self.batch_shapes = (
            self._outline.schema,
            self._outline.batch_shapes(order.size),
        )
        capacity = blocks.streamed_block_steps(total_bytes(self.batch_shapes), placement)
        super().__init__(order, seed_words, placement, capacity)
        self._columns = list(map(rounding.StreamedColumns, reader.paths))
        self._block_checksums = self._checksums_for_processes()

    def prepare(self) -> None:
        """Nothing to do: each row is checked as it is read."""

    def in_background(self, steps: int) -> bool:
        return True

    def one_pass(self) -> Iterator[Block]:
        self._scope.begin_pass()
        return super().one_pass()

    def facts(self) -> dict[str, Any]:
        return self._facts([x.shape for x in self._outline.leaves])

    def checksums(self) -> tuple[dict[str, Checksum], list[str]]:
        """Of evenly spaced rows. If those are all the rows, they equal those of arrays."""
        count = min(COMPARED_ROWS, max(2, _COMPARED_BYTES // self._outline.row_bytes))
        sample = dict(zip(self._reader.paths, self._sample(count), strict=True))
        sums = {path: Checksum().add_rows([] if x is None else [x]) for path, x in sample.items()}
        unchecked = [f"{path}, which is random" for path, x in sample.items() if x is None]
        if count < self.order.rows:
            unchecked.append(f"more than {count:,} rows of {self._reader.name}")
        return sums, unchecked

    def _sample(self, count: int) -> list[np.ndarray | None]:
        """Each leaf of evenly spaced rows, or `None` if it differs from one reading to the next."""
        rows = self.order.rows
        numbers = np.linspace(0, rows - 1, min(count, rows)).round().astype(int).tolist()
        once, again = (self._aside.call(self._reader.read, numbers) for _ in range(2))
        return [x if x.tobytes() == y.tobytes() else None for x, y in zip(once, again, strict=True)]

    def _checksums_for_processes(self) -> list[int]:
        """Checksums of a few rows, to notice processes that were each given a part of the data."""
        if not self._placement.spans_processes:
            return []
        sample = self._sample(_ROWS_COMPARED_BY_PROCESSES)[: blocks.MAX_CHECKSUMS - 1]
        sums = [0 if x is None else Checksum().add_rows([x]).whole for x in sample]
        return [self.order.rows, *sums]

    def _blocks(self, step: int, stop: int, capacity: int, size: int) -> Iterator[Block]:
        """Blocks that start at one batch, and grow for as long as they are quick to read."""
        placement, count = self._placement, 1
        while step < stop:
            count, began = min(count, capacity, stop - step), time.perf_counter()
            indices = self._padded_indices(step, count)
            take = functools.partial(self._take, indices, capacity)
            batches = blocks.send_rows(placement, indices.shape[1], take, count)
            is_slow = time.perf_counter() - began > blocks.FILL_SECONDS
            if step + count == stop:
                for columns in self._columns:
                    columns.close()
            yield self._block(batches, step, count, size, self._block_checksums)
            step += count
            # Processes must cut their blocks alike, so they cannot go by the clock.
            count = max(1, count // 2) if is_slow and not placement.spans_processes else 2 * count

    def _take(self, indices: np.ndarray, capacity: int, at: slice) -> list[np.ndarray]:
        """The rows `at` of each step's batch. A row that only fills a batch is not read again."""
        share = indices[:, at]
        shapes = self._outline.batch_shapes(share.shape[1])
        taken = [empty_aligned((capacity, *x.shape), x.dtype) for x in shapes]
        for index, batch in enumerate(share.tolist()):
            places = {number: place for place, number in enumerate(dict.fromkeys(batch))}
            leaves = self._read(list(places))
            for out, x in zip(taken, leaves, strict=True):
                out[index] = x if len(x) == len(batch) else x[[places[n] for n in batch]]
        return taken

    def _read(self, numbers: list[int]) -> list[np.ndarray]:
        leaves = self._scope.call(self._reader.read, numbers)
        for path, columns, x in zip(self._reader.paths, self._columns, leaves, strict=True):
            check_values(path, x, self._allow_nan, numbers)
            columns.add(x)
        return leaves

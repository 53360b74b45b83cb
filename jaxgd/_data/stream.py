"""Blocks of minibatches from an iterable of ready batches."""

import array
import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgd._core import precision, rounding
from jaxgd._core.checks import MAX_COUNT
from jaxgd._core.trees import total_bytes
from jaxgd._data import block as blocks
from jaxgd._data import checksums
from jaxgd._data.block import Batches, Block
from jaxgd._data.placement import Placement
from jaxgd._data.table import Table, table_of

_MAX_BLOCK_STEPS = 512
_FILL_SECONDS = 0.1  # a slow iterable sends short blocks, so that training is never kept waiting


class StreamSource:
    def __init__(
        self, batches: Any, name: str, epochs: int | None, placement: Placement, allow_nan: bool
    ) -> None:
        self._batches, self._name, self._epochs = batches, name, epochs
        self._placement, self._allow_nan = placement, allow_nan
        self.repeats = not isinstance(batches, Iterator)
        iterator = iter(batches)
        first = next(iterator, _NOTHING)
        if first is _NOTHING:
            raise ValueError(f"{name} is empty: the iterable gave no batch")
        self.structure = table_of(first, f"{name}[batch 0]").structure
        self._columns = list(map(rounding.StreamedColumns, table_of(first, name).paths))
        table = self._checked(first, 0)
        self._first = [
            precision.narrowed(path, x, copy=True)
            for path, x in zip(table.paths, table.leaves, strict=True)
        ]
        self._opened: Iterator[Any] | None = itertools.chain([first], iterator)
        self._sums = array.array("L")  # the running checksum after each batch of the first pass
        self._summed_bytes = self._replayed = 0

    def blocks(
        self, step: int, stop: int, epoch: int = 0, epoch_start: int = 0
    ) -> Iterator[Block | None]:
        """The batches of the steps from `step` up to `stop`; `None` where there is only waiting.

        A resumed run is `step - epoch_start` batches into epoch number `epoch`. Each earlier epoch
        is opened for one batch, so that an iterable that reshuffles itself reaches the same order.
        """
        for _ in range(epoch if self.repeats else 0):
            next(self._open(), None)
            yield None
        in_first_pass = epoch == 0 or not self.repeats
        skip = step - self._replayed if in_first_pass else step - epoch_start
        while step < stop and (self._epochs is None or epoch < self._epochs):
            iterator = self._open()
            yield from self._skip(iterator, skip)
            for block in self._stack(iterator, step, stop):
                step = block.end
                yield block
            if step in (stop, epoch_start):
                return
            yield Block(Batches([]), step, 0, 0)
            if not self.repeats:
                return
            epoch, epoch_start, skip = epoch + 1, step, 0

    def check(self) -> None:
        """Nothing to do: each batch is checked as it comes."""

    def one_pass(self) -> Iterator[Block]:
        return self._stack(self._open(), 0, MAX_COUNT)

    def in_background(self, steps: int) -> bool:
        return True

    def first_batch(self) -> list[np.ndarray]:
        return self._first

    def facts(self) -> dict[str, Any]:
        return {"data's first batch's shape": [list(x.shape) for x in self._first]}

    def checksums(self, whole: bool = False) -> tuple[dict[str, int], list[str]]:
        """Of the first batch, or of a `whole` pass; and words for what that leaves out.

        From here on the first pass is summed as it is read, for `used` and `replay`.
        """
        self._opened = self._summed(self._open())
        if not whole:
            return {f"{self._name}[batch 0]": checksums.of_rows(self._first)}, []
        for _ in self._open():
            if self.is_past_checksums:
                return {self._name: self._sums[-1]}, [f"the later batches of {self._name}"]
        return {self._name: self._sums[-1]}, []

    @property
    def is_past_checksums(self) -> bool:
        return self._summed_bytes > checksums.WHOLE_BYTES

    def used(self, step: int, epoch: int) -> tuple[int, int]:
        """How much of the first pass a run at `step` has summed, and its checksum."""
        count = min(len(self._sums), step + (epoch > 0))
        return count, self._sums[count - 1]

    def replay(self, count: int, expected: int) -> str | None:
        """Read again what `used` counted. If it differs, words for that."""
        assert self._opened is not None
        self._replayed = sum(1 for _ in itertools.islice(self._opened, count))
        if len(self._sums) >= count and self._sums[count - 1] == expected:
            return None
        if self._replayed < count - 1:
            return (
                f"{self._name} ended after {self._replayed:,} batches, fewer than the run had used "
                "(pass the iterable from its beginning)"
            )
        return f"the data has other values, among its first {count:,} batches"

    def _summed(self, batches: Iterator[Any]) -> Iterator[Any]:
        crc = 0
        for number, batch in enumerate(batches):
            if not self.is_past_checksums:
                leaves = table_of(batch, f"{self._name}[batch {number}]").leaves
                self._sums.append(crc := checksums.of_rows(leaves, crc))
                self._summed_bytes += total_bytes(leaves)
            yield batch
        if self.repeats and not self.is_past_checksums:
            self._sums.append(crc)  # the pass's end counts too, since a longer pass is other data

    def _open(self) -> Iterator[Any]:
        opened, self._opened = self._opened, None
        return iter(self._batches) if opened is None else opened

    def _skip(self, iterator: Iterator[Any], count: int) -> Iterator[None]:
        skipped = 0
        for _ in itertools.islice(iterator, count):
            skipped += 1
            if skipped % 64 == 0:
                yield None
        if skipped < count:
            raise ValueError(
                f"{self._name} ended after {skipped:,} batches, but the checkpoint had used "
                f"{count:,} of them. Pass the iterable from its beginning."
            )

    def _checked(self, batch: Any, number: int) -> Table:
        table = table_of(batch, f"{self._name}[batch {number}]").on_host()
        if table.structure != self.structure:
            raise ValueError(
                f"batch {number} of {self._name} has the structure {table.structure}, "
                f"but the first had {self.structure}"
            )
        table.check_values(self._allow_nan)
        return table

    def _stack(self, batches: Iterator[Any], step: int, stop: int) -> Iterator[Block]:
        """Join neighbours of equal shape. Each is copied at once, as its buffer may be reused."""
        stack = None
        try:
            for number, batch in enumerate(itertools.islice(batches, stop - step), step):
                table = self._checked(batch, number)
                for columns, leaf in zip(self._columns, table.leaves, strict=True):
                    columns.add(leaf)
                    if number + 1 == stop:  # after its last batch a run asks for no more
                        columns.close()
                if stack is not None and not stack.suits(table):
                    yield stack.block()
                    stack = None
                stack = stack or _Stack(table, number, self._placement)
                stack.add(table)
                if stack.is_ready():
                    yield stack.block()
                    stack = None
            for columns in self._columns:
                columns.close()
        except Exception:
            if stack is not None:
                yield stack.block()  # the batches before the error still count
            raise
        if stack is not None:
            yield stack.block()


_NOTHING = object()


class _Stack:
    """A block that is being filled."""

    def __init__(self, table: Table, first: int, placement: Placement) -> None:
        self._first, self._count, self._placement = first, 0, placement
        self._kinds = [(x.shape, x.dtype) for x in table.leaves]
        self._size, self._width = table.rows, placement.padded(table.rows)
        room = blocks.block_bytes(placement)
        # Processes must cut their blocks alike, so among several a low count replaces the clock.
        most, wait = _MAX_BLOCK_STEPS, _FILL_SECONDS
        if placement.spans_processes:
            most, wait = blocks.MAX_CHECKSUMS, float("inf")
        self._capacity = min(most, blocks.block_steps(table.rows * table.row_bytes, room))
        self._rows = [
            blocks.empty_rows((self._capacity, *x.shape), x.dtype)
            for x in table.batch_shapes(self._width)
        ]
        self._deadline = time.perf_counter() + wait
        self._checksums: tuple[int, ...] = ()

    def suits(self, table: Table) -> bool:
        return self._kinds == [(x.shape, x.dtype) for x in table.leaves]

    def add(self, table: Table) -> None:
        for rows, x in zip(self._rows, table.leaves, strict=True):
            rows[self._count, : self._size] = x
            if self._width > self._size:
                rows[self._count, self._size :] = x[-1]
        self._count += 1
        if self._placement.spans_processes:
            self._checksums += (checksums.of_rows(table.leaves),)

    def is_ready(self) -> bool:
        return self._count == self._capacity or time.perf_counter() > self._deadline

    def block(self) -> Block:
        read = functools.partial(_columns, self._rows)
        batches = blocks.send_rows(self._placement, self._width, read, self._count)
        return Block(batches, self._first, self._count, self._size, checksums=self._checksums)


def _columns(rows: list[np.ndarray], columns: slice) -> list[np.ndarray]:
    return [x[:, columns] for x in rows]

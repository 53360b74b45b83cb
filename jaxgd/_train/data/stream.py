"""Blocks of minibatches from an iterable of ready batches."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax

from jaxgd._core import rounding
from jaxgd._core.checks import MAX_COUNT
from jaxgd._core.trees import total_bytes
from jaxgd._train.data import resuming
from jaxgd._train.data.block import Batches, Block
from jaxgd._train.data.cursor import Cursor
from jaxgd._train.data.loader import Loader
from jaxgd._train.data.position import Bookmark, Position
from jaxgd._train.data.source import Comparison
from jaxgd._train.data.stacking import stacked
from jaxgd._train.data.table import Table
from jaxgd._train.devices import checksums
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.placement import Placement


@dataclasses.dataclass(frozen=True)
class SavedStream:
    """What a checkpoint says of its run's iterable.

    Attributes:
        position: This process's.
        step: The steps that the run has taken.
        is_between_passes: Whether the run has seen the end of that position's pass, and another
            may follow.
        first_batch: The shapes of the leaves of its first batch, if they were saved.
    """

    position: Position
    step: int
    is_between_passes: bool
    first_batch: list[list[int]] | None


class StreamSource:
    """The `Source` for an iterable. Making it reads one batch, to learn the shapes.

    Args:
        epochs: The passes to make; `None` is as many as the steps need.
        is_saved: Whether blocks carry their positions, for a checkpoint.
        saved: Where to go on from, once `resume` is called.

    Attributes:
        first: The first batch that was read.
    """

    def __init__(
        self,
        loader: Loader,
        placement: Placement,
        *,
        epochs: int | None = None,
        is_saved: bool = False,
        saved: SavedStream | None = None,
    ) -> None:
        self._loader, self._placement = loader, placement
        self._epochs, self._saved = epochs, saved
        start = Position(is_from_0_2=saved is not None and saved.position.is_from_0_2)
        self._cursor = Cursor(loader, start if is_saved else None)
        self._has_been_read = False
        self.first = self._open()
        self.schema = self.first.schema
        self.batch_shapes = self.first.batch_shapes(self.first.rows)
        if saved and saved.first_batch and len(saved.first_batch) == len(self.batch_shapes):
            pairs = zip(saved.first_batch, self.batch_shapes, strict=True)
            self.batch_shapes = tuple(jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in pairs)
        paths = (path.replace("[batch 0]", "") for path in self.first.paths)
        self._columns = list(map(rounding.StreamedColumns, paths))

    def _open(self) -> Table:
        """Open the first pass, or that of a saved state, and look at a batch."""
        cursor, saved = self._cursor, self._saved.position if self._saved else Position()
        number = saved.number if saved.bookmark else 0
        cursor.open(number, saved.bookmark)
        first = cursor.peek()
        if first is None and saved.bookmark:  # nothing follows that state
            cursor.open(number, saved.start or Bookmark(self._loader.given_state, number))
            first = cursor.peek()
            cursor.open(number, saved.bookmark)
        if first is None:
            raise ValueError(f"{self._loader.name} is empty: the iterable gave no batch")
        return first

    def resume(self) -> tuple[Position | None, Comparison]:
        saved, cursor = self._saved, self._cursor
        assert saved is not None
        if saved.position.bookmark:
            comparison = resuming.seek(cursor, saved.position)
        else:
            earlier_steps = saved.step - saved.position.used
            size, lockstep = total_bytes(self.batch_shapes), self._placement.lockstep
            comparison = resuming.replay(cursor, saved.position, earlier_steps, size, lockstep)
        position = cursor.position
        if saved.is_between_passes:
            if cursor.skip(1):
                comparison.differences.setdefault("data", "the data has more batches in an epoch")
            cursor.open_next()
        return position, comparison

    def prepare(self) -> None:
        """Nothing to do: each batch is checked as it comes."""

    def blocks(self, step: int, stop: int, epoch: int = 0, epoch_start: int = 0) -> Iterator[Block]:
        while step < stop and (self._epochs is None or epoch < self._epochs):
            for block in self._stacked(stop - step, step):
                step = block.end
                yield block
            if step in (stop, epoch_start):
                return
            yield Block(Batches([]), step, count=0, size=0, positions=[self._cursor.position])
            if not self._loader.repeats:
                return
            epoch, epoch_start = epoch + 1, step
            self._cursor.open_next()

    def one_pass(self) -> Iterator[Block]:
        self._rewind()
        return self._stacked(MAX_COUNT, 0)

    def in_background(self, steps: int) -> bool:
        return True

    def facts(self) -> dict[str, Any]:
        return {"data's first batch's shape": [list(x.shape) for x in self.batch_shapes]}

    def checksums(self) -> tuple[dict[str, Checksum], list[str]]:
        """Of a whole pass of validation data. Training data is compared by `resume` instead."""
        if self._cursor.position is not None:
            return {}, []
        self._rewind()
        name, checksum, size = self._loader.name, Checksum(), 0
        for table in self._cursor:
            checksum, size = checksum.add_rows(table.leaves), size + total_bytes(table.leaves)
            if size > checksums.WHOLE_BYTES:
                return {name: checksum}, [f"the later batches of {name}"]
        return {name: checksum}, []

    def _rewind(self) -> None:
        if self._has_been_read:
            self._cursor.open_next()
        self._has_been_read = True

    def _stacked(self, count: int, step: int) -> Iterator[Block]:
        return stacked(self._checked(count), step, self._placement, self._loader.allow_nan)

    def _checked(self, count: int) -> Iterator[Table]:
        """At most `count` batches, whose columns must keep their spread in the run's precision."""
        for number, table in enumerate(itertools.islice(self._cursor, count), 1):
            for columns, leaf in zip(self._columns, table.leaves, strict=True):
                columns.add(leaf)
                if number == count:  # after its last batch a run asks for no more
                    columns.close()
            yield table
        for columns in self._columns:
            columns.close()

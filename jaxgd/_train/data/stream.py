"""Blocks of minibatches from an iterable of ready batches."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxgd._core import rounding
from jaxgd._core.checks import MAX_COUNT
from jaxgd._core.trees import total_bytes
from jaxgd._train.data import last_batch
from jaxgd._train.data.block import Batches, Block
from jaxgd._train.data.loader_state import decoded, encoded, has_state
from jaxgd._train.data.stacking import ready_to_stack, stacked
from jaxgd._train.data.table import Table, table_of
from jaxgd._train.devices import checksums
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.placement import Placement


class Position(NamedTuple):
    """Where a stream is after a batch: the loader's own state, or else what replay must find."""

    loader: list[Any] | None = None  # its one item is the state, which may itself be `None`
    batches: int = 0
    checksum: Checksum = Checksum()


@dataclasses.dataclass(frozen=True)
class StreamOptions:
    """How a run reads its stream.

    Attributes:
        epochs: The passes to make; `None` is as many as the steps need.
        last_batch: "keep", "drop" or "even".
        is_saved: Whether blocks carry their positions, for a checkpoint.
        loader: The loader's state to start from, as in a `Position`. Empty, it takes the loader as
            it is.
        passes: The passes that were over when that state was saved.
        shapes: Those of the first batch that the saved run read.
    """

    epochs: int | None = None
    last_batch: str = "keep"
    is_saved: bool = False
    loader: list[Any] | None = None
    passes: int = 0
    shapes: list[list[int]] | None = None


class StreamSource:
    def __init__(
        self, batches: Any, name: str, placement: Placement, allow_nan: bool, reading: StreamOptions
    ) -> None:
        self._batches, self._name, self._reading = batches, name, reading
        self._placement, self._allow_nan = placement, allow_nan
        self.repeats = not isinstance(batches, Iterator)
        self.schema: Any = None
        self._owner: Any = None  # whichever has the state: the loader or its iterator
        self.position = Position(reading.loader)  # it moves only as batches are summed
        self._summed_bytes = self._replayed = 0
        self._full_rows = reading.shapes[0][0] if reading.shapes else 0
        self._resumes_at_end = False
        opened, self.first = self._open_first()
        self._opened: Iterator[Table] | None = itertools.chain([self.first], opened)
        self._columns = [
            rounding.StreamedColumns(x.replace("[batch 0]", "")) for x in self.first.paths
        ]
        self.batch_shapes = self.first.batch_shapes(self.first.rows)
        if reading.shapes and len(reading.shapes) == len(self.batch_shapes):
            pairs = zip(reading.shapes, self.batch_shapes, strict=True)
            self.batch_shapes = tuple(jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in pairs)
        if reading.is_saved and self._owner is None:
            self._opened = self._summed(self._opened)

    def _open_first(self) -> tuple[Iterator[Table], Table]:
        saved, passes = self._reading.loader, self._reading.passes
        is_own = saved and has_state(self._batches)
        rewound = [encoded(self._batches.get_state())] if is_own else None
        for _ in range(passes if self.repeats and not rewound else 0):
            iter(self._batches)  # one that reshuffles itself counts these
        first = next(opened := self._pass(saved), None)
        if first is None and saved:
            self._resumes_at_end = True
            first = next(opened := self._pass(None if self.repeats else rewound), None)
        if first is None:
            raise ValueError(f"{self._name} is empty: the iterable gave no batch")
        return opened, first.copy()

    def blocks(
        self, step: int, stop: int, epoch: int = 0, epoch_start: int = 0
    ) -> Iterator[Block | None]:
        """The batches of the steps from `step` up to `stop`; `None` where there is only waiting.

        A resumed run is `step - epoch_start` batches into epoch number `epoch`. Unless the loader
        has its own state, each earlier epoch is opened for one batch, so that an iterable that
        reshuffles itself reaches the same order, and the used batches are read and dropped.
        """
        epochs, skip = self._reading.epochs, 0
        if self._reading.loader is None:
            for _ in range(epoch if self.repeats else 0):
                next(self._open(), None)
                yield None
            skip = step - (self._replayed if epoch == 0 or not self.repeats else epoch_start)
        elif self._resumes_at_end:
            if step > epoch_start:
                yield Block(Batches([]), step, 0, 0, positions=[self.position])
                epoch, epoch_start = epoch + 1, step
            if not self.repeats:
                return
        while step < stop and (epochs is None or epoch < epochs):
            tables = self._open()
            yield from self._skip(tables, skip)
            for block in stacked(self._watched(tables, stop - step), step, self._placement):
                step = block.end
                yield block
            if step in (stop, epoch_start):
                return
            yield Block(Batches([]), step, 0, 0, positions=[self._here()])
            if not self.repeats:
                return
            epoch, epoch_start, skip = epoch + 1, step, 0

    def prepare(self) -> None:
        """Nothing to do: each batch is checked as it comes."""

    def one_pass(self) -> Iterator[Block]:
        return stacked(self._watched(self._open(), MAX_COUNT), 0, self._placement)

    def in_background(self, steps: int) -> bool:
        return True

    def facts(self) -> dict[str, Any]:
        return {"data's first batch's shape": [list(x.shape) for x in self.batch_shapes]}

    def checksums(self) -> tuple[dict[str, Checksum], list[str]]:
        """Of a whole pass, unless `replay` checks the batches; and words for what that omits."""
        if self._reading.is_saved:
            return {}, []
        for _ in self._summed(self._open()):
            if self.is_past_checksums:
                return {self._name: self.position.checksum}, [f"the later batches of {self._name}"]
        return {self._name: self.position.checksum}, []

    @property
    def is_past_checksums(self) -> bool:
        return self._summed_bytes > checksums.WHOLE_BYTES

    def replay(self, count: int, expected: int) -> str | None:
        """Read again what a `Position` counted. If it differs, words for that."""
        assert self._opened is not None
        self._replayed = sum(1 for _ in itertools.islice(self._opened, count))
        if self.position.checksum.total(self._placement.lockstep) == expected:
            return None
        if self._replayed < count - 1:
            return (
                f"{self._name} ended after {self._replayed:,} batches, fewer than the run had used "
                "(pass the iterable from its beginning)"
            )
        return f"the data has other values, among its first {count:,} batches"

    def _open(self) -> Iterator[Table]:
        opened, self._opened = self._opened, None
        return self._pass() if opened is None else opened

    def _pass(self, state: list[Any] | None = None) -> Iterator[Table]:
        """The checked batches of one pass. Grain keeps the state in the iterator."""
        loader = self._batches
        if state and has_state(loader):
            loader.set_state(decoded(state[0]))
        iterator = iter(loader)
        self._owner = next(filter(has_state, (loader, iterator)), None)
        if state and self._owner is None:
            raise ValueError(
                f"the checkpoint holds a loader's state, but {self._name} has no set_state"
            )
        if state and not has_state(loader):
            self._owner.set_state(decoded(state[0]))
        tables: Iterator[Table] = itertools.starmap(self._checked, enumerate(iterator))
        if self._reading.last_batch == "drop":
            return last_batch.dropped(tables, lambda: self._full_rows)
        # Evening out reads ahead, and would take a batch that it never uses or cannot account for.
        may_even = self._reading.last_batch == "even" and self.repeats and self._owner is None
        return last_batch.evened(tables) if may_even else tables

    def _checked(self, number: int, batch: Any) -> Table:
        table = table_of(batch, f"{self._name}[batch {number}]")
        self.schema, self._full_rows = self.schema or table.schema, self._full_rows or table.rows
        if table.schema != self.schema:
            raise ValueError(
                f"batch {number} of {self._name} has the structure {table.schema.structure}, "
                f"but the first had {self.schema.structure}"
            )
        table.check_values(self._allow_nan)
        leaves = [ready_to_stack(x, self._placement) for x in table.leaves]
        return dataclasses.replace(table, leaves=leaves, position=self._here())

    def _here(self) -> Position:
        if self._reading.is_saved and self._owner is not None:
            return Position([encoded(self._owner.get_state())])
        return self.position

    def _summed(self, tables: Iterator[Table]) -> Iterator[Table]:
        for table in tables:
            if not self.is_past_checksums:
                _, count, checksum = self.position
                self.position = Position(None, count + 1, checksum.add_rows(table.leaves))
                self._summed_bytes += total_bytes(table.leaves)
            yield dataclasses.replace(table, position=self.position)
        if self.repeats and not self.is_past_checksums:  # a longer pass is other data
            self.position = self.position._replace(batches=self.position.batches + 1)

    def _skip(self, tables: Iterator[Table], count: int) -> Iterator[None]:
        for skipped in range(count):
            if next(tables, None) is None:
                raise ValueError(
                    f"{self._name} ended after {skipped:,} batches, but the checkpoint had used "
                    f"{count:,} of them. Pass the iterable from its beginning."
                )
            yield None

    def _watched(self, tables: Iterator[Table], count: int) -> Iterator[Table]:
        """At most `count` batches, whose columns must keep their spread in the run's precision."""
        for number, table in enumerate(itertools.islice(tables, count), 1):
            for columns, leaf in zip(self._columns, table.leaves, strict=True):
                columns.add(leaf)
                if number == count:  # after its last batch a run asks for no more
                    columns.close()
            yield table
        for columns in self._columns:
            columns.close()

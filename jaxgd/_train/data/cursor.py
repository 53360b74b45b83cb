"""Read an iterable pass by pass, and keep track of its position for a checkpoint."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Self

from jaxgd._core.trees import total_bytes
from jaxgd._train.data.loader import Loader
from jaxgd._train.data.loader_parts import Generators, RandomStates
from jaxgd._train.data.position import Bookmark, Position, fingerprint
from jaxgd._train.data.table import Table
from jaxgd._train.devices import checksums


class Cursor:
    """An iterator over the current pass of a loader.

    Attributes:
        position: After the last batch that it gave, which also carries it. It is `None`, and costs
            nothing, in a run that is not saved.
    """

    def __init__(self, loader: Loader, position: Position | None) -> None:
        self.loader, self.position = loader, position
        self._generators = Generators(loader.batches)
        self._given_states = {} if position is None else self._generators.states()
        self._tables: Iterator[Table] | None = None
        self._start: Bookmark | None = None
        self._number = self._summed_bytes = 0
        self._is_summing = position is not None

    def open(self, number: int, bookmark: Bookmark | None = None) -> None:
        """Turn to the pass of this number. The loader is not touched until a batch is asked for."""
        self._number, self._start, self._tables = number, bookmark, None

    def open_next(self) -> None:
        self.open(self._number + 1)

    def restore_generators(self, states: RandomStates) -> None:
        self.loader.scope.call(self._generators.restore, states)

    def peek(self) -> Table | None:
        """The next batch, which will also be the next that is given."""
        if (table := next(self._remaining(), None)) is None:
            return None
        table = table.copy()
        self._tables = itertools.chain([table], self._remaining())
        return table

    def skip(self, count: int | None = None) -> int:
        """Drop `count` batches, or the rest of the pass. Returns how many there were."""
        return sum(1 for _ in itertools.islice(self, None if count is None else max(0, count)))

    @property
    def is_past_checksums(self) -> bool:
        """Whether the first pass was too long to be summed whole."""
        return self._summed_bytes > checksums.WHOLE_BYTES

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Table:
        table = next(self._remaining(), None)
        if self.position is not None and self._is_summing:
            self.position = self._summed(self.position, table)
        if table is None:
            raise StopIteration
        if self.position is None:
            return table
        self.position = _after(self.position, table)
        return dataclasses.replace(table, position=self.position)

    def _remaining(self) -> Iterator[Table]:
        """The rest of the current pass, which is begun here if need be."""
        if self._tables is not None:
            return self._tables
        if self.position is not None:
            random = None
            if self._number > 0 and self.position.bookmark is None:
                random = self.loader.scope.call(self._generators.changed_since, self._given_states)
            self.position = self.position._replace(
                number=self._number, used=0, first=(), last=(), since_bookmark=0, random=random
            )
        self._tables = self.loader.open(self._number, self._start)
        return self._tables

    def _summed(self, position: Position, table: Table | None) -> Position:
        """Add a batch of the first pass, or its end, unless the loader's state is kept instead."""
        has_state = position.bookmark is not None or (table and table.position is not None)
        if has_state or self._number > 0 or self.is_past_checksums:
            self._is_summing = False
            return position
        if table is None:
            self._is_summing = False
            # The end counts, since a longer pass is other data. A longer iterator just goes on.
            return position._replace(summed=position.summed + self.loader.repeats)
        self._summed_bytes += total_bytes(table.leaves)
        checksum = position.checksum.add_rows(table.leaves)
        return position._replace(summed=position.summed + 1, checksum=checksum)


def _after(position: Position, table: Table) -> Position:
    batch = fingerprint(table.leaves)
    bookmark = table.position if isinstance(table.position, Bookmark) else None
    if position.used == 0:
        position = position._replace(first=batch, start=bookmark)
    # Two batches that were evened out come from one bookmark.
    since = position.since_bookmark + 1 if bookmark is position.bookmark else 1
    return position._replace(
        used=position.used + 1, last=batch, bookmark=bookmark, since_bookmark=since
    )

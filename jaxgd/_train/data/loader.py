"""The caller's iterable of batches: open a pass of it, at its start or at a saved state."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from jaxgd._core.trees import PyTree
from jaxgd._train.data import last_batch
from jaxgd._train.data.loader_parts import Epochs
from jaxgd._train.data.loader_state import (
    Json,
    StateMethods,
    decoded,
    encoded,
    forget_loaded_state,
    state_methods,
)
from jaxgd._train.data.position import Bookmark
from jaxgd._train.data.scope import Scope
from jaxgd._train.data.stacking import check_before_stacking, ready_to_stack
from jaxgd._train.data.table import Schema, Table, table_of
from jaxgd._train.devices.placement import Placement

ROWS_ADVICE = "If it gives single rows rather than batches, pass jaxgd.rows(dataset)."
_END = object()


@dataclasses.dataclass(frozen=True)
class LoaderOptions:
    """How to read an iterable.

    Attributes:
        allow_nan: Whether a batch may hold NaN.
        last_batch: What becomes of a pass's short last batch: "keep", "drop" or "even".
        full_rows: The rows of a full batch; 0 takes those of the first that is read.
        sets_epoch: Whether each pass is announced through `set_epoch`.
        keeps_state: Whether to take the loader's state after each batch, if it has one.
    """

    allow_nan: bool
    last_batch: str = "keep"
    full_rows: int = 0
    sets_epoch: bool = False
    keeps_state: bool = False


class Loader:
    """Gives an iterable's batches as checked tables.

    If the loader's state is kept, a table's `position` is a `Bookmark` from before its batch. The
    state belongs to the iterable, or else to its iterator, as in Grain.

    Attributes:
        repeats: Whether it can give more than one pass.
        bookmark: Its state after the batch that was last read from it, if that is kept.
        given_state: Its state before the first saved one was set, as in a `Bookmark`.
    """

    def __init__(
        self,
        batches: Iterable[PyTree],
        name: str,
        scope: Scope,
        placement: Placement,
        options: LoaderOptions,
    ) -> None:
        self.batches, self.name, self.scope = batches, name, scope
        self.repeats = not isinstance(batches, Iterator)
        self.bookmark: Bookmark | None = None
        self.given_state: list[Json] = []
        self._placement, self._options = placement, options
        self._epochs = Epochs(batches if options.sets_epoch else None)
        self._keeps_state, self._full_rows = options.keeps_state, options.full_rows
        self._methods = state_methods(batches)
        self._iterator_has_state = False
        self._iterator: Iterator[PyTree] | None = None
        self._schema: Schema | None = None

    def open(self, number: int, bookmark: Bookmark | None = None) -> Iterator[Table]:
        """The batches of the pass of this number, from its start or from a bookmark."""
        self.scope.begin_pass()
        if bookmark is None or not bookmark.state:
            self.scope.call(self._begin, number)
            tables = self._tables(number)
        else:
            self.scope.call(self._begin_at, number, bookmark)
            tables = self._tables_after(number, bookmark)
        if self._options.last_batch == "drop":
            return last_batch.dropped(tables, lambda: self._full_rows)
        # Evening out reads ahead, and such a loader would go on after batches that no run used.
        goes_on = not self.repeats or (self._methods and not self._methods.is_state_dict)
        if self._options.last_batch == "even" and not goes_on:
            return last_batch.evened(tables)
        return tables

    def _begin(self, number: int) -> None:
        """Open a new iterator. Its bookmark is the end of the pass before, where there is one."""
        self._epochs.begin(number)
        if self._keeps_state and self._methods and not self._iterator_has_state:
            # Before a pass, a `state_dict` may describe some earlier use of the loader.
            is_stale = self._methods.is_state_dict and self.repeats
            if self.bookmark is None or self.bookmark.number >= number:
                self.bookmark = Bookmark([], number) if is_stale else self._mark(number)
        self._new_iterator()
        if self._iterator_has_state:
            self.bookmark = self._mark(number)

    def _begin_at(self, number: int, bookmark: Bookmark) -> None:
        if self._iterator is None and self._methods is None:
            for _ in range(bookmark.number if self.repeats else 0):
                iter(self.batches)  # one that reshuffles itself counts these
            self._epochs.begin(bookmark.number)
            self._new_iterator()
        if self._methods is None:
            raise ValueError(
                f"the checkpoint holds a loader's state, but {self.name} has no set_state or "
                "load_state_dict"
            )
        if not (self.given_state or self._methods.is_state_dict):
            self.given_state = [encoded(self._methods.get())]
        if bookmark.number == number and not self._iterator_has_state:
            self._epochs.begin(number)
        self._methods.set(decoded(bookmark.state[0]))
        if bookmark.number < number:
            self._epochs.begin(number)
        if not self._iterator_has_state:
            self._new_iterator()
        self.bookmark = bookmark

    def _new_iterator(self) -> None:
        self._iterator = iter(self.batches)
        if self._iterator_has_state or self._methods is None:
            self._methods = state_methods(self._iterator)
            self._iterator_has_state = self._methods is not None

    def _mark(self, number: int) -> Bookmark | None:
        """The loader's state now. A `state_dict` that never works is done without."""
        methods: StateMethods | None = self._methods
        if methods is None or not self._keeps_state:
            return None
        try:
            return Bookmark([encoded(methods.get())], number)
        except Exception:
            if not methods.is_state_dict or (self.bookmark and self.bookmark.state):
                raise
        self._keeps_state = False
        return None

    def _tables_after(self, number: int, bookmark: Bookmark) -> Iterator[Table]:
        """A bookmark at the end of the pass before leads to an empty rest, or else to this pass."""
        tables = self._tables(number)
        first = next(tables, None)
        forget_loaded_state(self.batches)
        if first is not None:
            yield first
            yield from tables
        elif bookmark.number < number:
            self.scope.call(self._begin, number)
            yield from self._tables(number)

    @property
    def allow_nan(self) -> bool:
        return self._options.allow_nan

    def _tables(self, number: int) -> Iterator[Table]:
        iterator = self._iterator
        for index in itertools.count():
            if (batch := self.scope.call(next, iterator, _END)) is _END:
                return
            table, before = self._checked(index, batch), self.bookmark
            if self._keeps_state and self._methods:
                self.bookmark = self.scope.call(self._mark, number)
            leaves = [ready_to_stack(x, self._placement) for x in table.leaves]
            yield Table(leaves, table.paths, table.schema, self.bookmark and before)

    def _checked(self, index: int, batch: PyTree) -> Table:
        try:
            table = table_of(batch, f"{self.name}[batch {index}]")
        except (TypeError, ValueError) as error:
            if self._schema is not None or not hasattr(self.batches, "__getitem__"):
                raise
            raise type(error)(f"{str(error).rstrip('.')}. {ROWS_ADVICE}") from None
        self._schema = self._schema or table.schema
        self._full_rows = self._full_rows or table.rows
        if table.schema != self._schema:
            raise ValueError(
                f"batch {index} of {self.name} has the structure {table.schema.structure}, "
                f"but the first had {self._schema.structure}"
            )
        check_before_stacking(table, self._placement, self.allow_nan)
        return table

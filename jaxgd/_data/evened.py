"""An iterable of equal batches, whose tiny last one shares the rows of the one before."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxgd._core.trees import PyTree
from jaxgd._data.order import evened_out
from jaxgd._data.table import Table, table_of


@dataclasses.dataclass(frozen=True)
class EvenedOut:
    """Batches that vary in any other way may each be a unit, such as an episode, and stay whole."""

    batches: Iterable[Any]
    name: str

    def __iter__(self) -> Iterator[PyTree]:
        for table in self._tables():
            yield table.structure.unflatten(table.leaves)

    def _tables(self) -> Iterator[Table]:
        rest = (self._copy(*numbered) for numbered in enumerate(self.batches))
        held: list[Table] = []  # a full batch, and then perhaps a tiny one
        for table in rest:
            held.append(table)
            if len(held) == 1:
                continue
            if len(held) > 2 or _kinds(held[0]) != _kinds(table):
                break
            if table.rows == held[0].rows:
                yield held.pop(0)
            elif not evened_out(held[0].rows, table.rows):
                break
        else:
            held = _shared(*held) if len(held) == 2 else held
        yield from held
        yield from rest

    def _copy(self, number: int, batch: PyTree) -> Table:
        """A loader may reuse its buffer for the next batch."""
        table = table_of(batch, f"{self.name}[batch {number}]").on_host()
        return dataclasses.replace(table, leaves=[x.copy() for x in table.leaves])


def _kinds(table: Table) -> tuple[Any, ...]:
    return table.structure, [(x.shape[1:], x.dtype) for x in table.leaves]


def _shared(full: Table, tiny: Table) -> list[Table]:
    sizes = evened_out(full.rows, tiny.rows)
    assert sizes is not None
    joined = [np.concatenate(pair) for pair in zip(full.leaves, tiny.leaves, strict=True)]
    parts = slice(sizes[0]), slice(sizes[0], None)
    return [dataclasses.replace(full, leaves=[x[part] for x in joined]) for part in parts]

"""The rows of X, checked and ready to compute with."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.checks import fits_in_memory
from jaxgd._design.columns import refuse_missing
from jaxgd._design.design import Design

CHUNK_ENTRIES = 2**20


class Index(NamedTuple):
    """A pandas index, and the argument that it came with."""

    owner: str
    labels: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """`data` is the caller's own 2-D array, or a vector for each column, with codes for factors.

    `dtype` is the precision to compute in, and `index` is X's pandas index if it has one.
    """

    design: Design
    data: np.ndarray | list[np.ndarray]
    dtype: np.dtype
    index: Index | None = None

    def __len__(self) -> int:
        return len(self.data if isinstance(self.data, np.ndarray) else self.data[0])

    def column(self, name: str) -> np.ndarray:
        place = self.design.place(name)
        return self.data[:, place] if isinstance(self.data, np.ndarray) else self.data[place]

    def term(self, position: int) -> np.ndarray:
        """The values of one of `design.terms`; an indicator's are booleans."""
        if isinstance(self.data, np.ndarray):
            return self.data[:, position]
        name, which = self.design.column_of(position)
        if name in self.design.levels:
            return self.column(name) == which + self.design.skipped(name)
        return self.column(name)

    def rows(self, chosen: np.ndarray | slice) -> "Table":
        data = self.data
        data = data[chosen] if isinstance(data, np.ndarray) else [x[chosen] for x in data]
        return Table(self.design, data, self.dtype)

    def row_chunks(self, width: int) -> Iterator[slice]:
        """Runs of rows that take a few megabytes at `width` numbers a row."""
        length = max(1, CHUNK_ENTRIES // max(1, width))
        return (slice(start, start + length) for start in range(0, len(self), length))

    def matrix(self) -> np.ndarray:
        """Rows by terms. An array or memory map comes back as it is: no copy, its own dtype."""
        if isinstance(self.data, np.ndarray):
            return self.data
        rows, terms = len(self), len(self.design.terms)
        size = rows * terms * self.dtype.itemsize
        fits_in_memory(self.describe_size(), size, "use fewer rows, columns or levels")
        matrix = np.empty((rows, terms), self.dtype, order="F")
        for position in range(terms):
            matrix[:, position] = self.term(position)
        return matrix

    def times(self, slopes: np.ndarray) -> np.ndarray:
        """`matrix() @ slopes` in float64, without making the matrix."""
        total = np.zeros(len(self))
        if isinstance(self.data, np.ndarray):
            used = np.flatnonzero(slopes)
            chosen = used if len(used) < len(slopes) / 4 else slice(None)
            for rows in self.row_chunks(len(slopes)):
                total[rows] = self.data[rows, chosen] @ slopes[chosen]
            return total
        for name, values in zip(self.design.names, self.data, strict=True):
            if name in self.design.levels:
                total += self.design.level_effects(name, slopes)[values]
            elif (own := slopes[self.design.span(name)]).any():
                total += own * values
        return total

    def check_finite(self) -> None:
        """Refuse missing and infinite values, naming the first column that has any."""
        data, names = self.data, self.design.names
        if not isinstance(data, np.ndarray) or data.dtype.kind != "f":
            return  # separate columns were checked as they were read
        finite, empty = np.ones(len(names), bool), 0
        for rows in self.row_chunks(len(names)):
            if not (fine := np.isfinite(data[rows])).all():
                finite &= fine.all(axis=0)
                empty += int(np.isnan(data[rows]).all(axis=1).sum())
        if not finite.all():
            place = int(np.argmin(finite))
            refuse_missing(column_label(names[place], empty, len(names)), data[:, place])

    def referenced_by(self, weights: np.ndarray) -> "Table":
        """The same table, with each factor's reference being its first level that has weight."""
        if not self.design.levels or weights.all():
            return self
        data, levels = list(self.data), dict(self.design.levels)
        for name, own in self.design.levels.items():
            codes = self.column(name)
            first = int(codes[weights > 0].min())
            levels[name] = own[first:] + own[:first]
            data[self.design.place(name)] = (codes - first) % len(own)
        return Table(dataclasses.replace(self.design, levels=levels), data, self.dtype, self.index)

    def seen(self, name: str, weights: np.ndarray) -> np.ndarray:
        """Which of a factor's levels have a row with weight."""
        return np.bincount(self.column(name), weights > 0, len(self.design.levels[name])) > 0

    def completed(self, names: Iterable[str]) -> "Table":
        """The same table, with a term for every level of these factors."""
        return dataclasses.replace(self, design=self.design.completed(names))

    def describe_size(self) -> str:
        """The subject of a message about memory."""
        levels = self.design.levels
        text = f"X, with {len(self):,} rows and {len(self.design.terms):,} terms"
        if levels:
            widest = max(levels, key=lambda name: len(levels[name]))
            text += f" (column {widest!r} has {len(levels[widest]):,} levels)"
        return text + ","


def column_label(name: str, empty_rows: int = 0, columns: int = 0) -> str:
    if empty_rows and columns > 1:
        rows = f"{empty_rows:,} entirely empty row{'s' if empty_rows > 1 else ''}"
        return f"X has {rows}, and so column {name!r}"
    return f"column {name!r} of X"

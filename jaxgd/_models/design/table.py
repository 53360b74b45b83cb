"""The rows of X, checked and ready to compute with."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import scipy.sparse

from jaxgd._core.checks import fits_in_memory
from jaxgd._models.design.columns import refuse_missing
from jaxgd._models.design.design import Design
from jaxgd._models.design.matrix import Dense, Matrix, Sparse, as_sparse, joined

CHUNK_ENTRIES = 2**20
SMALL_ENTRIES = 2**17  # a table with no more is quicker if it is all dense
FULL = 1 / 8  # a column with entries in this share of the rows is quicker to multiply if dense
EXTREME = 1e100  # the square of a larger entry, or of a smaller one than its inverse, is at risk


class Index(NamedTuple):
    """A pandas index, and the argument that it came with."""

    owner: str
    labels: Any


class Split(NamedTuple):
    """A table's terms as dense and sparse columns. `terms` are their positions, the dense first."""

    dense: Dense
    sparse: Sparse
    terms: np.ndarray

    @property
    def matrix(self) -> Matrix:
        return joined(self.dense, self.sparse)


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureTable:
    """The values of the columns of a `design`.

    Attributes:
        data: The caller's own 2-D array; or vectors by column, with codes for factors.
        dtype: The precision to compute in.
        index: X's pandas index, if it has one.
        sparse: The columns that have no vector in `data`.
    """

    design: Design
    data: np.ndarray | dict[str, np.ndarray]
    dtype: np.dtype
    index: Index | None = None
    sparse: Sparse | None = None

    def __len__(self) -> int:
        if self.sparse is not None:
            return self.sparse.shape[0]
        return len(self.column(self.design.names[0]) if isinstance(self.data, dict) else self.data)

    @property
    def is_small(self) -> bool:
        """Whether dense terms would take so little room that they are the quicker."""
        return len(self) * len(self.design.terms) <= SMALL_ENTRIES

    def column(self, name: str) -> np.ndarray:
        """A column's numbers, or a factor's codes."""
        place = self.design.place(name)
        if isinstance(self.data, np.ndarray):
            return self.data[:, place]
        if self.sparse is None or name in self.data:
            return self.data[name]
        return self.sparse.column(place)

    def term(self, position: int) -> np.ndarray:
        """The values of one of `design.terms`; an indicator's are booleans."""
        if not self.design.levels:
            return self.column(self.design.names[position])
        name, which = self.design.column_of(position)
        if name in self.design.levels:
            return self.column(name) == which + self.design.skipped(name)
        return self.column(name)

    def rows(self, chosen: np.ndarray | slice) -> "FeatureTable":
        """The table of these rows, with no pandas index."""
        data = self.data
        data = {k: x[chosen] for k, x in data.items()} if isinstance(data, dict) else data[chosen]
        sparse = None if self.sparse is None else self.sparse.rows(chosen)
        return FeatureTable(self.design, data, self.dtype, sparse=sparse)

    def row_chunks(self, width: int) -> Iterator[slice]:
        """Runs of rows that take a few megabytes at `width` numbers a row."""
        length = max(1, CHUNK_ENTRIES // max(1, width))
        return (slice(start, start + length) for start in range(0, len(self), length))

    def dense(self, terms: np.ndarray | None = None) -> np.ndarray:
        """Rows by terms. An array or memory map comes back as it is: no copy, its own dtype."""
        if isinstance(self.data, np.ndarray):
            return self.data if terms is None else self.data[:, terms]
        terms = np.arange(len(self.design.terms)) if terms is None else terms
        size = len(self) * len(terms) * self.dtype.itemsize
        fits_in_memory(self.describe_size(), size, "use fewer rows, columns or levels")
        if self.sparse is not None and not self.data:
            return self.sparse.columns(terms).dense().astype(self.dtype, copy=False)
        values = np.empty((len(self), len(terms)), self.dtype, order="F")
        for place, term in enumerate(terms.tolist()):
            values[:, place] = self.term(term)
        return values

    def split(self, counted: np.ndarray | None = None, also_dense: Iterable[int] = ()) -> Split:
        """The terms as dense and sparse columns.

        Indicators and sparse columns stay sparse, unless many `counted` rows have an entry or
        they are among the terms `also_dense`.
        """
        rows, every = len(self), np.arange(len(self.design.terms))
        if self.is_small or not (self.sparse or self.design.levels):
            return Split(Dense(self.dense()), Sparse(scipy.sparse.csr_array((rows, 0))), every)
        counted = np.ones(rows, bool) if counted is None else counted
        entries = self.entries()
        is_dense = entries.counts(counted) >= FULL * np.count_nonzero(counted)
        is_dense[list(also_dense)] = True
        sizes = abs(entries.values.data)
        if sizes.min(initial=1) < 1 / EXTREME or sizes.max(initial=1) > EXTREME:
            largest = entries.largest()  # only dense columns are rescaled before they are squared
            is_dense |= (largest > EXTREME) | ((largest < 1 / EXTREME) & (largest > 0))
        for name in set(self.data) - set(self.design.levels):
            is_dense[self.design.span(name)] = True
        dense, sparse = every[is_dense], every[~is_dense]
        return Split(Dense(self.dense(dense)), entries.columns(sparse), np.append(dense, sparse))

    def sparse_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The places in `sparse` of the columns that are read from there, and their terms."""
        if self.sparse is None or not self.data:
            places = np.arange(0 if self.sparse is None else len(self.design.names))
            return places, places
        places = np.flatnonzero([name not in self.data for name in self.design.names])
        return places, self.design.first_terms[places]

    def entries(self) -> Sparse:
        """Rows by terms, with the indicators and the sparse columns. Other terms are empty."""
        if self.sparse is not None and not self.data:
            return self.sparse
        found = []
        for name in self.design.levels:
            which = self.column(name) - self.design.skipped(name)
            rows = np.flatnonzero(which >= 0)
            found.append((np.ones(len(rows)), rows, self.design.span(name).start + which[rows]))
        if self.sparse is not None:
            places, terms = self.sparse_terms()
            own = self.sparse.columns(places).values.tocoo()
            found.append((own.data, own.row, terms[own.col]))
        values, rows, terms = map(np.concatenate, zip(*found, strict=True))
        shape = len(self), len(self.design.terms)
        return as_sparse(scipy.sparse.coo_array((values, (rows, terms)), shape))

    def times(self, slopes: np.ndarray) -> np.ndarray:
        """`dense() @ slopes` in float64, without making that array."""
        total = np.zeros(len(self))
        if isinstance(self.data, np.ndarray):
            used = np.flatnonzero(slopes)
            chosen = used if len(used) < len(slopes) / 4 else slice(None)
            for rows in self.row_chunks(len(slopes)):
                total[rows] = self.data[rows, chosen] @ slopes[chosen]
            return total
        if self.sparse is not None:
            (places, terms), by_column = self.sparse_terms(), np.zeros(self.sparse.shape[1])
            by_column[places] = slopes[terms]
            total += self.sparse.times(by_column)
        for name, values in self.data.items():
            if name in self.design.levels:
                total += self.design.level_effects(name, slopes)[values]
            elif (own := slopes[self.design.span(name)]).any():
                total += own * values
        return total

    def check_finite(self) -> None:
        """Refuse missing and infinite values, naming the first column that has any."""
        data, names = self.data, self.design.names
        if self.sparse is not None and not (fine := np.isfinite(self.sparse.values.data)).all():
            place = int(self.sparse.values.indices[~fine].min())
            refuse_missing(column_label(names[place]), self.sparse.column(place))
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

    def refuse_to_square(self, name: str) -> NoReturn:
        """Raise for a column whose moments overflow or underflow, or for a missing value."""
        self.check_finite()
        raise ValueError(f"{column_label(name)} is too large or small to square; rescale it")

    def referenced_by(self, weights: np.ndarray) -> "FeatureTable":
        """The same table, with each factor's reference being its first level that has weight."""
        if not self.design.levels or weights.all():
            return self
        data, levels = dict(self.data), dict(self.design.levels)
        for name, own in self.design.levels.items():
            codes = self.column(name)
            first = int(codes[weights > 0].min())
            levels[name] = own[first:] + own[:first]
            data[name] = (codes - first) % len(own)
        design = dataclasses.replace(self.design, levels=levels)
        return dataclasses.replace(self, design=design, data=data)

    def seen(self, name: str, weights: np.ndarray) -> np.ndarray:
        """Which of a factor's levels have a row with weight."""
        return np.bincount(self.column(name), weights > 0, len(self.design.levels[name])) > 0

    def completed(self, names: Iterable[str]) -> "FeatureTable":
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
    """A column's name in a message, after the count of any `empty_rows` that may be the cause."""
    if empty_rows and columns > 1:
        rows = f"{empty_rows:,} entirely empty row{'s' if empty_rows > 1 else ''}"
        return f"X has {rows}, and so column {name!r}"
    return f"column {name!r} of X"

"""The types of the data that callers give to a model."""

from collections.abc import Iterator, Mapping
from typing import Protocol, TypeAlias

import scipy.sparse
from numpy.typing import ArrayLike


class Frame(Protocol):
    """A pandas or polars data frame, or an Arrow table."""

    @property
    def columns(self) -> object: ...


class Series(Protocol):
    """A pandas or polars series, an Arrow array or a pandas `Categorical`."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[object]: ...


#: A number or a label for each row. A frame must have one column.
PerRow: TypeAlias = ArrayLike | Series | Frame
#: `y`: a value for each row, or a tuple of such columns, as a Cox model's time and event are.
Target: TypeAlias = PerRow | tuple[PerRow, ...]
SparseMatrix: TypeAlias = scipy.sparse.sparray | scipy.sparse.spmatrix
#: `X`: rows by columns.
Features: TypeAlias = ArrayLike | SparseMatrix | Frame | Mapping[str, PerRow]

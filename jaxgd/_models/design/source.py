"""Every kind of X behind one face: an array, a sparse matrix, a data frame or a dict of columns."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from narwhals.exceptions import DuplicateError

from jaxgd._models.design import columns
from jaxgd._models.design.design import refuse_duplicates
from jaxgd._models.design.inputs import Features, SparseMatrix
from jaxgd._models.design.table import Index, column_label


class Source:
    """A caller's X, with nothing read yet.

    Attributes:
        length: The number of rows.
        keys: What X itself calls each column, by the column's name.
        named: Whether X has names. Otherwise its columns are called x0, x1 and so on.
        index: Its pandas index, if it has one.
        sparse: If any columns are sparse, a matrix as wide as X that holds those.
        dense_names: The columns that `sparse` leaves empty.
    """

    length: int
    keys: dict[str, Any]
    named = True
    index: Index | None = None
    sparse: SparseMatrix | None = None
    dense_names: Collection[str] = ()

    def column(self, name: str) -> object:
        """A dense column, as X stores it."""
        raise NotImplementedError

    def numeric_array(self, wanted: tuple[str, ...]) -> np.ndarray | None:
        """All of X as one array, if it is plain numbers in the wanted order."""
        return None


def source_of(X: Features) -> Source:
    """Wrap X, and check its shape and its names."""
    try:
        frame = nw.from_native(X, pass_through=True)
    except DuplicateError as error:
        raise ValueError(f"X has duplicate column names. {error}") from None
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("X is a lazy frame; collect it first")
    if isinstance(frame, nw.DataFrame):
        return _FrameSource(frame)
    if isinstance(X, Mapping) and not scipy.sparse.issparse(X):  # a dok_array is both
        return _DictSource(X)
    return _MatrixSource(X)


class _FrameSource(Source):
    def __init__(self, frame: nw.DataFrame) -> None:
        self._frame, self.length, self.keys = frame, len(frame), _keys_by_name(frame.columns)
        self.index = shared_index({"X": frame}, None, self.length)
        if hasattr(type(frame.to_native()), "sparse"):
            self._find_sparse_columns()

    def _find_sparse_columns(self) -> None:
        """Gather the columns of a pandas frame whose entries that are left out are 0."""
        frame = self._frame.to_native()
        is_sparse = [
            np.array_equal(getattr(dtype, "fill_value", 1), 0) and dtype.kind in "biuf"
            for dtype in frame.dtypes
        ]
        if not any(is_sparse):
            return
        places = np.flatnonzero(is_sparse)
        found = frame.iloc[:, places].sparse.to_coo()
        self.sparse = scipy.sparse.coo_array(
            (found.data, (found.row, places[found.col])), frame.shape
        )
        self.dense_names = {name for name, x in zip(self.keys, is_sparse, strict=True) if not x}

    def column(self, name: str) -> nw.Series:
        return self._frame.get_column(self.keys[name])

    def numeric_array(self, wanted: tuple[str, ...]) -> np.ndarray | None:
        if wanted != tuple(self.keys):
            return None
        if set(self._frame.schema.dtypes()) not in ({nw.Float64()}, {nw.Float32()}):
            return None
        array = self._frame.to_numpy()
        return array if array.dtype.kind == "f" else None


class _DictSource(Source):
    def __init__(self, by_key: Mapping[str, object]) -> None:
        lengths = {}
        for key, values in by_key.items():
            if isinstance(values, str) or not hasattr(values, "__len__"):
                raise ValueError(f"{column_label(key)} must be a list of values, got {values!r}")
            lengths[key] = len(values)
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the columns of X differ in length: {lengths}")
        self._by_key, self.length = by_key, max(lengths.values(), default=0)
        labelled = {column_label(key): values for key, values in by_key.items()}
        self.index, self.keys = shared_index(labelled, None, self.length), _keys_by_name(by_key)

    def column(self, name: str) -> object:
        return self._by_key[self.keys[name]]


class _MatrixSource(Source):
    named = False

    def __init__(self, X: Features) -> None:
        is_sparse = scipy.sparse.issparse(X)
        matrix: np.ndarray | SparseMatrix = X if is_sparse else columns.as_array("X", X)
        if matrix.ndim != 2:
            got = f"shape {matrix.shape}" if matrix.ndim else type(X).__name__
            hint = "; a single column or row needs two dimensions too" if matrix.ndim == 1 else ""
            raise ValueError(f"X must be a 2-D array or a data frame, got {got}{hint}")
        self._matrix, self.sparse = matrix, matrix if is_sparse else None
        self.length, width = matrix.shape
        self.keys = {f"x{place}": place for place in range(width)}

    def column(self, name: str) -> np.ndarray:
        return self._matrix[:, self.keys[name]]

    def numeric_array(self, wanted: tuple[str, ...]) -> np.ndarray | None:
        return self._matrix if self._matrix.dtype.kind in "biuf" else None


def _keys_by_name(keys: Collection[Hashable]) -> dict[str, Any]:
    refuse_duplicates(map(str, keys))
    return {str(key): key for key in keys}


def shared_index(given: Mapping[str, object], index: Index | None, rows: int) -> Index | None:
    """The pandas index that `index` and all of `given` have, of those that have any.

    Rows are paired by position, which is a silent mistake if pandas labels say otherwise. A length
    other than `rows` is left for a plainer message.
    """
    for label, values in given.items():
        data = nw.from_native(values, pass_through=True, allow_series=True)
        labels = nw.maybe_get_index(data) if isinstance(data, nw.Series | nw.DataFrame) else None
        if labels is None or len(labels) != rows:
            continue
        index = index or Index(label, labels)
        if not labels.equals(index.labels):
            raise ValueError(
                f"the pandas index of {label} differs from that of {index.owner}, so their rows "
                "may not match. Align them, or pass a NumPy array to pair rows by position."
            )
    return index

"""Read a caller's X: an array, a sparse matrix, a data frame or a dict of columns."""

from collections.abc import Collection, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from narwhals.exceptions import DuplicateError

from jaxgd._models.design import columns
from jaxgd._models.design.columns import Column, Factor
from jaxgd._models.design.design import Design, refuse_duplicates, suggestion
from jaxgd._models.design.false_factors import refuse_false_factor
from jaxgd._models.design.labels import warn_of_case
from jaxgd._models.design.matrix import as_sparse
from jaxgd._models.design.table import FeatureTable, Index, column_label


def read_table(
    X: Any,
    design: Design | None = None,
    *,
    factors: Collection[str] = (),
    check_finite: bool = True,
) -> FeatureTable:
    """Read X to fit a model, or, given a model's `design`, to match that model's columns.

    `factors` names columns to treat as factors whatever their type. With `check_finite=False`
    an array is not touched, and the caller must call `check_finite` on it or notice by itself.
    """
    source = _Source(X)
    if design is None:
        if source.length == 0 or not source.keys:
            raise ValueError(f"X is empty: {source.length} rows and {len(source.keys)} columns")
        names = wanted = tuple(source.keys)
    else:
        names, wanted, factors = design.names, _match(source, design), design.levels
    if source.sparse is not None:
        return _from_sparse(source, dict(zip(names, wanted, strict=True)), design, factors)
    array = None if factors else source.numeric_array(wanted)
    if array is None:
        read = {
            name: columns.read_column(column_label(name), source.column(key))
            for name, key in zip(names, wanted, strict=True)
        }
        return _from_columns(read, source, design, factors)
    design = design or Design(names, {}, source.named)
    table = FeatureTable(design, array, _precision([array]), source.index)
    if check_finite:
        table.check_finite()
    return table


class _Source:
    """Every kind of X behind one face. `keys` maps column names to what X calls them."""

    def __init__(self, X: Any) -> None:
        self.index = None
        self.named = True
        self.sparse: Any = None  # as wide as X, with nothing in the columns that are `apart`
        self.apart: Collection[str] = ()
        try:
            self.data = nw.from_native(X, pass_through=True)
        except DuplicateError as error:
            raise ValueError(f"X has duplicate column names. {error}") from None
        if isinstance(self.data, nw.LazyFrame):
            raise TypeError("X is a lazy frame; collect it first")
        if isinstance(self.data, nw.DataFrame):
            self.length = len(self.data)
            self.index = shared_index({"X": self.data}, None, self.length)
            self._name(self.data.columns)
            if hasattr(type(X), "sparse"):
                self._find_sparse_columns(X)
        elif isinstance(X, Mapping) and not scipy.sparse.issparse(X):  # a dok_array is both
            for key, x in X.items():
                if isinstance(x, str) or not hasattr(x, "__len__"):
                    raise ValueError(f"{column_label(key)} must be a list of values, got {x!r}")
            lengths = {key: len(x) for key, x in X.items()}
            if len(set(lengths.values())) > 1:
                raise ValueError(f"the columns of X differ in length: {lengths}")
            self.length = max(lengths.values(), default=0)
            labelled = {column_label(key): values for key, values in X.items()}
            self.index = shared_index(labelled, None, self.length)
            self._name(list(X))
        else:
            self.data, self.named = _as_matrix(X), False
            self.sparse = self.data if scipy.sparse.issparse(self.data) else None
            self.length = self.data.shape[0]
            self.keys: dict[str, Any] = {f"x{i}": i for i in range(self.data.shape[1])}

    def _name(self, keys: list[Any]) -> None:
        refuse_duplicates(map(str, keys))
        self.keys = {str(key): key for key in keys}

    def _find_sparse_columns(self, frame: Any) -> None:
        """Those of a pandas frame whose entries that are left out are 0."""
        is_sparse = [
            np.array_equal(getattr(own, "fill_value", 1), 0) and own.kind in "biuf"
            for own in frame.dtypes
        ]
        if len(places := np.flatnonzero(is_sparse)):
            own = frame.iloc[:, places].sparse.to_coo()
            self.sparse = scipy.sparse.coo_array(
                (own.data, (own.row, places[own.col])), frame.shape
            )
            self.apart = {name for name, x in zip(self.keys, is_sparse, strict=True) if not x}

    def column(self, name: str) -> Any:
        key = self.keys[name]
        if isinstance(self.data, nw.DataFrame):
            return self.data.get_column(key)
        return self.data[key] if self.named else self.data[:, key]

    def numeric_array(self, wanted: tuple[str, ...]) -> np.ndarray | None:
        """All of X as one array, if it is plain numbers in the wanted order."""
        if not self.named:
            return self.data if self.data.dtype.kind in "biuf" else None
        if not isinstance(self.data, nw.DataFrame) or wanted != tuple(self.keys):
            return None
        if set(self.data.schema.dtypes()) not in ({nw.Float64()}, {nw.Float32()}):
            return None
        array = self.data.to_numpy()
        return array if array.dtype.kind == "f" else None


def _as_matrix(X: Any) -> Any:
    array = X if scipy.sparse.issparse(X) else columns.as_array("X", X)
    if array.ndim != 2:
        got = f"shape {array.shape}" if array.ndim else type(X).__name__
        hint = "; a single column or row needs two dimensions too" if array.ndim == 1 else ""
        raise ValueError(f"X must be a 2-D array or a data frame, got {got}{hint}")
    return array


def _match(source: _Source, design: Design) -> tuple[str, ...]:
    """The source's name for each of a model's columns: by name if both have names."""
    absent = [name for name in design.names if name not in source.keys]
    if source.named and not absent:
        return design.names
    if source.named and design.named:
        others = set(source.keys) - set(design.names)
        raise ValueError(
            f"X lacks the column {absent[0]!r}, which the model was fitted on"
            f"{suggestion(absent[0], others)}"
        )
    if len(source.keys) != len(design.names):
        raise ValueError(
            f"X has {len(source.keys):,} columns, but the model was fitted on {len(design.names):,}"
        )
    return tuple(source.keys)


def _from_sparse(
    source: _Source, wanted: dict[str, str], design: Design | None, factors: Collection[str]
) -> FeatureTable:
    """Only the columns that are not sparse, or are to be factors, get vectors of their own."""
    names, sparse = tuple(wanted), as_sparse(source.sparse)
    if tuple(wanted.values()) != tuple(source.keys):
        places = {key: place for place, key in enumerate(source.keys)}
        sparse = as_sparse(sparse.values[:, [places[key] for key in wanted.values()]])
    plain = FeatureTable(
        Design(names, {}, source.named), {}, _precision([source.sparse]), None, sparse
    )
    plain.check_finite()
    read = {
        name: columns.read_column(column_label(name), source.column(key))
        if key in source.apart
        else plain.column(name)
        for name, key in wanted.items()
        if key in source.apart or name in factors
    }
    others = _from_columns(read, source, design, factors)
    design = design or Design(names, others.design.levels, source.named)
    dtype = np.dtype(float) if source.apart else plain.dtype
    return FeatureTable(design, others.data, dtype, source.index, sparse)


def _from_columns(
    read: dict[str, Column], source: _Source, design: Design | None, factors: Collection[str]
) -> FeatureTable:
    empty = np.ones(source.length, bool)
    for column in read.values():
        empty &= columns.missing_rows(column)
    empty_rows = int(empty.sum())
    data, numeric, levels = {}, [], {}
    for name, column in read.items():
        label = column_label(name)
        if isinstance(column, Factor) and column.values and not design and name not in factors:
            refuse_false_factor(label, column)
        columns.refuse_missing(column_label(name, empty_rows, len(read)), column)
        if design and name in factors:
            data[name] = columns.codes_in(label, column, design.levels[name], name in design.open)
        elif not design and (name in factors or isinstance(column, Factor)):
            factor = columns.as_factor(column)
            levels[name] = factor.levels
            warn_of_case(label, levels[name])
            data[name] = factor.codes
        else:
            numeric.append(columns.as_numbers(label, column))
            data[name] = numeric[-1]
    design = design or Design(tuple(read), levels, source.named)
    return FeatureTable(design, data, _precision(numeric), source.index)


def _precision(arrays: list[np.ndarray]) -> np.dtype:
    narrow = arrays and all(x.dtype == np.float32 for x in arrays)
    return np.dtype(np.float32 if narrow else np.float64)


def shared_index(given: Mapping[str, Any], index: Index | None, rows: int) -> Index | None:
    """The pandas index that `index` and all of `given` have, of those that have any.

    Rows are paired by position, which is a silent mistake if pandas labels say otherwise. A length
    other than `rows` is left for a plainer message.
    """
    for label, values in given.items():
        data = nw.from_native(values, pass_through=True, allow_series=True)
        own = nw.maybe_get_index(data) if isinstance(data, nw.Series | nw.DataFrame) else None
        if own is None or len(own) != rows:
            continue
        index = index or Index(label, own)
        if not own.equals(index.labels):
            raise ValueError(
                f"the pandas index of {label} differs from that of {index.owner}, so their rows "
                "may not match. Align them, or pass a NumPy array to pair rows by position."
            )
    return index

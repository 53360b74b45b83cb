"""Read a caller's X into a `FeatureTable`, for a new fit or to match a model's columns."""

from collections.abc import Collection

import numpy as np

from jaxgd._models.design import columns
from jaxgd._models.design.columns import Column, Factor
from jaxgd._models.design.design import Design, suggestion
from jaxgd._models.design.false_factors import refuse_false_factor
from jaxgd._models.design.inputs import Features
from jaxgd._models.design.labels import warn_of_case
from jaxgd._models.design.matrix import as_sparse
from jaxgd._models.design.source import Source, source_of
from jaxgd._models.design.table import FeatureTable, column_label


def read_table(
    X: Features,
    design: Design | None = None,
    *,
    factors: Collection[str] = (),
    check_finite: bool = True,
) -> FeatureTable:
    """Read X to fit a model, or, given a model's `design`, to match that model's columns.

    `factors` names columns to treat as factors whatever their type. With `check_finite=False`
    an array is not touched, and the caller must call `check_finite` on it or notice by itself.
    """
    source = source_of(X)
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


def _match(source: Source, design: Design) -> tuple[str, ...]:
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
    source: Source, wanted: dict[str, str], design: Design | None, factors: Collection[str]
) -> FeatureTable:
    """The table of an X with sparse columns. `wanted` has X's name for each of the table's.

    Only the columns that are not sparse, or are to be factors, get vectors of their own.
    """
    assert source.sparse is not None
    names, sparse = tuple(wanted), as_sparse(source.sparse)
    if tuple(wanted.values()) != tuple(source.keys):
        places = {key: place for place, key in enumerate(source.keys)}
        sparse = as_sparse(sparse.values[:, [places[key] for key in wanted.values()]])
    all_numeric = Design(names, levels={}, named=source.named)
    plain = FeatureTable(all_numeric, data={}, dtype=_precision([source.sparse]), sparse=sparse)
    plain.check_finite()
    read: dict[str, Column] = {}
    for name, key in wanted.items():
        if key in source.dense_names:
            read[name] = columns.read_column(column_label(name), source.column(key))
        elif name in factors:
            read[name] = plain.column(name)
    others = _from_columns(read, source, design, factors)
    return FeatureTable(
        design or Design(names, others.design.levels, named=source.named),
        others.data,
        dtype=np.dtype(float) if source.dense_names else plain.dtype,
        index=source.index,
        sparse=sparse,
    )


def _from_columns(
    read: dict[str, Column], source: Source, design: Design | None, factors: Collection[str]
) -> FeatureTable:
    """The table of columns that were `read` one by one: numbers, and codes for the factors."""
    empty = np.ones(source.length, bool)
    for column in read.values():
        empty &= columns.missing_rows(column)
    empty_rows = int(empty.sum())
    data, numeric, levels = {}, [], {}
    for name, column in read.items():
        label = column_label(name)
        if design is None and name not in factors and isinstance(column, Factor) and column.values:
            refuse_false_factor(label, column)
        columns.refuse_missing(column_label(name, empty_rows, len(read)), column)
        if design is not None and name in factors:
            data[name] = columns.codes_in(label, column, design.levels[name], name in design.open)
        elif design is None and (name in factors or isinstance(column, Factor)):
            factor = columns.as_factor(column)
            data[name], levels[name] = factor.codes, factor.levels
            warn_of_case(label, levels[name])
        else:
            data[name] = columns.as_numbers(label, column)
            numeric.append(data[name])
    design = design or Design(tuple(read), levels, named=source.named)
    return FeatureTable(design, data, dtype=_precision(numeric), index=source.index)


def _precision(arrays: list[np.ndarray]) -> np.dtype:
    """Float32 if all the numbers are, and otherwise float64."""
    narrow = arrays and all(x.dtype == np.float32 for x in arrays)
    return np.dtype(np.float32 if narrow else np.float64)

"""The response, weights and offset that go with the rows of X."""

import dataclasses
from typing import Any

import numpy as np

from jaxgd._core import precision
from jaxgd._design import columns
from jaxgd._design.reading import shared_index
from jaxgd._design.table import Index, Table
from jaxgd.families import Binomial, Cox, Family


@dataclasses.dataclass(frozen=True, eq=False)
class Observations:
    """Checked float64 vectors. Weights default to ones and the offset to zeros.

    A binomial `y` is 0 or 1 for the two `classes`, or proportions with no classes. A Cox `y` has
    two columns, time and event. `index` is the pandas index that the rows were given with.
    """

    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    classes: tuple[Any, ...] | None
    has_weights: bool
    has_offset: bool
    index: Index | None

    def rows(self, chosen: np.ndarray | slice) -> "Observations":
        return dataclasses.replace(
            self, y=self.y[chosen], weights=self.weights[chosen], offset=self.offset[chosen]
        )


def refuse_transformation(name: str) -> None:
    if precision.under_transformation():
        raise TypeError(f"{name} needs the host, so it cannot be used under jit, vmap or grad")


def read_observations(
    table: Table,
    family: Family,
    y: Any,
    weights: Any = None,
    offset: Any = None,
    classes: tuple[Any, ...] | None = None,
) -> Observations:
    """Read what goes with `table`. `classes` are those of a binomial model fitted earlier."""
    given = {"y": y, "weights": weights, "offset": offset}
    if isinstance(family, Cox) and isinstance(y, tuple | list):
        given = dict(zip(("time in y", "event in y"), y, strict=False)) | given
    index = shared_index(given, table.index, len(table))
    if isinstance(family, Cox):
        response = _read_survival(table, y)
    elif isinstance(family, Binomial):
        response, classes = _read_classes(read_per_row("y", y, table), classes)
    else:
        response = read_numbers("y", y, table)
    family.check_response(response)
    return Observations(
        response,
        np.ones(len(table)) if weights is None else _read_weights(table, weights),
        np.zeros(len(table)) if offset is None else read_numbers("offset", offset, table),
        classes,
        has_weights=weights is not None,
        has_offset=offset is not None,
        index=index,
    )


def read_per_row(label: str, values: Any, table: Table) -> columns.Column:
    """Numbers or labels, one for each row of `table` and none missing."""
    column = columns.read_column(label, values)
    length = len(column.codes if isinstance(column, columns.Factor) else column)
    if length != len(table):
        raise ValueError(f"X has {len(table):,} rows, but {label} has {length:,}")
    if columns.missing_rows(column).any():
        table.check_finite()  # an entirely empty row is better told from the side of X
    columns.refuse_missing(label, column)
    return column


def read_numbers(label: str, values: Any, table: Table) -> np.ndarray:
    return columns.as_numbers(label, read_per_row(label, values, table)).astype(np.float64)


def _read_weights(table: Table, values: Any) -> np.ndarray:
    weights = read_numbers("weights", values, table)
    if (negative := weights < 0).any():
        raise ValueError(
            f"weights must not be negative, but {np.count_nonzero(negative):,} are, "
            f"such as {weights[negative][0]:g}"
        )
    if not weights.any():
        raise ValueError("weights are all zero; at least one must be positive")
    return weights


def _read_classes(
    column: columns.Column, classes: tuple[Any, ...] | None
) -> tuple[np.ndarray, tuple[Any, ...] | None]:
    if classes is None and not isinstance(column, columns.Factor):
        within = ((column >= 0) & (column <= 1)).all()
        if within and ((column > 0) & (column < 1)).any():
            return column.astype(np.float64), None
    factor = columns.as_factor(column)
    if classes is not None:
        names = tuple(map(columns.level_name, classes))
        return columns.codes_in("y", factor, names).astype(np.float64), classes
    if len(factor.values) != 2:
        shown = columns.first_few(factor.values)
        count = f"{len(factor.values):,}" if len(factor.values) > 1 else "only one class"
        raise ValueError(
            "y must hold two classes, or proportions from 0 to 1, for the binomial family, "
            f"got {count}: {shown}"
        )
    plain = (x.item() if isinstance(x, np.generic) else x for x in factor.values)
    return factor.codes.astype(np.float64), tuple(
        x if isinstance(x, int | float | str) else str(x) for x in plain
    )


def _read_survival(table: Table, y: Any) -> np.ndarray:
    if getattr(y, "shape", ())[1:] == (2,):
        y = tuple(columns.as_array("y", y).T)
    if not isinstance(y, tuple | list) or len(y) != 2:
        raise TypeError(f"y must be (time, event) for the cox family, got {type(y).__name__}")
    time, event = read_numbers("time in y", y[0], table), read_numbers("event in y", y[1], table)
    if (odd := (event != 0) & (event != 1)).any():
        raise ValueError(
            f"y must be (time, event), with event 1 if it happened and 0 if the row is censored; "
            f"got an event of {event[odd][0]:g}"
        )
    return np.column_stack([time, event])

"""The response, weights and offset that go with the rows of X."""

import dataclasses
import numbers
from typing import Any

import numpy as np

from jaxgd._models.design import columns
from jaxgd._models.design.labels import warn_of_case
from jaxgd._models.design.reading import shared_index
from jaxgd._models.design.table import FeatureTable, Index
from jaxgd.families import Family


@dataclasses.dataclass(frozen=True, eq=False)
class Observations:
    """Checked float64 arrays. Weights default to ones and the offset to zeros.

    `y` is as the family read it, rows first, with its `classes` if it has any. If there are
    `strata`, its last column holds each row's place among them.
    `index` is the pandas index that the rows were given with.
    """

    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    classes: tuple[Any, ...] | None
    has_weights: bool
    has_offset: bool
    index: Index | None
    strata: tuple[str, ...] | None = None

    def rows(self, chosen: np.ndarray | slice) -> "Observations":
        return dataclasses.replace(
            self, y=self.y[chosen], weights=self.weights[chosen], offset=self.offset[chosen]
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """What is fitted. Rows of weight zero are gone; `kept` marks the others in `whole`."""

    table: FeatureTable
    observations: Observations
    family: Family
    whole: FeatureTable
    kept: np.ndarray


def weighted_rows(whole: FeatureTable, observations: Observations, family: Family) -> Dataset:
    table, kept = whole.referenced_by(observations.weights), observations.weights > 0
    if not kept.all():
        table, observations = table.rows(kept), observations.rows(kept)
    return Dataset(table, observations, family, whole, kept)


def read_observations(
    table: FeatureTable,
    family: Family,
    y: Any,
    weights: Any = None,
    offset: Any = None,
    classes: tuple[Any, ...] | None = None,
    strata: Any = None,
) -> Observations:
    """Read what goes with `table`. `classes` are those of a model fitted earlier."""
    if offset is not None and not family.takes_offset:
        raise ValueError(f"the {family.name} family takes no offset")
    if strata is not None and not family.is_coupled:
        raise ValueError(f"strata are for the cox family, not the {family.name} family")
    index, is_new_fit = shared_index({"y": y}, table.index, len(table)), classes is None

    def read(label: str, values: Any) -> columns.Column:
        nonlocal index
        index = shared_index({label: values}, index, len(table))
        column = read_per_row(label, values, table)
        if is_new_fit and isinstance(column, columns.Factor):
            warn_of_case(label, column.levels)
        return column

    response, classes = family.read(y, read, classes)
    labels = None if strata is None else columns.as_factor(read("strata", _as_labels(strata)))
    index = shared_index({"weights": weights, "offset": offset}, index, len(table))
    return Observations(
        response if labels is None else np.column_stack([response, labels.codes]),
        np.ones(len(table)) if weights is None else _read_weights(table, weights),
        np.zeros(len(table)) if offset is None else read_numbers("offset", offset, table),
        classes,
        has_weights=weights is not None,
        has_offset=offset is not None,
        index=index,
        strata=None if labels is None else labels.levels,
    )


def _as_labels(strata: Any) -> Any:
    if isinstance(strata, str):
        raise TypeError(
            f"strata must be a label for each row, got {strata!r}; pass that column, and leave it "
            "out of X"
        )
    return strata


def read_per_row(label: str, values: Any, table: FeatureTable) -> columns.Column:
    """Numbers or labels, one for each row of `table` and none missing."""
    column = columns.read_column(label, values)
    length = len(column.codes if isinstance(column, columns.Factor) else column)
    if length != len(table):
        raise ValueError(f"X has {len(table):,} rows, but {label} has {length:,}")
    if columns.missing_rows(column).any():
        table.check_finite()  # an entirely empty row is better told from the side of X
    columns.refuse_missing(label, column)
    return column


def read_numbers(label: str, values: Any, table: FeatureTable) -> np.ndarray:
    return columns.as_numbers(label, read_per_row(label, values, table)).astype(np.float64)


def _read_weights(table: FeatureTable, values: Any) -> np.ndarray:
    if isinstance(values, numbers.Real) or getattr(values, "shape", None) == ():
        values = np.full(len(table), values)
    weights = read_numbers("weights", values, table)
    if (negative := weights < 0).any():
        raise ValueError(
            f"weights must not be negative, but {np.count_nonzero(negative):,} are, "
            f"such as {weights[negative][0]:g}"
        )
    if not weights.any():
        raise ValueError("weights are all zero; at least one must be positive")
    return weights

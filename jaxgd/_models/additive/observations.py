"""The response, weights and offset that go with the rows of X."""

import dataclasses
import numbers

import numpy as np

from jaxgd._models.design import columns
from jaxgd._models.design.inputs import PerRow, Target
from jaxgd._models.design.labels import warn_of_case
from jaxgd._models.design.source import shared_index
from jaxgd._models.design.table import FeatureTable, Index
from jaxgd.families import Family
from jaxgd.families._base import Classes


@dataclasses.dataclass(frozen=True, eq=False)
class Observations:
    """What goes with each row of X, as checked float64 arrays.

    Attributes:
        y: As the family read it, rows first. If there are `strata`, its last column holds each
            row's place among them.
        weights, offset: Ones and zeros, unless the fit `has_weights` or `has_offset`.
        classes: The labels of a response that has classes.
        index: The pandas index that the rows were given with.
        groups: A number for each row, which rows that depend on one another share.
    """

    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    classes: Classes
    has_weights: bool
    has_offset: bool
    index: Index | None
    strata: tuple[str, ...] | None = None
    groups: np.ndarray | None = None

    def rows(self, chosen: np.ndarray | slice) -> "Observations":
        return dataclasses.replace(
            self,
            y=self.y[chosen],
            weights=self.weights[chosen],
            offset=self.offset[chosen],
            groups=None if self.groups is None else self.groups[chosen],
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The rows that have weight. `kept` marks them in the `whole` table."""

    table: FeatureTable
    observations: Observations
    family: Family
    whole: FeatureTable
    kept: np.ndarray


def weighted_rows(whole: FeatureTable, observations: Observations, family: Family) -> Dataset:
    """Drop the rows of weight 0."""
    table, kept = whole.referenced_by(observations.weights), observations.weights > 0
    if not kept.all():
        table, observations = table.rows(kept), observations.rows(kept)
    return Dataset(table, observations, family, whole, kept)


def read_observations(
    table: FeatureTable,
    family: Family,
    y: Target,
    weights: PerRow | None = None,
    offset: PerRow | None = None,
    classes: Classes = None,
    strata: PerRow | None = None,
    groups: PerRow | None = None,
) -> Observations:
    """Read what goes with `table`. `classes` are those of a model fitted earlier."""
    if offset is not None and not family.takes_offset:
        raise ValueError(f"the {family.name} family takes no offset")
    if strata is not None and not family.is_coupled:
        raise ValueError(f"strata are for the cox family, not the {family.name} family")
    index, is_new_fit = shared_index({"y": y}, table.index, len(table)), classes is None

    def read(label: str, values: object) -> columns.Column:
        nonlocal index
        index = shared_index({label: values}, index, len(table))
        column = read_per_row(label, values, table)
        if is_new_fit and isinstance(column, columns.Factor):
            warn_of_case(label, column.levels)
        return column

    def read_labels(label: str, values: object) -> columns.Factor:
        if isinstance(values, str):
            raise TypeError(
                f"{label} must be a label for each row, got {values!r}; pass that column itself"
            )
        return columns.as_factor(read(label, values))

    response, classes = family.read(y, read, classes)
    group_codes = stratum_names = None
    if groups is not None:
        index = shared_index({"groups": groups}, index, len(table))
        group_codes = read_labels("groups", columns.dates_as_labels("groups", groups)).codes
    if strata is not None:
        factor = read_labels("strata", strata)
        response, stratum_names = np.column_stack([response, factor.codes]), factor.levels
    index = shared_index({"weights": weights, "offset": offset}, index, len(table))
    return Observations(
        y=response,
        weights=np.ones(len(table)) if weights is None else _read_weights(table, weights),
        offset=np.zeros(len(table)) if offset is None else read_numbers("offset", offset, table),
        classes=classes,
        has_weights=weights is not None,
        has_offset=offset is not None,
        index=index,
        strata=stratum_names,
        groups=group_codes,
    )


def read_per_row(label: str, values: object, table: FeatureTable) -> columns.Column:
    """Numbers or labels, one for each row of `table` and none missing."""
    column = columns.read_column(label, values)
    length = len(column.codes if isinstance(column, columns.Factor) else column)
    if length != len(table):
        raise ValueError(f"X has {len(table):,} rows, but {label} has {length:,}")
    if columns.missing_rows(column).any():
        table.check_finite()  # an entirely empty row is better told from the side of X
    columns.refuse_missing(label, column)
    return column


def read_numbers(label: str, values: object, table: FeatureTable) -> np.ndarray:
    """Finite float64 numbers, one for each row of `table`."""
    return columns.as_numbers(label, read_per_row(label, values, table)).astype(np.float64)


def _read_weights(table: FeatureTable, values: object) -> np.ndarray:
    """A weight for each row, from those or from one for all."""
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

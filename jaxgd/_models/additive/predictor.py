"""One additive predictor: a constant, slopes, and terms with their coefficients."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

from jaxgd._models.additive.term import Curve
from jaxgd._models.design import columns
from jaxgd._models.design.design import Design
from jaxgd._models.design.inputs import PerRow
from jaxgd._models.design.table import FeatureTable

#: A column's name, or its number in a frame that has no names; or a tuple of these.
ColumnNames: TypeAlias = Hashable
#: Values of one column; or of several as a tuple, a frame, a dict or an array of rows by columns.
ColumnValues: TypeAlias = PerRow | tuple[PerRow, ...] | Mapping[str, PerRow]


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """A constant, a slope for each of a design's terms, and curves, which add up to a fit.

    The slopes are on the original scale of X.
    """

    intercept: float
    slopes: np.ndarray
    curves: tuple[Curve, ...] = ()

    def __post_init__(self) -> None:
        for array in (self.slopes, *(curve.coefficients for curve in self.curves)):
            array.setflags(write=False)

    def at(self, table: FeatureTable) -> np.ndarray:
        """The fit of each row, on the link scale."""
        f = table.times(self.slopes) + self.intercept
        for term, coefficients in self.curves:
            f += term.predict(coefficients, term.values_in(table))
        return f

    def curves_of(self, names: Iterable[str]) -> list[Curve]:
        """The curves that depend on all of these columns and on no other."""
        return [curve for curve in self.curves if set(curve.term.inputs) == set(names)]

    def effect(self, design: Design, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """What the terms of just these columns add. `values` are numbers or codes."""
        name, x = next(iter(values.items()))
        if len(values) > 1:
            total = np.zeros(len(x))
        elif name in design.levels:
            total = design.level_effects(name, self.slopes)[x]
        else:
            total = self.slopes[design.span(name)] * x
        for term, coefficients in self.curves_of(values):
            total += term.predict(coefficients, [values[name] for name in term.inputs])
        return total


def read_values(
    design: Design, name: ColumnNames, x: ColumnValues
) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """The `x` of `effect` as vectors of numbers or codes by column, and the shape of the result."""
    names = tuple(map(str, name)) if isinstance(name, tuple) else (str(name),)
    for key in names:
        design.place(key)
    given: list[Any] = _by_column(name, x) if isinstance(name, tuple) else [x]
    shapes = [np.shape(stored) for stored in given]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"the values in x for {name!r} have unlike shapes: {shapes}") from None
    if len(names) == 1 and len(shape) > 1:
        shapes, shape = [shape[:1]], shape[:1]  # one column, which may be stored as a matrix
    values = {}
    for key, stored, its_shape in zip(names, given, shapes, strict=True):
        label = f"x for column {key!r}"
        column = columns.read_column(label, stored if len(its_shape) == 1 else np.ravel(stored))
        columns.refuse_missing(label, column)
        if key in design.levels:
            read = columns.codes_in(label, column, design.levels[key], key in design.open)
        else:
            read = columns.as_numbers(label, column)
        values[key] = np.broadcast_to(read.reshape(its_shape), shape).ravel()
    return values, shape


def _by_column(names: tuple[Hashable, ...], x: ColumnValues) -> list[Any]:
    """The values in `x` of each of these columns."""
    frame = nw.from_native(x, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        x = {key: frame.get_column(key).to_native() for key in frame.columns}
    if isinstance(x, Mapping):
        by_name: dict[Hashable, PerRow] = dict(x.items())
        if absent := [name for name in names if name not in by_name]:
            raise ValueError(f"x lacks the column {absent[0]!r}")
        return [by_name[name] for name in names]
    if isinstance(x, tuple) and len(x) == len(names):
        return list(x)
    if (array := columns.as_array("x", x)).shape[1:] != (len(names),):
        raise ValueError(
            f"x for {names!r} must be a tuple with the values of each column, a frame, or an array "
            f"of rows by {len(names)}; got shape {array.shape}"
        )
    return list(array.T)

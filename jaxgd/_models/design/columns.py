"""One column as people store it, read as numbers or as a factor."""

import dataclasses
import datetime
import decimal
import numbers
import re
from collections.abc import Hashable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxgd._models.design.labels import first_few, level_name, tidy

# Digits with any decimal or thousands marks, a sign, a currency, an exponent or a per cent sign.
NUMBER = re.compile(r"[-+−]?[$€£]?\s?[-+−]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?[%$€£]?")
LARGEST_EXACT = 2**53  # float64 cannot tell larger whole numbers from their neighbours
_NUMERIC = (numbers.Real, decimal.Decimal, np.bool_)


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """A column of labels.

    Attributes:
        codes: Each row's place among `values`, or -1 where it is missing.
        declared: Whether the column had a categorical dtype.
        has_order: Whether the caller chose the order of the values, or they are numbers.
    """

    codes: np.ndarray
    values: tuple[Any, ...]
    declared: bool
    has_order: bool = True

    @property
    def levels(self) -> tuple[str, ...]:
        return tuple(map(level_name, self.values))


Column = np.ndarray | Factor


def as_array(label: str, values: object) -> np.ndarray:
    """`values` as an array, with no copy where it already is one. Masked entries become missing."""
    if isinstance(values, np.ma.MaskedArray):
        if not np.ma.is_masked(values) and values.dtype.kind in "iu":
            return np.asarray(values)
        numeric = values.dtype.kind in "biuf"
        return np.ma.filled(values.astype(float if numeric else object), np.nan)
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{label} is ragged: its rows differ in length") from None
    if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
        return np.asarray(values, object)  # NumPy turned any numbers and NaNs into text
    if isinstance(values, list | tuple) and array.dtype == float and (array >= 2**63).any():
        return np.asarray(values, object)  # it rounded any integers that need 64 unsigned bits
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def read_column(label: str, values: object) -> Column:
    """Read a series, a one-column frame or anything like a vector. Missing numbers become NaN."""
    data = nw.from_native(values, pass_through=True, allow_series=True)
    if isinstance(data, nw.DataFrame) and data.shape[1] == 1:
        data = data[:, 0]
    if isinstance(data, nw.Series):
        return _from_series(label, data)
    if hasattr(values, "categories") and hasattr(values, "tolist"):  # a bare pandas Categorical
        return _factor(values.tolist(), order=list(values.categories), declared=True)
    array = as_array(label, values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        got = "None" if values is None else f"shape {array.shape}"
        raise ValueError(f"{label} must have one value for each row, got {got}")
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind in "OUT":
        return _from_objects(label, array.tolist())
    raise _unsupported(label, array.dtype)


def _from_series(label: str, series: nw.Series) -> Column:
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        return _numbers_of_series(label, series)
    if dtype in (nw.Categorical, nw.Enum):
        return _factor_of_series(series)
    if dtype in (nw.String, nw.Object, nw.Unknown):
        return _from_objects(label, series.to_list())
    raise _unsupported(label, dtype)


def _numbers_of_series(label: str, series: nw.Series) -> Column:
    """Floats; but booleans stay so, and so do integers that a float would round."""
    dtype = series.dtype
    is_whole = dtype.is_integer() and len(series) and not series.null_count()
    if is_whole and max(int(series.max()), -int(series.min())) > LARGEST_EXACT:
        return _from_objects(label, series.to_list())
    array = (series if dtype == nw.Float32 else series.cast(nw.Float64)).to_numpy()
    if dtype == nw.Boolean and not np.isnan(array).any():
        return array.astype(bool)
    return array


def _factor_of_series(series: nw.Series) -> Factor:
    is_pandas = series.implementation.is_pandas_like()
    if is_pandas and hasattr(series.to_native().dtype, "pyarrow_dtype"):  # an Arrow dictionary
        arrow = series.to_native().array.__arrow_array__()
        series, is_pandas = nw.from_native(arrow, series_only=True), False
    is_ordered = is_pandas or nw.is_ordered_categorical(series)
    order = series.cat.get_categories().to_list() if is_ordered else None
    return _factor(series.to_list(), order=order, declared=True)


def _from_objects(label: str, items: Sequence[Any]) -> Column:
    try:
        distinct = set(items)
    except TypeError:
        raise _unsupported(label, "list or other container") from None
    present = [x for x in distinct if not _is_missing(x)]
    if odd := [x for x in present if not isinstance(x, (str, *_NUMERIC))]:
        raise _unsupported(label, type(odd[0]).__name__)
    if any(isinstance(x, str) for x in present):
        return _factor(items, order=None, declared=False)
    if all(isinstance(x, numbers.Integral) for x in distinct):
        lowest, highest = min(map(int, distinct), default=0), max(map(int, distinct), default=0)
        for dtype in (np.int64, np.uint64):
            fits = np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max
            if fits and max(highest, -lowest) > LARGEST_EXACT:
                return np.array(items, dtype)
    return np.array([np.nan if _is_missing(x) else float(x) for x in items])


def _is_missing(x: object) -> bool:
    if isinstance(x, str):
        return not tidy(x)
    return x is None or type(x).__name__ in ("NAType", "NaTType") or bool(x != x)


def _factor(
    items: Sequence[Hashable], *, order: Sequence[Hashable] | None, declared: bool
) -> Factor:
    """Give one code to the items that look alike. With no `order`, the levels are sorted."""
    tidied = {x: tidy(x) if isinstance(x, str) else x for x in set(items) if not _is_missing(x)}
    has_order = order is not None
    if order is None:
        order = sorted(tidied, key=lambda x: (isinstance(x, str), tidied[x]))
    first_spelling: dict[str, Hashable] = {}
    for value in (tidied[x] for x in order if x in tidied):
        first_spelling.setdefault(level_name(value), value)
    place = {name: place for place, name in enumerate(first_spelling)}
    code = {x: place[level_name(value)] for x, value in tidied.items()}
    codes = np.fromiter((code.get(x, -1) for x in items), np.int32, len(items))
    return Factor(codes, tuple(first_spelling.values()), declared=declared, has_order=has_order)


def dates_as_labels(label: str, values: object) -> object:
    """Numbers or text in place of dates or periods, to group rows by. Others are unchanged."""
    array = as_array(label, values)
    if array.dtype.kind == "M":
        ranks = np.unique(array, return_inverse=True)[1].reshape(array.shape)
        return np.where(np.isnat(array), np.nan, ranks)
    types = set(map(type, array.flat)) if array.dtype == object else set()
    if any(issubclass(x, datetime.date) or x.__name__ == "Period" for x in types):
        text = [None if _is_missing(x) else str(x) for x in array.flat]
        return np.array(text, object).reshape(array.shape)
    return values


def as_factor(column: Column) -> Factor:
    """The column as a factor, with a level for each distinct number."""
    if isinstance(column, Factor):
        return column
    values, codes = np.unique(column, return_inverse=True)
    known = ~np.isnan(values)
    return Factor(np.where(known[codes], codes, -1), tuple(values[known].tolist()), declared=True)


def as_numbers(label: str, column: Column) -> np.ndarray:
    """The numbers of a column, which a categorical dtype may hold. Text is refused."""
    if not isinstance(column, Factor):
        return column
    if text := [x for x in column.values if not isinstance(x, _NUMERIC)]:
        example = next((x for x in text if not NUMBER.fullmatch(str(x))), text[0])
        raise ValueError(f"{label} must hold numbers, but it holds text such as {example!r}")
    return np.array([*column.values, np.nan], float)[column.codes]


def missing_rows(column: Column) -> np.ndarray:
    """Whether each row is missing."""
    return column.codes < 0 if isinstance(column, Factor) else np.isnan(column)


def refuse_missing(label: str, column: Column) -> None:
    """Refuse missing and infinite values, with their count and the first position."""
    faults = {"missing (NaN, null or blank)": missing_rows(column)}
    if not isinstance(column, Factor):
        faults["infinite"] = np.isinf(column)
    for fault, rows in faults.items():
        if count := int(np.count_nonzero(rows)):
            values = "values" if count > 1 else "value"
            raise ValueError(
                f"{label} has {count:,} {fault} {values} in {len(rows):,} rows, "
                f"the first at position {np.argmax(rows)}. Drop those rows or fill them in."
            )


def codes_in(
    label: str, column: Column, levels: tuple[str, ...], is_open: bool = False
) -> np.ndarray:
    """Each row's position among the levels that a model was fitted on.

    A new level is refused, or gets -1 if the factor `is_open`.
    """
    factor = as_factor(column)
    known = {level: place for place, level in enumerate(levels)}
    if new := [level for level in factor.levels if level not in known]:
        known = _other_spellings(new, levels) | known
    for level in new:
        if level not in known and not is_open:
            shown = first_few(levels, 10)
            raise ValueError(
                f"{label} has the level {level!r}, which the model has not seen; it knows {shown}"
            )
    return np.array([known.get(level, -1) for level in factor.levels], np.int32)[factor.codes]


def _other_spellings(new: Sequence[str], levels: tuple[str, ...]) -> dict[str, int]:
    """The places of labels that mean one of `levels`, though they are written otherwise.

    Booleans stand for 0 and 1. Files of jaxgd 0.2 may hold levels with invisible characters, and
    large integers that were rounded to floats.
    """
    if levels == ("0", "1"):
        return {"False": 0, "True": 1}
    if levels == ("False", "True"):
        return {"0": 0, "1": 1}
    places = {tidy(level): place for place, level in enumerate(levels)}
    if all(_rounded(level) == level for level in levels):
        places |= {x: places[_rounded(x)] for x in new if _rounded(x) in places}
    return places


def _rounded(level: str) -> str:
    """The name that a whole number has after a cast to float64. Other levels stay as they are."""
    is_large_integer = len(level) > 15 and level.removeprefix("-").isdecimal()
    return level_name(float(level)) if is_large_integer else level


def _unsupported(label: str, dtype: object) -> TypeError:
    return TypeError(
        f"{label} has the unsupported type {dtype}; expected real numbers, booleans, text or "
        "categories. Convert it or leave it out."
    )

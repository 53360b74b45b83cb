"""One column as people store it, read as numbers or as a factor."""

import dataclasses
import decimal
import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

# Digits with any decimal or thousands marks, a sign, a currency, an exponent or a per cent sign.
NUMBER = re.compile(r"[-+−]?[$€£]?\s?[-+−]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?[%$€£]?")
_NUMERIC = (numbers.Real, decimal.Decimal, np.bool_)


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """`codes` index `values`, and are -1 where missing. `declared` means a categorical dtype.

    `has_order` means that the caller chose the order of the values, or that they are numbers.
    """

    codes: np.ndarray
    values: tuple[Any, ...]
    declared: bool
    has_order: bool = True

    @property
    def levels(self) -> tuple[str, ...]:
        return tuple(map(level_name, self.values))


Column = np.ndarray | Factor


def level_name(value: Any) -> str:
    """A level as text. 1 and 1.0 are one level, as a null elsewhere can turn one to the other."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def first_few(values: Sequence[Any], count: int = 5) -> str:
    """Levels or classes, listed for a message."""
    return ", ".join(map(repr, values[:count])) + ", ..." * (len(values) > count)


def as_array(label: str, values: Any) -> np.ndarray:
    """An array, with no copy where it already is one. Masked entries become missing."""
    if isinstance(values, np.ma.MaskedArray):
        numeric = values.dtype.kind in "biuf"
        return np.ma.filled(values.astype(float if numeric else object), np.nan)
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{label} is ragged: its rows differ in length") from None
    if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
        return np.asarray(values, object)  # NumPy turned any numbers and NaNs into text
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def read_column(label: str, values: Any) -> Column:
    """A series, a one-column frame or anything like a vector. Missing numbers become NaN."""
    data = nw.from_native(values, pass_through=True, allow_series=True)
    if isinstance(data, nw.DataFrame) and data.shape[1] == 1:
        data = data[:, 0]
    if isinstance(data, nw.Series):
        return _from_series(label, data)
    if hasattr(values, "categories") and hasattr(values, "codes"):  # a bare pandas Categorical
        return _factor(list(values), list(values.categories), declared=True)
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


def _from_series(label: str, series: Any) -> Column:
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        array = (series if dtype == nw.Float32 else series.cast(nw.Float64)).to_numpy()
        return array.astype(bool) if dtype == nw.Boolean and not np.isnan(array).any() else array
    if dtype in (nw.Categorical, nw.Enum):
        ordered = series.implementation.is_pandas_like() or nw.is_ordered_categorical(series)
        order = series.cat.get_categories().to_list() if ordered else None
        return _factor(series.to_list(), order, declared=True)
    if dtype in (nw.String, nw.Object, nw.Unknown):
        return _from_objects(label, series.to_list())
    raise _unsupported(label, dtype)


def _from_objects(label: str, items: list[Any]) -> Column:
    try:
        present = [x for x in set(items) if not _is_missing(x)]
    except TypeError:
        raise _unsupported(label, "list or other container") from None
    if odd := [x for x in present if not isinstance(x, (str, *_NUMERIC))]:
        raise _unsupported(label, type(odd[0]).__name__)
    if any(isinstance(x, str) for x in present):
        return _factor(items, None, declared=False)
    return np.array([np.nan if _is_missing(x) else float(x) for x in items])


def _is_missing(x: Any) -> bool:
    if isinstance(x, str):
        return not x.strip()
    return x is None or type(x).__name__ in ("NAType", "NaTType") or bool(x != x)


def _factor(items: list[Any], order: list[Any] | None, declared: bool) -> Factor:
    tidied = {x: _tidy(x) for x in set(items) if not _is_missing(x)}
    has_order = order is not None
    if order is None:
        order = sorted(tidied, key=lambda x: (isinstance(x, str), tidied[x]))
    first_spelling: dict[str, Any] = {}
    for value in (tidied[x] for x in order if x in tidied):
        first_spelling.setdefault(level_name(value), value)
    place = {name: place for place, name in enumerate(first_spelling)}
    code = {x: place[level_name(value)] for x, value in tidied.items()}
    codes = np.fromiter((code.get(x, -1) for x in items), np.int32, len(items))
    return Factor(codes, tuple(first_spelling.values()), declared, has_order)


def _tidy(value: Any) -> Any:
    """Text without stray spaces, and with one spelling for each accented letter."""
    return unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else value


def as_factor(column: Column) -> Factor:
    """Treat each distinct number as a level."""
    if isinstance(column, Factor):
        return column
    values, codes = np.unique(column, return_inverse=True)
    known = ~np.isnan(values)
    return Factor(np.where(known[codes], codes, -1), tuple(values[known].tolist()), True)


def as_numbers(label: str, column: Column) -> np.ndarray:
    """A column that must be numeric. A categorical dtype may hold the numbers."""
    if not isinstance(column, Factor):
        return column
    if text := [x for x in column.values if not isinstance(x, _NUMERIC)]:
        example = next((x for x in text if not NUMBER.fullmatch(str(x))), text[0])
        raise ValueError(f"{label} must hold numbers, but it holds text such as {example!r}")
    return np.array([*column.values, np.nan], float)[column.codes]


def missing_rows(column: Column) -> np.ndarray:
    return column.codes < 0 if isinstance(column, Factor) else np.isnan(column)


def refuse_missing(label: str, column: Column) -> None:
    missing = missing_rows(column)
    faults = {"missing (NaN, null or blank)": missing}
    if not isinstance(column, Factor):
        faults["infinite"] = np.isinf(column)
    for fault, rows in faults.items():
        if count := int(np.count_nonzero(rows)):
            raise ValueError(
                f"{label} has {count:,} {fault} value{'s' * (count > 1)} in {len(rows):,} rows, "
                f"the first at position {np.argmax(rows)}. Drop those rows or fill them in."
            )


def codes_in(
    label: str, column: Column, levels: tuple[str, ...], is_open: bool = False
) -> np.ndarray:
    """Each row's position among the levels that a model was fitted on; if `is_open`, -1 for new."""
    factor = as_factor(column)
    known = {"False": 0, "True": 1} if levels == ("0", "1") else {}
    known |= {"0": 0, "1": 1} if levels == ("False", "True") else {}
    known |= {level: place for place, level in enumerate(levels)}
    for level in factor.levels:
        if level not in known and not is_open:
            shown = first_few(levels, 10)
            raise ValueError(
                f"{label} has the level {level!r}, which the model has not seen; it knows {shown}"
            )
    return np.array([known.get(level, -1) for level in factor.levels], np.int32)[factor.codes]


def _unsupported(label: str, dtype: Any) -> TypeError:
    return TypeError(
        f"{label} has the unsupported type {dtype}; expected real numbers, booleans, text or "
        "categories. Convert it or leave it out."
    )

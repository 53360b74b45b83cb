"""Refuse data whose differences a 32-bit run would round away, such as close timestamps."""

import math
from typing import NamedTuple

import jax
import numpy as np

_SAMPLE_ROWS = 256
_SAMPLE_NUMBERS = 2**16
_SCANNED_AT_ONCE = 2**22
_STREAMED_ROWS = 2**16
_SINGLE = np.finfo(np.float32)

# Multiples of the golden ratio fall evenly, and in step with no pattern in the rows.
_PLACES = np.arange(_SAMPLE_ROWS) * (math.sqrt(5) - 1) / 2 % 1


class _Orientation(NamedTuple):
    """An array, turned so that its variables are in columns."""

    columns: np.ndarray
    noun: str  # what a variable is in the caller's array: a "column" or a "row"


def is_rounded(dtype: np.dtype) -> bool:
    """Whether the run holds such floating numbers with fewer digits."""
    if dtype.kind not in "fc":
        return False
    return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")).itemsize < dtype.itemsize


def check_spread(path: str, array: object, by_rows: bool = True) -> None:
    """Refuse a NumPy array if rounding loses most of the spread in some column.

    `by_rows` says that it has one row per example. Only a sample is read, unless that looks bad.
    """
    if not isinstance(array, np.ndarray) or array.size < 2 or not is_rounded(array.dtype):
        return
    array = np.asarray(array)
    with np.errstate(all="ignore"):
        for columns, noun in _orientations(array, by_rows):
            _check_columns(path, columns.real, noun)
            if array.dtype.kind == "c":
                _check_columns(path, columns.imag, noun)


class StreamedColumns:
    """`check_spread` for one leaf of a stream of batches.

    One batch proves nothing, since rows may come in order of time. So columns that look bad are
    followed until they have spread out, the stream has ended, or many rows have passed.
    """

    def __init__(self, path: str) -> None:
        self._path, self._rows = path, 0
        self._kept: np.ndarray | None = None  # the first rows, then each column's ends
        self._is_open = True

    def add(self, batch: object) -> None:
        """Look at the leaf of the next batch. It raises once there are rows enough to tell."""
        if not self._is_open:
            return
        if not (isinstance(batch, np.ndarray) and is_rounded(batch.dtype)):
            return self.close()
        kept = batch[:0] if self._kept is None else self._kept
        if not batch.size or kept.shape[1:] != batch.shape[1:]:
            return self.close()
        self._rows += len(batch)
        self._kept = kept = np.concatenate([kept, batch])
        count = _sample_rows(kept)
        if self._rows < count:
            return
        with np.errstate(all="ignore"):
            low, high = _range(kept)
            self._kept = np.concatenate([kept[:count], [low, high]])
            is_at_risk = kept.dtype.kind == "f" and _is_at_risk(low, high).any()
        if not is_at_risk or self._rows >= _STREAMED_ROWS:
            self.close()

    def close(self) -> None:
        """Check the rows seen so far, and look at no more."""
        kept, self._kept, self._is_open = self._kept, None, False
        check_spread(self._path, kept)


def may_have_lost_spread(rounded: np.ndarray) -> bool:
    """Whether an array that is already float32 has a column that is large and all but level.

    A level column of small numbers is nearly always a constant, such as an intercept's ones.
    """
    if rounded.dtype != np.float32 or rounded.size < 2:
        return False
    with np.errstate(all="ignore"):
        for columns, _ in _orientations(np.asarray(rounded), by_rows=False):
            low, high = _range(_sample(columns))
            if (_is_narrow(low, high) & ((low < high) | (abs(low) > 100))).any():
                return True
    return False


def _orientations(array: np.ndarray, by_rows: bool) -> list[_Orientation]:
    """Each way in which the array may be meant."""
    if by_rows:
        return [_Orientation(array, "column")]
    array = array.squeeze()
    if array.ndim != 2 or len(array) >= array.shape[1]:
        return [_Orientation(array, "column")]
    if len(array) <= 3:  # two or three long rows are curves, which may run together for a while
        return [_Orientation(array.T, "row")]
    return [_Orientation(array, "column"), _Orientation(array.T, "row")]


def _check_columns(path: str, array: np.ndarray, noun: str) -> None:
    """Refuse a real array if rounding errors span a third of some column's range."""
    sample = _sample(array)
    if not _is_at_risk(*_range(sample)).any():
        return
    rows = max(1, _SCANNED_AT_ONCE // sample.shape[1])
    ends = [_range(_flat(array[at : at + rows])) for at in range(0, len(array), rows)]
    low, high = _range(np.concatenate(ends))
    for column in np.flatnonzero(_is_at_risk(low, high) & ~_is_within_others(low, high)):
        values = sample[np.isfinite(sample[:, column]), column]
        rounded = np.where(abs(values) < _SINGLE.tiny, 0, values.astype(np.float32))
        if values.size and np.ptp(rounded - values) > (high[column] - low[column]) / 3:
            place = tuple(map(int, np.unravel_index(column, array.shape[1:])))
            where = f"{noun} {place[0] if len(place) == 1 else place} of " if place else ""
            raise ValueError(
                f"{where}{path} runs only from {low[column]} to {high[column]}, and rounding it "
                "to the float32 of this 32-bit run would lose most of that spread. Centre and "
                "scale it first, or give x0 as NumPy float64 to run in 64 bits."
            )


def _sample(array: np.ndarray) -> np.ndarray:
    """Some rows from all over the array, as a matrix."""
    if len(array) > (count := _sample_rows(array)):
        array = array[(_PLACES[:count] * len(array)).astype(np.intp)]
    return _flat(array)


def _sample_rows(array: np.ndarray) -> int:
    return min(_SAMPLE_ROWS, max(4, _SAMPLE_NUMBERS * len(array) // array.size))


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)


def _range(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest finite number of each column; NaN where there is none."""
    finite = matrix + (matrix - matrix)  # infinity becomes NaN, which fmin and fmax pass over
    return np.fmin.reduce(finite), np.fmax.reduce(finite)


def _is_narrow(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whether float32 has only a few numbers in the range. XLA reads a subnormal as zero."""
    return ~(high - low > np.maximum(2 * _SINGLE.eps * abs(high), _SINGLE.tiny))


def _is_at_risk(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whether a range is narrow, but more than float64's noise, as in sums that should be 1."""
    narrow = _is_narrow(low, high)
    if not narrow.any():
        return narrow
    noise = np.minimum(1e-9 * abs(high), 1e-11) + 4 * np.finfo(np.float64).eps * abs(high)
    return narrow & (high - low > noise)


def _is_within_others(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whether a column lies in the range of a wide one, as an image's flat edge does.

    It is then taken to be in the same units, in which nothing of note is lost.
    """
    wide = ~_is_narrow(low, high)
    reach = 1e-3 * np.maximum(abs(low), abs(high))
    starts, ends = np.sort((low - reach)[wide]), np.sort((high + reach)[wide])
    return np.searchsorted(starts, low, "right") > np.searchsorted(ends, low)

"""`jaxgd.rows`: a data set that gives one row at a time, and how its rows become arrays."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.checks import MAX_COUNT
from jaxgd._core.trees import PyTree, named_leaves
from jaxgd._train.data import columns


class Dataset(Protocol):
    """Rows by their numbers, from 0."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> PyTree: ...


@dataclasses.dataclass(frozen=True)
class Rows:
    """A data set that `train` reads as rows. `jaxgd.rows` makes it."""

    dataset: Dataset


def rows(dataset: Dataset) -> Rows:
    """Mark a data set as single rows, for `train`'s `data` or `validation`.

    The rows are shuffled, batched, split over processes and resumed as those of arrays are, and in
    the same order. A second thread reads ahead, a whole batch in one call if the data set has
    `__getitems__` or is an array or a `TensorDataset`.

    On resuming, up to 1,024 rows or 64 MB are compared with the checkpoint. Random augmentation in
    `__getitem__` is not repeated then, and a warning says so.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, such as a Hugging Face, PyTorch or Grain
            data set. A row is a number, an array or a list of numbers, or a dict or a tuple of
            those. All rows must have the same shapes.
    """
    if isinstance(dataset, Rows):
        return dataset
    is_indexed = hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")
    if not is_indexed or isinstance(dataset, str | bytes):
        raise TypeError(
            f"dataset must have __len__ and __getitem__, got {type(dataset).__name__}. "
            "An iterable must give batches, and goes to train as it is."
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise TypeError(
            f"dataset must give rows by their numbers, but has the keys {list(dataset)[:5]}. "
            "Pick one split of a data set, or pass a dict of arrays to train as it is."
        )
    return Rows(dataset)


class RowReader:
    """Reads rows of a data set into arrays. Row 0 sets their structure, shapes and dtypes.

    Attributes:
        name: The argument of `train` that it is.
        length: Its number of rows.
        structure: Of a row, and so of a batch.
        paths: Of its leaves, for messages.
        example: The leaves of row 0.
    """

    def __init__(self, dataset: Dataset, name: str) -> None:
        self._dataset, self.name = dataset, name
        try:
            self.length = len(dataset)
        except OverflowError:
            self.length = MAX_COUNT + 1
        if self.length == 0:
            raise ValueError(f"{name} is empty: the data set has 0 rows")
        if self.length > MAX_COUNT:
            raise ValueError(
                f"{name} has over {MAX_COUNT:,} rows. If it repeats itself, leave that to epochs "
                "or steps; otherwise pass an iterable of batches."
            )
        row = _as_tree(self._get(0))
        if not (named := named_leaves(row, name)):
            raise ValueError(f"row 0 of {name} holds no numbers: got {row!r}")
        self.structure: Any = jax.tree.structure(row)  # JAX's stubs cannot compare these
        self.paths = [path for path, _ in named]
        self.example = [_as_array(path, 0, x) for path, x in named]
        self._get_columns = columns.getter_of(dataset)
        self._get_items: columns.GetBatch | None = getattr(dataset, "__getitems__", None)
        self._items_are_columns = False
        self._is_tuple = type(row) is tuple
        self._has_lists = any(isinstance(x, _Numbers) for _, x in named)

    def read(self, numbers: Sequence[int]) -> list[np.ndarray]:
        """For each leaf, an array of these rows. They come in one call, if the data set allows."""
        if self._get_columns is not None:
            if found := self._as_columns(self._in_one_call(self._get_columns, numbers), numbers):
                return found
            self._get_columns = None  # it has nested columns, or a row is bad and will be named
        if self._get_items is None:
            return self._stack(map(self._get, numbers), numbers)
        items = self._in_one_call(self._get_items, numbers)
        is_list = isinstance(items, list) and len(items) == len(numbers)
        if is_list and jax.tree.structure(_as_tree(items[0])) == self.structure:
            return self._stack(items, numbers)
        return self._from_collated(items, numbers)

    def _from_collated(self, batch: PyTree, numbers: Sequence[int]) -> list[np.ndarray]:
        """PyTorch lets `__getitems__` return a whole batch, in any form that suits its loader.

        So it is used only once it has proved equal to the single rows.
        """
        found = self._as_columns(batch, numbers)
        if found and self._items_are_columns:
            return found
        stacked = self._stack(map(self._get, numbers), numbers)
        if found and all(x.tobytes() == y.tobytes() for x, y in zip(found, stacked, strict=True)):
            self._items_are_columns = True
        else:
            self._get_items = None
        return stacked

    def _in_one_call(self, get_batch: columns.GetBatch, numbers: Sequence[int]) -> PyTree:
        try:
            return get_batch(list(numbers))
        except Exception as error:
            for number in numbers:
                self._get(number)  # this names the row, if one alone fails
            rows = f"the rows {list(numbers)} of {self.name}"
            if isinstance(error, StopIteration):
                raise RuntimeError(f"reading {rows} raised StopIteration") from error
            error.add_note(f"It was raised while reading {rows}.")
            raise

    def _as_columns(self, batch: PyTree, numbers: Sequence[int]) -> list[np.ndarray] | None:
        """The leaves of a batch, or `None` unless it is like these rows stacked."""
        if isinstance(batch, Mapping):
            batch = dict(batch)
        elif isinstance(batch, list) and self._is_tuple:  # as PyTorch collates tuples
            batch = tuple(batch)
        try:
            leaves = [np.asarray(x) for x in self.structure.flatten_up_to(batch)]
        except (ValueError, TypeError, RuntimeError):
            return None
        pairs = list(zip(leaves, self.example, strict=True))
        for x, example in pairs:
            is_alike = x.shape == (len(numbers), *example.shape) and _holds_numbers(x)
            if not (is_alike and (x.dtype == example.dtype or _fits(x, example.dtype))):
                return None
        return [x.astype(example.dtype) for x, example in pairs]

    def _stack(self, rows: Iterable[PyTree], numbers: Sequence[int]) -> list[np.ndarray]:
        by_leaf = zip(self.paths, self.example, self._by_leaf(list(rows), numbers), strict=True)
        return [_stacked(path, example, numbers, values) for path, example, values in by_leaf]

    def _by_leaf(self, rows: list[PyTree], numbers: Sequence[int]) -> Iterable[Sequence[object]]:
        """For each leaf, its value in each row."""
        if not self._has_lists:  # one call then flattens plain rows, with no Python for each
            leaves, structure = jax.tree.flatten(rows)
            as_list: Any = jax.tree.structure([0] * len(rows))  # JAX's stubs lack `compose`
            if structure == as_list.compose(self.structure):
                return [leaves[first :: len(self.paths)] for first in range(len(self.paths))]
        by_row = [self._leaves(number, row) for number, row in zip(numbers, rows, strict=True)]
        return zip(*by_row, strict=True)

    def _get(self, number: int) -> PyTree:
        try:
            return self._dataset[number]
        except Exception as error:
            if isinstance(error, StopIteration):  # it would pass for the end of the rows
                raise RuntimeError(f"row {number:,} of {self.name} raised StopIteration") from error
            error.add_note(f"It was raised while reading row {number:,} of {self.name}.")
            raise

    def _leaves(self, number: int, row: PyTree) -> list[object]:
        leaves, structure = jax.tree.flatten(_as_tree(row))
        if structure != self.structure:
            raise ValueError(
                f"row {number:,} of {self.name} has the structure {structure}, but row 0 has "
                f"{self.structure}. Fill or drop missing values first."
            )
        return leaves


@dataclasses.dataclass(frozen=True)
class _Numbers:
    """A list of numbers, or of such lists, which is one leaf of a row and not a tree."""

    values: list[object]


def _as_tree(row: object) -> PyTree:
    """A row with its lists of numbers marked as leaves, and any other mapping made a dict."""
    if isinstance(row, list):
        item: object = row
        while isinstance(item, list) and item:
            item = item[0]
        is_plain = item is None or isinstance(item, int | float | complex | np.generic | list)
        # `[label, image]` is a pair.
        if is_plain and (not row or np.isscalar(row[0]) == np.isscalar(row[-1])):
            return _Numbers(row)
        return list(map(_as_tree, row))
    if isinstance(row, Mapping):
        return {key: _as_tree(x) for key, x in row.items()}
    if type(row) is tuple:
        return tuple(map(_as_tree, row))
    if isinstance(row, tuple) and hasattr(row, "_fields"):
        return type(row)(*map(_as_tree, row))
    return row


def _as_array(path: str, number: int, leaf: object) -> np.ndarray:
    value = leaf.values if isinstance(leaf, _Numbers) else leaf
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is not an array in row {number:,}: {error}") from error
    if not _holds_numbers(array):
        raise TypeError(
            f"{path} must hold numbers, but row {number:,} has {repr(value)[:80]}. Convert it, or "
            "remove that column from the data set."
        )
    return array


def _holds_numbers(x: np.ndarray) -> bool:
    return x.dtype.kind in "biufc" or jnp.issubdtype(x.dtype, jnp.number)


def _stacked(
    path: str, example: np.ndarray, numbers: Sequence[int], leaves: Sequence[object]
) -> np.ndarray:
    """One leaf of several rows, in a dtype that holds them all and is of the kind of row 0's."""
    shape, dtype, arrays_and_scalars = example.shape, example.dtype, (np.ndarray, np.generic)
    if all(
        isinstance(x, arrays_and_scalars) and x.shape == shape and x.dtype == dtype for x in leaves
    ):
        return np.array(leaves, dtype)
    arrays = [_as_array(path, number, x) for number, x in zip(numbers, leaves, strict=True)]
    for number, x in zip(numbers, arrays, strict=True):
        if x.shape != example.shape:
            raise ValueError(
                f"{path} has shape {x.shape} in row {number:,}, but {example.shape} in row 0. "
                "Pad or cut the rows to one shape."
            )
        if x.dtype != example.dtype and not _fits(x, example.dtype):
            raise TypeError(
                f"{path} has dtype {x.dtype} in row {number:,}, which does not fit the "
                f"{example.dtype} of row 0. Give all rows one dtype."
            )
    return np.array(arrays, example.dtype)


def _fits(x: np.ndarray, dtype: np.dtype) -> bool:
    """Whether `x` keeps its values in `dtype`, up to the rounding of a floating type."""
    if x.dtype.kind == "c" and dtype.kind != "c":
        return False
    with np.errstate(all="ignore"):
        converted = x.astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return bool((np.isfinite(converted) == np.isfinite(x)).all())
    return bool((converted == x).all())

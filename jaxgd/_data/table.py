"""A pytree of arrays with equal row counts, and the checks that it must pass."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import precision, rounding
from jaxgd._core.checks import MAX_COUNT
from jaxgd._core.launch import on_cpu
from jaxgd._core.trees import PyTree, is_inexact, named_leaves


@dataclasses.dataclass(frozen=True)
class Table:
    leaves: list[Any]
    paths: list[str]
    structure: Any

    @property
    def rows(self) -> int:
        return self.leaves[0].shape[0]

    @property
    def row_numbers(self) -> int:
        return sum(math.prod(x.shape[1:]) for x in self.leaves)

    @property
    def row_bytes(self) -> int:
        return max(1, sum(x.size * x.dtype.itemsize for x in self.batch_shapes(1)))

    def batch_shapes(self, size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The leaves of a batch of `size` rows, in the run's precision."""
        return tuple(jax.ShapeDtypeStruct((size, *x.shape[1:]), run_dtype(x)) for x in self.leaves)

    def on_host(self) -> "Table":
        return dataclasses.replace(self, leaves=[np.asarray(x) for x in self.leaves])

    def on_device(self) -> "Table":
        self.check_spread()
        leaves = list(map(precision.to_device, self.paths, self.leaves))
        return dataclasses.replace(self, leaves=leaves)

    def check_spread(self) -> None:
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            rounding.check_spread(path, leaf)

    def check_values(self, allow_nan: bool) -> None:
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            check_values(path, leaf, allow_nan)


def run_dtype(x: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))


def is_stream(data: Any) -> bool:
    """Whether `data` is an iterable of batches rather than a pytree of arrays."""
    is_leaf = jax.tree_util.all_leaves([data])
    if not is_leaf or hasattr(data, "__array__") or isinstance(data, str | bytes | Mapping):
        return False
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def table_of(data: PyTree, name: str) -> Table:
    """Check the shapes and types of `data`, reading none of its values."""
    if isinstance(data, Mapping) and jax.tree_util.all_leaves([data]):
        data = dict(data)  # an .npz file, or a tokeniser's output
    named = named_leaves(data, name)
    if not named:
        raise ValueError(f"{name} is empty: expected a pytree of arrays, got {data!r}")
    paths = [path for path, _ in named]
    leaves = [_as_rows(path, leaf) for path, leaf in named]
    rows = leaves[0].shape[0]
    for path, leaf in zip(paths, leaves, strict=True):
        if leaf.shape[0] != rows:
            hint = " A list is read as a pytree; pass iter(batches) for a list of batches."
            raise ValueError(
                f"{name} is ragged: {paths[0]} has {rows:,} rows, but {path} has {leaf.shape[0]:,}."
                + hint * isinstance(data, list)
            )
    if rows == 0:
        raise ValueError(f"{name} is empty: {paths[0]} has 0 rows")
    if rows > MAX_COUNT:
        raise ValueError(
            f"{name} has {rows:,} rows, and arrays may have at most {MAX_COUNT:,}; "
            "pass an iterable of batches instead"
        )
    return Table(leaves, paths, jax.tree.structure(data))


def _as_rows(path: str, leaf: Any) -> Any:
    if np.ma.is_masked(leaf):
        raise ValueError(f"{path} has {np.ma.count_masked(leaf):,} missing (masked) values")
    if not isinstance(leaf, jax.Array | np.memmap):
        if not hasattr(leaf, "__array__"):
            raise TypeError(
                f"{path} must be an array with one row per example, got {type(leaf).__name__}; "
                "convert lists with np.asarray"
            )
        leaf = _as_array(leaf)
    if leaf.ndim == 0:
        raise ValueError(
            f"{path} must have one row per example, got a scalar; put constants in args, "
            "and convert lists with np.asarray"
        )
    if not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool):
        raise TypeError(
            f"{path} must hold numbers, got dtype {leaf.dtype}. Convert text, dates and mixed "
            "columns to numbers, and fill or drop missing values."
        )
    return leaf


def _as_array(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    # pandas gives objects for a frame with nullable columns, or with booleans beside numbers.
    dtypes = getattr(leaf, "dtypes", None) if array.dtype == object and array.ndim == 2 else None
    if dtypes is not None and all(getattr(x, "kind", "O") in "biuf" for x in dtypes):
        return leaf.to_numpy(np.float64, na_value=np.nan)
    return array


def check_values(path: str, leaf: Any, allow_nan: bool, row_numbers: Any = None) -> None:
    """Refuse missing values, and values that the run's precision cannot hold.

    `row_numbers` says which rows of the data `leaf` holds, if it is a selection.
    """
    if isinstance(leaf, jax.core.Tracer) or leaf.size == 0:
        return
    narrows = run_dtype(leaf).itemsize < leaf.dtype.itemsize
    if not (narrows or (is_inexact(leaf) and not allow_nan)):
        return
    if isinstance(leaf, jax.Array) and on_cpu(leaf):
        leaf = np.asarray(leaf)
    xp: Any = jnp if isinstance(leaf, jax.Array) else np
    # The minimum is NaN if any entry is, and finding it takes no memory.
    quick = xp is np and leaf.dtype.kind in "iuf" and leaf.dtype.itemsize >= 4
    lowest: Any = leaf.min() if quick else None
    if not allow_nan and (np.isnan(lowest) if quick else xp.isnan(leaf).any()):
        missing = np.isnan(np.asarray(leaf)).reshape(len(leaf), -1)
        row = int(missing.any(axis=1).argmax())
        where = (
            f"{np.count_nonzero(missing):,} missing values (NaN), the first in row {row:,}"
            if row_numbers is None
            else f"a missing value (NaN) in row {row_numbers[row]:,}"
        )
        raise ValueError(
            f"{path} has {where}. Fill or drop them, or pass allow_nan=True if the loss masks them."
        )
    if narrows:
        extremes = np.array([lowest, leaf.max()]) if quick else None
        conclusive = extremes is not None and np.isfinite(extremes).all()
        precision.narrowed(path, np.asarray(extremes if conclusive else leaf))

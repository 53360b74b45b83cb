"""A pytree of arrays with equal row counts, and the checks that it must pass."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import hardware, precision, rounding
from jaxgd._core.checks import MAX_COUNT, host_only
from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import PyTree, is_inexact, named_leaves
from jaxgd._train.data.rows import Rows
from jaxgd._train.data.sparse import SparseKind, SparseRows, is_sparse


@dataclasses.dataclass(frozen=True)
class Schema:
    """How the leaves of a batch become what the loss gets. With no `structure`, that is `None`."""

    structure: Any
    sparse: tuple[SparseKind | None, ...]

    def batch(self, leaves: list[Any], first: Any = 0, count: int | None = None) -> PyTree:
        """Inside compiled code, the batch, or `count` of its rows from `first` on."""

        def rows_of(x: Any, kind: SparseKind | None) -> Any:
            if kind is not None:
                return kind.matrix(x, first, count or len(x))
            return x if count is None else jax.lax.dynamic_slice_in_dim(x, first, count)

        if self.structure is None:
            return None
        return self.structure.unflatten(map(rows_of, leaves, self.sparse))


@dataclasses.dataclass(frozen=True)
class Table:
    leaves: list[Any]
    paths: list[str]
    schema: Schema
    position: Any = None  # of a stream, after it gave this batch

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
        leaves = [x if isinstance(x, SparseRows) else np.asarray(x) for x in self.leaves]
        return dataclasses.replace(self, leaves=leaves)

    def copy(self) -> "Table":
        """For a batch that is held while the next is read, since a loader may reuse its buffer."""
        leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in self.leaves]
        return dataclasses.replace(self, leaves=leaves)

    def on_device(self) -> "Table":
        host_only(**{"a sparse matrix as data": any(self.schema.sparse)})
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
    is_rows = hasattr(data, "__array__") or is_sparse(data)
    if not is_leaf or is_rows or isinstance(data, str | bytes | Mapping):
        return False
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def no_data() -> Table:
    """Endless rows of nothing, for a loss that makes its own batches."""
    return Table([np.empty((MAX_COUNT, 0), np.uint8)], ["data"], Schema(None, (None,)))


def table_of(data: PyTree, name: str, batch_size: int | None = None) -> Table:
    """Check the shapes and types of `data`, which is one batch unless `batch_size` is given."""
    if isinstance(data, Rows):
        raise TypeError(f"{name} must be arrays here: only train reads jaxgd.rows")
    if isinstance(data, Mapping) and not is_sparse(data) and jax.tree_util.all_leaves([data]):
        data = dict(data)  # an .npz file, or a tokeniser's output
    named = named_leaves(data, name)
    if not named:
        raise ValueError(f"{name} is empty: expected a pytree of arrays, got {data!r}")
    paths = [path for path, _ in named]
    leaves = [
        SparseRows(path, x, batch_size) if is_sparse(x) else _as_rows(path, x) for path, x in named
    ]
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
    kinds = tuple(x.kind if isinstance(x, SparseRows) else None for x in leaves)
    return Table(leaves, paths, Schema(jax.tree.structure(data), kinds))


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
    if is_tracer(leaf) or leaf.size == 0:
        return
    if isinstance(leaf, SparseRows):
        return _check_entries(path, leaf.matrix, allow_nan)
    if isinstance(leaf, jax.Array) and len(leaf.devices()) > 1:
        for shard in leaf.addressable_shards:
            check_values(path, shard.data, allow_nan, range(len(leaf))[shard.index[0]])
        return
    narrows = run_dtype(leaf).itemsize < leaf.dtype.itemsize
    if not (narrows or (is_inexact(leaf) and not allow_nan)):
        return
    if isinstance(leaf, jax.Array) and hardware.on_cpu(leaf):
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


def _check_entries(path: str, matrix: Any, allow_nan: bool) -> None:
    if matrix.dtype.kind != "f":
        return
    if not allow_nan and np.isnan(matrix.data.min(initial=0)):
        row = np.searchsorted(matrix.indptr, np.isnan(matrix.data).argmax(), "right") - 1
        check_values(path, np.array([np.nan]), False, [row])
    check_values(path, matrix.data, allow_nan=True)

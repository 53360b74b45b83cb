"""A pytree of arrays with equal row counts: the whole data, or one batch of it."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import precision, rounding
from jaxgd._core.checks import MAX_COUNT, host_only
from jaxgd._core.trees import PyTree, named_leaves
from jaxgd._train.data.rows import Rows
from jaxgd._train.data.sparse import SparseKind, SparseRows, is_sparse
from jaxgd._train.data.values import Leaf, check_values, run_dtype


@dataclasses.dataclass(frozen=True)
class Schema:
    """How the leaves of a batch become what the loss gets. With no `structure`, that is `None`."""

    structure: jax.tree_util.PyTreeDef | None
    sparse: tuple[SparseKind | None, ...]

    def batch(
        self, leaves: Sequence[jax.Array], first: int | jax.Array = 0, count: int | None = None
    ) -> PyTree:
        """Inside compiled code, the batch, or `count` of its rows from `first` on."""

        def rows_of(x: jax.Array, kind: SparseKind | None) -> PyTree:
            if kind is not None:
                return kind.matrix(x, first, count or len(x))
            return x if count is None else jax.lax.dynamic_slice_in_dim(x, first, count)

        if self.structure is None:
            return None
        return self.structure.unflatten(map(rows_of, leaves, self.sparse))


@dataclasses.dataclass(frozen=True)
class Table:
    """The flattened leaves of some data, each with a row for each example.

    Attributes:
        leaves: NumPy or JAX arrays, or `SparseRows`.
        paths: The expression that reaches each leaf, for messages.
        position: For a batch of an iterable in a saved run, where the iterable is.
    """

    leaves: list[Any]
    paths: list[str]
    schema: Schema
    position: Any = None

    @property
    def rows(self) -> int:
        return self.leaves[0].shape[0]

    @property
    def row_numbers(self) -> int:
        """How many numbers a row has."""
        return sum(math.prod(x.shape[1:]) for x in self.leaves)

    @property
    def row_bytes(self) -> int:
        """The size of a row in the run's precision, and at least 1."""
        return max(1, sum(x.size * x.dtype.itemsize for x in self.batch_shapes(1)))

    def batch_shapes(self, size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The leaves of a batch of `size` rows, in the run's precision."""
        return tuple(jax.ShapeDtypeStruct((size, *x.shape[1:]), run_dtype(x)) for x in self.leaves)

    def on_host(self) -> "Table":
        """The table with its dense leaves in NumPy."""
        leaves = [x if isinstance(x, SparseRows) else np.asarray(x) for x in self.leaves]
        return dataclasses.replace(self, leaves=leaves)

    def copy(self) -> "Table":
        """The table with copies of its NumPy leaves, since a loader may reuse its buffers."""
        leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in self.leaves]
        return dataclasses.replace(self, leaves=leaves)

    def on_device(self) -> "Table":
        """The table in JAX arrays, for a run under a transformation."""
        host_only(**{"a sparse matrix as data": any(self.schema.sparse)})
        self.check_spread()
        leaves = list(map(precision.to_device, self.paths, self.leaves))
        return dataclasses.replace(self, leaves=leaves)

    def check_spread(self) -> None:
        """Refuse a column whose variation the run's precision would round away."""
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            rounding.check_spread(path, leaf)

    def check_values(self, allow_nan: bool) -> None:
        """Refuse missing values, and values that the run's precision cannot hold."""
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            check_values(path, leaf, allow_nan)


def is_stream(data: object) -> bool:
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
    """`data` with its shapes and types checked. It is one batch unless `batch_size` is given."""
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
            message = (
                f"{name} is ragged: {paths[0]} has {rows:,} rows, but {path} has {leaf.shape[0]:,}."
            )
            if isinstance(data, list):
                message += " A list is read as a pytree; pass iter(batches) for a list of batches."
            raise ValueError(message)
    if rows == 0:
        raise ValueError(f"{name} is empty: {paths[0]} has 0 rows")
    if rows > MAX_COUNT:
        raise ValueError(
            f"{name} has {rows:,} rows, and arrays may have at most {MAX_COUNT:,}; "
            "pass an iterable of batches instead"
        )
    kinds = tuple(x.kind if isinstance(x, SparseRows) else None for x in leaves)
    return Table(leaves, paths, Schema(jax.tree.structure(data), kinds))


def _as_rows(path: str, leaf: Any) -> Leaf:
    """Whatever the caller gave as a leaf, as an array of numbers with at least one axis."""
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

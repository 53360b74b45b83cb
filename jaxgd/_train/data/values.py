"""The dtype in which a run reads its data, and the checks that the data's values must pass."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np

from jaxgd._core import hardware, precision
from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import is_inexact
from jaxgd._train.data.sparse import SparseRows

Leaf: TypeAlias = np.ndarray | jax.Array | SparseRows  # of the data, with a row for each example
RowNumbers: TypeAlias = Sequence[int] | np.ndarray


def run_dtype(x: Leaf) -> np.dtype:
    """The dtype of `x` in the run's precision."""
    return jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))


def check_values(
    path: str, leaf: Leaf, allow_nan: bool, row_numbers: RowNumbers | None = None
) -> None:
    """Refuse missing values, and values that the run's precision cannot hold.

    `row_numbers` says which rows of the data `leaf` holds, if it is a selection.
    """
    if is_tracer(leaf) or leaf.size == 0:
        return
    if isinstance(leaf, SparseRows):
        _check_entries(path, leaf, allow_nan)
    elif isinstance(leaf, jax.Array) and len(leaf.devices()) > 1:
        for shard in leaf.addressable_shards:
            check_values(path, shard.data, allow_nan, range(len(leaf))[shard.index[0]])
    else:
        _check_dense(path, leaf, allow_nan, row_numbers)


def _check_dense(
    path: str, leaf: np.ndarray | jax.Array, allow_nan: bool, row_numbers: RowNumbers | None
) -> None:
    narrows = run_dtype(leaf).itemsize < leaf.dtype.itemsize
    if not (narrows or (is_inexact(leaf) and not allow_nan)):
        return
    if isinstance(leaf, jax.Array) and hardware.on_cpu(leaf):
        leaf = np.asarray(leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iuf" and leaf.dtype.itemsize >= 4:
        lowest = leaf.min()  # it is NaN if any entry is, and finding it takes no memory
        has_nan = math.isnan(lowest)
        extremes = np.array([lowest, leaf.max()]) if narrows else None
    else:
        has_nan, extremes = not allow_nan and bool((leaf != leaf).any()), None
    if has_nan and not allow_nan:
        raise _missing_values(path, np.asarray(leaf), row_numbers)
    if narrows:
        is_conclusive = extremes is not None and np.isfinite(extremes).all()
        precision.narrowed(path, np.asarray(extremes if is_conclusive else leaf))


def _missing_values(path: str, leaf: np.ndarray, row_numbers: RowNumbers | None) -> ValueError:
    missing = np.isnan(leaf).reshape(len(leaf), -1)
    row = int(missing.any(axis=1).argmax())
    if row_numbers is None:
        what = f"{np.count_nonzero(missing):,} missing values (NaN), the first in row {row:,}"
    else:
        what = f"a missing value (NaN) in row {row_numbers[row]:,}"
    return ValueError(
        f"{path} has {what}. Fill or drop them, or pass allow_nan=True if the loss masks them."
    )


def _check_entries(path: str, leaf: SparseRows, allow_nan: bool) -> None:
    matrix = leaf.matrix
    if matrix.dtype.kind != "f":
        return
    if not allow_nan and np.isnan(matrix.data.min(initial=0)):
        row = np.searchsorted(matrix.indptr, np.isnan(matrix.data).argmax(), "right") - 1
        raise _missing_values(path, np.array([np.nan]), [int(row)])
    check_values(path, matrix.data, allow_nan=True)

"""A sparse leaf of the data, packed into arrays of fixed shape and handed to the loss as BCOO.

A batch's entries lie end to end in an array of (row, depth, 3), as their row in the batch, their
column and their value's bits. So one long row costs its own length, and does not widen the others.
"""

import dataclasses
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:  # both are slow to import
    from jax.experimental.sparse import BCOO
    from scipy.sparse import sparray

_NOWHERE = 2**31 - 1  # the row and the column of an empty place, which BCOO passes over
_SIGMAS = 5


@dataclasses.dataclass(frozen=True)
class SparseKind:
    """The width and the dtype of the matrix that the loss gets."""

    columns: int
    dtype: np.dtype

    def matrix(self, packed: jax.Array, first: int | jax.Array, count: int) -> "BCOO":
        """Inside compiled code, `count` rows of a packed batch from row `first` on."""
        from jax.experimental.sparse import BCOO

        entries = packed.reshape(-1, 3)
        row, column = entries[:, 0].astype(jnp.int32) - first, entries[:, 1].astype(jnp.int32)
        inside = (row >= 0) & (row < count)
        places = jnp.stack([jnp.where(inside, row, count), jnp.minimum(column, self.columns)], 1)
        values = jnp.where(inside, jax.lax.bitcast_convert_type(entries[:, 2], self.dtype), 0)
        return BCOO((values, places), shape=(count, self.columns))


class SparseRows:
    """A SciPy matrix, with the shape and the dtype that its rows have when they are packed."""

    def __init__(self, path: str, matrix: "sparray", batch_size: int | None) -> None:
        if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or matrix.shape[1] >= _NOWHERE:
            raise TypeError(
                f"{path} must be a sparse matrix of real numbers with under 2**31 - 1 columns, "
                f"got one of {matrix.dtype} with shape {matrix.shape}"
            )
        self.matrix = matrix = matrix.tocsr()
        values = np.float32 if matrix.dtype == np.float32 else float
        self.kind = SparseKind(matrix.shape[1], jax.dtypes.canonicalize_dtype(values))
        self.dtype = np.dtype(f"u{self.kind.dtype.itemsize}")
        self._lengths = lengths = np.diff(matrix.indptr)
        self.shape = (len(lengths), _depth(lengths, batch_size), 3)
        self.size, self.ndim = math.prod(self.shape), 3

    def parts(self) -> list[tuple[np.ndarray, np.dtype | type]]:
        """The arrays that define the matrix, each with the dtype in which it counts."""
        x = self.matrix
        return [(x.indptr, np.int64), (x.indices, np.int32), (x.data, self.kind.dtype)]

    def pack(self, indices: np.ndarray, sizes: np.ndarray, capacity: int) -> np.ndarray:
        """A block with room for `capacity` batches, of shape (batch, row, depth, 3).

        Batch i gets the first `sizes[i]` of the rows `indices[i]`, within as many of its own.
        """
        count, width = indices.shape
        is_taken = np.arange(width) < sizes[:, None]
        lengths = self._lengths[indices] * is_taken
        totals, depth = lengths.sum(axis=1), self.shape[1]
        while (totals > sizes * depth).any():  # rare, and costs a compilation
            depth *= 2
        packed = np.full((capacity, width * depth, 3), _NOWHERE, self.dtype)
        rows = self.matrix[indices[lengths > 0]]
        with np.errstate(over="ignore"):  # the data's own check names such a value
            bits = rows.data.astype(self.kind.dtype).view(self.dtype)
        numbers = np.repeat(np.tile(np.arange(width), count), lengths.ravel())
        used = np.arange(width * depth) < totals[:, None]
        for field, values in enumerate((numbers, rows.indices, bits)):
            packed[:count, :, field][used] = values
        return packed.reshape(capacity, width, depth, 3)


def is_sparse(x: object) -> bool:
    """Whether `x` is a SciPy sparse matrix, without the cost of importing SciPy."""
    return type(x).__module__.startswith("scipy.sparse")


def _depth(lengths: np.ndarray, batch_size: int | None) -> int:
    """Places for each row, enough for nearly every batch. `None` takes all rows as one batch."""
    if not lengths.any():
        return 1
    if batch_size is None:
        return 1 << (math.ceil(lengths.mean()) - 1).bit_length()  # few shapes to compile
    size, longest = min(batch_size, len(lengths)), int(lengths.max())
    spare = _SIGMAS * lengths.std() / math.sqrt(size) + longest / size
    return min(longest, math.ceil(lengths.mean() + spare))

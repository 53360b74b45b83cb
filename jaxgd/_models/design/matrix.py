"""Rows by columns of numbers, dense or sparse, behind the few products that fits need.

Vectors lie along the last axis, so a stack of them is multiplied in one pass. Results are float64.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from jaxgd._models.design.inputs import SparseMatrix
from jaxgd._models.threads import yield_busy_cores

BLOCK_ENTRIES = 2**18  # few enough to be still in the processor's cache on their second use

Chosen = np.ndarray | slice


class Matrix:
    """A matrix X, of which `entries` numbers are stored."""

    shape: tuple[int, int]
    entries: int

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        """`X @ coefficients`."""
        raise NotImplementedError

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        """`values @ X`."""
        raise NotImplementedError

    def products_with(self, vectors: scipy.sparse.csr_array) -> np.ndarray:
        """`transposed_times` for a sparse stack of vectors."""
        raise NotImplementedError

    def gram(self, weights: np.ndarray) -> np.ndarray:
        """`X.T @ diag(weights) @ X`, for weights that are not negative."""
        raise NotImplementedError

    def squares(self, weights: np.ndarray) -> np.ndarray:
        """The diagonal of `gram`."""
        raise NotImplementedError

    def moments(self, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each column's mean and variance, under weights that sum to 1."""
        raise NotImplementedError

    def largest(self) -> np.ndarray:
        """The size of each column's largest entry."""
        raise NotImplementedError

    def rows(self, chosen: Chosen) -> "Matrix":
        """The matrix of these rows."""
        raise NotImplementedError

    def columns(self, chosen: np.ndarray) -> "Matrix":
        """The columns at these places, which are in order."""
        raise NotImplementedError

    def dense(self) -> np.ndarray:
        """All the entries as an array, which may be the stored one."""
        raise NotImplementedError

    @property
    def parts(self) -> tuple["Matrix", ...]:
        """Matrices of one kind each, which side by side make this one."""
        return (self,)

    def parts_with(self, values: np.ndarray) -> Iterator[tuple["Matrix", np.ndarray]]:
        """Each of `parts`, with its columns' share of `values`."""
        first = 0
        for part in self.parts:
            yield part, values[first : first + part.shape[1]]
            first += part.shape[1]

    @property
    def is_sparse(self) -> bool:
        """Whether any columns are sparse."""
        return False

    def weighted_columns(self, weights: np.ndarray) -> scipy.sparse.csr_array:
        """`X.T @ diag(weights)`, if all the columns are sparse."""
        raise NotImplementedError

    def transposed(self) -> "Matrix":
        """The transpose of a matrix that is one of `parts`."""
        raise NotImplementedError

    @property
    def disjoint(self) -> slice:
        """The longest run of sparse columns of which no two share a row, as a factor's do."""
        return slice(0, 0)

    def chunks(self, at_least: int = 1) -> Iterator[slice]:
        """Runs of rows that fit the cache once they are dense."""
        length = max(at_least, BLOCK_ENTRIES // max(1, self.shape[1]))
        for start in range(0, self.shape[0], length):
            yield_busy_cores()
            yield slice(start, start + length)


class Blockwise(Matrix):
    """A dense matrix that is made a few rows at a time."""

    def block(self, chosen: Chosen, out: np.ndarray | None = None) -> np.ndarray:
        """These rows. If they have to be computed, that may be done in `out`."""
        raise NotImplementedError

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [coefficients @ self.block(chunk).T for chunk in self.chunks()], axis=-1
        )

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        total = np.zeros((*values.shape[:-1], self.shape[1]))
        for chunk in self.chunks():
            total += values[..., chunk] @ self.block(chunk)
        return total

    def products_with(self, vectors: scipy.sparse.csr_array) -> np.ndarray:
        by_row, total = vectors.T.tocsr(), np.zeros((vectors.shape[0], self.shape[1]))
        for chunk in self.chunks(at_least=len(total)):
            total += by_row[chunk].T @ self.block(chunk)
        return total

    def gram(self, weights: np.ndarray) -> np.ndarray:
        width, roots = self.shape[1], np.sqrt(weights)[:, None]
        total, block = np.zeros((width, width)), roots[:0]
        for chunk in self.chunks(min(width, 2048)):
            # Each block takes the place of the last, since fresh memory is slow to touch.
            out = block if len(block) == len(roots[chunk]) else None
            block = np.multiply(self.block(chunk, out), roots[chunk], out=out)
            total += block.T @ block
        return total

    def squares(self, weights: np.ndarray) -> np.ndarray:
        total = np.zeros((*weights.shape[:-1], self.shape[1]))
        for chunk in self.chunks():
            total += weights[..., chunk] @ np.square(self.block(chunk), dtype=float)
        return total

    def moments(self, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, rest, variance = self.transposed_times(share), 0.0, np.zeros(self.shape[1])
        for chunk in self.chunks():
            block = self.block(chunk) - mean
            block[share[chunk] == 0] = 0
            rest += share[chunk] @ block  # what rounding left of the mean
            variance += share[chunk] @ np.square(block, out=block)
        return mean + rest, np.maximum(variance - rest * rest, 0)

    def largest(self) -> np.ndarray:
        return functools.reduce(np.maximum, (abs(self.block(x)).max(axis=0) for x in self.chunks()))

    def rows(self, chosen: Chosen) -> "Dense":
        yield_busy_cores()
        return Dense(self.block(chosen))

    def dense(self) -> np.ndarray:
        return self.block(slice(None))


class Dense(Blockwise):
    """An array of any numbers. With `single` it is float32, and is multiplied in that precision."""

    def __init__(self, values: np.ndarray, single: bool = False) -> None:
        self.values, self._single = values, single
        self.shape, self.entries = (values.shape[0], values.shape[1]), values.size

    def block(self, chosen: Chosen, out: np.ndarray | None = None) -> np.ndarray:
        return self.values[chosen]

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        yield_busy_cores()
        if self.values.dtype == np.float64:
            return coefficients @ self.values.T
        if not self._single:
            return super().times(coefficients)
        narrow, unit = in_single(coefficients)
        return unit * (narrow @ self.values.T)

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        yield_busy_cores()
        if self.values.dtype == np.float64:
            return values @ self.values
        # A long sum in float32 would lose the last digits, so each block has its own.
        narrow, unit = in_single(values) if self._single else (values, 1.0)
        return unit * super().transposed_times(narrow)

    def products_with(self, vectors: scipy.sparse.csr_array) -> np.ndarray:
        return vectors @ self.values

    def columns(self, chosen: np.ndarray) -> "Dense":
        if len(chosen) == self.shape[1]:
            return self
        by_rows = self.values.flags.c_contiguous  # `take` would copy any other layout first
        return Dense(
            self.values.take(chosen, 1) if by_rows else self.values[:, chosen], self._single
        )

    def transposed(self) -> "Dense":
        return Dense(self.values.T)


class Sparse(Matrix):
    """Float64 entries by rows, in order of column and with no duplicates."""

    def __init__(self, values: scipy.sparse.csr_array) -> None:
        self.values, self.shape, self.entries = values, values.shape, values.nnz

    @property
    def is_sparse(self) -> bool:
        return True

    @functools.cached_property
    def by_column(self) -> scipy.sparse.csc_array:
        return self.values.tocsc()

    @functools.cached_property
    def _transpose(self) -> scipy.sparse.csc_array:
        return self.values.T

    def with_entries(self, entries: np.ndarray) -> "Sparse":
        """Other numbers in the same places."""
        own = self.values
        return Sparse(scipy.sparse.csr_array((entries, own.indices, own.indptr), self.shape))

    def scaled(self, weights: np.ndarray) -> "Sparse":
        """Each row times its weight."""
        return self.with_entries(self.values.data * weights.repeat(np.diff(self.values.indptr)))

    @functools.cached_property
    def squared(self) -> "Sparse":
        """The matrix of the squares of the entries."""
        return self.with_entries(self.values.data**2)

    def counts(self, counted: np.ndarray) -> np.ndarray:
        """How many entries each column has in the `counted` rows."""
        own = self.values if counted.all() else self.values[counted]
        return np.bincount(own.indices, minlength=self.shape[1])

    def column(self, place: int) -> np.ndarray:
        """One column as a dense vector."""
        own, column = self.by_column, np.zeros(self.shape[0])
        span = slice(own.indptr[place], own.indptr[place + 1])
        column[own.indices[span]] = own.data[span]
        return column

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        return _along_last_axis(self.values, coefficients)

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        return _along_last_axis(self._transpose, values)

    def products_with(self, vectors: scipy.sparse.csr_array) -> np.ndarray:
        return (vectors @ self.values).toarray()

    def gram(self, weights: np.ndarray) -> np.ndarray:
        return self.products_with(self.weighted_columns(weights))

    def weighted_columns(self, weights: np.ndarray) -> scipy.sparse.csr_array:
        own = self.by_column
        entries = own.data * weights[own.indices]
        return scipy.sparse.csr_array((entries, own.indices, own.indptr), self.shape[::-1])

    def squares(self, weights: np.ndarray) -> np.ndarray:
        return self.squared.transposed_times(weights)

    def moments(self, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own, width = self.values, self.shape[1]
        weights, mean = share.repeat(np.diff(own.indptr)), self.transposed_times(share)
        gaps = np.where(weights > 0, own.data - mean[own.indices], 0)
        has_zeros = self.counts(share > 0) < np.count_nonzero(share)
        zeros = has_zeros * np.maximum(1 - np.bincount(own.indices, weights, width), 0)
        return mean, np.bincount(own.indices, weights * gaps**2, width) + zeros * mean**2

    def largest(self) -> np.ndarray:
        largest = np.zeros(self.shape[1])
        np.maximum.at(largest, self.values.indices, abs(self.values.data))
        return largest

    def rows(self, chosen: Chosen) -> "Sparse":
        return Sparse(self.values[chosen])

    def columns(self, chosen: np.ndarray) -> "Sparse":
        return self if len(chosen) == self.shape[1] else Sparse(self.values[:, chosen])

    def dense(self) -> np.ndarray:
        return self.values.toarray()

    def transposed(self) -> "Sparse":
        return Sparse(self.by_column.T)

    @functools.cached_property
    def disjoint(self) -> slice:  # type: ignore[override]
        stored, width = self.values, self.shape[1]
        after = np.pad(stored.indices + 1, (1, 0))  # for each entry, one past its left neighbour
        after[stored.indptr] = 0
        starts = np.zeros(width, after.dtype)  # of the longest run that ends at each column
        np.maximum.at(starts, stored.indices, after[:-1])
        starts = np.maximum.accumulate(starts)
        last = int(np.argmax(np.arange(width) - starts))
        return slice(int(starts[last]), last + 1)


class Joined(Matrix):
    """Dense columns, and then sparse ones."""

    def __init__(self, left: Matrix, right: Matrix) -> None:
        self._left, self._right, self._cut = left, right, left.shape[1]
        self.shape = left.shape[0], self._cut + right.shape[1]
        self.entries = left.entries + right.entries

    @property
    def parts(self) -> tuple[Matrix, ...]:
        return self._left, self._right

    @property
    def is_sparse(self) -> bool:
        return True

    def _side_by_side(self, of_part: Callable[[Matrix], ArrayLike]) -> np.ndarray:
        return np.concatenate([of_part(part) for part in self.parts], axis=-1)

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        left, right = coefficients[..., : self._cut], coefficients[..., self._cut :]
        return self._left.times(left) + self._right.times(right)

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        return self._side_by_side(lambda part: part.transposed_times(values))

    def products_with(self, vectors: scipy.sparse.csr_array) -> np.ndarray:
        return self._side_by_side(lambda part: part.products_with(vectors))

    def gram(self, weights: np.ndarray) -> np.ndarray:
        lower = self.products_with(self._right.weighted_columns(weights))
        return np.block([[self._left.gram(weights), lower[:, : self._cut].T], [lower]])

    def squares(self, weights: np.ndarray) -> np.ndarray:
        return self._side_by_side(lambda part: part.squares(weights))

    def moments(self, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = self._side_by_side(lambda part: part.moments(share))
        return mean, variance

    def largest(self) -> np.ndarray:
        return self._side_by_side(lambda part: part.largest())

    def rows(self, chosen: Chosen) -> Matrix:
        return Joined(self._left.rows(chosen), self._right.rows(chosen))

    def columns(self, chosen: np.ndarray) -> Matrix:
        if len(chosen) == self.shape[1]:
            return self
        left, right = np.split(chosen, [np.searchsorted(chosen, self._cut)])
        return joined(self._left.columns(left), self._right.columns(right - self._cut))

    def dense(self) -> np.ndarray:
        return self._side_by_side(lambda part: part.dense())

    @property
    def disjoint(self) -> slice:
        own = self._right.disjoint
        return slice(self._cut + own.start, self._cut + own.stop)


def joined(left: Matrix, right: Matrix) -> Matrix:
    """Dense and sparse columns side by side; just one of the two if the other has none."""
    if not right.shape[1]:
        return left
    return Joined(left, right) if left.shape[1] else right


def as_sparse(given: SparseMatrix) -> Sparse:
    """A copy or view of any of SciPy's formats. Duplicates add up, as in its `toarray`."""
    if given.dtype.kind not in "biuf":
        raise TypeError(f"a sparse X must hold real numbers, got the type {given.dtype}")
    values = scipy.sparse.csr_array(given)
    if not (values.has_canonical_format and values.data.all()):
        values = values.copy()
        values.sum_duplicates()
        values.eliminate_zeros()
    narrow = np.int32 if max(values.nnz, *values.shape) < 2**31 else np.int64
    places = (x.astype(narrow, copy=False) for x in (values.indices, values.indptr))
    return Sparse(scipy.sparse.csr_array((np.asarray(values.data, float), *places), values.shape))


def in_single(values: np.ndarray) -> tuple[np.ndarray, np.float64]:
    """Float32 numbers and their unit, in which they neither overflow nor underflow."""
    unit = np.float64(abs(values).max(initial=0) or 1)
    return (values / unit).astype(np.float32), unit


def _along_last_axis(matrix: SparseMatrix, vectors: np.ndarray) -> np.ndarray:
    """The product of `matrix` with each of a stack of vectors."""
    if vectors.ndim == 1:
        return matrix @ vectors
    flat = vectors.reshape(-1, vectors.shape[-1])
    return np.ascontiguousarray((matrix @ flat.T).T).reshape(*vectors.shape[:-1], matrix.shape[0])

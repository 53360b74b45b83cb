"""A matrix on JAX's device, for the passes over a large X."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from jaxgd._core import hardware
from jaxgd._core.trees import static
from jaxgd._jax.launch import launch
from jaxgd._jax.products import dot, sum_by_cell
from jaxgd._models.additive.padding import coarse, pad
from jaxgd._models.design.matrix import Chosen, Dense, Matrix, Sparse, in_single, joined

SMALLEST_TO_MOVE = 2**22  # entries; the host multiplies fewer in the time of a round trip
_GRAM_BLOCKS = 32  # which divides any padded number of rows
_PADDED_ROOM = 1.5  # for each byte of a dense matrix, with a block of it in float64
_BYTES_PER_SPARSE_ENTRY = 128  # its place and value, and the digits that `sum_by_cell` makes of it


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Entries:
    """A sparse matrix as compiled code sees it, in order of column and padded with zeros."""

    rows: jax.Array
    columns: jax.Array
    values: jax.Array
    shape: tuple[int, int] = static()

    @classmethod
    def of(cls, matrix: Sparse, shape: tuple[int, int], spare: int = 0) -> "Entries":
        """Put `matrix` on the device, as the corner of one of this `shape`, with `spare` zeros."""
        own, length = matrix.by_column, coarse(matrix.entries + spare, 5)
        columns = np.arange(matrix.shape[1], dtype=own.indices.dtype).repeat(np.diff(own.indptr))
        rows, columns, values = jax.device_put(
            [pad(x, length) for x in (own.indices, columns, own.data)]
        )
        return cls(rows, columns, values, shape)

    def _sums(
        self, vector: jax.Array, source: jax.Array, target: jax.Array, size: int
    ) -> jax.Array:
        """For each of `size` places in `target`, the sum of its entries times `vector[source]`."""
        terms = self.values * vector.at[source].get(mode="promise_in_bounds")
        return sum_by_cell(terms, target, size)

    def times(self, coefficients: jax.Array) -> jax.Array:
        return self._sums(coefficients, self.columns, self.rows, self.shape[0])

    def transposed_times(self, values: jax.Array) -> jax.Array:
        return self._sums(values, self.rows, self.columns, self.shape[1])


def placed(matrix: Matrix) -> Matrix:
    """`matrix` where its products are quickest, if it fits there.

    On a CPU that is BLAS, which needs no compiling.
    """
    if matrix.entries < SMALLEST_TO_MOVE or hardware.on_cpu():
        return matrix
    if len(matrix.parts) > 1:
        return joined(*map(placed, matrix.parts))
    if isinstance(matrix, Dense):
        needed = _PADDED_ROOM * matrix.values.nbytes
    else:
        needed = _BYTES_PER_SPARSE_ENTRY * matrix.entries
    return OnDevice(matrix) if _has_room(needed) else matrix


def _has_room(size: float) -> bool:
    return size <= hardware.free_bytes(hardware.default_device())


class OnDevice(Matrix):
    """A matrix whose passes run on the device, in a few padded shapes. The rest is on the host."""

    def __init__(self, host: Matrix) -> None:
        self._host, self.shape, self.entries = host, host.shape, host.entries
        self._padded = shape = coarse(host.shape[0], 6), coarse(host.shape[1], 3)
        assert isinstance(host, Dense | Sparse)
        self._is_dense, self._is_single = isinstance(host, Dense), host.values.dtype == np.float32
        self._stored: jax.Array | Entries
        if isinstance(host, Dense):
            self._stored = jax.device_put(pad(host.values, *shape))
        else:
            self._stored = Entries.of(host, shape)

    def _product(self, vectors: np.ndarray, axis: int) -> np.ndarray:
        """Each of `vectors` summed against that axis of the matrix."""
        flat = vectors.reshape(-1, vectors.shape[-1])
        flat, unit = in_single(flat) if self._is_single else (flat, np.float64(1))
        found = launch(_products, self._stored, pad(flat, len(flat), self._padded[axis]), axis=axis)
        return unit * np.asarray(found)[:, : self.shape[1 - axis]].reshape(*vectors.shape[:-1], -1)

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        return self._product(coefficients, 1)

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        return self._product(values, 0)

    def gram(self, weights: np.ndarray) -> np.ndarray:
        if not (self._is_dense and _has_room(3 * weights.itemsize * self._padded[1] ** 2)):
            return self._host.gram(weights)
        padded, width = launch(_gram, self._stored, pad(weights, self._padded[0])), self.shape[1]
        return np.array(padded)[:width, :width]

    def columns(self, chosen: np.ndarray) -> Matrix:
        return self if len(chosen) == self.shape[1] else placed(self._host.columns(chosen))

    def products_with(self, vectors: scipy.sparse.csr_array) -> np.ndarray:
        return self._host.products_with(vectors)

    def weighted_columns(self, weights: np.ndarray) -> scipy.sparse.csr_array:
        return self._host.weighted_columns(weights)

    def squares(self, weights: np.ndarray) -> np.ndarray:
        return self._host.squares(weights)

    def largest(self) -> np.ndarray:
        return self._host.largest()

    def rows(self, chosen: Chosen) -> Matrix:
        return self._host.rows(chosen)

    def dense(self) -> np.ndarray:
        return self._host.dense()

    def transposed(self) -> Matrix:
        return self._host.transposed()

    @property
    def disjoint(self) -> slice:
        return self._host.disjoint

    @property
    def is_sparse(self) -> bool:
        return not self._is_dense


def _products(stored: jax.Array | Entries, vectors: jax.Array, axis: int) -> jax.Array:
    """Each of `vectors` summed against that axis of the matrix."""
    if isinstance(stored, Entries):
        return jax.vmap(stored.times if axis else stored.transposed_times)(vectors)
    return dot(vectors, stored.T if axis else stored)


def _gram(stored: jax.Array, weights: jax.Array) -> jax.Array:
    """The Gram matrix, summed over blocks of rows, so that only one is ever in float64."""
    rows, width = len(stored) // _GRAM_BLOCKS, stored.shape[1]

    def add_block(number: jax.Array, total: jax.Array) -> jax.Array:
        block, share = (lax.dynamic_slice_in_dim(x, number * rows, rows) for x in (stored, weights))
        weighted = block * jnp.sqrt(share)[:, None]
        return total + dot(weighted.T, weighted)

    zeros = jnp.zeros((width, width), jnp.result_type(stored, weights))
    return lax.fori_loop(0, _GRAM_BLOCKS, add_block, zeros)

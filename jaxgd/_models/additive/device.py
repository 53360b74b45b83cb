"""A matrix on JAX's device, for the passes over a large X."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.hardware import on_cpu
from jaxgd._core.trees import static
from jaxgd._jax.launch import launch
from jaxgd._jax.products import dot, sum_by_cell
from jaxgd._models.additive.padding import coarse, pad
from jaxgd._models.design.matrix import Chosen, Dense, Matrix, Sparse, in_single, joined

SMALLEST_TO_MOVE = 2**22  # entries; the host multiplies fewer in the time of a round trip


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
        own, length = matrix.by_column, coarse(matrix.entries + spare, 5)
        columns = np.arange(matrix.shape[1], dtype=own.indices.dtype).repeat(np.diff(own.indptr))
        rows, columns, values = jax.device_put(
            [pad(x, length) for x in (own.indices, columns, own.data)]
        )
        return cls(rows, columns, values, shape)

    def _sums(
        self, vector: jax.Array, source: jax.Array, target: jax.Array, size: int
    ) -> jax.Array:
        terms = self.values * vector.at[source].get(mode="promise_in_bounds")
        return sum_by_cell(terms, target, size)

    def times(self, coefficients: jax.Array) -> jax.Array:
        return self._sums(coefficients, self.columns, self.rows, self.shape[0])

    def transposed_times(self, values: jax.Array) -> jax.Array:
        return self._sums(values, self.rows, self.columns, self.shape[1])


def placed(matrix: Matrix) -> Matrix:
    """`matrix` where its products are quickest. On a CPU that is BLAS, which needs no compiling."""
    if matrix.entries < SMALLEST_TO_MOVE or on_cpu():
        return matrix
    if len(matrix.parts) > 1:
        return joined(*map(placed, matrix.parts))
    return OnDevice(matrix)


class OnDevice(Matrix):
    """The passes run on the device, in a few padded shapes. The rest is the host's."""

    def __init__(self, host: Any) -> None:
        self._host, self.shape, self.entries = host, host.shape, host.entries
        self._padded = shape = coarse(host.shape[0], 6), coarse(host.shape[1], 3)
        self._is_dense = isinstance(host, Dense)
        self._is_single = self._is_dense and host.values.dtype == np.float32
        self._stored = (
            jax.device_put(pad(host.values, *shape)) if self._is_dense else Entries.of(host, shape)
        )

    def _product(self, vectors: np.ndarray, axis: int) -> np.ndarray:
        flat = vectors.reshape(-1, vectors.shape[-1])
        flat, unit = in_single(flat) if self._is_single else (flat, np.float64(1))
        found = launch(_products, self._stored, pad(flat, len(flat), self._padded[axis]), axis=axis)
        return unit * np.asarray(found)[:, : self.shape[1 - axis]].reshape(*vectors.shape[:-1], -1)

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        return self._product(coefficients, 1)

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        return self._product(values, 0)

    def gram(self, weights: np.ndarray) -> np.ndarray:
        if not self._is_dense:
            return self._host.gram(weights)
        own = slice(self.shape[1])
        return np.array(launch(_gram, self._stored, pad(weights, self._padded[0])))[own, own]

    def columns(self, chosen: np.ndarray) -> Matrix:
        return self if len(chosen) == self.shape[1] else placed(self._host.columns(chosen))

    def products_with(self, vectors: Any) -> np.ndarray:
        return self._host.products_with(vectors)

    def weighted_columns(self, weights: np.ndarray) -> Any:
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


def _products(stored: Any, vectors: jax.Array, axis: int) -> jax.Array:
    """Each of `vectors` summed against that axis of the matrix."""
    if isinstance(stored, Entries):
        return jax.vmap(stored.times if axis else stored.transposed_times)(vectors)
    return dot(vectors, stored.T if axis else stored)


def _gram(stored: jax.Array, weights: jax.Array) -> jax.Array:
    weighted = stored * jnp.sqrt(weights)[:, None]
    return dot(weighted.T, weighted)

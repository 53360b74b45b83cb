"""Kronecker factors: the gradients' second moments along the rows or the columns of a matrix.

A factor is kept in its own eigenbasis, where its diagonal estimates its eigenvalues. They are so
renewed at every step, although the costly basis is refreshed only now and then. Every array here
is a stack, with one entry for each matrix along its first axis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def adjoint(matrices: jax.Array) -> jax.Array:
    """The conjugate transpose of each matrix."""
    return jnp.conj(matrices.swapaxes(1, 2))


def squared(x: jax.Array) -> jax.Array:
    """The squared magnitude of each entry."""
    return (x * jnp.conj(x)).real


def blend(average: jax.Array, sample: jax.Array, share: jax.Array) -> jax.Array:
    """A moving average after a sample that makes up this share of it."""
    return average + share.astype(average.real.dtype) * (sample - average)


def newest_share(decay: ArrayLike, count: jax.Array) -> jax.Array:
    """The share of sample number `count` in a moving average that is corrected for its bias."""
    return jnp.asarray((1 - decay) / (1 - decay**count))


def _eigenpairs(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The eigenvalues, from the lowest up, and the eigenvectors of each Hermitian matrix."""
    # On a CPU, a call for several matrices holds one of XLA's threads until others have done the
    # work. As many such calls as there are threads would wait for each other for ever.
    return jax.lax.platform_dependent(matrices, cpu=_eigh_in_turn, default=_eigh)


def _eigh(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(matrices)
    return values, vectors


@jax.custom_batching.custom_vmap
def _eigh_in_turn(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.lax.map(_eigh, matrices)


@_eigh_in_turn.def_vmap
def _lanes_in_turn(
    lanes: int, is_mapped: list[bool], matrices: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], tuple[bool, bool]]:
    return jax.lax.map(_eigh_in_turn, matrices), (True, True)


class Factor(NamedTuple):
    """The second moments of one side of each matrix.

    Attributes:
        basis: Approximate eigenvectors, as columns, or `None` if the factor is only a diagonal.
        moments: A square matrix in that basis, or else the diagonal.
    """

    basis: jax.Array | None
    moments: jax.Array

    @classmethod
    def of_rows(cls, matrices: jax.Array, longest: int) -> "Factor":
        """The factor for the rows of such matrices. It is a diagonal if they are over `longest`."""
        count, rows, columns = matrices.shape
        if rows > longest or 1 in (rows, columns):
            return cls(None, jnp.zeros((count, rows), matrices.real.dtype))
        basis = jnp.tile(jnp.eye(rows, dtype=matrices.dtype), (count, 1, 1))
        return cls(basis, jnp.zeros_like(basis))

    @property
    def eigenvalues(self) -> jax.Array:
        if self.basis is None:
            return self.moments
        return jnp.maximum(jnp.diagonal(self.moments, axis1=1, axis2=2).real, 0)

    def with_rows(self, matrices: jax.Array, share: jax.Array) -> "Factor":
        """The moving average after one more sample, whose rows are in this basis."""
        if self.basis is None:
            sample = jnp.mean(squared(matrices), axis=2)
        else:
            sample = matrices @ adjoint(matrices) / matrices.shape[2]
        return self._replace(moments=blend(self.moments, sample, share))

    def refreshed(self, rows: jax.Array) -> tuple["Factor", jax.Array]:
        """The factor in its exact eigenbasis, and matrices whose rows are moved to that basis."""
        if self.basis is None:
            return self, rows
        values, rotation = _eigenpairs(self.moments)
        # Products of 10 bits, a GPU's default, would let the basis drift from being orthonormal.
        basis = jnp.matmul(self.basis, rotation, precision="highest")
        moments = values[:, :, None] * jnp.eye(values.shape[1], dtype=basis.dtype)
        return Factor(basis, moments), adjoint(rotation) @ rows


class Eigenbasis(NamedTuple):
    """A stack's two factors, with its momentum in their basis."""

    left: Factor
    right: Factor
    momentum: jax.Array

    @classmethod
    def of(cls, matrices: jax.Array, longest: int) -> "Eigenbasis":
        """The state for such matrices, with no square factor for a side over `longest`."""
        left, right = (Factor.of_rows(x, longest) for x in (matrices, adjoint(matrices)))
        return cls(left, right, jnp.zeros_like(matrices))

    def rotate(self, matrices: jax.Array) -> jax.Array:
        """From the parameters' coordinates to this basis."""
        if self.left.basis is not None:
            matrices = adjoint(self.left.basis) @ matrices
        return matrices if self.right.basis is None else matrices @ self.right.basis

    def rotate_back(self, matrices: jax.Array) -> jax.Array:
        """From this basis to the parameters' coordinates."""
        if self.left.basis is not None:
            matrices = self.left.basis @ matrices
        return matrices if self.right.basis is None else matrices @ adjoint(self.right.basis)

    def refreshed(self) -> "Eigenbasis":
        """The same factors and momentum, in the factors' exact eigenbasis."""
        left, momentum = self.left.refreshed(self.momentum)
        right, transposed = self.right.refreshed(adjoint(momentum))
        return Eigenbasis(left, right, adjoint(transposed))

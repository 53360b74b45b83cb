"""The first two derivatives of a risk with respect to the fit `f`, on the host."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy import linalg

from jaxgd._models.design.matrix import BLOCK_ENTRIES, Matrix


class Curvature:
    """A Hessian. `diagonal` has the shape of `f`; where rows interact, it is an upper bound."""

    diagonal: np.ndarray
    #: What each of `gram`'s products counts as, in judging whether to make one at every step.
    gram_cost = 1

    def times(self, moves: np.ndarray) -> np.ndarray:
        """The product with a change of `f`, or with each of a stack of them."""
        raise NotImplementedError

    def eased(self, caution: float) -> "Curvature":
        """This Hessian with only the share `caution` of what was added to keep it positive."""
        return self

    def gram(self, matrix: Matrix, samples: int | None = None) -> np.ndarray:
        """The Hessian in the coefficients of `matrix`. It may be estimated from `samples` rows."""
        blocks = column_blocks(matrix)
        hessian = np.vstack([matrix.transposed_times(self.times(block)) for block in blocks])
        return (hessian + hessian.T) / 2

    def group_gradients(
        self, matrix: Matrix, slope: np.ndarray, members: scipy.sparse.csr_array
    ) -> np.ndarray:
        """Each group's part of the gradient in the coefficients, and then in a profiled nuisance.

        `slope` is the gradient in `f`, and `members` marks the rows of each group.
        """
        weighted = (members @ scipy.sparse.diags_array(own) for own in np.atleast_2d(slope))
        return np.hstack([matrix.products_with(own) for own in weighted])


class Derivatives(NamedTuple):
    """Half the mean deviance, its gradient and its Hessian, and the nuisance that they are for."""

    risk: float
    slope: np.ndarray
    curvature: Curvature
    nuisance: Any


class Diagonal(Curvature):
    """The Hessian of rows with losses of their own. `exact` is `diagonal` before any raising."""

    def __init__(self, diagonal: np.ndarray, exact: np.ndarray | None = None) -> None:
        self.diagonal, self.exact = diagonal, diagonal if exact is None else exact

    def times(self, moves: np.ndarray) -> np.ndarray:
        return self.diagonal * moves

    def eased(self, caution: float) -> Curvature:
        if self.exact is self.diagonal:
            return self
        return Diagonal(np.where(self.exact > 0, self.exact, caution * self.diagonal))

    def gram(self, matrix: Matrix, samples: int | None = None) -> np.ndarray:
        return sampled_gram(matrix, self.diagonal, samples)


class Profiled(Curvature):
    """The Hessian when the nuisance follows the fit, which takes some curvature away.

    `inner` is the Hessian in the nuisance, and `cross` is that in the nuisance by the rows.
    `slopes()` gives each row's gradient in the nuisance, in the shape of `cross`.
    """

    def __init__(
        self,
        diagonal: np.ndarray,
        cross: np.ndarray,
        inner: np.ndarray,
        slopes: Callable[[], np.ndarray],
    ) -> None:
        self.diagonal, self._cross, self._slopes = diagonal, cross, slopes
        unit = 1 / np.sqrt(np.maximum(np.diag(inner), 1e-300))
        sizes, axes = linalg.eigh(inner * unit * unit[:, None], check_finite=False)
        self.root = unit[:, None] * axes / np.sqrt(np.maximum(sizes, 1e-15))  # of `inner`'s inverse

    def following(self, matrix: Matrix) -> np.ndarray:
        """The derivative of the nuisance in the coefficients of `matrix`."""
        return -self.root @ (self.root.T @ matrix.transposed_times(self._cross))

    def times(self, moves: np.ndarray) -> np.ndarray:
        return self.diagonal * moves - moves @ self._cross.T @ self.root @ self.root.T @ self._cross

    def gram(self, matrix: Matrix, samples: int | None = None) -> np.ndarray:
        taken = self.root.T @ matrix.transposed_times(self._cross)
        return matrix.gram(self.diagonal) - taken.T @ taken

    def group_gradients(
        self, matrix: Matrix, slope: np.ndarray, members: scipy.sparse.csr_array
    ) -> np.ndarray:
        of_coefficients = super().group_gradients(matrix, slope, members)
        return np.hstack([of_coefficients, members @ self._slopes().T])


def column_blocks(matrix: Matrix) -> Iterator[np.ndarray]:
    """The columns as dense stacks of vectors, a few at a time."""
    rows, width = matrix.shape
    count = 1 + width // max(8, 8 * BLOCK_ENTRIES // rows)
    return (matrix.columns(own).dense().T for own in np.array_split(np.arange(width), count))


def sampled_gram(matrix: Matrix, weights: np.ndarray, samples: int | None) -> np.ndarray:
    """XᵀWX, or an estimate of it from `samples` rows that are drawn by their weights."""
    if samples is None or samples >= len(weights) or not weights.any():
        return matrix.gram(weights)
    chosen = draw_rows(weights, samples)
    length = max(min(matrix.shape[1], 2048), BLOCK_ENTRIES // matrix.shape[1])
    blocks = (matrix.rows(chosen[k : k + length]).dense() for k in range(0, samples, length))
    products = (x.T @ x for x in (np.asarray(block, float) for block in blocks))
    return functools.reduce(np.add, products) * (weights.sum() / samples)


def draw_rows(weights: np.ndarray, count: int) -> np.ndarray:
    """Rows in proportion to their weights, one from each of `count` equal strata."""
    below = np.cumsum(weights)
    places = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    return np.searchsorted(below[:-1], places * below[-1])

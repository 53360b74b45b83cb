"""Hessians that are held as matrices, and factored by Cholesky's method."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxgd._core.inverse_hessian import SINGULAR, InverseHessian, column_scales
from jaxgd._models.design.matrix import Matrix
from jaxgd.glm._solver.hessians.base import OVERFLOW, Hessian

DAMPINGS = (0, *10.0 ** np.arange(-13, 4, 2))


class Cholesky(NamedTuple):
    """A lower triangular factor. `inflation` is the most that a pivot fell below its size."""

    lower: np.ndarray
    inflation: float

    @classmethod
    def of(cls, system: np.ndarray, diagonal: np.ndarray, sizes: np.ndarray) -> "Cholesky":
        """Factor `system`, whose diagonal is overwritten with `diagonal`.

        A singular system is damped by a share of `sizes`, so that a step runs far along its null
        space, but not for ever.
        """
        sizes = np.where(sizes > 0, sizes, 1)
        for damping in DAMPINGS:
            np.fill_diagonal(system, diagonal + damping * sizes)
            try:
                lower = np.linalg.cholesky(system)
            except np.linalg.LinAlgError:
                continue
            inflation = (sizes / lower.diagonal() ** 2).max(initial=1)
            if damping or inflation < 1 / SINGULAR:
                return cls(lower, inflation)
        raise ValueError(OVERFLOW)

    def solve(self, target: np.ndarray) -> np.ndarray:
        if not len(target):
            return target
        upper = self.lower.T
        return linalg.blas.dtrsv(upper, linalg.blas.dtrsv(upper, target, trans=1))


class Explicit(Hessian):
    """A whole matrix. It keeps its last factor, for the same active set and ridge."""

    def __init__(self, matrix: np.ndarray, rank: int) -> None:
        self.matrix, self.diagonal, self.rank = matrix, matrix.diagonal(), rank
        self._factor = Cholesky(lower=np.empty((0, 0)), inflation=1.0)
        self._factored_for: bytes | None = None

    @property
    def inflation(self) -> float:
        """An estimate of the condition number of the last system that was solved."""
        return self._factor.inflation

    def times(self, step: np.ndarray) -> np.ndarray:
        return self.matrix @ step

    def solve(self, active: np.ndarray, ridge: np.ndarray, target: np.ndarray) -> np.ndarray:
        places, key = np.flatnonzero(active), active.tobytes() + ridge.tobytes()
        if self._factored_for != key:
            system = self.matrix.take(places, 0).take(places, 1)
            diagonal = self.diagonal[places] + ridge[places]
            self._factor, self._factored_for = Cholesky.of(system, diagonal, sizes=diagonal), key
        step = np.zeros(len(active))
        step[places] = self._factor.solve(target[places])
        return step

    def inverse(self, active: np.ndarray, singular: float = SINGULAR) -> InverseHessian:
        block = self.matrix[np.ix_(active, active)]
        return InverseHessian.of(block, singular=singular).embedded(active)

    def bfgs_update(self, step: np.ndarray, change: np.ndarray, growth: float) -> "Explicit":
        """The matrix times `growth`, corrected to map `step` to the gradient's `change`.

        A change that is far from what the matrix predicts is ignored.
        """
        product = growth * self.times(step)
        predicted, observed = product @ step, change @ step
        if not 0.1 * predicted < observed < 10 * predicted:
            return self
        pair = np.array([change / observed**0.5, product / predicted**0.5])
        return Explicit(growth * self.matrix + (pair.T * [1, -1]) @ pair, self.rank)


class _Elimination(NamedTuple):
    """What is left of a `Bordered` system once the levels are eliminated.

    Attributes:
        others: The places of the active columns that are no levels.
        variance: The inverse of each level's diagonal entry; 0 for one that is not active.
        border: Levels by `others`.
        complement: Schur's complement, among `others`.
    """

    others: np.ndarray
    variance: np.ndarray
    border: np.ndarray
    complement: np.ndarray


class Bordered(Hessian):
    """A large factor's own block is diagonal. That is eliminated, and the rest is factored."""

    def __init__(self, matrix: Matrix, weights: np.ndarray) -> None:
        every = np.arange(matrix.shape[1])
        self._levels, self._others = every[matrix.disjoint], np.delete(every, matrix.disjoint)
        levels = matrix.columns(self._levels)
        self._corner, self._border = np.zeros((0, 0)), np.zeros((len(self._levels), 0))
        if len(self._others):
            others = matrix.columns(self._others)
            self._corner = others.gram(weights)
            self._border = others.products_with(levels.weighted_columns(weights))
        self.rank, self.diagonal = len(weights), np.zeros(len(every))
        self.diagonal[self._levels] = levels.squares(weights)
        self.diagonal[self._others] = self._corner.diagonal()

    def times(self, step: np.ndarray) -> np.ndarray:
        levels, others = step[self._levels], step[self._others]
        product = self.diagonal * step
        product[self._levels] += self._border @ others
        product[self._others] = self._corner @ others + levels @ self._border
        return product

    def _eliminate_levels(self, active: np.ndarray, ridge: np.ndarray) -> _Elimination:
        kept, diagonal = active[self._others], (self.diagonal + ridge)[self._levels]
        variance = active[self._levels] / column_scales(diagonal) ** 2
        border = self._border[:, kept]
        weighted = border * np.sqrt(variance)[:, None]
        complement = self._corner[np.ix_(kept, kept)] - weighted.T @ weighted
        return _Elimination(self._others[kept], variance, border, complement)

    def solve(self, active: np.ndarray, ridge: np.ndarray, target: np.ndarray) -> np.ndarray:
        others, variance, border, complement = self._eliminate_levels(active, ridge)
        diagonal = complement.diagonal() + ridge[others]
        factor = Cholesky.of(complement, diagonal, sizes=(self.diagonal + ridge)[others])
        step = np.zeros(len(active))
        step[others] = factor.solve(target[others] - (variance * target[self._levels]) @ border)
        step[self._levels] = variance * (target[self._levels] - border @ step[others])
        return step

    def inverse(self, active: np.ndarray, singular: float = SINGULAR) -> InverseHessian:
        others, variance, border, complement = self._eliminate_levels(active, np.zeros(len(active)))
        inverse = InverseHessian.of(complement, column_scales(self.diagonal[others]), singular)
        inverse = inverse.embedded(np.isin(np.arange(len(active)), others))
        for directions in (inverse.root, inverse.null_space):
            directions[self._levels] = -variance[:, None] * (border @ directions[others])
        inverse.variance[self._levels] = variance
        return inverse

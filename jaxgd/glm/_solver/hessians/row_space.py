"""A Hessian for a ridge on more coefficients than rows: the unknowns are one for each row."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from scipy import linalg

from jaxgd._core.inverse_hessian import SINGULAR, column_scales
from jaxgd._models.design.matrix import Matrix
from jaxgd.families._curvature import Curvature
from jaxgd.glm._solver.hessians.base import MOST_TO_FACTOR, MatrixFree
from jaxgd.glm._solver.hessians.factored import Cholesky

WEAK_RIDGE = 1e10  # the curvature of the data over the ridge's

T = TypeVar("T")


class _Span(NamedTuple):
    """Orthonormal `axes` for the rows of a matrix, and how far each axis `moves` each row."""

    axes: np.ndarray
    moves: np.ndarray


class _WeightedCache(Generic[T]):
    """Keeps what `make` gives for each predictor, until its weights change by more than a factor.

    Along a ridge path they never do.
    """

    def __init__(self, make: Callable[[Matrix, np.ndarray], T]) -> None:
        self._make = make
        self._weights: dict[int, np.ndarray] = {}
        self._values: dict[int, T] = {}

    def get(self, matrix: Matrix, weights: np.ndarray) -> list[tuple[float, T]]:
        """For each predictor, its largest weight, and what is made of its weights in that unit."""
        found = []
        for predictor, own in enumerate(weights.reshape(-1, matrix.shape[1])):
            unit = own.max() or 1.0
            relative, known = own / unit, self._weights.get(predictor)
            if known is None or (abs(relative - known) > 1e-14 * known).any():
                used = np.flatnonzero(own)
                self._values[predictor] = self._make(matrix.columns(used), relative[used])
                self._weights[predictor] = relative
            found.append((unit, self._values[predictor]))
        return found


class RowSpaceCache:
    """What depends on the columns alone, and so serves one Hessian after another."""

    def __init__(self) -> None:
        self.kernels = _WeightedCache(_kernel)
        self.spans = _WeightedCache(_span)


class RowSpace(MatrixFree):
    """The penalised coefficients are solved for through the rows. The others keep an unknown."""

    def __init__(self, matrix: Matrix, curvature: Curvature, cache: RowSpaceCache) -> None:
        super().__init__(matrix, curvature)
        self._cache = cache

    def solve(self, active: np.ndarray, ridge: np.ndarray, target: np.ndarray) -> np.ndarray:
        inverse_ridge = np.where(active & (ridge > 0), 1 / ridge, 0)
        unpenalised, (rows, width) = np.flatnonzero(active & (ridge == 0)), self._matrix.shape
        can_be_dense = rows * width <= max(4 * self._matrix.entries, MOST_TO_FACTOR**2)
        if self.diagonal @ inverse_ridge > WEAK_RIDGE and can_be_dense:
            return self._solve_by_qr(inverse_ridge, unpenalised, target)
        return self._solve_by_woodbury(inverse_ridge, unpenalised, target)

    def _solve_by_woodbury(
        self, inverse_ridge: np.ndarray, unpenalised: np.ndarray, target: np.ndarray
    ) -> np.ndarray:
        """Solve by Woodbury's identity. It loses as many digits as the ridge is weak."""
        matrix, rows, fit_shape = self._matrix, self.rank, self._curvature.diagonal.shape
        kernels = [unit * kernel for unit, kernel in self._cache.kernels.get(matrix, inverse_ridge)]
        # These two make the blocks of the system of one size.
        scale = column_scales(self.diagonal[unpenalised])
        balance = self._curvature.diagonal.mean() ** 0.5
        columns = self._moves(unpenalised) / scale[:, None]
        ridge_moves = matrix.times((inverse_ridge * target).reshape(self._shape)).ravel()
        moves = np.vstack([linalg.block_diag(*kernels), -columns / balance, ridge_moves / balance])
        products = self._curvature_times(moves).T
        corner = SINGULAR * np.eye(len(unpenalised))
        system = np.block([[products[:, :-1]], [balance * columns, corner]])
        system[np.arange(rows), np.arange(rows)] += 1
        solution = np.linalg.solve(system, np.append(products[:, -1], target[unpenalised] / scale))
        explained = matrix.transposed_times(balance * solution[:rows].reshape(fit_shape)).ravel()
        step = inverse_ridge * (target - explained)
        step[unpenalised] = solution[rows:] / scale
        return step

    def _solve_by_qr(
        self, inverse_ridge: np.ndarray, unpenalised: np.ndarray, target: np.ndarray
    ) -> np.ndarray:
        """Solve in orthonormal axes for the span of the rows. Beyond that only the ridge acts."""
        spans = self._cache.spans.get(self._matrix, inverse_ridge)
        axes = linalg.block_diag(*(span.axes for _, span in spans))
        moves = linalg.block_diag(*(unit**0.5 * span.moves for unit, span in spans))
        count, penalised = len(moves), inverse_ridge > 0
        moves = np.vstack([moves, self._moves(unpenalised)])
        system = moves @ self._curvature_times(moves).T
        diagonal = system.diagonal() + (np.arange(len(moves)) < count)  # the ridge is 1 in the axes
        roots = np.sqrt(inverse_ridge[penalised])
        scaled = roots * target[penalised]
        along = scaled @ axes
        factor = Cholesky.of(system, diagonal, sizes=diagonal)
        solution = factor.solve(np.append(along, target[unpenalised]))
        beyond = scaled - axes @ along
        beyond -= axes @ (beyond @ axes)  # what rounding left of the first pass
        step = np.zeros(len(target))
        step[penalised] = roots * (beyond + axes @ solution[:count])
        step[unpenalised] = solution[count:]
        return step

    def _curvature_times(self, moves: np.ndarray) -> np.ndarray:
        stack = moves.reshape(len(moves), *self._curvature.diagonal.shape)
        return self._curvature.times(stack).reshape(moves.shape)

    def _moves(self, places: np.ndarray) -> np.ndarray:
        """How every predictor's fit changes with each of these coefficients."""
        rows, width = self._matrix.shape
        columns, which = np.unique(places % width, return_inverse=True)
        values = self._matrix.columns(columns).dense().T[which]
        moves = np.zeros((len(places), self.rank // rows, rows))
        moves[np.arange(len(places)), places // width] = values
        return moves.reshape(len(places), self.rank)


def _kernel(matrix: Matrix, weights: np.ndarray) -> np.ndarray:
    """`X @ diag(weights) @ X.T`."""
    kernel = np.zeros((matrix.shape[0], matrix.shape[0]))
    for part, own in matrix.parts_with(weights):
        if len(own):
            kernel += part.transposed().gram(own)
    return kernel


def _span(matrix: Matrix, weights: np.ndarray) -> _Span:
    """The span of the rows of `X @ diag(weights ** 0.5)`."""
    columns = (matrix.dense() * np.sqrt(weights)).T
    # Householder reflections keep the digits of small columns only if the large ones come first.
    order = np.argsort(-abs(columns).max(axis=1))
    axes, triangle = np.linalg.qr(columns[order])
    return _Span(axes=axes[np.argsort(order)], moves=triangle)

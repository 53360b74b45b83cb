"""What every form of the Hessian offers, and the limits on their sizes."""

import numpy as np

from jaxgd._core.checks import fits_in_memory
from jaxgd._core.inverse_hessian import SINGULAR, InverseHessian
from jaxgd._models.design.matrix import Matrix
from jaxgd.families._curvature import Curvature

QUICK_TO_FACTOR = 256  # coefficients; with no more, a matrix is quicker than conjugate gradients
MOST_TO_FACTOR = 4096  # coefficients; with no more, a matrix is affordable if it is needed
SQUARE_COPIES = 6  # the matrix, its factors and their temporaries
OVERFLOW = "the products of the columns of X overflow; rescale X and y"


class Hessian:
    """A symmetric matrix that is not negative in any direction.

    Attributes:
        rank: An upper bound on its rank.
        is_direct: Whether `solve` is exact. Otherwise it iterates.
    """

    diagonal: np.ndarray
    rank: int
    is_direct = True

    def times(self, step: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def solve(self, active: np.ndarray, ridge: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The step of the `active` coefficients that the Hessian and ridge map to `target`."""
        raise NotImplementedError

    def inverse(self, active: np.ndarray, singular: float = SINGULAR) -> InverseHessian | None:
        """The inverse among the `active` coefficients, or `None` if no matrix is held."""
        return None


class MatrixFree(Hessian):
    """Holds no matrix: a product with the Hessian is two passes over X."""

    def __init__(self, matrix: Matrix, curvature: Curvature) -> None:
        self._matrix, self._curvature = matrix, curvature
        self._shape = (*curvature.diagonal.shape[:-1], matrix.shape[1])  # predictors by columns
        self.diagonal = matrix.squares(curvature.diagonal).ravel()
        self.rank = curvature.diagonal.size

    def times(self, step: np.ndarray) -> np.ndarray:
        moves = self._matrix.times(step.reshape(self._shape))
        return self._matrix.transposed_times(self._curvature.times(moves)).ravel()


def refuse_large_square(width: int) -> None:
    """Refuse a Gram matrix of this many columns if it would not fit in memory."""
    fits_in_memory(
        f"the {width:,} x {width:,} Gram matrix of X and its factors",
        SQUARE_COPIES * 8 * width**2,
        "use fewer columns, or method='batch' with an l1 that leaves few slopes",
    )

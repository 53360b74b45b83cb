"""The inverse of a Hessian in factored form, for Newton's step and for standard errors."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

EPS = float(np.finfo(np.float64).eps)
SINGULAR = 1e-14  # an eigenvalue this small, beside a unit diagonal, is rounding error


class InverseHessian(NamedTuple):
    """The matrix `root @ root.T + diag(variance)`.

    Attributes:
        null_space: The directions without curvature, as columns. `root` gives them a little.
        variance: Not 0 only for the levels of a large factor, which need no columns of `root`.
        inflation: The largest variance inflation factor, leaving the null space aside.
    """

    root: np.ndarray
    null_space: np.ndarray
    variance: np.ndarray
    inflation: float

    @classmethod
    def of(
        cls, hessian: np.ndarray, scale: np.ndarray | None = None, singular: float = SINGULAR
    ) -> "InverseHessian":
        """Invert a matrix. Eigenvalues under `singular`, in units of `scale`, count as 0."""
        scale = (column_scales(np.diag(hessian)) if scale is None else scale)[:, None]
        scaled = hessian / scale / scale.T
        root, null_space = _inverse_cholesky(scaled), scaled[:, :0]
        if root is None or not _inflation(root) < 1 / singular:
            values, vectors = linalg.eigh(scaled, driver="evd")
            root = vectors / np.sqrt(np.maximum(values, singular))
            null_space = vectors[:, values < singular]
        return cls(
            root=root / scale,
            null_space=null_space / scale,
            variance=np.zeros(len(scaled)),
            inflation=_inflation(root[:, null_space.shape[1] :]),
        )

    @property
    def is_singular(self) -> bool:
        return self.null_space.size > 0

    def embedded(self, chosen: np.ndarray) -> "InverseHessian":
        """The same among more coefficients, of which only the `chosen` can move."""
        if chosen.all():
            return self

        def spread(rows: np.ndarray) -> np.ndarray:
            padded = np.zeros((len(chosen), *rows.shape[1:]))
            padded[chosen] = rows
            return padded

        return self._replace(
            root=spread(self.root),
            null_space=spread(self.null_space),
            variance=spread(self.variance),
        )

    def newton_step(self, gradient: np.ndarray) -> np.ndarray:
        return -self.root @ (gradient @ self.root) - self.variance * gradient


def column_scales(diagonal: np.ndarray) -> np.ndarray:
    """What to divide each row and column by for a unit diagonal; 1 where there is no curvature."""
    return np.sqrt(np.where(diagonal > 0, diagonal, 1))


def _inverse_cholesky(matrix: np.ndarray) -> np.ndarray | None:
    """The inverse of the upper Cholesky factor, or `None` if there is no such factor."""
    if not matrix.size:
        return matrix
    factor, failed = linalg.lapack.dpotrf(matrix)
    return None if failed else linalg.lapack.dtrtri(factor, overwrite_c=True)[0]


def _inflation(root: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", root, root).max(initial=1))

"""Choose the form of a Hessian."""

from jaxgd._models.design.matrix import Matrix
from jaxgd.families._curvature import Curvature, Diagonal
from jaxgd.glm._solver.hessians.base import QUICK_TO_FACTOR, Hessian, refuse_large_square
from jaxgd.glm._solver.hessians.conjugate_gradients import ConjugateGradients
from jaxgd.glm._solver.hessians.factored import Bordered, Explicit
from jaxgd.glm._solver.hessians.row_space import RowSpace, RowSpaceCache


def hessian_of(
    matrix: Matrix,
    curvature: Curvature,
    *,
    most_to_factor: int,
    samples: int | None = None,
    row_space: RowSpaceCache | None = None,
) -> Hessian:
    """The Hessian in the coefficients of `matrix`, from the `curvature` in its rows' fits.

    Args:
        most_to_factor: A square matrix has no more columns, unless a dense X is about as large.
        samples: So many rows may stand for all those of a dense X.
        row_space: Given if there is a ridge, which allows a `RowSpace`.
    """
    (rows, width), fits = matrix.shape, curvature.diagonal.size
    coefficients = width * (fits // rows)
    affordable_entries = max(4 * matrix.entries, most_to_factor**2)
    dense_width = sum(part.shape[1] for part in matrix.parts if not part.is_sparse)
    if row_space is not None and coefficients > 2 * fits and fits**2 <= affordable_entries:
        refuse_large_square(fits)
        return RowSpace(matrix, curvature, row_space)
    if isinstance(curvature, Diagonal) and coefficients > QUICK_TO_FACTOR:
        border = width - (matrix.disjoint.stop - matrix.disjoint.start)
        is_narrow = border <= min(max(most_to_factor, 2 * dense_width), 3 * width // 4)
        if is_narrow and border * width <= 2 * affordable_entries:
            return Bordered(matrix, curvature.diagonal)
    is_like_x = 2 * dense_width >= width and coefficients**2 <= affordable_entries
    if coefficients > most_to_factor and not is_like_x:
        return ConjugateGradients(matrix, curvature)
    refuse_large_square(coefficients)
    gram = curvature.gram(matrix, None if matrix.is_sparse else samples)
    if samples is not None and not gram.diagonal().all():  # a rare level may have gone unseen
        gram = curvature.gram(matrix)
    return Explicit(gram, rank=fits)

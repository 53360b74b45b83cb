"""A smooth function of two columns."""

import numpy as np

from jaxgd._core import checks
from jaxgd._models.additive.term import Term, read_by, term_kind
from jaxgd._models.design.splines import BSplines
from jaxgd.boosting._learners._smooth import Smooth

DEGREE = 3


def surface(knots: int = 20, df: float | None = None, *, by: str | None = None) -> Term:
    """A tensor product of cubic P-splines, for a key of two columns such as `("lon", "lat")`.

    Args:
        knots: The number of interior knots along each column.
        df: The flexibility of one step, as tr(2H - H²). It is above the 4 of a twisted plane.
            The default is 6.
        by: A column that multiplies the surface, as for `spline`.
    """
    knots = checks.count("knots", knots)
    if df is not None:
        df = checks.number_between("df", df, Surface.free, np.inf)
    return Surface(knots=knots, df=df, by=read_by(by))


@term_kind
class Surface(Smooth):
    """Products of B-splines in two columns, penalised along each."""

    kind = "surface"
    arity, free = 2, 4
    default_df = 6.0

    knots: int = 20

    @property
    def _side(self) -> int:
        return self.knots + 1 + DEGREE

    @property
    def size(self) -> int:
        return self._side**2

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(i * self._side + j for i, j in np.ndindex(DEGREE + 1, DEGREE + 1))

    def band(self, *x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (i, down), (j, across) = (
            BSplines(*extent, self.knots + 1, DEGREE).band(own)
            for extent, own in zip(self.extents, x, strict=True)
        )
        values = down[:, :, None] * across[:, None, :]
        return i * self._side + j, values.reshape(len(i), (DEGREE + 1) ** 2)

    def penalty(self) -> np.ndarray:
        each = np.eye(self._side)
        differences = np.diff(each, 2, axis=0)
        along = differences.T @ differences
        return np.kron(along, each) + np.kron(each, along)

"""P-splines of one column (Eilers and Marx): plain, centred, cyclic or monotone."""

import numpy as np

from jaxgd._core import checks
from jaxgd._models.additive.options import switch
from jaxgd._models.additive.term import Term, read_by, term_kind
from jaxgd._models.design.splines import BSplines
from jaxgd.boosting._learners._smooth import Smooth

MAX_DEGREE = 10


def spline(
    knots: int = 20,
    degree: int = 3,
    df: float | None = None,
    *,
    by: str | None = None,
    center: bool = False,
    cyclic: tuple[float, float] | None = None,
    monotone: str | None = None,
) -> Term:
    """A P-spline: B-splines with a penalty on the second differences of their coefficients.

    Args:
        knots: The number of interior knots, equally spaced over the range of the column.
        degree: The degree of the polynomial pieces.
        df: The flexibility of one step, as tr(2H - H²). A straight line has 2. The default is 4.
        by: A column z, to fit f(x)·z. A factor gets a curve for each level but the first, and
            they share `df`. If 4 is too few to share, the default is 4 for each.
        center: Leave out the straight line, so that the curve can compete with `linear()`.
        cyclic: Two values that mean the same, such as (0, 24) for hours. The curve joins there
            smoothly, and repeats beyond them.
        monotone: "increasing" or "decreasing", which holds beyond the data too. Every step is
            monotone, so later steps cannot undo a rise that was too steep. It cannot be combined
            with `by`, `center` or `cyclic`.
    """
    knots, degree = checks.count("knots", knots), checks.count("degree", degree)
    if degree > MAX_DEGREE:
        raise ValueError(f"degree must be at most {MAX_DEGREE}, got {degree}")
    center = switch("center", center)
    if cyclic is not None:
        if np.shape(cyclic) != (2,):
            raise TypeError(f"cyclic must be the two ends of a period, as (0, 24), got {cyclic!r}")
        lower = checks.number_between("cyclic[0]", cyclic[0], -np.inf, np.inf)
        cyclic = lower, checks.number_between("cyclic[1]", cyclic[1], lower, np.inf)
    if monotone is not None:
        checks.choice("monotone", monotone, ("increasing", "decreasing"))
        if center or cyclic or by is not None:
            raise ValueError("a monotone spline cannot also have by=, center= or cyclic=")
    free = Spline(center=center, cyclic=cyclic).free
    return Spline(
        knots=knots,
        degree=degree,
        df=None if df is None else checks.number_between("df", df, free, np.inf),
        by=read_by(by),
        center=center,
        cyclic=cyclic,
        monotone=monotone,
    )


@term_kind
class Spline(Smooth):
    """A P-spline. Its coefficients are always those of plain B-splines, which options restrict."""

    kind = "spline"
    default_df = 4.0

    knots: int = 20
    degree: int = 3
    center: bool = False
    cyclic: tuple[float, float] | None = None
    monotone: str | None = None

    @property
    def size(self) -> int:
        return self.knots + 1 + self.degree

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(range(self.degree + 1))

    @property
    def free(self) -> int:
        return 0 if self.center else 1 if self.cyclic else 2

    def polynomials(self, *x: np.ndarray) -> tuple[BSplines, np.ndarray]:
        lower, upper = self.cyclic or self.extents[0]
        inside = (
            lower + (np.asarray(x[0], float) - lower) % (upper - lower) if self.cyclic else x[0]
        )
        return BSplines(lower, upper, self.knots + 1, self.degree), inside

    def band(self, *x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        basis, inside = self.polynomials(*x)
        return basis.band(inside)

    def penalty(self) -> np.ndarray:
        differences = self._differences()
        return np.eye(len(differences)) if self.center else differences.T @ differences

    def subspace(self) -> np.ndarray | None:
        if not (self.center or self.cyclic):
            return None
        period = self.knots + 1 if self.cyclic else self.size
        repeated = np.eye(period)[np.arange(self.size) % period]
        return repeated @ np.linalg.pinv(self._differences(), 1e-12) if self.center else repeated

    @property
    def is_constrained(self) -> bool:
        return self.monotone is not None

    def cone(self) -> np.ndarray:
        # B-splines whose coefficients only rise are increasing everywhere.
        return np.tri(self.size) * (1 if self.monotone == "increasing" else -1)

    def _differences(self) -> np.ndarray:
        if not self.cyclic:
            return np.diff(np.eye(self.size), 2, axis=0)
        each = np.eye(self.knots + 1)
        return np.roll(each, -1, axis=0) - 2 * each + np.roll(each, 1, axis=0)

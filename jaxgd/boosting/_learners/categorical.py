"""The levels of a factor, fitted together."""

import dataclasses

import numpy as np

from jaxgd._core import checks
from jaxgd._models.additive.term import Term, term_kind
from jaxgd._models.design.splines import BSplines


def categorical(df: float | None = None) -> Term:
    """All levels of a factor, fitted jointly. Each value of a numeric column becomes a level.

    Args:
        df: Shrink each step, by a ridge on every level, to this tr(2H - H²), so that a factor
            with many levels is not favoured over other learners. `None` fits the level means.
    """
    return Categorical(df=df if df is None else checks.number_between("df", df, 0, np.inf))


class Levels(Term):
    """An indicator for each level. The code -1, of a new level, has none."""

    of_levels = True
    offsets = (0,)

    @property
    def is_diagonal(self) -> bool:
        return True

    @property
    def size(self) -> int:
        return int(self.extents[0][1])

    def band(self, *x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.maximum(x[0], 0), 1.0 * (x[0][:, None] >= 0)

    def polynomials(self, *x: np.ndarray) -> tuple[BSplines, np.ndarray]:
        return BSplines(0, self.size, self.size, 0), x[0]


@term_kind
class Categorical(Levels):
    """A factor's levels, which a model reports as slopes.

    With `baseline` the ridge is mboost's: on the first level, and the contrasts with it.
    """

    kind = "categorical"
    as_slopes = True

    baseline: bool = False

    def as_in_mboost(self) -> Term:
        return dataclasses.replace(self, baseline=self.df is not None)

    @property
    def has_baseline(self) -> bool:
        return self.baseline

    def penalty(self) -> np.ndarray:
        contrasts = np.eye(self.size)
        contrasts[1:, 0] = -1
        return contrasts.T @ contrasts

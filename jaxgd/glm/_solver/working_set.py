"""The columns that a lasso's Newton steps look at: those in use, and those likely to join them."""

import numpy as np

from jaxgd.glm._solver.problem import Penalty, Point, WorkingProblem
from jaxgd.glm._solver.quadratic import TIE

NEWCOMERS = 100  # columns that may always join at once
FEW_COLUMNS = 32
TALL = 10  # rows for each column, from where a new Hessian costs more than some spare columns


class WorkingSet:
    """Some of a problem's columns.

    Attributes:
        matrix: Those columns.
        places: The places of their coefficients.
        has_waiting: Whether some columns that violate the optimality conditions were left out.
    """

    def __init__(self, problem: WorkingProblem, take_all: bool) -> None:
        self._problem = problem
        self._rows, self._width = problem.matrix.shape
        self._inside = np.zeros(self._width, bool)
        self.matrix, self.places, self.has_waiting = problem.matrix, np.arange(0), False
        if take_all or self._width <= FEW_COLUMNS:
            self._take(np.ones(self._width, bool))

    @property
    def has_all(self) -> bool:
        return len(self.places) == len(self._problem.movable)

    def gradient(self, point: Point) -> np.ndarray:
        """The risk's gradient in these coefficients, with no pass over the other columns."""
        if self.has_all or point.has_gradient:
            return point.gradient[self.places]
        return self.matrix.transposed_times(point.rows.slope).ravel()

    def admit(self, point: Point, penalty: Penalty, *, threshold: float, keep: bool) -> bool:
        """Let in the columns whose gradient is over `threshold` times the lasso's weight.

        Returns whether the set changed. With a `threshold` of 1 this checks the Karush-Kuhn-Tucker
        conditions. Unless told to `keep` them, a change lets go of columns that are no longer near.
        """
        if self.has_all:
            return False
        ratios = self._gradient_ratios(point, penalty)
        wanted = ratios > threshold + TIE
        if len(self.places) and not (wanted & ~self._inside).any():
            self.has_waiting = False
            return False
        if keep:
            ratios[self._inside] = np.inf
            wanted |= self._inside
        used = int(np.sum(ratios == np.inf))
        size = min(int(wanted.sum()), used + max(used, NEWCOMERS))
        self.has_waiting = size < int(np.sum(ratios > 1 + TIE))
        spare = max(size, FEW_COLUMNS) if self._rows >= TALL * self._width else 8
        size = min(size + spare, self._width)
        take_all = 2 * size > self._width and self._rows >= self._width
        chosen = np.full(self._width, take_all)
        chosen[np.argpartition(-ratios, size - 1)[:size]] = True
        self._take(chosen)
        return True

    def _gradient_ratios(self, point: Point, penalty: Penalty) -> np.ndarray:
        """Each column's largest gradient over the lasso's weight; infinity if it is in use."""
        ratios = np.where(point.coefficients != 0, np.inf, abs(point.gradient) / penalty.l1)
        ratios = np.nan_to_num(ratios, nan=np.inf, posinf=np.inf)
        return np.where(self._problem.movable, ratios, 0).reshape(-1, self._width).max(axis=0)

    def _take(self, chosen: np.ndarray) -> None:
        self._inside = chosen
        if chosen.all():
            self.has_waiting = False
        del self.matrix  # so that its memory can serve the next
        self.matrix = self._problem.matrix.columns(np.flatnonzero(chosen))
        predictors = len(self._problem.movable) // self._width
        self.places = np.flatnonzero(np.tile(chosen, predictors))

"""The columns that a lasso's Newton steps look at: those in use, and those likely to join them."""

import numpy as np

from jaxgd.glm._solver.problem import Penalty, Point, WorkingProblem
from jaxgd.glm._solver.quadratic import TIE

NEWCOMERS = 100  # columns that may always join at once
FEW = 32
TALL = 10  # rows for each column, from where a new Hessian costs more than some spare columns


class WorkingSet:
    """Its `matrix` has the chosen columns, and `places` are their coefficients.

    `is_short` means that some columns which wanted to join had to wait.
    """

    def __init__(self, problem: WorkingProblem, whole: bool) -> None:
        self._problem, self.is_short = problem, False
        self._rows, self._width = problem.matrix.shape
        self._inside = np.zeros(self._width, bool)
        self.matrix, self.places = problem.matrix, np.arange(0)
        if whole or self._width <= FEW:
            self._take(~self._inside)

    @property
    def is_whole(self) -> bool:
        return len(self.places) == len(self._problem.movable)

    def gradient(self, point: Point) -> np.ndarray:
        if self.is_whole or "gradient" in vars(point):
            return point.gradient[self.places]
        return self.matrix.transposed_times(point.rows.slope).ravel()

    def admit(self, point: Point, penalty: Penalty, share: float = 1, keep: bool = False) -> bool:
        """Let in the columns whose gradient is over `share` of the lasso's weight, if any are out.

        With a `share` of 1 this checks the Karush-Kuhn-Tucker conditions. Unless told to `keep`
        them, it also lets go of columns that are no longer near.
        """
        if self.is_whole:
            return False
        pressure = np.where(point.coefficients != 0, np.inf, abs(point.gradient) / penalty.l1)
        pressure = np.where(
            self._problem.movable, np.nan_to_num(pressure, nan=np.inf, posinf=np.inf), 0
        )
        pressure = pressure.reshape(-1, self._width).max(axis=0)
        wanted = pressure > share + TIE
        if len(self.places) and not (wanted & ~self._inside).any():
            self.is_short = False
            return False
        if keep:
            pressure[self._inside], wanted = np.inf, wanted | self._inside
        used, count = int(np.sum(pressure == np.inf)), int(wanted.sum())
        size = min(count, used + max(used, NEWCOMERS))
        self.is_short = size < int(np.sum(pressure > 1 + TIE))
        size = min(size + (max(size, FEW) if self._rows >= TALL * self._width else 8), self._width)
        chosen = np.full(self._width, 2 * size > self._width and self._rows >= self._width)
        chosen[np.argpartition(-pressure, size - 1)[:size]] = True
        self._take(chosen)
        return True

    def _take(self, chosen: np.ndarray) -> None:
        self._inside, self.is_short = chosen, self.is_short and not chosen.all()
        del self.matrix  # so that its memory can serve the next
        self.matrix = self._problem.matrix.columns(np.flatnonzero(chosen))
        self.places = np.flatnonzero(np.tile(chosen, len(self._problem.movable) // self._width))

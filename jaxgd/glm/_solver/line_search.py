"""Backtrack along a step until the objective falls, and then estimate the nuisance afresh."""

import numpy as np

from jaxgd.families._curvature import Derivatives
from jaxgd.glm._solver.problem import Penalty, Point, WorkingProblem

MAX_HALVINGS = 100
ARMIJO = 0.1  # the share of the predicted decrease that a step must achieve
# A nuisance that swings back this often takes half as much of each change, down to the least share.
REVERSALS, LEAST_SHARE = 4, 1 / 8


class LineSearch:
    """Takes the steps of one fit, at one penalty."""

    def __init__(self, problem: WorkingProblem, penalty: Penalty) -> None:
        self._problem, self._response, self._penalty = problem, problem.response, penalty
        self._reversals, self._last_change = 0, 0.0

    def take(
        self, point: Point, step: np.ndarray, moves: np.ndarray, decrease: float
    ) -> tuple[Point, float]:
        """The point after the longest acceptable share of `step`, and that share, which may be 0.

        `moves` is the whole step's change of the fit, and `decrease` what it is predicted to gain.
        """
        penalty, value = self._penalty, point.value(self._penalty)
        rounding = 1e-9 * point.value_scale(value)
        for halvings in range(MAX_HALVINGS):
            length = 0.5**halvings
            coefficients = point.coefficients + length * step
            f = point.f + (length * moves if halvings else moves)
            rows = self._response.at(f, point.rows.nuisance, refit=False)
            gain = value - rows.risk - penalty.value(coefficients)
            if abs(gain) <= rounding:  # too small for the values to show, so go by the slopes
                curvature = np.vdot(rows.slope - point.rows.slope, moves) / length
                curvature += penalty.l2 * step @ step
                satisfies_armijo = length * curvature <= 4 * (1 - ARMIJO) * abs(decrease)
            else:
                satisfies_armijo = gain >= ARMIJO * length * max(decrease, 0)
            if satisfies_armijo:
                rows = self._with_new_nuisance(f, rows)
                return Point(self._problem.matrix, coefficients, f, rows), length
        return point, 0.0

    def _with_new_nuisance(self, f: np.ndarray, rows: Derivatives) -> Derivatives:
        """The derivatives at `f`, once the nuisance has followed it.

        A nuisance that shapes the loss moves the fit in turn, and Huber's threshold can then swing
        between two values for ever. Such swings are damped, which leaves the fixed point as it is.
        """
        if not self._response.can_hold_nuisance:
            return rows
        refitted = self._response.at(f, rows.nuisance)
        change = float(refitted.nuisance - rows.nuisance)
        if change * self._last_change < -0.5 * self._last_change**2:
            self._reversals += 1
        self._last_change = change
        if self._reversals < REVERSALS or not self._response.family.can_be_straight:
            return refitted
        share = max(0.5 ** (self._reversals // REVERSALS), LEAST_SHARE)
        return self._response.at(f, rows.nuisance + share * change, refit=False)

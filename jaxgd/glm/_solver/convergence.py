"""Tell from the Newton decrement whether a fit has converged, has stalled or has no minimum."""

import numpy as np

from jaxgd._core.inverse_hessian import EPS, InverseHessian
from jaxgd.glm._solver.problem import Point, WorkingProblem

# Decrements, as shares of a typical residual.
TOLERANCE = {"float64": 1e-10, "float32": 1e-6}
STALLED_TOLERANCE = {"float64": 1e-7, "float32": 1e-4}  # once rounding has stopped all progress
NEARLY_LEVEL = 1e-6  # close enough to tell a minimum from an endless slope


class ConvergenceTest:
    """The decrement must fall to `tolerance` times a typical residual of the null fit.

    With `on_path` the residual is that of the fit itself, and one more step is counted on. A `rate`
    is the share of the decrement that the last round left.
    """

    def __init__(self, problem: WorkingProblem, tolerance: float, on_path: bool) -> None:
        self._problem, self._tolerance, self._on_path = problem, tolerance, on_path

    def goal(self, point: Point) -> float:
        """The decrement at which the fit has converged."""
        return self._tolerance * self._residual_norm(point) + self._rounding(point)

    def goal_when_stalled(self, point: Point) -> float:
        """The larger decrement that is accepted of a fit which can get no further."""
        tolerance = max(self._tolerance, STALLED_TOLERANCE[self._problem.dtype.name])
        residual = max(self._problem.null.residual_norm, point.residual_norm)
        return tolerance * residual + 100 * self._rounding(point)

    def is_met(self, decrement: float, rate: float, goal: float) -> bool:
        if decrement <= goal:
            return True
        return bool(self._on_path and decrement <= 30 * goal and rate * decrement <= goal / 2)

    def is_creeping(self, point: Point, decrement: float, rate: float) -> bool:
        """Whether the fit is nearly level and yet converges only linearly, as when separated."""
        return bool(rate > 0.2 and decrement <= NEARLY_LEVEL * self._residual_norm(point))

    def _residual_norm(self, point: Point) -> float:
        if self._on_path:
            return max(0, point.residual_norm)
        # Without an intercept, a fit can be far worse than the best constant.
        return max(self._problem.null.residual_norm, point.residual_norm)

    def _rounding(self, point: Point) -> float:
        least = self._problem.response.least_size * point.total_curvature**0.5
        return 4 * EPS * max(point.fit_norm, least)


class StallDetector:
    """Counts the rounds in a row that neither changed the objective nor lowered the decrement."""

    def __init__(self, dtype: np.dtype) -> None:
        self._least_change = STALLED_TOLERANCE[dtype.name] ** 1.5
        self._last_value = np.inf
        self.restart()

    def restart(self) -> None:
        self._idle_rounds, self._least_decrement = 0, np.inf

    def count_idle_rounds(self, point: Point, value: float, decrement: float) -> int:
        """Note a round, and return the count. A new nuisance may raise `value`, as progress."""
        changed = abs(value - self._last_value) > self._least_change * point.value_scale(value)
        is_closer = decrement < 0.95 * self._least_decrement
        self._idle_rounds = 0 if changed or is_closer else self._idle_rounds + 1
        self._last_value = value
        self._least_decrement = decrement if changed else min(self._least_decrement, decrement)
        return self._idle_rounds


def separating_direction(
    problem: WorkingProblem, point: Point, inverse: InverseHessian | None, step: np.ndarray
) -> np.ndarray | None:
    """The direction in which the coefficients run off, for a fit whose value has levelled out.

    Near a minimum Newton's step vanishes with the gradient, and this is `None`. On the exponential
    tail of a separated fit the curvature vanishes just as fast, and the step stays about 1 for
    ever. With no `inverse`, the solver's own `step` stands for Newton's.
    """
    if inverse is not None:
        if inverse.is_singular:
            return inverse.null_space @ np.linalg.lstsq(inverse.null_space, point.coefficients)[0]
        step = inverse.newton_step(point.gradient)
    moves = abs(problem.moves(problem.matrix, step))[point.rows.curvature.diagonal > 0]
    size = max(abs(point.f).mean(), problem.response.least_size)
    return step if moves.max(initial=0) > 0.1 * problem.null.residual + 1e-6 * size else None

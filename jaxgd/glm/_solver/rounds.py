"""A fit is a few rounds of descent. Before each, the Hessian says how far the minimum still is."""

import functools
from typing import NamedTuple, Protocol

import numpy as np

from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause
from jaxgd.glm._solver.inverse import EPS, Metric
from jaxgd.glm._solver.problem import Penalty, Point, WorkingProblem
from jaxgd.glm._solver.quadratic import Proposal

# Distances, as shares of a typical residual.
NEARLY_LEVEL = 1e-6  # close enough to tell a minimum from an endless slope
AS_GOOD_AS_IT_GETS = {"float64": 1e-7, "float32": 1e-4}  # for a fit that rounding has stalled


class Round(NamedTuple):
    """What a round did."""

    point: Point
    steps: int
    evaluations: int


class RoundSolver(Protocol):
    patience: int  # rounds without progress

    def propose(self, point: Point, goal: float) -> Proposal: ...

    def advance(self, point: Point, proposal: Proposal) -> Round: ...

    def widen(self, point: Point) -> bool:
        """Look at the columns that proposals have left out. Whether any of them matter."""


class Rounds:
    """Runs the rounds, and keeps the last whole one.

    The goal is `tolerance` times a typical residual of the null fit. With `on_path` it is that of
    the fit itself, and the last step is taken unseen: it is far shorter than the ones before.

    Attributes:
        point: The fit so far.
        coefficients, value: The answer and its objective; those of `point` unless `on_path`.
        escape: The direction in which the coefficients run off, if there is no minimum.
    """

    def __init__(
        self,
        problem: WorkingProblem,
        penalty: Penalty,
        point: Point,
        tolerance: float,
        may_separate: bool = False,
        on_path: bool = False,
    ) -> None:
        self._problem, self._penalty, self._tolerance = problem, penalty, tolerance
        self._may_separate, self._on_path = may_separate, on_path
        self._accepted = AS_GOOD_AS_IT_GETS[problem.dtype.name]
        self.point, self.coefficients, self.value = point, point.coefficients, point.value(penalty)
        self.escape: np.ndarray | None = None
        self._records = [(0, self.value, np.inf)]  # step, value and distance
        self._evaluations, self._idle_rounds = 1, 0
        self._last_value = self._nearest = np.inf
        self.metric = functools.lru_cache(1)(problem.metric)

    def run(self, solver: RoundSolver, max_rounds: int) -> Result:
        try:
            cause = self._rounds(solver, max_rounds)
        except KeyboardInterrupt:
            cause = Cause.CTRL_C
        return self.result(cause)

    def result(self, cause: Cause) -> Result:
        step, value, distance = (np.array(column) for column in zip(*self._records, strict=True))
        return Result(
            params=None,
            value=value[-1],
            steps=step[-1],
            evaluations=np.int64(self._evaluations),
            grad_norm=distance[-1],
            cause=np.int32(cause),
            history=History(step, value, distance),
            rule_state=None,
        )

    def _rounds(self, solver: RoundSolver, rounds_left: int) -> Cause:
        while True:
            point, steps, goal = self.point, self._records[-1][0], self._goal(stalled=False)
            proposal = solver.propose(point, goal)
            self._records[-1] = steps, self.value, proposal.distance
            if stalled := self._count_idle_rounds(proposal.distance) >= solver.patience:
                goal = self._goal(stalled)
            done = proposal.whole and (proposal.is_final or self._is_near(proposal.distance, goal))
            if self._may_separate and (done or self._is_creeping(proposal.distance)):
                self.escape = self._escape(proposal)
            if self.escape is not None:
                return Cause.SEPARATED
            if (done or stalled) and solver.widen(point):
                self._idle_rounds, self._nearest = 0, np.inf
                continue
            if done and self._on_path:
                self.coefficients = point.coefficients + proposal.step
                self.value -= proposal.fall
                self._records.append(
                    (steps + 1, self.value, 0 if proposal.is_final else proposal.distance)
                )
            if done:
                return Cause.OPTIMAL
            if stalled or not rounds_left:
                return Cause.FIT_STALLED if stalled else Cause.OUT_OF_ROUNDS
            taken, rounds_left = solver.advance(point, proposal), rounds_left - 1
            value = taken.point.value(self._penalty)
            self.point, self.coefficients, self.value = taken.point, taken.point.coefficients, value
            self._records.append((steps + taken.steps, value, np.inf))
            self._evaluations += taken.evaluations

    def _unit(self) -> float:
        # Without an intercept, a fit can be far worse than the best constant.
        return max(0 if self._on_path else self._problem.null.distance, self.point.misfit)

    def _goal(self, stalled: bool) -> float:
        least = self._problem.response.least_size * self.point.curvature**0.5
        tolerance, rounding = self._tolerance, 4 * EPS * max(self.point.magnitude, least)
        if not stalled:
            return tolerance * self._unit() + rounding
        unit = max(self._problem.null.distance, self.point.misfit)
        return max(tolerance, self._accepted) * unit + 100 * rounding

    def _count_idle_rounds(self, distance: float) -> int:
        value = self.value  # a new nuisance may raise it, which is progress too
        changed = abs(value - self._last_value) > self._accepted**1.5 * self.point.bulk(value)
        closer = distance < 0.95 * self._nearest
        self._idle_rounds = 0 if changed or closer else self._idle_rounds + 1
        self._last_value = value
        self._nearest = distance if changed else min(self._nearest, distance)
        return self._idle_rounds

    def _rate(self, distance: float) -> float:
        """The share of the distance that the last round left; NaN before the first."""
        return np.float64(distance) / self._records[-2][2] if len(self._records) > 1 else np.nan

    def _is_near(self, distance: float, goal: float) -> bool:
        """On a path it is enough that one more such round would end within the goal."""
        will_be = distance <= 30 * goal and self._rate(distance) * distance <= goal / 2
        return bool(distance <= goal or (self._on_path and will_be))

    def _is_creeping(self, distance: float) -> bool:
        return bool(self._rate(distance) > 0.2 and distance <= NEARLY_LEVEL * self._unit())

    def _escape(self, proposal: Proposal) -> np.ndarray | None:
        """Where the value has levelled out, yet Newton's step still moves some row a long way.

        Near a minimum the step vanishes with the gradient. On the exponential tail of a separated
        fit the curvature vanishes just as fast, and the step stays about 1 for ever.
        """
        problem, point = self._problem, self.point
        metric: Metric | None = self.metric(point.rows.curvature)
        if metric and metric.flat.size:
            return metric.flat @ np.linalg.lstsq(metric.flat, point.coefficients)[0]
        step = metric.newton_step(point.gradient) if metric else proposal.step
        moves = abs(problem.moves(problem.matrix, step))[point.rows.curvature.diagonal > 0]
        size = max(abs(point.f).mean(), problem.response.least_size)
        return step if moves.max(initial=0) > 0.1 * problem.null.residual + 1e-6 * size else None

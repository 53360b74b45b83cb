"""A fit is a few rounds of descent. Before each, the Hessian says how far the minimum still is."""

import functools
from typing import NamedTuple, Protocol

import numpy as np

from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause
from jaxgd.glm._solver.convergence import ConvergenceTest, StallDetector, separating_direction
from jaxgd.glm._solver.problem import Penalty, Point, WorkingProblem
from jaxgd.glm._solver.quadratic import Proposal


class Round(NamedTuple):
    """Where a round ended, and the work that it took."""

    point: Point
    steps: int
    evaluations: int


class RoundSolver(Protocol):
    """A method of descent. It has stalled after `patience` rounds without progress."""

    patience: int

    def propose(self, point: Point, goal: float) -> Proposal:
        """Newton's step from `point`. The fit will end once its decrement is under `goal`."""

    def advance(self, point: Point, proposal: Proposal) -> Round:
        """Descend from `point` for one round."""

    def widen(self, point: Point) -> bool:
        """Take in the columns that proposals have wrongly left out. Returns whether any were."""


class _Record(NamedTuple):
    """A line of the history. The decrement is known once the next step has been proposed."""

    step: int
    value: float
    decrement: float = np.inf


class Rounds:
    """Runs the rounds of one fit, and keeps the last whole one.

    With `on_path`, the last step is taken without a pass over X to check it: it is far shorter than
    the ones before.

    Attributes:
        point: The fit so far.
        coefficients, value: The answer and its objective; those of `point` unless `on_path`.
        separation: The direction in which the coefficients run off, if there is no minimum. It is
            looked for only if the fit `may_separate`.
        inverse_hessian: The problem's, remembering its last answer for the standard errors.
    """

    def __init__(
        self,
        problem: WorkingProblem,
        penalty: Penalty,
        point: Point,
        *,
        tolerance: float,
        may_separate: bool = False,
        on_path: bool = False,
    ) -> None:
        self._problem, self._penalty = problem, penalty
        self._may_separate, self._on_path = may_separate, on_path
        self._test = ConvergenceTest(problem, tolerance, on_path)
        self.point, self.coefficients, self.value = point, point.coefficients, point.value(penalty)
        self.separation: np.ndarray | None = None
        self.inverse_hessian = functools.lru_cache(1)(problem.inverse_hessian)
        self._records, self._evaluations = [_Record(step=0, value=self.value)], 1

    def run(self, solver: RoundSolver, max_rounds: int) -> Result:
        """Descend until the fit ends, which Ctrl-C also makes it do."""
        try:
            cause = self._descend(solver, max_rounds)
        except KeyboardInterrupt:
            cause = Cause.CTRL_C
        return self.result(cause)

    def result(self, cause: Cause) -> Result:
        """The run so far, with no `params`."""
        step, value, decrement = (np.array(column) for column in zip(*self._records, strict=True))
        return Result(
            params=None,
            value=value[-1],
            steps=step[-1],
            evaluations=np.int64(self._evaluations),
            grad_norm=decrement[-1],
            cause=np.int32(cause),
            history=History(step=step, value=value, grad_norm=decrement),
            rule_state=None,
        )

    def _descend(self, solver: RoundSolver, rounds_left: int) -> Cause:
        test, stalls = self._test, StallDetector(self._problem.dtype)
        while True:
            point, goal = self.point, test.goal(self.point)
            proposal = solver.propose(point, goal)
            decrement, rate = proposal.decrement, self._note_decrement(proposal.decrement)
            stalled = stalls.count_idle_rounds(point, self.value, decrement) >= solver.patience
            if stalled:
                goal = test.goal_when_stalled(point)
            done = proposal.is_solved and (proposal.is_exact or test.is_met(decrement, rate, goal))
            if self._may_separate and (done or test.is_creeping(point, decrement, rate)):
                inverse = self.inverse_hessian(point.rows.curvature)
                self.separation = separating_direction(self._problem, point, inverse, proposal.step)
                if self.separation is not None:
                    return Cause.SEPARATED
            if (done or stalled) and solver.widen(point):
                stalls.restart()
                continue
            if done:
                if self._on_path:
                    self._take_unchecked(proposal)
                return Cause.OPTIMAL
            if stalled:
                return Cause.FIT_STALLED
            if not rounds_left:
                return Cause.OUT_OF_ROUNDS
            self._keep(solver.advance(point, proposal))
            rounds_left -= 1

    def _note_decrement(self, decrement: float) -> float:
        """Record the present decrement, and return it over the last one; NaN before a round."""
        self._records[-1] = self._records[-1]._replace(decrement=decrement)
        if len(self._records) == 1:
            return np.nan
        return np.float64(decrement) / self._records[-2].decrement

    def _keep(self, taken: Round) -> None:
        value = taken.point.value(self._penalty)
        self.point, self.coefficients, self.value = taken.point, taken.point.coefficients, value
        self._records.append(_Record(self._records[-1].step + taken.steps, value))
        self._evaluations += taken.evaluations

    def _take_unchecked(self, proposal: Proposal) -> None:
        self.coefficients = self.point.coefficients + proposal.step
        self.value -= proposal.decrease
        decrement = 0 if proposal.is_exact else proposal.decrement
        self._records.append(_Record(self._records[-1].step + 1, self.value, decrement))

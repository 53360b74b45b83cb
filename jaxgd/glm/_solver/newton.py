"""Proximal Newton steps, for no penalty, a ridge, a lasso or a whole path of them.

Each step minimises a quadratic model of the risk, with the exact penalty, over a working set. Where
a Hessian costs many passes over X, it is estimated from some of the rows while the minimum is far,
and is then kept and corrected for as long as that is the cheaper way to the goal.
"""

import math
from typing import Any

import numpy as np

from jaxgd._models.threads import threads_for
from jaxgd.glm._solver.hessian import (
    AFFORDABLE,
    OVERFLOW,
    SMALL,
    Explicit,
    Hessian,
    Iterative,
    hessian_of,
)
from jaxgd.glm._solver.problem import Penalty, Point, WorkingProblem
from jaxgd.glm._solver.quadratic import Proposal, minimize_model
from jaxgd.glm._solver.rounds import Round
from jaxgd.glm._solver.working_set import WorkingSet

CHEAP = 2**25  # products; such a Hessian is made afresh for every step
SAMPLED_ROWS, ROWS_PER_COLUMN = 10_000, 20
COLUMNS_PER_STEP = 40  # a Hessian takes as long as a step for every so many of its columns
FAR = 0.03  # of the null fit's distance; from here the Hessian will still change a good deal
SLOW, QUICK = 0.3, 0.02  # of the distance, left by a step
UNSEEN_ERROR = 1e-11  # the most that rounding may spoil of a step that is not checked
LEAST_CAUTION = 1e-4
MOST_ITERATIONS = 16_000


class NewtonSolver:
    patience = 3

    def __init__(self, problem: WorkingProblem, penalties: int = 1) -> None:
        """It will be used for so many `penalties`, each from where the last one ended."""
        self._problem, (rows, width) = problem, problem.matrix.shape
        self._is_quadratic = problem.response.family.is_least_squares
        # One Gram matrix then answers for every penalty, with no more passes over X.
        self._by_gram = self._is_quadratic and penalties > 1 and width <= min(rows, 10 * penalties)
        self._by_gram &= not problem.matrix.is_sparse
        self._set = WorkingSet(problem, self._by_gram)
        self._hessian: Hessian | None = None
        self._limit, self._iterations = SMALL, Iterative.most_steps
        self._last: tuple[Point, np.ndarray] | None = None  # a point, and its step
        self._distance, self._full_step = math.inf, True
        self._caution = 1.0  # Levenberg's, for the rows that have no curvature of their own

    def begin(self, point: Point, penalty: Penalty, last: float = 1) -> None:
        """Turn to a new penalty, from one that was `last` times as large."""
        self._penalty, self._distance = penalty, math.inf
        # With no penalty a matrix is the safer, but one for risk sets takes a pass for each column.
        if not (penalty.l1.any() or penalty.l2.any() or self._problem.response.family.is_coupled):
            self._limit = AFFORDABLE
        # The strong rule of Tibshirani et al. (2012). After a long way it would rule nothing out.
        self._admit(point, 2 - last if 1 <= last <= 1.5 else 1)

    def widen(self, point: Point) -> bool:
        return self._admit(point, keep=True)

    def _admit(self, point: Point, share: float = 1, keep: bool = False) -> bool:
        if changed := self._set.admit(point, self._penalty, share, keep):
            self._hessian, self._last, self._distance = None, None, math.inf
        return changed

    def propose(self, point: Point, goal: float) -> Proposal:
        gradient = self._set.gradient(point)
        if self._hessian is None:
            self._memory: dict[Any, Any] = {}
            self._renew(point, gradient, sampled=not self._by_gram)
        elif point is not self._point:
            self._carry_over(point, gradient)
        proposal = self._minimize(point, gradient, goal)
        if not self._is_fresh and self._is_worth_renewing(proposal.distance, goal):
            far = proposal.distance > FAR * self._problem.null.distance and self._full_step
            self._renew(point, gradient, sampled=far and not self._is_quadratic)
            proposal = self._minimize(point, gradient, goal)
        return proposal

    def advance(self, point: Point, proposal: Proposal) -> Round:
        problem, step = self._problem, proposal.step
        moves = problem.moves(self._set.matrix, step[self._set.places])
        after, length = self._problem.towards(
            point, self._penalty, proposal.step, moves, proposal.fall
        )
        self._distance, self._full_step = proposal.distance, length > 0.1
        self._caution = np.clip(self._caution * (0.25 if length == 1 else 2), LEAST_CAUTION, 1)
        if self._set.is_short:
            self._admit(after)
        return Round(after, steps=1, evaluations=1 - int(math.log2(length or 1)))

    def _renew(self, point: Point, gradient: np.ndarray, sampled: bool) -> None:
        matrix, size, (l1, l2) = self._set.matrix, len(gradient), self._penalty
        samples = max(SAMPLED_ROWS, ROWS_PER_COLUMN * matrix.shape[1])
        self._is_cheap = matrix.shape[0] * size**2 <= CHEAP
        sampled &= not (self._is_cheap or matrix.is_sparse) and 2 * samples < matrix.shape[0]
        self._hessian = hessian = hessian_of(
            matrix,
            point.rows.curvature.eased(self._caution),
            self._limit,
            samples if sampled else None,
            self._memory if l2.any() else None,
        )
        self._point, self._gradient, self._is_fresh, self._debt = point, gradient, not sampled, 0
        own = self._set.places
        if not np.isfinite(hessian.diagonal).all():
            raise ValueError(OVERFLOW)
        wanted = (point.coefficients[own] == 0) & (abs(gradient) > l1[own]) & (l2[own] == 0)
        if l1.any() and not hessian.diagonal[wanted & self._problem.movable[own]].all():
            raise ValueError("the products of the columns of X underflow; rescale X and y")

    def _carry_over(self, point: Point, gradient: np.ndarray) -> None:
        """Bring the Hessian from the last point to this one."""
        hessian, last = self._hessian, self._point
        if not self._is_quadratic or not self._is_fresh:
            if self._is_cheap or not isinstance(hessian, Explicit):
                return self._renew(point, gradient, sampled=False)
            step = (point.coefficients - last.coefficients)[self._set.places]
            # Beneath this, or with a new nuisance, the gradient's change says little of curvature.
            noise = np.finfo(self._problem.dtype).eps ** 0.6 * point.misfit
            if step @ hessian.times(step) > noise**2 and not self._problem.response.holds_nuisance:
                growth = point.curvature / last.curvature
                self._hessian = hessian.corrected(step, gradient - self._gradient, growth)
            self._is_fresh = False
        self._point, self._gradient = point, gradient

    def _is_worth_renewing(self, distance: float, goal: float) -> bool:
        rate = np.float64(distance) / self._distance
        if distance <= goal or rate <= QUICK:
            return False
        self._debt += 1
        price = 2 + len(self._set.places) / COLUMNS_PER_STEP
        return bool(rate > SLOW or self._debt + np.log(goal / distance) / np.log(rate) > price + 2)

    def _minimize(self, point: Point, gradient: np.ndarray, goal: float) -> Proposal:
        hessian, own, problem = self._hessian, self._set.places, self._problem
        assert hessian is not None
        if isinstance(hessian, Iterative):
            hessian.unit, hessian.goal = problem.null.distance or 1.0, goal
            hessian.most_steps, hessian.fell_short = self._iterations, False
        guess = self._last[1] if self._last and self._last[0] is point else None
        penalty, start = Penalty(*(x[own] for x in self._penalty)), point.coefficients[own]
        # Conjugate gradients on sparse columns ask BLAS only for products of vectors.
        is_light = self._set.matrix.is_sparse and not hessian.is_exact
        movable = problem.movable[own]
        with threads_for(0 if is_light else len(own) * min(len(own), hessian.rank) ** 2):
            proposal = minimize_model(hessian, start, gradient, penalty, movable, guess)
        self._last = point, proposal.step
        if isinstance(hessian, Iterative) and hessian.fell_short:  # badly conditioned
            self._limit, self._iterations = AFFORDABLE, min(2 * self._iterations, MOST_ITERATIONS)
            self._hessian, proposal = None, proposal._replace(whole=False)
        step = np.zeros(len(point.coefficients))
        step[own] = proposal.step
        most = UNSEEN_ERROR / np.finfo(problem.dtype).eps
        trusted = isinstance(hessian, Explicit) and hessian.inflation < most
        return proposal._replace(step=step, is_final=self._by_gram and trusted)

"""Proximal Newton steps, for no penalty, a ridge, a lasso or a whole path of them.

Each step minimises a quadratic model of the risk, with the exact penalty, over a working set.
"""

import math

import numpy as np

from jaxgd._models.threads import threads_for
from jaxgd.glm._solver.hessian_reuse import ReusedHessian
from jaxgd.glm._solver.hessians.base import Hessian
from jaxgd.glm._solver.hessians.conjugate_gradients import DEFAULT_ITERATIONS, ConjugateGradients
from jaxgd.glm._solver.hessians.factored import Explicit
from jaxgd.glm._solver.line_search import LineSearch
from jaxgd.glm._solver.problem import Penalty, Point, WorkingProblem
from jaxgd.glm._solver.quadratic import Proposal, minimize_model
from jaxgd.glm._solver.rounds import Round
from jaxgd.glm._solver.working_set import WorkingSet

FAR = 0.03  # of a typical residual; from here the Hessian will still change a good deal
UNCHECKED_ERROR = 1e-11  # the most that rounding may cost a step that is not checked
MOST_ITERATIONS = 16_000


class NewtonSolver:
    """A `RoundSolver` for so many `penalties`, each from where the last one ended."""

    patience = 3

    def __init__(self, problem: WorkingProblem, penalties: int = 1) -> None:
        self._problem, (rows, width) = problem, problem.matrix.shape
        self._is_quadratic = problem.response.family.is_least_squares
        # One Gram matrix then answers for every penalty, with no more passes over X.
        self._has_one_gram = (
            self._is_quadratic
            and penalties > 1
            and width <= min(rows, 10 * penalties)
            and not problem.matrix.is_sparse
        )
        self._set = WorkingSet(problem, take_all=self._has_one_gram)
        self._hessians = ReusedHessian(
            problem, self._set, may_sample=not self._has_one_gram, on_path=penalties > 1
        )
        self._cg_iterations = DEFAULT_ITERATIONS
        # The last step that was proposed, which starts the next proposal from the same point.
        self._guess: np.ndarray | None = None
        self._guessed_at: Point | None = None
        self._last_decrement, self._last_length = math.inf, 1.0

    def begin(self, point: Point, penalty: Penalty, last_ratio: float = 1) -> None:
        """Turn to a new penalty, from one that was `last_ratio` times as large."""
        self._penalty, self._last_decrement = penalty, math.inf
        self._line_search = LineSearch(self._problem, penalty)
        # With no penalty a matrix is the safer, but one for risk sets takes a pass for each column.
        if not (penalty.l1.any() or penalty.l2.any() or self._problem.response.family.is_coupled):
            self._hessians.prefer_matrix()
        # The strong rule of Tibshirani et al. (2012). After a long way it would rule nothing out.
        self._admit(point, threshold=2 - last_ratio if 1 <= last_ratio <= 1.5 else 1)

    def widen(self, point: Point) -> bool:
        return self._admit(point, keep=True)

    def propose(self, point: Point, goal: float) -> Proposal:
        gradient = self._set.gradient(point)
        hessian = self._hessians.at(point, gradient, self._penalty)
        proposal = self._minimize(hessian, point, gradient, goal)
        if self._hessians.is_worth_computing(proposal.decrement, self._last_decrement, goal):
            is_far = proposal.decrement > FAR * self._problem.null.residual_norm
            sampled = is_far and self._last_length > 0.1 and not self._is_quadratic
            hessian = self._hessians.compute(point, gradient, self._penalty, sampled=sampled)
            proposal = self._minimize(hessian, point, gradient, goal)
        return proposal

    def advance(self, point: Point, proposal: Proposal) -> Round:
        moves = self._problem.moves(self._set.matrix, proposal.step[self._set.places])
        after, length = self._line_search.take(point, proposal.step, moves, proposal.decrease)
        self._last_decrement, self._last_length = proposal.decrement, length
        self._hessians.note_step(length)
        if self._set.has_waiting:
            self._admit(after)
        halvings = -int(math.log2(length or 1))
        return Round(after, steps=1, evaluations=1 + halvings)

    def _admit(self, point: Point, *, threshold: float = 1, keep: bool = False) -> bool:
        """Update the working set, and forget what was known of another."""
        changed = self._set.admit(point, self._penalty, threshold=threshold, keep=keep)
        if changed:
            self._hessians.discard()
            self._guessed_at, self._last_decrement = None, math.inf
        return changed

    def _minimize(
        self, hessian: Hessian, point: Point, gradient: np.ndarray, goal: float
    ) -> Proposal:
        """The step to the model's minimum over the working set, as one for all coefficients."""
        problem, places = self._problem, self._set.places
        if isinstance(hessian, ConjugateGradients):
            hessian.unit, hessian.goal = problem.null.residual_norm or 1.0, goal
            hessian.max_iterations, hessian.ran_out = self._cg_iterations, False
        # Conjugate gradients on sparse columns ask BLAS only for products of vectors.
        is_light = self._set.matrix.is_sparse and not hessian.is_direct
        with threads_for(0 if is_light else len(places) * min(len(places), hessian.rank) ** 2):
            proposal = minimize_model(
                hessian,
                start=point.coefficients[places],
                gradient=gradient,
                penalty=self._penalty.among(places),
                movable=problem.movable[places],
                guess=self._guess if self._guessed_at is point else None,
            )
        self._guess, self._guessed_at = proposal.step, point
        if isinstance(hessian, ConjugateGradients) and hessian.ran_out:  # badly conditioned
            self._cg_iterations = min(2 * self._cg_iterations, MOST_ITERATIONS)
            self._hessians.prefer_matrix()
            self._hessians.discard()
            proposal = proposal._replace(is_solved=False)
        step = np.zeros(len(point.coefficients))
        step[places] = proposal.step
        most_inflation = UNCHECKED_ERROR / np.finfo(problem.dtype).eps
        is_accurate = isinstance(hessian, Explicit) and hessian.inflation < most_inflation
        return proposal._replace(step=step, is_exact=self._has_one_gram and is_accurate)

"""When to compute a Hessian, and how to make do with an old one.

Where a Hessian costs many passes over X, it is estimated from some of the rows while the minimum is
far, and is then kept and corrected for as long as that is the cheaper way to the goal.
"""

import numpy as np

from jaxgd.glm._solver.hessians.base import MOST_TO_FACTOR, OVERFLOW, QUICK_TO_FACTOR, Hessian
from jaxgd.glm._solver.hessians.choice import hessian_of
from jaxgd.glm._solver.hessians.factored import Explicit
from jaxgd.glm._solver.hessians.row_space import RowSpaceCache
from jaxgd.glm._solver.problem import Penalty, Point, WorkingProblem
from jaxgd.glm._solver.working_set import WorkingSet

CHEAP = 2**25  # products; such a Hessian is made afresh for every step
# The fits of a path lie so near each other that a corrected Hessian takes hardly any more steps.
CHEAP_ON_PATH = 2**22
SAMPLED_ROWS, ROWS_PER_COLUMN = 10_000, 20
COLUMNS_PER_STEP = 40  # a Hessian takes as long as a step for every so many of its columns
SLOW, QUICK = 0.3, 0.02  # rates of convergence: the share of the decrement that a step leaves
LEAST_DAMPING = 1e-4


class ReusedHessian:
    """The Hessian of a working set, carried from one point to the next.

    Attributes:
        is_current: Whether it is that of all the rows at the present point.
    """

    _point: Point  # where it was last computed or updated, and the working set's gradient there
    _gradient: np.ndarray

    def __init__(
        self, problem: WorkingProblem, working_set: WorkingSet, *, may_sample: bool, on_path: bool
    ) -> None:
        self._cheap_products = CHEAP_ON_PATH if on_path else CHEAP
        self._problem, self._set, self._may_sample = problem, working_set, may_sample
        self._hessian: Hessian | None = None
        self._most_to_factor = QUICK_TO_FACTOR
        self._damping = 1.0  # Levenberg's, for the rows that have no curvature of their own
        self._row_space = RowSpaceCache()
        self._steps_reused = 0
        self.is_current = False

    def discard(self) -> None:
        self._hessian = None

    def prefer_matrix(self) -> None:
        """From now on, factor a matrix wherever that is affordable, though iteration is quicker."""
        self._most_to_factor = MOST_TO_FACTOR

    def note_step(self, length: float) -> None:
        """Damp less after a whole step, and more after one that the line search cut short."""
        self._damping = np.clip(self._damping * (0.25 if length == 1 else 2), LEAST_DAMPING, 1)

    def at(self, point: Point, gradient: np.ndarray, penalty: Penalty) -> Hessian:
        """A Hessian that will do at `point`, by the least work."""
        if self._hessian is None:
            self._row_space = RowSpaceCache()
            return self.compute(point, gradient, penalty, sampled=self._may_sample)
        if point is self._point:
            return self._hessian
        is_constant = self._problem.response.family.is_least_squares and self.is_current
        if not is_constant:
            if self._is_cheap or not isinstance(self._hessian, Explicit):
                return self.compute(point, gradient, penalty, sampled=False)
            self._hessian, self.is_current = self._updated(self._hessian, point, gradient), False
        self._point, self._gradient = point, gradient
        return self._hessian

    def compute(
        self, point: Point, gradient: np.ndarray, penalty: Penalty, *, sampled: bool
    ) -> Hessian:
        """Compute the Hessian afresh. If `sampled`, some rows may stand for all of a tall X."""
        matrix = self._set.matrix
        samples = max(SAMPLED_ROWS, ROWS_PER_COLUMN * matrix.shape[1])
        products = matrix.shape[0] * len(gradient) ** 2
        self._is_cheap = point.rows.curvature.gram_cost * products <= self._cheap_products
        if self._is_cheap or matrix.is_sparse or 2 * samples >= matrix.shape[0]:
            sampled = False
        self._hessian = hessian_of(
            matrix,
            point.rows.curvature.eased(self._damping),
            most_to_factor=self._most_to_factor,
            samples=samples if sampled else None,
            row_space=self._row_space if penalty.l2.any() else None,
        )
        self._point, self._gradient = point, gradient
        self.is_current, self._steps_reused = not sampled, 0
        self._check_range(self._hessian.diagonal, penalty)
        return self._hessian

    def is_worth_computing(self, decrement: float, last_decrement: float, goal: float) -> bool:
        """Whether a new Hessian would cost less than the steps that this one still needs."""
        rate = np.float64(decrement) / last_decrement
        if self.is_current or decrement <= goal or rate <= QUICK:
            return False
        self._steps_reused += 1
        steps_left = np.log(goal / decrement) / np.log(rate)
        price = 2 + len(self._set.places) / COLUMNS_PER_STEP
        return bool(rate > SLOW or self._steps_reused + steps_left > price + 2)

    def _updated(self, hessian: Explicit, point: Point, gradient: np.ndarray) -> Explicit:
        """The BFGS update from the last point to this one."""
        step = (point.coefficients - self._point.coefficients)[self._set.places]
        # Beneath this, or with a new nuisance, the gradient's change says little of curvature.
        noise = np.finfo(self._problem.dtype).eps ** 0.6 * point.residual_norm
        if self._problem.response.can_hold_nuisance or not step @ hessian.times(step) > noise**2:
            return hessian
        growth = point.total_curvature / self._point.total_curvature
        return hessian.bfgs_update(step, gradient - self._gradient, growth)

    def _check_range(self, diagonal: np.ndarray, penalty: Penalty) -> None:
        """Refuse columns whose squares overflow, or vanish though the lasso wants them in."""
        if not np.isfinite(diagonal).all():
            raise ValueError(OVERFLOW)
        if not penalty.l1.any():
            return
        places = self._set.places
        is_zero = (self._point.coefficients[places] == 0) & self._problem.movable[places]
        entering = is_zero & (abs(self._gradient) > penalty.l1[places]) & (penalty.l2[places] == 0)
        if not diagonal[entering].all():
            raise ValueError("the products of the columns of X underflow; rescale X and y")

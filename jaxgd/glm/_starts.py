"""The points from which a fit descends.

After Ctrl-C, the functions that descend themselves raise `Interrupted` with the point they reached.
"""

import dataclasses

import numpy as np

from jaxgd._core.status import Cause, Interrupted
from jaxgd.glm._regression import Regression
from jaxgd.glm._solver.convergence import TOLERANCE
from jaxgd.glm._solver.newton import NewtonSolver
from jaxgd.glm._solver.problem import Penalty, Point
from jaxgd.glm._solver.rounds import Rounds

# On the way down to a small lasso, each stage has this share of the last one's penalty.
STAGE_RATIO, STAGE_TOLERANCE, STAGE_ROUNDS = 0.25, 0.01, 10


def constant_start(regression: Regression) -> Point:
    """The best constant, with all slopes at 0."""
    problem, basis, present = regression.problem, regression.basis, regression.present
    constant = problem.null.constant * basis.has_ones
    if len(present) > 1:
        constant = constant - np.asarray(constant)[np.argmax(present)]
    coefficients = np.zeros((len(present), basis.width))
    coefficients[:, 0] = constant
    if basis.has_ones and basis.mix is not None:
        coefficients[:, 0] /= basis.mix[0, 0]
    f = regression.inputs.family.fit_at(constant, problem.response.offset)
    rows = problem.null.rows if basis.has_ones else problem.response.at(f, nuisance=1.0)
    point = Point(problem.matrix, coefficients.ravel(), f, rows)
    if not np.isfinite(point.gradient).all():
        regression.coding.table.check_finite()
        raise ValueError("the gradient with all slopes at 0 is not finite; rescale X and y")
    return point


def infinite_penalty_start(regression: Regression) -> Point:
    """The fit of the columns that have no penalty, with the other slopes at 0."""
    point, basis = constant_start(regression), regression.basis
    movable = regression.problem.movable & regression.penalty.unpenalised
    if not movable.reshape(-1, basis.width)[:, basis.has_ones :].any():
        return point
    problem = dataclasses.replace(regression.problem, movable=movable)
    no_penalty = regression.penalty.times(0)
    rounds = Rounds(
        problem,
        no_penalty,
        point,
        tolerance=TOLERANCE[problem.dtype.name],
        may_separate=regression.inputs.family.separation is not None,
    )
    solver = NewtonSolver(problem)
    solver.begin(point, no_penalty)
    point = _descend(rounds, solver, regression.inputs.max_rounds)
    regression.note_separation(rounds.separation)
    return point


def largest_l1(regression: Regression, point: Point) -> float:
    """The least `l1` that would keep the penalised slopes of `point` from growing."""
    penalised = (regression.l1_factors > 0) & regression.problem.movable
    ratios = abs(point.gradient[penalised]) / regression.l1_factors[penalised]
    return float(ratios.max(initial=0))


def warm_start(
    regression: Regression,
    solver: NewtonSolver,
    point: Point,
    *,
    scale: float = 1.0,
    last_scale: float = np.inf,
) -> Point:
    """Turn `solver` to `scale` times the penalty, and return the point for it to descend from.

    `point` is the fit at `last_scale` times the penalty. A far smaller lasso on few rows is soonest
    reached through rough fits of those between.
    """
    problem, penalty = regression.problem, regression.penalty
    rows, width = problem.matrix.shape
    if regression.l1 and 2 * width > rows and scale < STAGE_RATIO * last_scale:
        last_scale = min(largest_l1(regression, point) / regression.l1, 1e30 * scale)
        while scale < STAGE_RATIO * last_scale:
            last_scale *= STAGE_RATIO
            stage = Penalty(l1=last_scale * penalty.l1, l2=scale * penalty.l2)
            solver.begin(point, stage)
            rounds = Rounds(problem, stage, point, tolerance=STAGE_TOLERANCE, on_path=True)
            point = _descend(rounds, solver, STAGE_ROUNDS)
    solver.begin(point, penalty.times(scale), last_scale / scale)
    return point


def _descend(rounds: Rounds, solver: NewtonSolver, max_rounds: int) -> Point:
    if rounds.run(solver, max_rounds).cause == Cause.CTRL_C:
        raise Interrupted(rounds.point)
    return rounds.point

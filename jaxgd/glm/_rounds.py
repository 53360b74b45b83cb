"""A fit is a few rounds of descent. Before each, the Hessian says how far the minimum still is."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause
from jaxgd.glm._metric import Metric
from jaxgd.glm._problem import EPS, Point, Problem

# Distances, as shares of the null fit's.
NEARLY_LEVEL = 1e-6  # close enough to tell a minimum from an endless slope
AS_GOOD_AS_IT_GETS = {"float64": 1e-7, "float32": 1e-4}  # for a fit that rounding has stalled


class Survey(NamedTuple):
    """`distance` is to the minimum of the quadratic model. `plan` is the solver's own."""

    distance: float
    metric: Metric | None
    plan: Any = None


class Leg(NamedTuple):
    """What a round did. `values` and `distances` are after each of its steps but the last."""

    point: Point
    steps: int
    evaluations: int
    values: Any = ()
    distances: Any = ()


class Solver(Protocol):
    tolerance: float  # of the distance, as a share of the null fit's
    patience: int  # rounds without progress

    def survey(self, point: Point) -> Survey: ...

    def advance(self, point: Point, survey: Survey, goal: float) -> Leg: ...


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`escape` is the direction in which the coefficients run off, if there is no minimum."""

    point: Point
    result: Result
    escape: np.ndarray | None


def descend(problem: Problem, solver: Solver, max_rounds: int, may_separate: bool) -> Outcome:
    point = problem.start()
    records: list[tuple[int, float, float]] = []
    steps, evaluations, idle, escape = 0, 1, 0, None
    before = nearest = np.inf
    for rounds in range(max_rounds + 1):
        survey = solver.survey(point)
        distance = survey.distance
        records.append((steps, point.value, distance))
        # Without an intercept, a fit can be far worse than the best constant.
        unit, rounding = max(problem.null.distance, point.misfit), 4 * EPS * point.magnitude
        goal = solver.tolerance * unit + rounding
        changed = abs(point.value - before) > 1e-10 * point.bulk  # a new nuisance may raise it
        idle = 0 if changed or distance < 0.95 * nearest else idle + 1
        before, nearest = point.value, distance if changed else min(nearest, distance)
        stalled = idle >= solver.patience
        if stalled:
            goal = max(
                goal, AS_GOOD_AS_IT_GETS[problem.columns.table.dtype.name] * unit + 100 * rounding
            )

        if may_separate and distance <= max(goal, NEARLY_LEVEL * unit):
            escape = _escape(problem, point, survey)
        endings = {
            Cause.SEPARATED: escape is not None,
            Cause.OPTIMAL: distance <= goal,
            Cause.FIT_STALLED: stalled,
            Cause.OUT_OF_ROUNDS: rounds == max_rounds,
        }
        if cause := next((cause for cause, holds in endings.items() if holds), None):
            break
        leg = solver.advance(point, survey, goal)
        records += zip(range(steps + 1, steps + leg.steps), leg.values, leg.distances, strict=False)
        point, steps = leg.point, steps + max(leg.steps, 1)
        evaluations += leg.evaluations + 1
    assert cause is not None
    return Outcome(point, _result(records, evaluations, cause), escape)


def _escape(problem: Problem, point: Point, survey: Survey) -> np.ndarray | None:
    """Where the value has levelled out, yet Newton's step still moves some row's fit a long way.

    Near a minimum the step vanishes with the gradient. On the exponential tail of a separated
    fit the curvature vanishes just as fast, and the step stays about 1 for ever.
    """
    assert survey.metric is not None
    if survey.metric.flat.size:
        flat = survey.metric.flat
        return flat @ np.linalg.lstsq(flat, point.coefficients)[0]
    step = survey.metric.newton_step(point.gradient)
    move = abs(problem.columns.times(step))[point.rows.curvature > 0].max(initial=0)
    return step if move > 0.1 * problem.null.residual + 1e-6 * abs(point.f).mean() else None


def _result(records: list[tuple[int, float, float]], evaluations: int, cause: Cause) -> Result:
    step, value, distance = (np.array(column) for column in zip(*records, strict=True))
    return Result(
        params=None,
        value=value[-1],
        steps=step[-1],
        evaluations=np.int64(evaluations),
        grad_norm=distance[-1],
        cause=np.int32(cause),
        history=History(step, value, distance),
        rule_state=None,
    )

"""Proximal Newton rounds: `minimize` solves a quadratic model with the l1 penalty.

The model covers a working set, the slopes in use and those that most want to join them. So its
size follows the answer rather than X, and one program serves every family and number of rows.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgd import penalties
from jaxgd._core.launch import launch
from jaxgd._methods.flat import matmul
from jaxgd._runs.minimize import minimize
from jaxgd.glm._padding import COMPILE_QUICKLY, next_size, pad
from jaxgd.glm._problem import Point, Problem
from jaxgd.glm._rounds import Leg, Survey

MODEL_SIZES = (32, 256, 1024)
MODEL_STEPS = 2000
NEWCOMERS = 100  # slopes that may always join in a round


class LassoSolver:
    patience = 3

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._damping = 0.0  # Levenberg's, after a model has promised more than it could keep
        self.tolerance = 1e-9 if problem.columns.table.dtype == np.float64 else 1e-6

    def survey(self, point: Point) -> Survey:
        problem, violation = self._problem, self._problem.kkt_violation(point)
        if not violation.any():
            return Survey(0.0, None)
        among = self._working_set(point)
        hessian = problem.hessian(point, among=among)
        scale = np.sqrt(np.where(np.diag(hessian) > 0, np.diag(hessian), 1))
        hessian = hessian / scale / scale[:, None] + self._damping * np.eye(len(among))
        # The intercept has no kink, so it may count from here; from 0 it could dwarf the rest.
        is_slope = problem.is_slope[among]
        start = is_slope * point.coefficients[among] * scale
        end, solved = _solve_model(
            hessian, start, point.gradient[among] / scale, problem.l1 * is_slope / scale
        )
        move, step = end - start, np.zeros_like(point.coefficients)
        step[among] = np.where(is_slope & (end == 0), -point.coefficients[among], move / scale)
        bend = abs(move @ hessian @ move)
        distance = max(bend**0.5, 0 if solved else abs(violation[among] / scale).max())
        return Survey(distance, None, (step, bend / (move @ move or 1)))

    def advance(self, point: Point, survey: Survey, goal: float) -> Leg:
        step, curvature = survey.plan
        after, length = self._problem.towards(point, step)
        self._damping = self._damping / 8 if length == 1 else curvature / max(length, 1e-3)
        return Leg(after, steps=1, evaluations=1)

    def _working_set(self, point: Point) -> np.ndarray:
        chosen = (point.coefficients != 0) | ~self._problem.is_slope
        used = int(chosen.sum())
        room = next_size(used + NEWCOMERS, MODEL_SIZES) - used
        pressure = np.where(chosen, -np.inf, abs(point.gradient))
        chosen[np.argsort(-pressure)[: min(room, max(used, NEWCOMERS))]] = True
        return np.flatnonzero(chosen)


def _solve_model(hessian: np.ndarray, *vectors: np.ndarray) -> tuple[np.ndarray, bool]:
    count, size = len(hessian), next_size(len(hessian), MODEL_SIZES)
    padded = np.eye(size)
    padded[:count, :count] = hessian
    options = COMPILE_QUICKLY if size == MODEL_SIZES[0] else ()
    inputs = padded, *(pad(x, size) for x in vectors)
    end, solved = launch(_minimize_model, *inputs, cpu_options=options)
    return np.asarray(end)[:count], bool(solved)


def _minimize_model(hessian: Any, start: Any, gradient: Any, l1: Any) -> tuple[Any, Any]:
    def model(x: Any) -> Any:
        return jnp.sum((x - start) * (gradient + matmul(hessian, x - start) / 2))

    run = minimize(model, start, penalty=penalties.l1(l1), max_steps=MODEL_STEPS)
    return run.params, run.converged

"""Proximal Newton rounds: `minimize` solves a quadratic model with the l1 penalty.

The model covers a working set, the slopes in use and those that most want to join them. So its
size follows the answer rather than X, and one program serves every family and number of rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import penalties
from jaxgd._core.launch import launch
from jaxgd._runs.minimize import minimize
from jaxgd.glm._padding import next_size, pad
from jaxgd.glm._problem import Point, Problem
from jaxgd.glm._rounds import Leg, Survey

MODEL_SIZES = (32, 256, 1024)
MODEL_STEPS = 2000
NEWCOMERS = 100


class LassoSolver:
    patience = 3

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.tolerance = 1e-9 if problem.columns.table.dtype == np.float64 else 1e-6

    def survey(self, point: Point) -> Survey:
        problem, step = self._problem, np.zeros_like(point.coefficients)
        violation = problem.kkt_violation(point)
        if not violation.any():
            return Survey(0.0, None, step)
        among = self._working_set(point, violation)
        hessian = problem.hessian(point, among=among)
        scale = np.sqrt(np.where(np.diag(hessian) > 0, np.diag(hessian), 1))
        hessian = hessian / scale / scale[:, None]
        # The intercept has no kink, so it may count from here; from 0 it could dwarf the rest.
        is_slope = problem.is_slope[among]
        start = is_slope * point.coefficients[among] * scale

        size = next_size(min(problem.columns.width, max(len(among), NEWCOMERS)), MODEL_SIZES)
        padded = np.eye(size)
        padded[: len(among), : len(among)] = hessian
        vectors = start, point.gradient[among] / scale, problem.l1 * is_slope / scale
        end = np.asarray(launch(_solve_model, padded, *(pad(x, size) for x in vectors)))[
            : len(among)
        ]
        move = end - start
        step[among] = np.where(is_slope & (end == 0), -point.coefficients[among], move / scale)
        # The violation counts too, lest a model that was left unsolved pass for a minimum.
        unsolved = abs(violation[among] / scale).max() / len(among) ** 0.5
        return Survey(max(abs(move @ hessian @ move) ** 0.5, unsolved), None, step)

    def advance(self, point: Point, survey: Survey, goal: float) -> Leg:
        return Leg(self._problem.towards(point, survey.plan)[0], steps=1, evaluations=1)

    def _working_set(self, point: Point, violation: np.ndarray) -> np.ndarray:
        chosen = (point.coefficients != 0) | ~self._problem.is_slope
        used = int(chosen.sum())
        room = next_size(used + NEWCOMERS, MODEL_SIZES) - used
        pressure = np.where(chosen, -np.inf, abs(point.gradient))
        chosen[np.argsort(-pressure)[: min(room, max(used, NEWCOMERS))]] = True
        return np.flatnonzero(chosen)


def _solve_model(hessian: Any, start: Any, gradient: Any, weights: Any) -> jax.Array:
    def model(x: jax.Array) -> jax.Array:
        move = x - start
        return jnp.sum(move * (gradient + jnp.matmul(hessian, move, precision="highest") / 2))

    return minimize(model, start, penalty=penalties.l1(weights), max_steps=MODEL_STEPS).params

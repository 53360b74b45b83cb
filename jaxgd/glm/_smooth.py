"""Rounds of L-BFGS through `minimize`, in coordinates that make the Hessian nearly the identity."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd._core.launch import QUICK_TO_COMPILE, launch, on_cpu
from jaxgd._core.products import dot
from jaxgd._model.padding import pad
from jaxgd._runs.minimize import minimize
from jaxgd.families import Family
from jaxgd.families._base import Sample
from jaxgd.glm._columns import StoredColumns
from jaxgd.glm._problem import Point, Problem
from jaxgd.glm._response import risk_of
from jaxgd.glm._rounds import Leg, Survey
from jaxgd.glm._shapes import SMALL_ROWS, block_count, padded_shape

ROUND_STEPS = 20
LINE_SEARCH_STEPS = 60
SAMPLED_ROWS, ROWS_PER_COLUMN = 20_000, 20  # for a Hessian; more after a slow round
FAR = 0.03  # of the null fit's distance; from here the Hessian will still change a good deal


class SmoothSolver:
    patience = 3

    def __init__(self, problem: Problem, columns: StoredColumns) -> None:
        self._problem = problem
        self._matrix = jax.device_put(columns.padded, may_alias=True)
        rows, self._width = columns.padded.shape
        in_blocks = on_cpu(self._matrix) and not problem.response.coupled
        self._blocks = block_count(rows, self._width) if in_blocks else 1
        self._ridge = jax.device_put(pad(problem.ridge(), self._width, self._width))
        self._samples = max(SAMPLED_ROWS, ROWS_PER_COLUMN * columns.width)
        self._options = QUICK_TO_COMPILE if columns.padded.shape == padded_shape(1, 1) else ()
        self._nuisance = np.nan
        self.tolerance = 1e-6
        if self._matrix.dtype == np.float64:  # a small fit can afford its last digits
            self.tolerance = 1e-13 if rows <= SMALL_ROWS[-1] else 1e-10

    def survey(self, point: Point) -> Survey:
        metric = self._problem.metric(point, self._samples)
        return Survey(metric.distance(point.gradient), metric)

    def advance(self, point: Point, survey: Survey, goal: float) -> Leg:
        assert survey.metric is not None
        problem, width, distance = self._problem, self._width, survey.distance
        frame = distance * survey.metric.frame  # Newton's step has length 1
        inputs = _Round(
            self._matrix,
            problem.response.padded(point.f),
            np.float64(point.rows.nuisance),
            pad(frame, width, width),
            self._ridge,
            pad(problem.ridge_times(point.coefficients), width),
            np.float64(2 * point.bulk + problem.penalty(point.coefficients)),
            np.float64(distance),
        )
        tol = np.float64(max(goal / distance / len(frame) ** 0.5, self._enough(point, distance)))
        given = problem.response.family.given_nuisance(), problem.response.sample, inputs, tol
        run = jax.device_get(
            launch(_descend, *given, cpu_options=self._options, blocks=self._blocks)
        )
        steps = int(run.steps)
        if steps == ROUND_STEPS:
            self._samples *= 4
        return Leg(
            problem.moved(point, frame @ run.params[: len(frame)]),
            steps,
            int(run.evaluations),
            run.history.value[1:steps] * distance**2 - 2 * point.bulk,
            run.history.grad_norm[1:steps] * distance,
        )

    def _enough(self, point: Point, distance: float) -> float:
        """The share of the gradient at which to end early, for a new Hessian or nuisance."""
        problem = self._problem
        family, nuisance = problem.response.family, point.rows.nuisance
        drift, self._nuisance = abs(self._nuisance / nuisance - 1), nuisance
        if distance > FAR * problem.null.distance and not family.is_least_squares:
            return 0.1 / problem.columns.width**0.5
        return 1e-4 if drift > 0 else float(np.finfo(self._matrix.dtype).eps) ** 0.75


class _Round(NamedTuple):
    """A round minimises over `z`, where the coefficients move by `frame @ z`."""

    matrix: Any
    f: Any
    nuisance: Any
    frame: Any
    ridge: Any
    ridge_gradient: Any
    # The line search takes a rise of a millionth of the value for rounding, and goes by slopes.
    lift: Any
    distance: Any


def _descend(family: Family, sample: Sample, inputs: _Round, tol: Any, blocks: int) -> Any:
    rows = inputs.matrix, inputs.f, sample
    risk = _risk if blocks == 1 else functools.partial(_risk_in_blocks, blocks)

    def objective(z: jax.Array) -> jax.Array:
        move = dot(inputs.frame, z)
        ridge = jnp.sum(move * (inputs.ridge_gradient + dot(inputs.ridge, move) / 2))
        return (
            risk(move, family, inputs.nuisance, rows) + ridge + inputs.lift
        ) / inputs.distance**2

    search = optax.scale_by_zoom_linesearch(LINE_SEARCH_STEPS, initial_guess_strategy="one")
    start = jnp.zeros(len(inputs.frame))
    rule = optax.lbfgs(linesearch=search)
    return minimize(objective, start, rule, tol=tol, max_steps=ROUND_STEPS)


def _risk(move: jax.Array, family: Family, nuisance: Any, rows: Any) -> jax.Array:
    matrix, f, sample = rows
    return risk_of(family, sample, f + dot(matrix, move.astype(matrix.dtype)), nuisance)


def _one_pass(
    blocks: int, move: jax.Array, family: Family, nuisance: Any, rows: Any
) -> tuple[jax.Array, jax.Array]:
    """`_risk` and its gradient, which is taken from each block of rows while it is in the cache."""
    matrix, f, sample = rows

    def add(total: Any, block: list[jax.Array]) -> tuple[Any, None]:
        matrix, f, y, share = block
        some = matrix, f, Sample(y, share, sample.total)
        terms = jax.value_and_grad(_risk)(move, family, nuisance, some)
        return jax.tree.map(jnp.add, total, terms), None

    stacked = [x.reshape(blocks, -1, *x.shape[1:]) for x in (matrix, f, sample.y, sample.share)]
    return jax.lax.scan(add, (jnp.zeros(()), jnp.zeros_like(move)), stacked)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _risk_in_blocks(blocks: int, move: Any, family: Family, nuisance: Any, rows: Any) -> jax.Array:
    return _one_pass(blocks, move, family, nuisance, rows)[0]


_risk_in_blocks.defvjp(_one_pass, lambda _, gradient, weight: (weight * gradient, None, None, None))

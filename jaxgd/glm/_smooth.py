"""Rounds of L-BFGS through `minimize`, in coordinates that make the Hessian nearly the identity."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd._core.launch import launch, on_cpu
from jaxgd._runs.minimize import minimize
from jaxgd.families import Family, Gaussian
from jaxgd.families._base import Sample
from jaxgd.glm._columns import StoredColumns
from jaxgd.glm._padding import block_count, pad
from jaxgd.glm._problem import Point, Problem
from jaxgd.glm._response import risk_of
from jaxgd.glm._rounds import Leg, Survey

ROUND_STEPS = 20
LINE_SEARCH_STEPS = 60
ROWS_PER_COLUMN = 200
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
        self._samples = ROWS_PER_COLUMN * min(
            max(
                columns.width,
                20,
            ),
            max(100, columns.width // 10),
        )
        self._nuisance = np.nan
        self.tolerance = 1e-10 if self._matrix.dtype == np.float64 else 1e-6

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
        response = problem.response
        run = launch(_descend, response.family, response.sample, inputs, tol, blocks=self._blocks)
        run = jax.device_get(run)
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
        if distance > FAR * problem.null.distance and not isinstance(family, Gaussian):
            return 0.1 / problem.columns.width**0.5
        return 1e-4 if drift > 0 else 0.0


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
    def risk(move: jax.Array, matrix: jax.Array, f: jax.Array, sample: Sample) -> jax.Array:
        f = f + _product(matrix, move.astype(matrix.dtype))
        return risk_of(family, sample, f, inputs.nuisance)

    def objective(z: jax.Array) -> jax.Array:
        move = _product(inputs.frame, z)
        if blocks == 1:
            value = risk(move, inputs.matrix, inputs.f, sample)
        else:
            value = _in_one_pass(
                lambda move, matrix, f, y, share: risk(move, matrix, f, Sample(y, share, 1.0)),
                (inputs.matrix, inputs.f, sample.y, sample.share),
                blocks,
            )(move)
        value += jnp.sum(move * (inputs.ridge_gradient + _product(inputs.ridge, move) / 2))
        return (value + inputs.lift) / inputs.distance**2

    search = optax.scale_by_zoom_linesearch(LINE_SEARCH_STEPS, initial_guess_strategy="one")
    start = jnp.zeros(len(inputs.frame))
    rule = optax.lbfgs(linesearch=search)
    return minimize(objective, start, rule, tol=tol, max_steps=ROUND_STEPS)


def _product(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    return jnp.matmul(matrix, vector, precision="highest")


def _in_one_pass(
    term: Callable[..., jax.Array], rows: tuple[jax.Array, ...], blocks: int
) -> Callable[[jax.Array], jax.Array]:
    """The sum of `term` over blocks of rows. Each block's gradient is taken while it is cached."""
    stacked = [x.reshape(blocks, -1, *x.shape[1:]) for x in rows]

    def value_and_gradient(move: jax.Array) -> tuple[jax.Array, jax.Array]:
        def add(total: Any, block: list[jax.Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, jax.value_and_grad(term)(move, *block)), None

        return jax.lax.scan(add, (jnp.zeros(()), jnp.zeros_like(move)), stacked)[0]

    total = jax.custom_vjp(lambda move: value_and_gradient(move)[0])
    total.defvjp(value_and_gradient, lambda gradient, cotangent: (cotangent * gradient,))
    return total

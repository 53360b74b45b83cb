"""Rounds of variance-reduced SGD through `train`, reading X where it lies.

Each minibatch corrects the whole gradient at the round's start by how its own rows have changed
since (SVRG: Johnson and Zhang, 2013). The noise then dies out, so the rate need not.

A lasso's round begins with a proximal Newton step, which chooses the slopes and their signs. Among
those the objective is smooth, so SGD can go on in coordinates that decorrelate the columns.
"""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd._core.status import ConvergenceWarning
from jaxgd._jax.products import dot
from jaxgd._train import train
from jaxgd.families._sample import Sample
from jaxgd.glm._solver.basis import Basis
from jaxgd.glm._solver.hessian import OVERFLOW, Explicit, refuse_large_square
from jaxgd.glm._solver.inverse import Metric
from jaxgd.glm._solver.problem import Penalty, Point, WorkingProblem
from jaxgd.glm._solver.quadratic import Proposal, minimize_model
from jaxgd.glm._solver.response import risk_of
from jaxgd.glm._solver.rounds import Round

BATCH_SIZE = 256
MIN_STEPS, MAX_STEPS = 256, 8192  # in a round, before rounding up to whole epochs
TRAVEL = 4.0  # a round's rates add up to this many Newton steps
ROWS_PER_COLUMN = 100
SLOW = 0.4  # of the distance, left by a round
IN_BLOCKS_BYTES = 2**30  # a larger X is read in runs of rows, as it may not be in memory


class StochasticSolver:
    patience = 8

    def __init__(self, problem: WorkingProblem, basis: Basis, penalty: Penalty, seed: int) -> None:
        refuse_large_square(basis.width)
        self._problem, self._basis, self._penalty = problem, basis, penalty
        # `train` may copy an ordinary array for speed, but never a memory map.
        self._matrix, self._dtype = basis.source.dense.values.view(np.memmap), problem.dtype
        self._batch_size = min(BATCH_SIZE, len(self._matrix))
        self._samples = ROWS_PER_COLUMN * max(basis.width, 40)
        self._seeds = np.random.default_rng(seed)
        self._caution, self._distance = 1.0, np.inf

    def propose(self, point: Point, goal: float) -> Proposal:
        problem, penalty, rows = self._problem, self._penalty, len(point.f)
        self._hessian = point.rows.curvature.gram(problem.matrix, self._samples)
        if not np.isfinite(self._hessian).all():
            raise ValueError(OVERFLOW)
        if self._samples < rows and Metric.of(self._hessian + np.diag(penalty.l2)).flat.size:
            self._hessian = point.rows.curvature.gram(problem.matrix)  # some rare rows matter
        hessian = Explicit(self._hessian, rows)
        return minimize_model(hessian, point.coefficients, point.gradient, penalty, problem.movable)

    def widen(self, point: Point) -> bool:
        return False

    def advance(self, point: Point, proposal: Proposal) -> Round:
        if proposal.distance > self._distance:
            self._caution /= 2
        hessian, l1 = self._hessian + np.diag(self._penalty.l2), self._penalty.l1
        is_slow, self._distance = proposal.distance > SLOW * self._distance, proposal.distance
        if not l1.any():
            return self._descend(point, Metric.of(hessian).frame)
        self._samples *= 4 if is_slow else 1
        point = self._towards(point, proposal.step, proposal.fall)[0]
        # The frame of the slopes that are not 0 is widened with zeros, to share one program.
        used, frame = (point.coefficients != 0) | (l1 == 0), np.zeros_like(hessian)
        # A lasso keeps collinear columns, along which SGD would follow rounding error.
        hessian += np.finfo(self._dtype).eps ** 0.75 * np.diag(np.diag(hessian))
        frame[np.ix_(used, used)] = Metric.of(hessian[np.ix_(used, used)]).frame
        return self._descend(point, frame)

    def _towards(self, point: Point, step: np.ndarray, fall: float) -> tuple[Point, float]:
        moves = self._problem.matrix.times(step)
        return self._problem.towards(point, self._penalty, step, moves, fall)

    def _descend(self, point: Point, frame: np.ndarray) -> Round:
        """A run of SGD on `z`, where the coefficients move by `frame @ z`."""
        problem, rows = self._problem, len(point.f)
        epoch_steps = -(-rows // self._batch_size)
        stable = 0.5 / (1 + len(frame) / self._batch_size)
        epochs = math.ceil(np.clip(TRAVEL / stable, MIN_STEPS, MAX_STEPS) / epoch_steps)
        rate = self._caution * min(stable, TRAVEL / (epochs * epoch_steps))
        per_row, gradient = (
            (problem.response.y, problem.response.share, point.f),
            self._slope(point),
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # a bad round is judged below
            run = train(
                self._loss(point, frame, gradient),
                np.zeros(len(frame), self._dtype),
                (self._matrix, *per_row, point.rows.slope),
                optax.scale(jnp.asarray(-rate, self._dtype)),
                batch_size=self._batch_size,
                epochs=epochs,
                seed=int(self._seeds.integers(2**31)),
                sampling="blocks" if self._matrix.nbytes > IN_BLOCKS_BYTES else "shuffle",
                allow_nan=True,  # X has been read whole by now
                progress=False,
            )
        step = _up_to_a_kink(self._penalty, point, frame @ run.params)
        after, length = self._towards(point, step, abs(gradient @ step) / 2)
        healthy = length == 1 and run.steps == epochs * epoch_steps
        self._caution = min(1.0, self._caution * (1.2 if healthy else 0.25))
        return Round(after, max(int(run.steps), 1), int(run.steps) + 1)

    def _slope(self, point: Point) -> np.ndarray:
        """The objective's gradient in the coefficients that are not 0."""
        (l1, l2), now = self._penalty, point.coefficients
        return point.gradient + l2 * now + l1 * np.sign(now)

    def _loss(self, point: Point, frame: np.ndarray, slope: np.ndarray) -> Any:
        problem, basis, dtype = self._problem, self._basis, self._dtype
        terms, plain = self._matrix.shape[1], basis.unmixed(frame.T).T
        centre, to_slopes = np.zeros(terms, dtype), np.zeros((terms, len(frame)), dtype)
        centre[basis.kept], to_slopes[basis.kept] = basis.centre, plain[basis.ones :]
        # What rounding the centre to float32 moved is put back through the intercept.
        shift = (centre[basis.kept] - basis.centre) @ plain[basis.ones :] + basis.ones * plain[0]
        fixed = to_slopes, shift.astype(dtype), frame.T * self._penalty.l2 @ frame
        slopes_of, intercept_of, ridge = jax.device_put(fixed)
        origin, gradient = jax.device_put((centre, slope @ frame))
        nuisance, rows = jax.device_put((point.rows.nuisance, float(len(point.f))))

        family = problem.response.family.given_nuisance()

        def loss(z: jax.Array, batch: tuple[jax.Array, ...]) -> jax.Array:
            x, y, share, f, slope = batch
            move = dot(x.astype(dtype) - origin, dot(slopes_of, z)) + jnp.sum(intercept_of * z)
            move = jnp.where(share > 0, move, 0)
            risk = risk_of(family, Sample(y, share, 1.0), f + move, nuisance)
            change = rows / len(y) * (risk - jnp.sum(slope * move))
            return change + jnp.sum(z * (gradient + dot(ridge, z) / 2))

        return loss


def _up_to_a_kink(penalty: Penalty, point: Point, step: np.ndarray) -> np.ndarray:
    """`step`, cut short where the first of a lasso's slopes would change its sign."""
    now = point.coefficients
    crossing = np.flatnonzero((penalty.l1 > 0) & (np.sign(now) * (now + step) < 0))
    if not crossing.size:
        return step
    first = crossing[np.argmax(abs(step[crossing] / now[crossing]))]
    step = step * abs(now[first] / step[first])
    step[first] = -now[first]
    return step

"""Rounds of variance-reduced SGD through `train`, reading X where it lies.

Each minibatch corrects the whole gradient at the round's start by how its own rows have changed
since (SVRG: Johnson and Zhang, 2013). The noise then dies out, so the rate need not.

A lasso's round begins with a proximal Newton step, which chooses the slopes and their signs. Among
those the objective is smooth, so SGD can go on in coordinates that decorrelate the columns.
"""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd._core.inverse_hessian import InverseHessian
from jaxgd._core.status import ConvergenceWarning
from jaxgd._jax.products import dot
from jaxgd._train import train
from jaxgd.families._sample import Sample
from jaxgd.glm._solver.basis import Basis
from jaxgd.glm._solver.hessians.base import OVERFLOW, refuse_large_square
from jaxgd.glm._solver.hessians.factored import Explicit
from jaxgd.glm._solver.line_search import LineSearch
from jaxgd.glm._solver.problem import Penalty, Point, WorkingProblem
from jaxgd.glm._solver.quadratic import Proposal, minimize_model
from jaxgd.glm._solver.response import risk_of
from jaxgd.glm._solver.rounds import Round

BATCH_SIZE = 256
MIN_STEPS, MAX_STEPS = 256, 8192  # in a round, before rounding up to whole epochs
TRAVEL = 4.0  # a round's rates add up to this many Newton steps
ROWS_PER_COLUMN = 100
SLOW = 0.4  # the share of the decrement that a slow round leaves
IN_BLOCKS_BYTES = 2**30  # a larger X is read in runs of rows, as it may not be in memory


class _Rows(NamedTuple):
    """Some rows of X with their response and share, and their fit and slope at a round's start."""

    x: jax.Array | np.ndarray
    y: jax.Array | np.ndarray
    share: jax.Array | np.ndarray
    f: jax.Array | np.ndarray
    slope: jax.Array | np.ndarray


class StochasticSolver:
    """A `RoundSolver` whose rounds are a few epochs of SGD."""

    patience = 8

    def __init__(self, problem: WorkingProblem, basis: Basis, penalty: Penalty, seed: int) -> None:
        refuse_large_square(basis.width)
        self._problem, self._basis, self._penalty = problem, basis, penalty
        self._line_search = LineSearch(problem, penalty)
        # `train` may copy an ordinary array for speed, but never a memory map.
        self._x = basis.source.dense.values.view(np.memmap)
        self._batch_size = min(BATCH_SIZE, len(self._x))
        self._samples = ROWS_PER_COLUMN * max(basis.width, 40)
        self._seeds = np.random.default_rng(seed)
        self._rate_factor, self._last_decrement = 1.0, np.inf

    def propose(self, point: Point, goal: float) -> Proposal:
        problem, penalty, rows = self._problem, self._penalty, len(point.f)
        self._hessian = point.rows.curvature.gram(problem.matrix, self._samples)
        if not np.isfinite(self._hessian).all():
            raise ValueError(OVERFLOW)
        is_sampled = self._samples < rows
        if is_sampled and InverseHessian.of(self._hessian + np.diag(penalty.l2)).is_singular:
            self._hessian = point.rows.curvature.gram(problem.matrix)  # some rare rows matter
        return minimize_model(
            Explicit(self._hessian, rank=rows),
            start=point.coefficients,
            gradient=point.gradient,
            penalty=penalty,
            movable=problem.movable,
        )

    def widen(self, point: Point) -> bool:
        return False

    def advance(self, point: Point, proposal: Proposal) -> Round:
        if proposal.decrement > self._last_decrement:
            self._rate_factor /= 2
        is_slow = proposal.decrement > SLOW * self._last_decrement
        self._last_decrement = proposal.decrement
        hessian, l1 = self._hessian + np.diag(self._penalty.l2), self._penalty.l1
        if not l1.any():
            return self._descend(point, InverseHessian.of(hessian).root)
        if is_slow:
            self._samples *= 4
        point, _ = self._take(point, proposal.step, proposal.decrease)
        # A lasso keeps collinear columns, along which SGD would follow rounding error.
        hessian += np.finfo(self._problem.dtype).eps ** 0.75 * np.diag(np.diag(hessian))
        # The root for the slopes that are not 0 is widened with zeros, to share one program.
        used, root = (point.coefficients != 0) | (l1 == 0), np.zeros_like(hessian)
        root[np.ix_(used, used)] = InverseHessian.of(hessian[np.ix_(used, used)]).root
        return self._descend(point, root)

    def _take(self, point: Point, step: np.ndarray, decrease: float) -> tuple[Point, float]:
        return self._line_search.take(point, step, self._problem.matrix.times(step), decrease)

    def _descend(self, point: Point, root: np.ndarray) -> Round:
        """Run SGD on `z`, where the coefficients move by `root @ z`."""
        problem, penalty, response = self._problem, self._penalty, self._problem.response
        epoch_steps = math.ceil(len(point.f) / self._batch_size)
        stable_rate = 0.5 / (1 + len(root) / self._batch_size)
        epochs = math.ceil(np.clip(TRAVEL / stable_rate, MIN_STEPS, MAX_STEPS) / epoch_steps)
        rate = self._rate_factor * min(stable_rate, TRAVEL / (epochs * epoch_steps))
        now = point.coefficients
        gradient = point.gradient + penalty.l2 * now + penalty.l1 * np.sign(now)
        rows = _Rows(self._x, y=response.y, share=response.share, f=point.f, slope=point.rows.slope)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # a bad round is judged below
            run = train(
                self._svrg_loss(point, root, gradient),
                np.zeros(len(root), problem.dtype),
                rows,
                optax.scale(jnp.asarray(-rate, problem.dtype)),
                batch_size=self._batch_size,
                epochs=epochs,
                seed=int(self._seeds.integers(2**31)),
                sampling="blocks" if self._x.nbytes > IN_BLOCKS_BYTES else "shuffle",
                allow_nan=True,  # X has been read whole by now
                progress=False,
            )
        step = _up_to_a_kink(penalty, point, root @ run.params)
        after, length = self._take(point, step, abs(gradient @ step) / 2)
        went_well = length == 1 and run.steps == epochs * epoch_steps
        self._rate_factor = min(1.0, self._rate_factor * (1.2 if went_well else 0.25))
        return Round(after, steps=max(int(run.steps), 1), evaluations=int(run.steps) + 1)

    def _svrg_loss(
        self, point: Point, root: np.ndarray, gradient: np.ndarray
    ) -> Callable[[jax.Array, _Rows], jax.Array]:
        """A minibatch's loss in `z`, whose gradient at 0 is the objective's whole `gradient`."""
        basis, dtype, columns = self._basis, self._problem.dtype, self._x.shape[1]
        unmixed = basis.unmixed(root.T).T
        of_columns = unmixed[basis.has_ones :]
        centre, slopes = np.zeros(columns, dtype), np.zeros((columns, len(root)), dtype)
        centre[basis.kept], slopes[basis.kept] = basis.centre, of_columns
        # What rounding the centre to float32 moved is put back through the intercept.
        intercept = (centre[basis.kept] - basis.centre) @ of_columns
        if basis.has_ones:
            intercept += unmixed[0]
        origin, to_slopes, to_intercept = jax.device_put((centre, slopes, intercept.astype(dtype)))
        linear, ridge = jax.device_put((gradient @ root, root.T * self._penalty.l2 @ root))
        nuisance, all_rows = jax.device_put((point.rows.nuisance, float(len(point.f))))
        family = self._problem.response.family.given_nuisance()

        def loss(z: jax.Array, rows: _Rows) -> jax.Array:
            move = dot(rows.x.astype(dtype) - origin, dot(to_slopes, z)) + jnp.sum(to_intercept * z)
            move = jnp.where(rows.share > 0, move, 0)
            risk = risk_of(family, Sample(rows.y, rows.share, 1.0), move + rows.f, nuisance)
            change = all_rows / len(rows.y) * (risk - jnp.sum(move * rows.slope))
            return change + jnp.sum(z * (linear + dot(ridge, z) / 2))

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

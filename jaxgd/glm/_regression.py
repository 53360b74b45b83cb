"""A fit's inputs set up for the solver, and the way back from its coefficients to a model."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.hardware import on_cpu
from jaxgd._core.result import Result
from jaxgd._core.status import Cause, Interrupted
from jaxgd._models.additive.device import placed
from jaxgd._models.additive.predictor import Predictor
from jaxgd._models.design.matrix import Matrix
from jaxgd.glm import _warnings
from jaxgd.glm._factors import Coding
from jaxgd.glm._options import FitInputs
from jaxgd.glm._solver.basis import Basis
from jaxgd.glm._solver.collinearity import NONE_COLLINEAR, Collinear
from jaxgd.glm._solver.conditioning import (
    centred_basis,
    conditioned_basis,
    independent_basis,
    with_diagonal_ridge,
)
from jaxgd.glm._solver.hessian import refuse_large_square
from jaxgd.glm._solver.inverse import EPS
from jaxgd.glm._solver.newton import NewtonSolver
from jaxgd.glm._solver.problem import NullFit, Penalty, Point, WorkingProblem
from jaxgd.glm._solver.response import Response
from jaxgd.glm._solver.rounds import Rounds

# Of a typical residual: how far Newton's step may still be from nothing.
TOLERANCE = {"float64": 1e-10, "float32": 1e-6}
ROUGHLY = 0.01
STAGE = 0.25  # of the last penalty, on the way down to a small lasso


class Estimate(NamedTuple):
    """A fit in the terms of X, with half its mean deviance."""

    predictors: tuple[Predictor, ...]
    nuisance: Any
    risk: float
    result: Result


class Regression:
    """The working columns and the penalty on them, for the weights `l1` and `l2`.

    With `for_path` those are to be scaled. Unless it is `stored`, a dense X is read where it lies.

    After Ctrl-C, the methods that descend raise `Interrupted` with the point that they reached.

    Attributes:
        warnings: What the caller is to be told.
        separated: Whether the columns that have no penalty separate the rows.
    """

    def __init__(
        self, inputs: FitInputs, l1: float, l2: float, for_path: bool = False, stored: bool = True
    ) -> None:
        self.inputs, self.l1, self.l2 = inputs, l1, l2
        weights, factors = inputs.observations.weights, inputs.penalty_factor
        self.separated, table = False, inputs.table.referenced_by(weights)
        ones = inputs.intercept or inputs.family.ignores_constant
        penalised = [x for x in table.design.levels if (l1 or l2) and factors.get(x, 1)]
        self.coding = Coding(table, weights, penalised, ones)
        table = self.coding.table
        self.response = Response(inputs.family, inputs.observations)
        null, share = NullFit.of(self.response), self.response.informative_share()
        self.source = table.split(share > 0)
        self.is_stored = stored or self.source.matrix.is_sparse
        if not self.is_stored:
            refuse_large_square(len(table.design.terms))
        basis = centred_basis(table, self.source, share, ones)
        if not basis.width:
            raise ValueError(
                "X is 0 in every row and intercept is False, so there is nothing to fit"
            )
        strengths, ridge = self._weights_by_term()
        self._spared = (l1 * strengths == 0) & (l2 * ridge == 0)
        basis, self.collinear = self._independent(basis)
        if self.collinear.doubtful:
            self.source = table.split(share > 0, also_dense=self.collinear.doubtful)
            basis = centred_basis(table, self.source, share, ones)
            basis, self.collinear = self._independent(basis)
        if self.is_penalised and not (l1 or for_path):
            basis, more = conditioned_basis(
                table, basis, l2 * basis.of_terms(ridge) / null.curvature
            )
            self.collinear = self.collinear.joined(more)
        rows = int(np.count_nonzero(share))
        too_few = rows if np.count_nonzero(self._spared) >= rows else None
        self.warnings = _warnings.of_collinearity(
            self.collinear, table.design.terms, too_few, bool(inputs.observations.strata)
        )
        self.basis, ridge = with_diagonal_ridge(basis, l2 * basis.of_terms(ridge))
        self._strengths = np.tile(basis.of_terms(strengths), len(self.present))
        self.penalty = Penalty(l1 * self._strengths, np.tile(ridge, len(self.present)))
        matrix = self._matrix(for_path)
        self.problem = WorkingProblem(matrix, table.dtype, self.response, null, self._movable())

    def _matrix(self, for_path: bool) -> Matrix:
        if not self.is_stored:
            return self.basis.matrix()
        # A copy pays where there are many passes, or passes over some of the columns.
        needs_copy = for_path or self.l1 or self.inputs.family.is_coupled or not on_cpu()
        in_place = None if needs_copy else self.basis.in_place()
        return in_place or placed(self.basis.matrix(self.coding.table.dtype, bool(self.l1)))

    def _independent(self, basis: Basis) -> tuple[Basis, Collinear]:
        """Only the columns that have no penalty can be too many."""
        if not self._spared[basis.terms[basis.ones :]].any():
            return basis, NONE_COLLINEAR
        observations = self.inputs.observations
        spared = basis.without(np.flatnonzero(~self._spared))
        strata = observations.y[:, -1] if observations.strata else None
        spared, collinear = independent_basis(self.coding.table, spared, strata)
        return basis.without(np.array(collinear.terms)) if self.is_penalised else spared, collinear

    @property
    def is_penalised(self) -> bool:
        return not self._spared.all()

    @functools.cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each fitted term, under the weights."""
        means, spreads = np.zeros((2, len(self.source.terms)))
        means[self.source.terms], variances = self.source.matrix.moments(self.response.share)
        spreads[self.source.terms] = np.sqrt(variances)
        return means, spreads * (spreads > 2 * EPS * abs(means))

    def _weights_by_term(self) -> tuple[np.ndarray, np.ndarray]:
        """The lasso's and the ridge's weights for the original slopes, if `l1` and `l2` were 1."""
        table = self.coding.table
        factors = np.ones(len(table.design.terms))
        if not (self.l1 or self.l2):
            return 0 * factors, 0 * factors
        for name, factor in self.inputs.penalty_factor.items():
            factors[table.design.span(name)] = factor
        if not self.inputs.standardize:
            return factors, factors
        means, spreads = self.moments
        underflows = (spreads < 1e-150) & (means != 0) & (abs(means) < 1e-150)
        if (unusable := (factors > 0) & (underflows | ~np.isfinite(spreads**2))).any():
            table.refuse_to_square(table.design.terms[np.argmax(unusable)])
        spreads = np.where(factors > 0, spreads, 0)
        return factors * spreads, factors * spreads**2

    @functools.cached_property
    def present(self) -> np.ndarray:
        """Which predictors are fitted: with an intercept, not that of a class with no weight."""
        observations = self.inputs.observations
        if not self.inputs.family.parameters(observations.classes):
            return np.ones(1, bool)
        return (self.response.share @ observations.y > 0) | (not self.basis.ones)

    def _movable(self) -> np.ndarray:
        """What could move with no change to the objective is held still."""
        movable = np.tile(self.present[:, None], self.basis.width)
        if len(movable) > 1:  # only differences between the classes matter
            movable[np.argmax(self.present)] = ~self.penalty.spares[: self.basis.width]
        movable[:, 0] &= not self.inputs.family.ignores_constant
        return movable.ravel()

    def start(self) -> Point:
        """The best constant."""
        problem, basis, family = self.problem, self.basis, self.inputs.family
        constant, rows = problem.null.constant * basis.ones, problem.null.rows
        if len(self.present) > 1:
            constant = constant - constant[np.argmax(self.present)]
        coefficients = np.zeros((len(self.present), basis.width))
        coefficients[:, 0] = constant / (
            basis.mix[0, 0] if basis.ones and basis.mix is not None else 1
        )
        f = family.fit_at(constant, self.response.offset)
        rows = rows if basis.ones else self.response.at(f, 1.0)
        point = Point(problem.matrix, coefficients.ravel(), f, rows)
        if not np.isfinite(point.gradient).all():
            self.coding.table.check_finite()
            raise ValueError("the gradient with all slopes at 0 is not finite; rescale X and y")
        return point

    def start_with_spared(self) -> Point:
        """The fit that an infinite penalty would give."""
        point, movable = self.start(), self.problem.movable & self.penalty.spares
        if not movable.reshape(len(self.present), -1)[:, self.basis.ones :].any():
            return point
        problem, nothing = dataclasses.replace(self.problem, movable=movable), self.penalty.times(0)
        may_separate = self.inputs.family.separation is not None
        rounds = Rounds(problem, nothing, point, TOLERANCE[problem.dtype.name], may_separate)
        solver = NewtonSolver(problem)
        solver.begin(point, nothing)
        if rounds.run(solver, self.inputs.max_rounds).cause == Cause.CTRL_C:
            raise Interrupted(rounds.point)
        self.note_escape(rounds)
        return rounds.point

    def largest_l1(self, point: Point) -> float:
        """The least `l1` that would keep the penalised slopes of `point` from growing."""
        own = (self._strengths > 0) & self.problem.movable
        return float((abs(point.gradient[own]) / self._strengths[own]).max(initial=0))

    def l2_for_effect(self, point: Point, effect: float) -> float:
        """The `l2` at which a column's standard deviation adds at most `effect` to `point`."""
        spreads = np.tile(self.basis.of_terms(self.moments[1]), len(self.present))
        own = (self.penalty.l2 > 0) & self.problem.movable
        effects = abs(point.gradient[own]) * spreads[own] / self.penalty.l2[own]
        return self.l2 * float(effects.max(initial=0)) / effect

    def approach(
        self, solver: NewtonSolver, point: Point, scale: float, last: float = np.inf
    ) -> Point:
        """Ready the solver for `scale` times the penalty; `point` is the fit at `last` times it.

        A far smaller lasso on few rows is soonest reached through rough fits of those between.
        """
        rows, width = self.problem.matrix.shape
        if self.l1 and 2 * width > rows and scale < STAGE * last:
            last = min(self.largest_l1(point) / self.l1, 1e30 * scale)
            while scale < STAGE * last:
                last *= STAGE
                penalty = Penalty(last * self.penalty.l1, scale * self.penalty.l2)
                solver.begin(point, penalty)
                rounds = Rounds(self.problem, penalty, point, ROUGHLY, on_path=True)
                if rounds.run(solver, max_rounds=10).cause == Cause.CTRL_C:
                    raise Interrupted(rounds.point)
                point = rounds.point
        solver.begin(point, self.penalty.times(scale), last / scale)
        return point

    def note_escape(self, rounds: Rounds) -> None:
        if rounds.escape is not None:
            terms, self.separated = self.coding.table.design.terms, True
            names = [terms[x] for x in self.basis.terms_in(rounds.escape)]
            self.warnings.append(_warnings.of_separation(self.inputs.family, names))

    def estimate(self, rounds: Rounds, penalty: Penalty, result: Result) -> Estimate:
        family, nuisance = self.inputs.family, rounds.point.rows.nuisance
        intercepts, slopes = self.basis.original(rounds.coefficients.reshape(len(self.present), -1))
        if family.is_least_squares and not self.is_penalised and result.converged:
            intercepts, slopes = self._refined(rounds, intercepts, slopes)
        if len(slopes) > 1 and self.is_penalised:
            slopes[self.present] -= self._common_part(slopes[self.present])
        if family.is_coupled and self.inputs.intercept:  # it keeps the hazards in range
            intercepts = -slopes @ self.moments[0]
        each = [self.coding.reported(*own) for own in zip(intercepts.tolist(), slopes, strict=True)]
        shift = 0.0
        if len(slopes) > 1 and self.is_penalised:
            shift = float(np.mean([own[0] for own in each], where=self.present))
        elif family.ignores_constant and not (family.is_coupled and self.inputs.intercept):
            shift = each[0][0]
            nuisance = nuisance - shift if family.has_nuisance else nuisance
        if self.separated and result.converged:
            result = dataclasses.replace(result, cause=np.int32(Cause.SEPARATED))
        risk = rounds.value - penalty.of(rounds.coefficients)
        return Estimate(tuple(Predictor(a - shift, b) for a, b in each), nuisance, risk, result)

    def _refined(
        self, rounds: Rounds, intercepts: np.ndarray, slopes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """One more step for a small least-squares fit, from residuals in extended precision.

        It wins back the digits that centring and mixing cost a coefficient that is small beside y.
        """
        table, basis, response = self.coding.table, self.basis, self.response
        metric = rounds.metric(rounds.point.rows.curvature) if table.is_small else None
        if metric is None or not self.is_stored:
            return intercepts, slopes
        X = table.dense().astype(np.longdouble)
        pull = response.share * (X @ slopes[0] + intercepts[0] + response.offset - response.y)
        gradient = np.append([pull.sum()] * basis.ones, pull @ (X[:, basis.kept] - basis.centre))
        gradient = gradient if basis.mix is None else gradient @ basis.mix
        shifts, changes = basis.original(metric.newton_step(gradient.astype(float)))
        return intercepts + shifts, slopes + changes

    def _common_part(self, slopes: np.ndarray) -> np.ndarray:
        """What to take from every class's slope, at no cost, so that no class is special."""
        shrunk = np.median(slopes, axis=0) * (not self.l2) if self.l1 else slopes.mean(axis=0)
        return np.where(self._spared, slopes.mean(axis=0), shrunk)

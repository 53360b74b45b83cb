"""A fit's inputs, set up for the solver."""

import functools

import numpy as np

from jaxgd._core.hardware import on_cpu
from jaxgd._core.inverse_hessian import EPS
from jaxgd._models.additive.device import placed
from jaxgd._models.design.matrix import Matrix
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
from jaxgd.glm._solver.hessians.base import refuse_large_square
from jaxgd.glm._solver.problem import NullFit, Penalty, WorkingProblem
from jaxgd.glm._solver.response import Response
from jaxgd.glm._warnings import collinearity_warnings, separation_warning


class Regression:
    """The working columns and the penalty on them, for the weights `l1` and `l2`.

    With `for_path`, the penalty is one that each fit of a path will scale. With `streamed`, a dense
    X is read where it lies, a few rows at a time.

    Attributes:
        coding: The terms that are fitted.
        source: Their values, as dense and sparse columns.
        basis: The working columns that are made of those.
        problem, penalty: What the solver minimises.
        l1_factors: The lasso's weight for each coefficient, if `l1` were 1.
        unpenalised: Whether each fitted term has no penalty.
        is_separated: Whether the columns that have no penalty were found to separate the rows.
        warnings: What the caller is to be told.
    """

    def __init__(
        self,
        inputs: FitInputs,
        l1: float,
        l2: float,
        *,
        for_path: bool = False,
        streamed: bool = False,
    ) -> None:
        self.inputs, self.l1, self.l2 = inputs, l1, l2
        self._has_ones = inputs.intercept or inputs.family.ignores_constant
        self.coding = self._code_factors()
        self.response = Response(inputs.family, inputs.observations)
        null, share = NullFit.of(self.response), self.response.informative_share()
        table = self.coding.table
        self.source = table.split(share > 0)
        self.is_streamed = streamed and not self.source.matrix.is_sparse
        if self.is_streamed:
            refuse_large_square(len(table.design.terms))
        basis = self._centred_basis(share)
        l1_factors, l2_factors = self._factors_by_term()
        self.unpenalised = (l1 * l1_factors == 0) & (l2 * l2_factors == 0)
        basis, self.collinear = self._without_collinear(basis)
        if self.collinear.doubtful:
            self.source = table.split(share > 0, also_dense=self.collinear.doubtful)
            basis, self.collinear = self._without_collinear(self._centred_basis(share))
        if self.is_penalised and not (l1 or for_path):  # a single ridge allows mixed columns
            ridge = l2 * basis.of_terms(l2_factors) / null.total_curvature
            basis, more = conditioned_basis(table, basis, ridge)
            self.collinear = self.collinear.joined(more)
        self.basis, ridge = with_diagonal_ridge(basis, l2 * basis.of_terms(l2_factors))
        self.l1_factors = self.for_each_predictor(basis.of_terms(l1_factors))
        self.penalty = Penalty(l1 * self.l1_factors, self.for_each_predictor(ridge))
        self.problem = WorkingProblem(
            matrix=self._working_matrix(for_path),
            dtype=table.dtype,
            response=self.response,
            null=null,
            movable=self._movable(),
        )
        self.is_separated = False
        self.warnings = self._collinearity_warnings(rows=int(np.count_nonzero(share)))

    @property
    def is_penalised(self) -> bool:
        return not self.unpenalised.all()

    @functools.cached_property
    def present(self) -> np.ndarray:
        """Which predictors are fitted: with an intercept, not that of a class with no weight."""
        observations = self.inputs.observations
        if not self.inputs.family.parameters(observations.classes):
            return np.ones(1, bool)
        return (self.response.share @ observations.y > 0) | (not self._has_ones)

    def for_each_predictor(self, values: np.ndarray) -> np.ndarray:
        """A value for each working column, as one for each coefficient."""
        return np.tile(values, len(self.present))

    @property
    def means(self) -> np.ndarray:
        """The weighted mean of each fitted term."""
        means, _ = self._moments
        return means

    @property
    def spreads(self) -> np.ndarray:
        """The weighted standard deviation of each fitted term."""
        _, spreads = self._moments
        return spreads

    @functools.cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, spreads = np.zeros((2, len(self.source.terms)))
        means[self.source.terms], variances = self.source.matrix.moments(self.response.share)
        spreads[self.source.terms] = np.sqrt(variances)
        return means, spreads * (spreads > 2 * EPS * abs(means))

    @functools.cached_property
    def saturated_log_likelihood(self) -> float | None:
        """That of a fit with no deviance, if the family estimates no dispersion or nuisance.

        All the fits of a path share it.
        """
        weights = self.inputs.observations.weights
        return self.inputs.family.log_likelihood(
            self.response.y, weights, deviance=0.0, dispersion=1.0, nuisance=1.0
        )

    def note_separation(self, direction: np.ndarray | None) -> None:
        """Add a warning that names the terms which run off in this `direction`, if there is one."""
        if direction is None:
            return
        terms = self.coding.table.design.terms
        names = [terms[x] for x in self.basis.terms_in(direction)]
        self.is_separated = True
        self.warnings.append(separation_warning(self.inputs.family, names))

    def _code_factors(self) -> Coding:
        weights, factors = self.inputs.observations.weights, self.inputs.penalty_factor
        table = self.inputs.table.referenced_by(weights)
        penalised = []
        if self.l1 or self.l2:
            penalised = [name for name in table.design.levels if factors.get(name, 1)]
        return Coding(table, weights, penalised=penalised, intercept=self._has_ones)

    def _centred_basis(self, share: np.ndarray) -> Basis:
        basis = centred_basis(self.coding.table, self.source, share, self._has_ones)
        if not basis.width:
            raise ValueError(
                "X is 0 in every row and intercept is False, so there is nothing to fit"
            )
        return basis

    def _factors_by_term(self) -> tuple[np.ndarray, np.ndarray]:
        """The lasso's and the ridge's weights for the original slopes, if `l1` and `l2` were 1."""
        table = self.coding.table
        factors = np.ones(len(table.design.terms))
        if not (self.l1 or self.l2):
            return 0 * factors, 0 * factors
        for name, factor in self.inputs.penalty_factor.items():
            factors[table.design.span(name)] = factor
        if not self.inputs.standardize:
            return factors, factors
        means, spreads = self._moments
        underflows = (spreads < 1e-150) & (means != 0) & (abs(means) < 1e-150)
        if (unusable := (factors > 0) & (underflows | ~np.isfinite(spreads**2))).any():
            table.refuse_to_square(table.design.terms[np.argmax(unusable)])
        spreads = np.where(factors > 0, spreads, 0)
        return factors * spreads, factors * spreads**2

    def _without_collinear(self, basis: Basis) -> tuple[Basis, Collinear]:
        """Leave out the collinear columns. Only those that have no penalty can be too many."""
        if not self.unpenalised[basis.terms[basis.has_ones :]].any():
            return basis, NONE_COLLINEAR
        unpenalised = basis.without(np.flatnonzero(~self.unpenalised))
        unpenalised, collinear = independent_basis(self.coding.table, unpenalised, self._strata)
        if self.is_penalised:
            return basis.without(np.array(collinear.terms)), collinear
        return unpenalised, collinear

    @property
    def _strata(self) -> np.ndarray | None:
        """The sets of rows that a coupled family compares only among themselves, if several."""
        if not self.inputs.family.is_coupled or not self.response.linked_sets.max():
            return None
        return np.maximum(self.response.linked_sets, 0)

    def _working_matrix(self, for_path: bool) -> Matrix:
        if self.is_streamed:
            return self.basis.matrix()
        # A copy pays where there are many passes, or passes over some of the columns.
        needs_copy = for_path or self.l1 or self.inputs.family.is_coupled or not on_cpu()
        if not needs_copy and (in_place := self.basis.in_place()) is not None:
            return in_place
        return placed(self.basis.matrix(self.coding.table.dtype, by_column=bool(self.l1)))

    def _movable(self) -> np.ndarray:
        """Which coefficients are fitted: not those that could move and leave the objective be."""
        movable = np.tile(self.present[:, None], self.basis.width)
        if len(movable) > 1:  # only differences between the classes matter
            movable[np.argmax(self.present)] = ~self.penalty.unpenalised[: self.basis.width]
        if self.inputs.family.ignores_constant:
            movable[:, 0] = False
        return movable.ravel()

    def _collinearity_warnings(self, rows: int) -> list[Warning]:
        return collinearity_warnings(
            self.collinear,
            self.coding.table.design.terms,
            too_few_rows=rows if np.count_nonzero(self.unpenalised) >= rows else None,
            compared_within=self._compared_within(),
        )

    def _compared_within(self) -> str | None:
        """What a warning calls each of `_strata`."""
        if not self.collinear.terms or self._strata is None:
            return None
        is_by_strata = self._strata.max() < len(self.inputs.observations.strata or ())
        return "stratum" if is_by_strata else "risk set"

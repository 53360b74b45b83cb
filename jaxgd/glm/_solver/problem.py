"""The penalised objective of a fit, in the coefficients of the working columns.

With several predictors, their coefficients lie end to end in one vector. Lengths are measured in
the Hessian's norm, √(stepᵀ·H·step), which no change of the columns' units alters. That of Newton's
step is the *decrement*.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxgd._core.inverse_hessian import InverseHessian
from jaxgd._models.design.matrix import Matrix
from jaxgd.families._curvature import Curvature, Derivatives
from jaxgd.glm._solver.hessians.base import MOST_TO_FACTOR
from jaxgd.glm._solver.hessians.choice import hessian_of
from jaxgd.glm._solver.response import Response


class Penalty(NamedTuple):
    """The lasso's and the ridge's weight for each coefficient."""

    l1: np.ndarray
    l2: np.ndarray

    def value(self, coefficients: np.ndarray) -> float:
        return float(self.l1 @ abs(coefficients) + (self.l2 * coefficients) @ coefficients / 2)

    def times(self, factor: float) -> "Penalty":
        return Penalty(factor * self.l1, factor * self.l2)

    def among(self, places: np.ndarray) -> "Penalty":
        return Penalty(self.l1[places], self.l2[places])

    @property
    def unpenalised(self) -> np.ndarray:
        """Whether each coefficient has neither weight."""
        return (self.l1 == 0) & (self.l2 == 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Point:
    """Coefficients of `matrix`, their fit `f`, and the risk there with its derivatives by row."""

    matrix: Matrix
    coefficients: np.ndarray
    f: np.ndarray
    rows: Derivatives

    @functools.cached_property
    def gradient(self) -> np.ndarray:
        """The gradient of the risk alone. It costs a pass over X."""
        return self.matrix.transposed_times(self.rows.slope).ravel()

    @property
    def has_gradient(self) -> bool:
        """Whether `gradient` has been computed already."""
        return "gradient" in vars(self)

    @functools.cached_property
    def total_curvature(self) -> float:
        return float(self.rows.curvature.diagonal.sum())

    @functools.cached_property
    def fit_norm(self) -> float:
        """The size of the fit, in the Hessian's norm."""
        f = self.f.ravel()
        return float(np.sqrt(np.einsum("i,i,i", self.rows.curvature.diagonal.ravel(), f, f)))

    @functools.cached_property
    def residual_norm(self) -> float:
        """The size of a typical residual, in the Hessian's norm."""
        return float(abs(self.rows.slope).sum() / np.sqrt(self.total_curvature or 1))

    def value(self, penalty: Penalty) -> float:
        """The objective."""
        return self.rows.risk + penalty.value(self.coefficients)

    def value_scale(self, value: float) -> float:
        """A size for the objective's `value`, of which a millionth is more than its rounding."""
        return abs(value) + 1e-6 * self.fit_norm**2


class NullFit(NamedTuple):
    """The best constant, which gives a fit its start and its units.

    Attributes:
        residual: The size of a typical one, on the link scale.
    """

    constant: float | np.ndarray
    rows: Derivatives
    total_curvature: float
    residual: float

    @classmethod
    def of(cls, response: Response) -> "NullFit":
        constant = response.best_constant()
        rows = response.at(response.family.fit_at(constant, response.offset), nuisance=1.0)
        curvature = float(rows.curvature.diagonal.sum()) or 1.0
        if not np.isfinite([rows.risk, curvature]).all():
            raise ValueError(
                f"the {response.family.name} deviance of a constant fit is not finite; "
                "rescale y, or check the offset, which is on the link scale"
            )
        residual = float(abs(rows.slope).sum() / curvature)
        return cls(constant, rows, total_curvature=curvature, residual=residual)

    @property
    def residual_norm(self) -> float:
        """`residual` in the Hessian's norm."""
        return self.residual * self.total_curvature**0.5


@dataclasses.dataclass(frozen=True, eq=False)
class WorkingProblem:
    """The working columns with their response.

    Attributes:
        dtype: The precision of X.
        movable: Whether each coefficient is fitted. The others keep their start.
    """

    matrix: Matrix
    dtype: np.dtype
    response: Response
    null: NullFit
    movable: np.ndarray

    def moves(self, matrix: Matrix, step: np.ndarray) -> np.ndarray:
        """The change of the fit for a `step` in the coefficients of `matrix`."""
        return matrix.times(step.reshape(*self.null.rows.slope.shape[:-1], -1))

    def inverse_hessian(self, curvature: Curvature) -> InverseHessian | None:
        """That of the risk, from all the rows. It is `None` if it would be too large."""
        by_predictor = self.movable.reshape(-1, self.matrix.shape[1])
        used = by_predictor.any(axis=0)
        if 2 * np.count_nonzero(used) + 1 >= len(used):
            used[:] = True  # which saves a copy of the columns
        columns = self.matrix.columns(np.flatnonzero(used))
        hessian = hessian_of(columns, curvature, most_to_factor=MOST_TO_FACTOR)
        inverse = hessian.inverse(by_predictor[:, used].ravel())
        return None if inverse is None else inverse.embedded(np.tile(used, len(by_predictor)))

"""The penalised objective of a fit, in the coefficients of the working columns.

With several predictors, their coefficients lie end to end in one vector.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from jaxgd._models.design.matrix import Matrix
from jaxgd.families._curvature import Curvature, Derivatives
from jaxgd.glm._solver.hessian import AFFORDABLE, hessian_of
from jaxgd.glm._solver.inverse import Metric
from jaxgd.glm._solver.response import Response

MAX_HALVINGS = 100


class Penalty(NamedTuple):
    """The lasso's and the ridge's weight for each coefficient."""

    l1: np.ndarray
    l2: np.ndarray

    def of(self, coefficients: np.ndarray) -> float:
        return float(self.l1 @ abs(coefficients) + (self.l2 * coefficients) @ coefficients / 2)

    def times(self, factor: float) -> "Penalty":
        return Penalty(factor * self.l1, factor * self.l2)

    @property
    def spares(self) -> np.ndarray:
        return (self.l1 == 0) & (self.l2 == 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Point:
    """Coefficients of `matrix`, their fit, and the risk there with its derivatives by row."""

    matrix: Matrix
    coefficients: np.ndarray
    f: np.ndarray
    rows: Derivatives

    @functools.cached_property
    def gradient(self) -> np.ndarray:
        """That of the risk alone."""
        return self.matrix.transposed_times(self.rows.slope).ravel()

    @functools.cached_property
    def curvature(self) -> float:
        return float(self.rows.curvature.diagonal.sum())

    @functools.cached_property
    def magnitude(self) -> float:
        """The size of the fit, in the units of a `Metric`'s distances."""
        return float(
            np.sqrt(np.einsum("i,i,i", self.rows.curvature.diagonal.ravel(), *[self.f.ravel()] * 2))
        )

    @functools.cached_property
    def misfit(self) -> float:
        """A typical residual, in the same units."""
        return float(abs(self.rows.slope).sum() / np.sqrt(self.curvature or 1))

    def value(self, penalty: Penalty) -> float:
        return self.rows.risk + penalty.of(self.coefficients)

    def bulk(self, value: float) -> float:
        """A size for the value, of which a millionth is still more than its rounding error."""
        return abs(value) + 1e-6 * self.magnitude**2


class NullFit(NamedTuple):
    """The best constant, which gives a fit its start and its units."""

    constant: Any
    rows: Derivatives
    curvature: float
    residual: float  # a typical one, on the link scale

    @classmethod
    def of(cls, response: Response) -> "NullFit":
        constant = response.best_constant()
        rows = response.at(response.family.fit_at(constant, response.offset), 1.0)
        curvature = float(rows.curvature.diagonal.sum()) or 1.0
        if not np.isfinite([rows.risk, curvature]).all():
            raise ValueError(
                f"the {response.family.name} deviance of a constant fit is not finite; "
                "rescale y, or check the offset, which is on the link scale"
            )
        return cls(constant, rows, curvature, float(abs(rows.slope).sum() / curvature))

    @property
    def distance(self) -> float:
        """`residual` in the units of a `Metric`'s distances."""
        return self.residual * self.curvature**0.5


@dataclasses.dataclass(frozen=True, eq=False)
class WorkingProblem:
    """`dtype` is the precision of X. A coefficient that is not `movable` keeps its start."""

    matrix: Matrix
    dtype: np.dtype
    response: Response
    null: NullFit
    movable: np.ndarray

    def moves(self, matrix: Matrix, step: np.ndarray) -> np.ndarray:
        """The change of the fit for a `step` in the coefficients of `matrix`."""
        return matrix.times(step.reshape(*self.null.rows.slope.shape[:-1], -1))

    def towards(
        self, point: Point, penalty: Penalty, step: np.ndarray, moves: np.ndarray, fall: float
    ) -> tuple[Point, float]:
        """The first of ever shorter steps that keeps some of the `fall` it promised; its length."""
        response, value = self.response, point.value(penalty)
        rounding = 1e-9 * point.bulk(value)
        for halvings in range(MAX_HALVINGS):
            length = 0.5**halvings
            coefficients, f = (
                point.coefficients + length * step,
                point.f + (length * moves if halvings else moves),
            )
            rows = response.at(f, point.rows.nuisance, refit=False)
            gain = value - rows.risk - penalty.of(coefficients)
            if abs(gain) <= rounding:  # too small for the values to show, so go by the slopes
                bend = np.vdot(rows.slope - point.rows.slope, moves) / length
                gain = (
                    np.inf if length * (bend + penalty.l2 * step @ step) <= 3.6 * abs(fall) else -1
                )
            if gain >= 0.1 * length * max(fall, 0):
                rows = response.at(f, rows.nuisance) if response.holds_nuisance else rows
                return Point(self.matrix, coefficients, f, rows), length
        return point, 0.0

    def metric(self, curvature: Curvature) -> Metric | None:
        """From all the rows, and with no penalty. It is `None` if it would be too large."""
        by_predictor = self.movable.reshape(-1, self.matrix.shape[1])
        used = by_predictor.any(axis=0)
        used |= 2 * np.count_nonzero(used) + 1 >= len(used)  # all, if that saves a copy
        hessian = hessian_of(self.matrix.columns(np.flatnonzero(used)), curvature, AFFORDABLE)
        metric = hessian.metric(by_predictor[:, used].ravel())
        return metric and metric.among(np.tile(used, len(by_predictor)))

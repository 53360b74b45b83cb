"""Cluster-robust errors (Liang and Zeger, 1986): the spread of how far each group pulls the fit."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import scipy.sparse

from jaxgd._core.inverse_hessian import InverseHessian
from jaxgd._models.additive.observations import Observations
from jaxgd.families._curvature import Profiled
from jaxgd.glm._regression import Regression
from jaxgd.glm._solver.hessians.base import MOST_TO_FACTOR
from jaxgd.glm._solver.problem import Point

MOST_ENTRIES = 2 * MOST_TO_FACTOR**2  # in the square root of the covariance
ENTRIES_AT_ONCE = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class Groups:
    """The groups that have weight. `members` is groups by rows, with 1 at each of their rows."""

    members: scipy.sparse.csr_array

    @classmethod
    def of(cls, observations: Observations) -> "Groups | None":
        """Those of the fit, if it was given any."""
        if observations.groups is None:
            return None
        rows = np.flatnonzero(observations.weights)
        labels, codes = np.unique(observations.groups[rows], return_inverse=True)
        shape = len(labels), len(observations.weights)
        return cls(scipy.sparse.csr_array((np.ones(len(rows)), (codes, rows)), shape))

    @property
    def count(self) -> int:
        return self.members.shape[0]

    def lack(self, regression: Regression, point: Point) -> str | None:
        """Why these groups give the fit no errors, if they give none."""
        width = len(point.coefficients)
        if self.count < 2:
            return "cluster-robust errors need at least 2 groups, and it has 1"
        if not 0 < self._correction(regression, point) < np.inf:
            return "cluster-robust errors need more rows than parameters"
        if width * min(width, self.count) > MOST_ENTRIES:
            return (
                f"its {width:,} coefficients and {self.count:,} groups are too many for "
                "cluster-robust errors"
            )
        return None

    def influences(
        self, regression: Regression, point: Point, inverse: InverseHessian
    ) -> tuple[np.ndarray, np.ndarray]:
        """Moves of the fit, as columns, whose outer products add up to the covariance.

        Returns those of the coefficients, and what any thresholds add to following them.
        """
        width, curvature = len(point.coefficients), point.rows.curvature
        chunks = self._gradients(regression, point)
        factor = np.linalg.qr(next(chunks), mode="r")
        for gradients in chunks:
            factor = np.linalg.qr(np.vstack([factor, gradients]), mode="r")
        own, of_thresholds = np.split(
            self._correction(regression, point) ** 0.5 * factor.T, [width]
        )
        if isinstance(curvature, Profiled):
            own = own + curvature.following(regression.problem.matrix).T @ of_thresholds
            of_thresholds = curvature.root @ (curvature.root.T @ of_thresholds)
        moves = inverse.root @ (inverse.root.T @ own) + inverse.variance[:, None] * own
        return moves, of_thresholds

    def _gradients(self, regression: Regression, point: Point) -> Iterator[np.ndarray]:
        """Each group's part of the gradient in the coefficients and thresholds, some at a time."""
        rows, width = point.rows, len(point.coefficients)
        length = max(width, ENTRIES_AT_ONCE // width)
        for first in range(0, self.count, length):
            members = self.members[first : first + length]
            yield rows.curvature.group_gradients(regression.problem.matrix, rows.slope, members)

    def _correction(self, regression: Regression, point: Point) -> float:
        """statsmodels' small-sample factor, G/(G - 1)·(N - 1)/(N - K). Cox's is 1, as in R."""
        inputs = regression.inputs
        if inputs.family.is_coupled:
            return 1.0
        rows = np.float64(regression.response.total if inputs.frequencies else self.members.nnz)
        parameters = np.count_nonzero(regression.problem.movable)
        if isinstance(point.rows.curvature, Profiled):
            parameters += len(point.rows.nuisance)
        return float(self.count / (self.count - 1) * (rows - 1) / (rows - parameters))

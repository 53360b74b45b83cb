"""The trace of boosting's hat matrix at each step, with no matrix of rows by rows.

With X the columns of the learners that ever win, the derivative of the fit with
respect to y is X·A·XᵀW, and a step changes only the winner's rows of the small matrix A.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from jaxgd._core import checks
from jaxgd._design.table import Table
from jaxgd._model.observations import Observations
from jaxgd.boosting._mandatory import orthonormal
from jaxgd.boosting._path import BoostingPath
from jaxgd.boosting._smoothing import Smoother, gram_of, smoother
from jaxgd.families import Family

MANDATORY = -1  # the number that the mandatory columns have here


class Directions:
    """The winners' columns: dense for the linear learners, then sparse for the blocks.

    Any mandatory columns come last, orthonormal.
    """

    def __init__(
        self, path: BoostingPath, table: Table, share: np.ndarray, mandatory: np.ndarray | None
    ) -> None:
        candidates = path.candidates
        centres = dict(zip(path.winners.tolist(), path.centres.tolist(), strict=True))
        numbers = sorted(centres, key=lambda number: number in candidates.blocks)
        ends = np.cumsum([0, *candidates.widths[numbers]]).tolist()
        self.spans = dict(zip(numbers, map(slice, ends, ends[1:]), strict=True))
        self.size = ends[-1] + (0 if mandatory is None else len(mandatory))
        checks.fits_in_memory(
            f"The degrees of freedom of {self.size:,} coefficients",
            16 * self.size**2,
            "cross-validate instead",
        )
        lines = [number for number in numbers if number not in candidates.blocks]
        self._dense = np.empty((len(lines), len(table)))
        self.columns: dict[int, Any] = {}
        self.smoothers: dict[int, Smoother] = {}
        for place, number in enumerate(numbers):
            columns = candidates.columns(number, table, centres[number])
            if number in candidates.blocks:
                self.smoothers[number] = smoother(
                    candidates.blocks[number], gram_of(columns, share)
                )
            else:
                self._dense[place] = columns[:, 0]
                columns = self._dense[place, :, None]
                norm = np.sqrt(np.sum(share * self._dense[place] ** 2))
                self.smoothers[number] = Smoother(np.array([[1 / norm]]), np.ones(1))
            self.columns[number] = columns
        self._sparse = [self.columns[number].T.tocsr() for number in numbers[len(lines) :]]
        if mandatory is not None:
            self.spans[MANDATORY], self.columns[MANDATORY] = slice(ends[-1], self.size), mandatory.T
            self.smoothers[MANDATORY] = Smoother(np.eye(len(mandatory)), np.ones(len(mandatory)))
            self._sparse.append(scipy.sparse.csr_array(mandatory))

    def solver(self, number: int) -> np.ndarray:
        """(XᵀWX + λK)⁻¹ for one learner."""
        rotation, shrink = self.smoothers[number].matrix, self.smoothers[number].shrink
        return (rotation * shrink) @ rotation.T

    def products(self, number: int, weights: np.ndarray) -> np.ndarray:
        """One learner's columns by all columns, summed over the rows with these weights."""
        weighted = self.columns[number] * weights[:, None]
        parts = [self._dense @ weighted, *(block @ weighted for block in self._sparse)]
        return np.vstack([x.toarray() if scipy.sparse.issparse(x) else x for x in parts]).T

    def sums(self, values: np.ndarray) -> np.ndarray:
        """All columns times these values, summed over the rows."""
        return np.concatenate([self._dense @ values, *(block @ values for block in self._sparse)])

    def diagonal(self, number: int, rows: np.ndarray) -> np.ndarray:
        """The diagonal of (one learner's columns) @ rows @ (all columns)ᵀ."""
        start = len(self._dense)
        curves = rows[:, :start] @ self._dense
        for block in self._sparse:
            curves += rows[:, start : start + block.shape[0]] @ block
            start += block.shape[0]
        return (self.columns[number] * curves.T).sum(axis=1)


def degrees_of_freedom(
    path: BoostingPath, family: Family, table: Table, observations: Observations
) -> np.ndarray:
    """The trace after each of steps 1 to the last. The start counts only if it is refitted."""
    share = observations.weights / observations.weights.sum()
    mandatory = None
    if path.candidates.mandatory:
        columns = path.candidates.mandatory_columns(table)
        mandatory = orthonormal(columns, share, not family.is_coupled)[0]
    directions = Directions(path, table, share, mandatory)
    if family.variance(np.zeros(1)) is None:
        return np.fromiter(_linear_traces(path, directions, share), float)
    fits = (f for chunk in path.fits(table, observations.offset + path.start, 16) for f in chunk)
    variances = (share * np.array(family.variance(f)) for f in fits)
    return np.fromiter(_curved_traces(path, directions, share, variances), float)


def _linear_traces(
    path: BoostingPath, directions: Directions, share: np.ndarray
) -> Iterator[float]:
    """Here A·XᵀWX is tracked, since its trace is that of the hat matrix."""
    pulls = {k: directions.solver(k) @ directions.products(k, share) for k in directions.spans}
    left = np.eye(directions.size)

    def take(number: int, rate: float) -> float:
        if number not in pulls:
            return 0.0
        span, change = directions.spans[number], rate * pulls[number] @ left
        left[span] -= change
        return change[:, span].trace()

    trace = take(MANDATORY, 1)
    for number, rate in zip(path.winners.tolist(), path.rates.tolist(), strict=True):
        trace += take(number, rate) + take(MANDATORY, 1)
        yield trace


def _curved_traces(
    path: BoostingPath, directions: Directions, share: np.ndarray, variances: Iterator[np.ndarray]
) -> Iterator[float]:
    """The trace of ∂(fitted mean)/∂y, where the mean moves with the fit at a varying rate."""
    solvers = {number: directions.solver(number) for number in directions.spans}
    derivative, (curvature, growth) = np.zeros((directions.size,) * 2), next(variances)
    leverage = np.zeros_like(curvature)

    def refit(curvature: np.ndarray) -> None:
        """The mandatory columns' score is 0 whatever y is."""
        if (span := directions.spans.get(MANDATORY)) is not None:
            products = directions.products(MANDATORY, curvature)
            unexplained = -products @ derivative
            unexplained[:, span] += np.eye(len(unexplained))
            change = np.linalg.pinv(products[:, span], hermitian=True) @ unexplained
            derivative[span] += change
            leverage[:] += directions.diagonal(MANDATORY, change)

    refit(curvature)
    for step, number in enumerate(path.winners.tolist()):
        span, columns = directions.spans[number], directions.columns[number]
        unexplained = -directions.products(number, curvature) @ derivative
        unexplained[:, span] += np.eye(len(unexplained))
        change = path.rates[step] * solvers[number] @ unexplained
        if path.step_length == "newton":
            # The step is t = size / bend times as long, and both of those move with y too.
            h = columns @ path.increment(step)
            size, bend = np.sum(share * h * h), np.sum(curvature * h * h)
            if bend > 1e-200:
                change *= size / bend
                by_h = 2 * (columns.T @ (h * (share / size - curvature / bend))) @ change
                by_fit = directions.sums(growth * h * h / bend) @ derivative
                change += np.outer(path.increment(step), by_h - by_fit)
        derivative[span] += change
        leverage += directions.diagonal(number, change)
        curvature, growth = next(variances)
        refit(curvature)
        yield curvature @ leverage

"""The trace of boosting's hat matrix at each step, with no matrix of rows by rows.

With X the columns of the learners that ever win, the derivative of the fit with respect to y is
X·A·XᵀW, and a step changes only the winner's rows of A. Only the products of A with some probes
are tracked. Each coefficient has a probe of its own, which makes the trace exact, except in a very
large factor. Its levels share probes, with random signs, as in Hutchinson's estimator.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from jaxgd._core import checks
from jaxgd._models.additive.observations import Observations
from jaxgd._models.additive.term import Term
from jaxgd._models.design.table import FeatureTable
from jaxgd._models.threads import threads_for, yield_busy_cores
from jaxgd.boosting._engine.mandatory import read_mandatory_columns
from jaxgd.boosting._path import BoostingPath
from jaxgd.boosting._smoothing import (
    LevelRidge,
    gram_of,
    level_ridge,
    pooling,
    shrink_at_stride,
    smoother,
)
from jaxgd.families import Family

MANDATORY = -1  # the number that the mandatory columns have here
EXACT_LEVELS, SHARED_PROBES = 1000, 64
NARROW = 32  # a learner with more coefficients gets no dense array of those by rows

Solver = Callable[[np.ndarray], np.ndarray]


class Directions:
    """The winners' columns: dense for the lines, then sparse for the blocks and mandatory columns.

    `solvers` multiply by (XᵀWX)⁻¹ for the lines and the mandatory columns. Coefficient j has the
    entry `scale[j]` in the probe `probe[j]`, and is 0 in the others.
    """

    def __init__(self, path: BoostingPath, table: FeatureTable, share: np.ndarray) -> None:
        self._path, candidates = path, path.candidates
        centres = dict(zip(path.winners.tolist(), path.centres.tolist(), strict=True))
        lines = [number for number in centres if number not in candidates.blocks]
        self._dense = np.empty((len(lines), len(table)))
        self.columns: dict[int, Any] = {}
        self.solvers: dict[int, Solver] = {}
        self._of_blocks: dict[int, Callable[[float, bool], Solver]] = {}
        for own, number in zip(self._dense, lines, strict=True):
            own[:] = candidates.columns(number, table, centres[number])[:, 0]
            self.columns[number] = own[:, None]
            self.solvers[number] = np.array([[1 / np.sum(share * own**2)]]).dot
        is_level = [np.zeros(len(lines), bool)]
        for number in sorted(centres.keys() - lines):
            term, columns = candidates.blocks[number], candidates.columns(number, table, 0)
            self.columns[number], gram = columns, gram_of(columns, share)
            self._of_blocks[number] = _block_solvers(term, gram)
            is_level.append(np.full(term.width, term.is_diagonal))
        if candidates.mandatory:
            mandatory, _ = read_mandatory_columns(table, candidates.mandatory, share)
            self.columns[MANDATORY] = mandatory.matrix()
            self.solvers[MANDATORY] = _inverse(gram_of(self.columns[MANDATORY], share))
            is_level.append(np.arange(mandatory.width) < mandatory.levels - 1)
        ends = np.cumsum([0, *(own.shape[1] for own in self.columns.values())]).tolist()
        self.spans = dict(zip(self.columns, map(slice, ends, ends[1:]), strict=False))
        blocks = [*self.columns.values()][len(lines) :]
        none: Any = np.zeros((len(table), 0))
        self._sparse = scipy.sparse.hstack(blocks, "csr") if blocks else none
        self._transposed = self._sparse.T.tocsr() if blocks else none.T
        self._choose_probes(is_level, share)

    def solver(self, number: int, step: int) -> Solver:
        """What multiplies by (XᵀWX + λK)⁻¹ for the winner of a step, under that step's penalty."""
        if number in self.solvers:
            return self.solvers[number]
        path = self._path
        return self._of_blocks[number](float(path.strides[step]), bool(path.centres[step]))

    def _choose_probes(self, is_level: list[np.ndarray], share: np.ndarray) -> None:
        """Set `probe` and `scale`. `is_level` marks each learner's coefficients that may share."""
        rng, probes, count = np.random.default_rng(0), [], 0
        for own in is_level:
            probe = np.arange(len(own))
            if (levels := np.count_nonzero(own)) > EXACT_LEVELS:
                probe -= levels - SHARED_PROBES
                probe[own] = rng.permutation(levels) % SHARED_PROBES
            probes.append(count + probe)
            count += int(probe.max(initial=-1)) + 1
        self.probe = np.concatenate(probes)
        self.shape = len(self.probe), count
        checks.fits_in_memory(
            f"The degrees of freedom of {len(self.probe):,} coefficients",
            40 * len(self.probe) * count,
            "cross-validate instead",
        )
        squares = np.append(np.ones(len(self._dense)), share @ self._sparse**2)
        self.scale = rng.choice([-1, 1], len(squares)) / np.sqrt(np.where(squares > 0, squares, 1))

    def probes(self, power: int) -> np.ndarray:
        """Coefficients by probes. With the power -1 they are the duals, which give a trace."""
        probes = np.zeros(self.shape)
        probes[np.arange(len(probes)), self.probe] = self.scale**power
        return probes

    def products(self, number: int, weights: np.ndarray) -> Any:
        """One learner's columns by all columns, summed over the rows with these weights."""
        weighted = self.columns[number] * weights[:, None]
        parts = [self._dense @ weighted, self._transposed @ weighted]
        if weighted.shape[1] > NARROW:
            return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, parts))).T.tocsr()
        return np.vstack([x.toarray() if scipy.sparse.issparse(x) else x for x in parts]).T

    def sums(self, values: np.ndarray) -> np.ndarray:
        """All columns times these values, summed over the rows."""
        return np.append(self._dense @ values, self._transposed @ values)

    def diagonal(self, number: int, probed: np.ndarray) -> np.ndarray:
        """The diagonal of (one learner's columns) @ probed @ (all columns times the probes)ᵀ."""
        columns, lines, sparse = self.columns[number], len(self._dense), self._sparse
        by_line = probed[:, :lines] * self.scale[:lines]
        if len(probed) <= NARROW:
            by_block = probed[:, self.probe[lines:]] * self.scale[lines:]
            curves = (by_line @ self._dense).T
            return (columns * (curves + sparse @ by_block.T if by_block.size else curves)).sum(
                axis=1
            )
        total = np.einsum("ij,ji->i", columns @ by_line, self._dense)
        # A row has few entries, so its first, second and later ones are each taken in one pass.
        counts, others = np.diff(columns.indptr), lines + sparse.indices
        rows = np.repeat(np.arange(len(total)), np.diff(sparse.indptr))
        probes, values = self.probe[others], sparse.data * self.scale[others]
        for k in range(counts.max()):
            at = np.minimum(columns.indptr[:-1] + k, columns.nnz - 1)
            sums = np.bincount(rows, probed[columns.indices[at][rows], probes] * values, len(total))
            total += np.where(k < counts, columns.data[at], 0) * sums
        return total


def _block_solvers(term: Term, gram: scipy.sparse.sparray) -> Callable[[float, bool], Solver]:
    """A block's solver for a stride, and for whether it pools its levels. It remembers the last."""
    if not term.is_diagonal:
        rotation, shrink, _ = smoother(term, gram)
        return functools.lru_cache(1)(
            lambda stride, _: ((rotation * shrink_at_stride(shrink, stride)) @ rotation.T).dot
        )
    sizes = gram.diagonal()
    plain, divisors = level_ridge(term, sizes), np.where(sizes > 0, sizes, 1)

    def at(stride: float, pools: bool) -> Solver:
        if stride == 1:
            return plain.solve
        kept = shrink_at_stride(plain.own * sizes, stride)
        return LevelRidge(kept / divisors, pools * pooling(kept) / np.sqrt(divisors)).solve

    return functools.lru_cache(1)(at)


def _inverse(gram: scipy.sparse.sparray) -> Solver:
    """A solver for `gram`, whose columns may depend on one another.

    The largest factor is first, so it causes no fill.
    """
    diagonal = gram.diagonal()
    ridge = scipy.sparse.diags_array(np.where(diagonal > 0, 1e-9 * diagonal, 1))
    return scipy.sparse.linalg.splu((gram + ridge).tocsc(), "NATURAL", diag_pivot_thresh=0).solve


def degrees_of_freedom(
    path: BoostingPath, family: Family, table: FeatureTable, observations: Observations
) -> np.ndarray:
    """The trace after each of steps 1 to the last. The start counts only if it is refitted."""
    share = observations.weights / observations.weights.sum()
    widths = path.candidates.widths[np.unique(path.winners)]
    # The largest product is of one learner's columns with every winner's, over rows or probes.
    coefficients = int(widths.sum())
    work = min(int(widths.max()), NARROW) * coefficients * max(len(table), coefficients)
    with threads_for(work):
        directions = Directions(path, table, share)
        if family.variance(np.zeros(1)) is None:
            # The mandatory columns hold a constant, which a coupled family does not fit.
            unfitted = family.is_coupled and MANDATORY in directions.spans
            return np.fromiter(_linear_traces(path, directions, share), float) - unfitted
        chunks = path.fits(table, observations.offset + path.start, 16)
        variances = (share * np.array(family.variance(f)) for chunk in chunks for f in chunk)
        return np.fromiter(_curved_traces(path, directions, share, variances), float)


def _linear_traces(
    path: BoostingPath, directions: Directions, share: np.ndarray
) -> Iterator[float]:
    """The trace after each step of a fit that is linear in y.

    It tracks I - A·XᵀWX, since A·XᵀWX has the trace of the hat matrix.
    """
    left, duals = directions.probes(1), directions.probes(-1)
    learners = {
        k: (directions.products(k, share), left[span], duals[span])
        for k, span in directions.spans.items()
    }

    def take(number: int, solve: Solver, rate: float) -> float:
        products, own, own_duals = learners[number]
        change = solve(products.dot(left))
        change *= rate
        own -= change
        return np.vdot(own_duals, change)

    def refit() -> float:
        return take(MANDATORY, directions.solvers[MANDATORY], 1) if MANDATORY in learners else 0.0

    trace = refit()
    for step, (number, rate) in enumerate(
        zip(path.winners.tolist(), path.rates.tolist(), strict=True)
    ):
        yield_busy_cores()
        trace += take(number, directions.solver(number, step), rate) + refit()
        yield trace


def _curved_traces(
    path: BoostingPath, directions: Directions, share: np.ndarray, variances: Iterator[np.ndarray]
) -> Iterator[float]:
    """The trace of ∂(fitted mean)/∂y, where the mean moves with the fit at a varying rate."""
    derivative, (curvature, growth) = np.zeros(directions.shape), next(variances)
    leverage, duals = np.zeros_like(curvature), directions.probes(-1)

    def unexplained(number: int, curvature: np.ndarray) -> np.ndarray:
        """The derivative of a learner's products with the gradient."""
        return duals[directions.spans[number]] - directions.products(number, curvature) @ derivative

    def add(number: int, change: np.ndarray) -> None:
        derivative[directions.spans[number]] += change
        leverage[:] += directions.diagonal(number, change)

    def refit(curvature: np.ndarray) -> None:
        """Follow the refit of the mandatory columns, whose score is 0 whatever y is."""
        if MANDATORY in directions.spans:
            solve = _inverse(gram_of(directions.columns[MANDATORY], curvature))
            add(MANDATORY, solve(unexplained(MANDATORY, curvature)))

    refit(curvature)
    for step, number in enumerate(path.winners.tolist()):
        yield_busy_cores()
        change = path.rates[step] * directions.solver(number, step)(unexplained(number, curvature))
        if path.step_length == "newton":
            # The step is t = size / along_h times as long, and both of those move with y too.
            columns = directions.columns[number]
            h = columns @ path.increment(step)
            size, along_h = np.sum(share * h * h), np.sum(curvature * h * h)
            if along_h > 1e-200:
                change *= size / along_h
                by_h = 2 * (columns.T @ (h * (share / size - curvature / along_h))) @ change
                by_fit = directions.sums(growth * h * h / along_h) @ derivative
                change += np.outer(path.increment(step), by_h - by_fit)
        add(number, change)
        curvature, growth = next(variances)
        refit(curvature)
        yield curvature @ leverage

"""Find the columns that are combinations of earlier ones."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy import linalg

from jaxgd._core.inverse_hessian import EPS, InverseHessian, column_scales
from jaxgd._models.design.matrix import Matrix
from jaxgd.families._curvature import Diagonal
from jaxgd.glm._solver.basis import Basis
from jaxgd.glm._solver.hessians.base import MOST_TO_FACTOR, Hessian
from jaxgd.glm._solver.hessians.choice import hessian_of
from jaxgd.glm._solver.hessians.conjugate_gradients import ConjugateGradients
from jaxgd.glm._solver.hessians.factored import Explicit

SCREENED_AT_ONCE = 64
MOST_EXPLAINED = 3  # terms whose combinations a warning spells out
GRAM_RESOLUTION = 1e-11  # the least eigenvalue that a Gram matrix shows, beside a unit diagonal
LEAST_PART = 1e-5  # the least share of a combination that is no rounding error
MOST_MADE_DENSE = 64


class Collinear(NamedTuple):
    """The collinear terms, by their positions.

    Attributes:
        terms: Those that were left out.
        partners: For the first few of them, the terms that they are made of.
        unresolved: Collinear too, but among so many that none was singled out.
        doubtful: Sparse, and so nearly collinear that only their rows can tell, not a Gram matrix.
    """

    terms: list[int]
    partners: dict[int, list[int]]
    unresolved: tuple[int, ...] = ()
    doubtful: tuple[int, ...] = ()

    def joined(self, other: "Collinear") -> "Collinear":
        return Collinear(
            terms=sorted(self.terms + other.terms),
            partners=dict(sorted((self.partners | other.partners).items())[:MOST_EXPLAINED]),
            unresolved=self.unresolved + other.unresolved,
            doubtful=self.doubtful + other.doubtful,
        )


NONE_COLLINEAR = Collinear(terms=[], partners={})


class Independent(NamedTuple):
    """The `places` of the columns that add to the span of earlier ones, and the R of their QR."""

    places: np.ndarray
    triangle: np.ndarray


def independent_columns(columns: np.ndarray, rounding: np.ndarray) -> Independent:
    """Gram-Schmidt in order, on columns of length at most 1 that are known to within `rounding`."""
    height, width = columns.shape
    axes, triangle = np.zeros((height, height)), np.zeros((height, height))
    chosen: list[int] = []

    def project(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates along the axes so far, and what is left beyond them."""
        known = axes[: len(chosen)]
        inside = known @ vectors
        rest = vectors - known.T @ inside
        again = known @ rest  # a second pass removes what rounding left of the first
        return inside + again, rest - known.T @ again

    for first in range(0, width, SCREENED_AT_ONCE):
        if len(chosen) == height:
            break
        some = slice(first, first + SCREENED_AT_ONCE)
        _, rests = project(columns[:, some])
        for place in first + np.flatnonzero(np.linalg.norm(rests, axis=0) > rounding[some]):
            inside, rest = project(columns[:, place])
            rank, length = len(chosen), np.linalg.norm(rest)
            weights = linalg.solve_triangular(triangle[:rank, :rank], inside, check_finite=False)
            if length > rounding[place] + abs(weights) @ rounding[chosen]:
                axes[rank] = rest / length
                triangle[:rank, rank], triangle[rank, rank] = inside, length
                chosen.append(int(place))
    return Independent(np.array(chosen, int), triangle[: len(chosen), : len(chosen)])


def explain_dropped(columns: np.ndarray, kept: np.ndarray, terms: np.ndarray) -> Collinear:
    """The `terms` of the dense columns that are not `kept`, and what the first few are made of."""
    dropped, partners = np.delete(np.arange(len(terms)), kept), {}
    for place in dropped[:MOST_EXPLAINED]:
        weights = np.linalg.lstsq(columns[:, kept], columns[:, place])[0]
        parts = terms[kept][abs(weights) > LEAST_PART]
        partners[int(terms[place])] = [int(x) for x in parts if x >= 0]
    return Collinear(terms[dropped].tolist(), partners)


def collinear_by_gram(basis: Basis, dtype: np.dtype, strata: np.ndarray | None) -> Collinear:
    """The collinear terms among sparse columns, or within strata, from the Gram matrix.

    Its null space has the directions that move no row. A column is a combination of earlier ones if
    it is the last of some such direction.
    """
    matrix, counted = basis.matrix(dtype), 1.0 * (basis.share > 0)
    hessian = hessian_of(matrix, Diagonal(counted), most_to_factor=MOST_TO_FACTOR)
    if strata is not None and not isinstance(hessian, ConjugateGradients):
        inverse = _inverse_within_strata(matrix, hessian, counted, strata)
    else:
        inverse = hessian.inverse(np.ones(basis.width, bool), GRAM_RESOLUTION)
    if inverse is None:
        return NONE_COLLINEAR._replace(unresolved=_unidentified_terms(basis, hessian))
    if not inverse.is_singular:
        return NONE_COLLINEAR
    last_first = np.argsort(-basis.terms)
    terms = basis.terms[last_first]
    directions = basis.unmixed(inverse.null_space.T) * basis.largest_entries()
    directions = linalg.qr(directions[:, last_first].T, mode="economic")[0].T
    # Other columns have a small false part, from rounding and from what the directions do move.
    moved, inflation = (
        np.linalg.norm(matrix.times(inverse.null_space.sum(axis=1))),
        inverse.inflation,
    )
    noise = 1000 * np.finfo(dtype).eps * inflation + 10 * moved * inflation**0.5
    rounding = np.full(basis.width, np.clip(noise, 1e-9, LEAST_PART))
    dropped = independent_columns(directions, rounding).places
    combinations = np.linalg.solve(directions[:, dropped], directions)[::-1][:MOST_EXPLAINED]
    partners = {
        int(term): sorted(int(x) for x in terms[abs(weights) > LEAST_PART] if x >= 0 and x != term)
        for term, weights in zip(terms[dropped][::-1], combinations, strict=False)
    }
    is_sparse = last_first >= basis.dense_width
    doubtful = terms[(abs(directions).max(axis=0) > LEAST_PART) & is_sparse]
    is_exact = moved <= np.finfo(dtype).eps + 100 * EPS * inflation**0.5
    if is_exact or len(doubtful) > MOST_MADE_DENSE:
        doubtful = doubtful[:0]
    return Collinear(sorted(terms[dropped].tolist()), partners, doubtful=tuple(doubtful.tolist()))


def _inverse_within_strata(
    matrix: Matrix, hessian: Hessian, counted: np.ndarray, strata: np.ndarray
) -> InverseHessian | None:
    """The inverse Gram matrix of the columns less their mean in each stratum, but for the ones.

    If that is too large, the strata are left aside.
    """
    (rows, width), codes = matrix.shape, strata.astype(int)
    if width > MOST_TO_FACTOR and not isinstance(hessian, Explicit):
        return hessian.inverse(np.ones(width, bool), GRAM_RESOLUTION)
    gram = hessian.matrix if isinstance(hessian, Explicit) else matrix.gram(counted)
    scale = column_scales(gram.diagonal())
    roots = np.sqrt(np.maximum(np.bincount(codes, counted), 1))
    members = scipy.sparse.csr_array((counted / roots[codes], (codes, np.arange(rows))))
    for first in range(0, len(roots), MOST_TO_FACTOR):
        sums = matrix.products_with(members[first : first + MOST_TO_FACTOR])
        gram -= sums.T @ sums
    inverse = InverseHessian.of(gram[1:, 1:], scale[1:], GRAM_RESOLUTION)
    return inverse.embedded(np.arange(width) > 0)


def _unidentified_terms(basis: Basis, hessian: Hessian) -> tuple[int, ...]:
    """The terms whose part of a random step cannot be recovered from how it moves the rows."""
    scale, every = column_scales(hessian.diagonal), np.ones(basis.width, bool)
    unrecovered = np.random.default_rng(0).standard_normal(basis.width) / scale
    for _ in range(30):
        target = hessian.times(unrecovered)
        if np.linalg.norm(target / scale) <= GRAM_RESOLUTION * basis.width**0.5:
            parts = abs(basis.unmixed(unrecovered)) * basis.largest_entries()
            found = basis.terms[parts > 1e-3 / scale.max()]
            return tuple(sorted(found[found >= 0].tolist()))
        unrecovered -= hessian.solve(every, 0 * scale, target)
    return ()

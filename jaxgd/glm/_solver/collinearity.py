"""Find the columns that are combinations of earlier ones."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy import linalg

from jaxgd._models.design.matrix import Matrix
from jaxgd.families._curvature import Diagonal
from jaxgd.glm._solver.basis import Basis
from jaxgd.glm._solver.hessian import AFFORDABLE, Explicit, Hessian, Iterative, hessian_of
from jaxgd.glm._solver.inverse import EPS, Metric, column_scales

SCREENED_AT_ONCE = 64
EXPLAINED = 3
FLAT = 1e-11  # what a Gram matrix can resolve, beside a unit diagonal
PART = 1e-5  # the least share of a combination that is no rounding error
MOST_MADE_DENSE = 64


class Collinear(NamedTuple):
    """Terms that were left out, and for some of them, the terms that they are made of.

    `unresolved` terms are collinear too, but among so many that none was singled out. `doubtful`
    ones are sparse, and so nearly collinear that only their rows can tell, not a Gram matrix.
    """

    terms: list[int]
    partners: dict[int, list[int]]
    unresolved: list[int]
    doubtful: tuple[int, ...] = ()

    def joined(self, other: "Collinear") -> "Collinear":
        partners = dict(sorted((self.partners | other.partners).items())[:EXPLAINED])
        terms, unresolved = sorted(self.terms + other.terms), self.unresolved + other.unresolved
        return Collinear(terms, partners, unresolved, self.doubtful + other.doubtful)


NONE_COLLINEAR = Collinear([], {}, [])


def by_rows(
    unit: np.ndarray, rounding: np.ndarray, terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Collinear]:
    """For columns of length 1: the places of those to keep, their triangle, and the others."""
    chosen, triangle = _independent(unit, rounding)
    dropped, partners = np.delete(np.arange(len(terms)), chosen), {}
    for place in dropped[:EXPLAINED]:
        recipe = np.linalg.lstsq(unit[:, chosen], unit[:, place])[0]
        partners[int(terms[place])] = [int(x) for x in terms[chosen][abs(recipe) > PART] if x >= 0]
    return chosen, triangle, Collinear(terms[dropped].tolist(), partners, [])


def by_gram(basis: Basis, dtype: np.dtype, strata: np.ndarray | None) -> Collinear:
    """The same for sparse columns, or within strata, from the directions that move no row.

    A column is a combination of earlier ones if it is the last of some such direction.
    """
    matrix, counted = basis.matrix(dtype), 1.0 * (basis.share > 0)
    hessian = hessian_of(matrix, Diagonal(counted), AFFORDABLE)
    if strata is not None and not isinstance(hessian, Iterative):
        metric = _within(matrix, hessian, counted, strata)
    else:
        metric = hessian.metric(np.ones(basis.width, bool), FLAT)
    if metric is None:
        return Collinear([], {}, _probed(basis, hessian))
    if not metric.flat.size:
        return NONE_COLLINEAR
    plain = basis.without(np.arange(0)).matrix()
    directions = basis.unmixed(metric.flat.T) * plain.largest()
    order = np.argsort(-basis.terms)
    directions = linalg.qr(directions[:, order].T, mode="economic")[0].T
    # Other columns have a small false part, from rounding and from what the directions do move.
    moved = np.linalg.norm(matrix.times(metric.flat.sum(axis=1)))
    noise = 1000 * np.finfo(dtype).eps * metric.inflation + 10 * moved * metric.inflation**0.5
    rounding = np.full(basis.width, np.clip(noise, 1e-9, PART))
    terms, dropped = basis.terms[order], _independent(directions, rounding)[0]
    recipes = np.linalg.solve(directions[:, dropped], directions)[::-1][:EXPLAINED]
    partners = {
        int(term): sorted(int(x) for x in terms[abs(recipe) > PART] if 0 <= x != term)
        for term, recipe in zip(terms[dropped][::-1], recipes, strict=False)
    }
    involved = terms[(abs(directions).max(axis=0) > PART) & (order >= basis.dense_width)]
    is_exact = moved <= np.finfo(dtype).eps + 100 * EPS * metric.inflation**0.5
    doubtful = () if is_exact or len(involved) > MOST_MADE_DENSE else tuple(involved.tolist())
    return Collinear(sorted(terms[dropped].tolist()), partners, [], doubtful)


def _within(
    matrix: Matrix, hessian: Hessian, counted: np.ndarray, strata: np.ndarray
) -> Metric | None:
    """The metric of the columns less their mean in each stratum, with the ones held still.

    If that is too large, the strata are left aside.
    """
    (rows, width), codes = matrix.shape, strata.astype(int)
    if width > AFFORDABLE and not isinstance(hessian, Explicit):
        return hessian.metric(np.ones(width, bool), FLAT)
    gram = hessian.matrix if isinstance(hessian, Explicit) else matrix.gram(counted)
    scale = column_scales(gram.diagonal())
    roots = np.sqrt(np.maximum(np.bincount(codes, counted), 1))
    members = scipy.sparse.csr_array((counted / roots[codes], (codes, np.arange(rows))))
    for first in range(0, len(roots), AFFORDABLE):
        sums = matrix.products_with(members[first : first + AFFORDABLE])
        gram -= sums.T @ sums
    return Metric.of(gram[1:, 1:], scale[1:], FLAT).among(np.arange(width) > 0)


def _probed(basis: Basis, hessian: Hessian) -> list[int]:
    """The terms whose part of a random step cannot be recovered from how it moves the rows."""
    scale, every = column_scales(hessian.diagonal), np.ones(basis.width, bool)
    lost = np.random.default_rng(0).standard_normal(basis.width) / scale
    for _ in range(30):
        target = hessian.times(lost)
        if np.linalg.norm(target / scale) <= FLAT * basis.width**0.5:
            lost = abs(basis.unmixed(lost)) * basis.without(np.arange(0)).matrix().largest()
            found = basis.terms[lost > 1e-3 / scale.max()]
            return sorted(found[found >= 0].tolist())
        lost -= hessian.solve(every, 0 * scale, target)
    return []


def _independent(unit: np.ndarray, rounding: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gram-Schmidt in column order: the columns that add something, and their triangle."""
    height, width = unit.shape
    axes, triangle = np.zeros((height, height)), np.zeros((height, height))
    chosen: list[int] = []

    def split(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        known = axes[: len(chosen)]
        inside = known @ vectors
        rest = vectors - known.T @ inside
        again = known @ rest  # a second pass removes what rounding left of the first
        return inside + again, rest - known.T @ again

    for first in range(0, width, SCREENED_AT_ONCE):
        some = slice(first, first + SCREENED_AT_ONCE)
        if len(chosen) == height:
            break
        new = np.linalg.norm(split(unit[:, some])[1], axis=0) > rounding[some]
        for place in first + np.flatnonzero(new):
            (inside, rest), rank = split(unit[:, place]), len(chosen)
            recipe = linalg.solve_triangular(triangle[:rank, :rank], inside, check_finite=False)
            length = np.linalg.norm(rest)
            if length > rounding[place] + abs(recipe) @ rounding[chosen]:
                axes[rank], triangle[:rank, rank], triangle[rank, rank] = (
                    rest / length,
                    inside,
                    length,
                )
                chosen.append(int(place))
    return np.array(chosen, int), triangle[: len(chosen), : len(chosen)]

"""Choose working columns that are centred, independent and well enough conditioned."""

import dataclasses

import numpy as np
from scipy import linalg

from jaxgd._core.checks import fits_in_memory
from jaxgd._models.design.constants import constant_columns
from jaxgd._models.design.matrix import BLOCK_ENTRIES
from jaxgd._models.design.table import FeatureTable, Split
from jaxgd.families._curvature import draw_rows, sampled_gram
from jaxgd.glm._solver.basis import Basis, Centred
from jaxgd.glm._solver.collinearity import NONE_COLLINEAR, Collinear, by_gram, by_rows
from jaxgd.glm._solver.hessian import refuse_large_square
from jaxgd.glm._solver.inverse import EPS, Metric

CENTRE_ROWS = (15, 255)  # the fewest and the most
ROWS_PER_COLUMN = 20
MAX_INFLATION = 1e8  # beyond this, a Gram matrix has lost too many of the columns' digits


def centred_basis(table: FeatureTable, source: Split, share: np.ndarray, ones: bool) -> Basis:
    """Leave out the constant columns, and centre the rest if there is an intercept.

    Medians keep an indicator exact, and an outlier from costing the other rows their digits. That
    of a sparse column is 0.
    """
    dense, counted = source.dense, np.flatnonzero(share)
    count = min(len(counted), np.clip(BLOCK_ENTRIES // max(dense.shape[1], 1), *CENTRE_ROWS) | 1)
    rows = dense.block(counted[draw_rows(np.ones(len(counted)), count)]).astype(np.float64)
    if len(counted) < len(share) or not np.isfinite(rows).all():
        table.check_finite()
    centre = np.sort(rows, axis=0)[count // 2] if ones else np.zeros(rows.shape[1])
    constant = constant_columns(dense, share > 0, rows)
    if not ones:  # only a column of zeros is then of no use
        constant = constant[rows[0, constant] == 0]
    varies = np.append(np.ones(len(centre), bool), source.sparse.counts(share > 0) > 0)
    varies[constant] = False
    centre = np.append(centre, np.zeros(source.sparse.shape[1]))
    return Basis(source, share, np.flatnonzero(varies), centre[varies], ones)


def independent_basis(
    table: FeatureTable, basis: Basis, strata: np.ndarray | None
) -> tuple[Basis, Collinear]:
    """For columns with no penalty. A column that is constant in each of the `strata` goes too."""
    conditioned, collinear = conditioned_basis(table, basis, np.zeros(basis.width))
    if conditioned.dense_width == conditioned.width and strata is None:
        return conditioned, collinear
    more = by_gram(conditioned, table.dtype, strata)
    if more.terms:
        conditioned = conditioned.without(np.array(more.terms))
        conditioned = conditioned_basis(table, conditioned, np.zeros(conditioned.width))[0]
    return conditioned, collinear.joined(more)


def conditioned_basis(
    table: FeatureTable, basis: Basis, ridge: np.ndarray
) -> tuple[Basis, Collinear]:
    """Mix the dense columns if they need it. `ridge` is on the scale of their Gram matrix."""
    columns, rows = Centred(basis), np.count_nonzero(basis.share)
    width, ridge = basis.dense_width, ridge[: basis.dense_width]
    if not width or (ridge.any() and width > rows):
        return basis, NONE_COLLINEAR
    if width <= rows:
        refuse_large_square(width)
        gram = sampled_gram(columns, basis.share, ROWS_PER_COLUMN * max(width, 100)) + np.diag(
            ridge
        )
        if np.isfinite(gram).all() and np.diag(gram).min() > 1e-200:
            metric, rounding = Metric.of(gram), _rounding(table, basis, np.sqrt(np.diag(gram)))
            most = min(MAX_INFLATION, (100 * rounding.max()) ** -2)
            if metric.inflation < most and not metric.flat.size:
                blurs = metric.inflation > np.finfo(table.dtype).eps ** -0.5
                return dataclasses.replace(
                    basis, mix=metric.frame if blurs else None
                ), NONE_COLLINEAR
    table.check_finite()
    rank = min(len(table), width)
    size = 8 * width * min(len(table), 3 * rank)
    fits_in_memory(f"factoring {table.describe_size()}", 4 * size, "use l1, or fewer columns")
    refuse_large_square(rank)
    return _orthonormal(table, basis, ridge)


def with_diagonal_ridge(basis: Basis, ridge: np.ndarray) -> tuple[Basis, np.ndarray]:
    """Rotate mixed columns so that a ridge on the plain ones has a weight for each of them."""
    own = slice(int(basis.ones), basis.dense_width)
    if basis.mix is None or not ridge[own].any():
        return basis, ridge
    mix, ridge, count = basis.mix.copy(), ridge.copy(), np.count_nonzero(ridge[own])
    _, sizes, axes = linalg.svd(np.sqrt(ridge[own, None]) * mix[own, own])
    mix[:, own], ridge[own] = mix[:, own] @ axes.T, sizes**2 * (np.arange(len(sizes)) < count)
    return dataclasses.replace(basis, mix=mix), ridge


def _rounding(table: FeatureTable, basis: Basis, norms: np.ndarray) -> np.ndarray:
    """The share of each centred column that may be rounding error, from X's storage or ours."""
    stored = max(16 * EPS, float(np.finfo(table.dtype).eps))
    centre = np.append(np.zeros(int(basis.ones)), basis.centre)[: basis.dense_width]
    return stored * (1 + abs(centre) / norms) + 256 * EPS


def _orthonormal(table: FeatureTable, basis: Basis, ridge: np.ndarray) -> tuple[Basis, Collinear]:
    """Factor all of the rows, leaving out each column that the earlier ones already span."""
    columns, width = Centred(basis), basis.dense_width
    factor = np.diag(np.sqrt(ridge))[ridge > 0] if ridge.any() else np.empty((0, width))
    for own in columns.chunks(at_least=2 * width):
        share = basis.share[own]
        rows = (columns.block(own) * np.sqrt(share)[:, None])[share > 0]
        factor = np.linalg.qr(np.vstack([factor, rows]), mode="r")
    norms = np.hypot.reduce(factor, axis=0, initial=0)
    chosen, triangle, collinear = by_rows(
        factor / norms, _rounding(table, basis, norms), basis.terms[:width]
    )
    mix = linalg.lapack.dtrtri(triangle)[0] / norms[chosen, None]
    return dataclasses.replace(basis.without(np.array(collinear.terms)), mix=mix), collinear

"""Choose working columns that are centred, independent and well enough conditioned."""

import dataclasses

import numpy as np
from scipy import linalg

from jaxgd._core.checks import fits_in_memory
from jaxgd._core.inverse_hessian import EPS, InverseHessian
from jaxgd._models.design.constants import constant_columns
from jaxgd._models.design.matrix import BLOCK_ENTRIES
from jaxgd._models.design.table import FeatureTable, Split
from jaxgd.families._curvature import draw_rows, sampled_gram
from jaxgd.glm._solver.basis import Basis, Centred
from jaxgd.glm._solver.collinearity import (
    NONE_COLLINEAR,
    Collinear,
    collinear_by_gram,
    explain_dropped,
    independent_columns,
)
from jaxgd.glm._solver.hessians.base import refuse_large_square

FEWEST_MEDIAN_ROWS, MOST_MEDIAN_ROWS = 15, 255
ROWS_PER_COLUMN = 20
MAX_INFLATION = 1e8  # beyond this, a Gram matrix has lost too many of the columns' digits


def centred_basis(table: FeatureTable, source: Split, share: np.ndarray, has_ones: bool) -> Basis:
    """Leave out the constant columns, and centre the rest if there is an intercept.

    The centres are medians of some rows. They keep an indicator exact, and an outlier from costing
    the other rows their digits. That of a sparse column is 0.
    """
    dense, counted = source.dense, np.flatnonzero(share)
    in_block = BLOCK_ENTRIES // max(dense.shape[1], 1)
    odd_count = np.clip(in_block, FEWEST_MEDIAN_ROWS, MOST_MEDIAN_ROWS) | 1
    count = min(len(counted), odd_count)
    sample = dense.block(counted[draw_rows(np.ones(len(counted)), count)]).astype(np.float64)
    if len(counted) < len(share) or not np.isfinite(sample).all():
        table.check_finite()
    centre = np.zeros(len(source.terms))
    constant = constant_columns(dense, share > 0, sample)
    if has_ones:
        centre[: dense.shape[1]] = np.sort(sample, axis=0)[count // 2]
    else:  # only a column of zeros is then of no use
        constant = constant[sample[0, constant] == 0]
    varies = np.append(np.ones(dense.shape[1], bool), source.sparse.counts(share > 0) > 0)
    varies[constant] = False
    kept = np.flatnonzero(varies)
    return Basis(source, share, kept=kept, centre=centre[kept], has_ones=has_ones)


def independent_basis(
    table: FeatureTable, basis: Basis, strata: np.ndarray | None
) -> tuple[Basis, Collinear]:
    """Leave out the collinear columns, and those that are constant in each of the `strata`.

    It is for columns with no penalty.
    """
    basis, collinear = conditioned_basis(table, basis, np.zeros(basis.width))
    if basis.dense_width == basis.width and strata is None:
        return basis, collinear
    more = collinear_by_gram(basis, table.dtype, strata)
    if more.terms:
        basis = basis.without(np.array(more.terms))
        basis, _ = conditioned_basis(table, basis, np.zeros(basis.width))
    return basis, collinear.joined(more)


def conditioned_basis(
    table: FeatureTable, basis: Basis, ridge: np.ndarray
) -> tuple[Basis, Collinear]:
    """Whiten the dense columns if they need it. `ridge` is on the scale of their Gram matrix."""
    rows, width = np.count_nonzero(basis.share), basis.dense_width
    ridge = ridge[:width]
    if not width or (ridge.any() and width > rows):
        return basis, NONE_COLLINEAR
    if width <= rows and (inverse := _sampled_inverse(table, basis, ridge)) is not None:
        loses_digits = inverse.inflation > np.finfo(table.dtype).eps ** -0.5
        return dataclasses.replace(
            basis, mix=inverse.root if loses_digits else None
        ), NONE_COLLINEAR
    table.check_finite()
    rank = min(len(table), width)
    size = 8 * width * min(len(table), 3 * rank)
    fits_in_memory(f"factoring {table.describe_size()}", 4 * size, "use l1, or fewer columns")
    refuse_large_square(rank)
    return _orthonormal_basis(table, basis, ridge)


def with_diagonal_ridge(basis: Basis, ridge: np.ndarray) -> tuple[Basis, np.ndarray]:
    """Rotate mixed columns so that a ridge on the plain ones has a weight for each of them."""
    dense = slice(int(basis.has_ones), basis.dense_width)
    if basis.mix is None or not ridge[dense].any():
        return basis, ridge
    mix, ridge, rank = basis.mix.copy(), ridge.copy(), np.count_nonzero(ridge[dense])
    _, singular_values, axes = linalg.svd(np.sqrt(ridge[dense, None]) * mix[dense, dense])
    singular_values[rank:] = 0
    mix[:, dense], ridge[dense] = mix[:, dense] @ axes.T, singular_values**2
    return dataclasses.replace(basis, mix=mix), ridge


def _sampled_inverse(table: FeatureTable, basis: Basis, ridge: np.ndarray) -> InverseHessian | None:
    """The inverse Gram matrix of some rows, if it shows that the dense columns are independent."""
    refuse_large_square(basis.dense_width)
    samples = ROWS_PER_COLUMN * max(basis.dense_width, 100)
    gram = sampled_gram(Centred(basis), basis.share, samples) + np.diag(ridge)
    if not (np.isfinite(gram).all() and np.diag(gram).min() > 1e-200):
        return None
    inverse, rounding = InverseHessian.of(gram), _rounding(table, basis, np.sqrt(np.diag(gram)))
    most_inflation = min(MAX_INFLATION, (100 * rounding.max()) ** -2)
    return inverse if inverse.inflation < most_inflation and not inverse.is_singular else None


def _rounding(table: FeatureTable, basis: Basis, norms: np.ndarray) -> np.ndarray:
    """The share of each centred column that may be rounding error, from X's storage or ours."""
    stored = max(16 * EPS, float(np.finfo(table.dtype).eps))
    centre = np.append(np.zeros(int(basis.has_ones)), basis.centre)[: basis.dense_width]
    return stored * (1 + abs(centre) / norms) + 256 * EPS


def _orthonormal_basis(
    table: FeatureTable, basis: Basis, ridge: np.ndarray
) -> tuple[Basis, Collinear]:
    """Factor all of the rows by QR, leaving out each column that the earlier ones already span."""
    columns, width = Centred(basis), basis.dense_width
    factor = np.diag(np.sqrt(ridge))[ridge > 0] if ridge.any() else np.empty((0, width))
    for chunk in columns.chunks(at_least=2 * width):
        share = basis.share[chunk]
        rows = (columns.block(chunk) * np.sqrt(share)[:, None])[share > 0]
        factor = np.linalg.qr(np.vstack([factor, rows]), mode="r")
    norms = np.hypot.reduce(factor, axis=0, initial=0)
    factor = factor / norms
    kept, triangle = independent_columns(factor, _rounding(table, basis, norms))
    collinear = explain_dropped(factor, kept, basis.terms[:width])
    mix = linalg.lapack.dtrtri(triangle)[0] / norms[kept, None]
    return dataclasses.replace(basis.without(np.array(collinear.terms)), mix=mix), collinear

"""The columns that a fit works with, and the way back from them to the terms of X."""

import dataclasses
import functools

import numpy as np

from jaxgd._core.checks import fits_in_memory
from jaxgd._models.design.matrix import Blockwise, Chosen, Dense, Matrix, joined
from jaxgd._models.design.table import Split
from jaxgd.families._curvature import draw_rows

NARROW = 32  # BLAS is slow on many rows that are shorter than this
TILE_ROWS = 256
LARGE_ENTRIES = 2**22  # a copy of more gets fresh memory, which can cost as much as the fit
NEAR_ZERO = 16  # in a column's typical distances from its centre
_SAMPLED_ROWS = 255


@dataclasses.dataclass(frozen=True, eq=False)
class Basis:
    """The working columns: `[1, source[:, kept] - centre]`, or the same without the ones.

    Attributes:
        share: Each row's share of the weight. A row with none is all zeros.
        centre: It is 0 for a sparse column, which is left as it is.
        mix: If given, it multiplies the ones and the dense columns, to whiten them.
    """

    source: Split
    share: np.ndarray
    kept: np.ndarray
    centre: np.ndarray
    has_ones: bool
    mix: np.ndarray | None = None

    @property
    def width(self) -> int:
        return self.has_ones + len(self.kept)

    @functools.cached_property
    def dense_width(self) -> int:
        """How many of the columns are dense. They come first, and include the ones."""
        return self.has_ones + int(np.searchsorted(self.kept, self.source.dense.shape[1]))

    @functools.cached_property
    def terms(self) -> np.ndarray:
        """The position among the terms of X of each column before any mixing; -1 for the ones."""
        return np.append(np.full(int(self.has_ones), -1), self.source.terms[self.kept])

    def of_terms(self, values: np.ndarray) -> np.ndarray:
        """A value for each term, as one for each column before any mixing. The ones get 0."""
        return np.append(values, 0)[self.terms]

    def without(self, terms: np.ndarray) -> "Basis":
        """The basis without these terms of X, and with no mixing."""
        stay = ~np.isin(self.terms[self.has_ones :], terms)
        return dataclasses.replace(self, kept=self.kept[stay], centre=self.centre[stay], mix=None)

    def largest_entries(self) -> np.ndarray:
        """The size of each column's largest entry, before any mixing."""
        return dataclasses.replace(self, mix=None).matrix().largest()

    def unmixed(self, coefficients: np.ndarray) -> np.ndarray:
        """The coefficients of the columns before any mixing that give the same fit."""
        if self.mix is None:
            return coefficients
        dense, sparse = np.split(coefficients, [self.dense_width], axis=-1)
        return np.concatenate([dense @ self.mix.T, sparse], axis=-1)

    def original(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The intercept and a slope for each term of X, for each of a stack of coefficients."""
        plain = self.unmixed(coefficients)
        slopes = np.zeros((*plain.shape[:-1], len(self.source.terms)))
        slopes[..., self.terms[self.has_ones :]] = plain[..., self.has_ones :]
        if not self.has_ones:
            return np.zeros(plain.shape[:-1]), slopes
        return plain[..., 0] - plain[..., 1:] @ self.centre, slopes

    def matrix(self, dtype: np.dtype | None = None, by_column: bool = False) -> Matrix:
        """The working columns as a matrix.

        The dense ones are copied in `dtype`; with `None`, they are made as they are used.
        `by_column` is for a caller that will take some of the columns, again and again.
        """
        dense, cut = Centred(self), self.source.dense.shape[1]
        sparse = self.source.sparse.columns(self.kept[self.kept >= cut] - cut)
        if not self.share.all():
            sparse = sparse.scaled(1.0 * (self.share > 0))
        return joined(dense if dtype is None else dense.stored(dtype, by_column), sparse)

    def in_place(self) -> Matrix | None:
        """The columns with no copy, if X is large and that costs neither speed nor digits."""
        values, rows = self.source.dense.values, len(self.share)
        is_plain = self.mix is None and len(self.kept) == values.shape[1] == len(self.source.terms)
        is_by_columns = values.flags.f_contiguous and not values.flags.c_contiguous
        is_contiguous = is_by_columns or (values.flags.c_contiguous and self.width >= NARROW)
        suits_blas = is_contiguous and values.dtype == float and values.flags.aligned
        is_large = values.size > LARGE_ENTRIES and rows > self.width
        if not (is_plain and suits_blas and is_large and self.share.all()):
            return None
        return InPlace(self) if self._lies_near_zero(values) else None

    def _lies_near_zero(self, values: np.ndarray) -> bool:
        """Whether each column's centre is small beside most of its gaps from it, in a sample.

        Otherwise centring a product afterwards would cost digits.
        """
        sample = values[draw_rows(self.share, min(len(self.share), _SAMPLED_ROWS))]
        gaps = abs(sample - self.centre)
        wide_gaps = (NEAR_ZERO * gaps >= abs(self.centre)).sum(axis=0)
        return bool(np.all(wide_gaps > (gaps > 0).sum(axis=0) / 2))

    def terms_in(self, direction: np.ndarray) -> np.ndarray:
        """The terms of X that have a real part in a move of the coefficients, largest first."""
        moves = abs(self.unmixed(direction.reshape(-1, self.width))).max(axis=0)
        parts = (moves * self.largest_entries())[self.has_ones :]
        order = np.argsort(-parts)
        return self.terms[self.has_ones :][order[parts[order] > 0.01 * parts.max(initial=0)]]


class Centred(Blockwise):
    """The dense working columns, or those `among` them, made from X a few rows at a time."""

    def __init__(self, basis: Basis, among: np.ndarray | None = None) -> None:
        self._basis, self._among = basis, among
        count = basis.dense_width - basis.has_ones
        self._kept, self._centre = basis.kept[:count], basis.centre[:count]
        self.shape = len(basis.share), basis.dense_width if among is None else len(among)
        self.entries = self.shape[0] * self.shape[1]

    def block(self, chosen: Chosen, out: np.ndarray | None = None) -> np.ndarray:
        basis = self._basis
        if self._among is not None:
            out = None
        rows = basis.source.dense.block(chosen)
        if out is not None and basis.mix is None:
            plain = out
        else:
            plain = np.empty_like(rows, float, subok=False, shape=(len(rows), basis.dense_width))
        plain[:, : basis.has_ones] = 1
        if len(self._kept) < rows.shape[1]:
            rows = rows[:, self._kept]
        np.subtract(rows, self._centre, out=plain[:, basis.has_ones :])
        plain[basis.share[chosen] == 0] = 0
        mixed = plain if basis.mix is None else np.matmul(plain, basis.mix, out=out)
        return mixed if self._among is None else mixed[:, self._among]

    def columns(self, chosen: np.ndarray) -> Matrix:
        if len(chosen) == self.shape[1]:
            return self
        return Centred(self._basis, chosen if self._among is None else self._among[chosen])

    def stored(self, dtype: np.dtype, by_column: bool) -> Dense:
        """A copy in `dtype`. It is stored by columns if X is, or if that makes products quicker."""
        fits_in_memory(
            f"a working copy of X, with {self.shape[0]:,} rows and {self.shape[1]:,} columns,",
            self.entries * dtype.itemsize,
            "use method='stochastic', which makes none",
        )
        rows, width = self.shape
        is_by_columns = self._basis.source.dense.values.flags.fnc
        transposes = not is_by_columns and rows > width and (by_column or width < NARROW)
        values = np.empty(self.shape, dtype, "F" if is_by_columns or transposes else "C")
        if transposes:
            length = max(TILE_ROWS, TILE_ROWS**2 // max(width, 1))
            for first in range(0, rows, length):
                values[first : first + length] = self.block(slice(first, first + length))
        else:
            for chunk in self.chunks(at_least=64):
                self.block(chunk, out=values[chunk])
        return Dense(values, single=dtype == np.float32)


class InPlace(Centred):
    """The working columns with no copy: products are those of X, and are centred afterwards."""

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        constant, slopes = np.split(coefficients, [self._basis.has_ones], axis=-1)
        f = self._basis.source.dense.times(slopes)
        f += (constant.sum(axis=-1) - slopes @ self._centre)[..., None]
        return f

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        total = values.sum(axis=-1, keepdims=True)
        products = self._basis.source.dense.transposed_times(values) - total * self._centre
        return np.concatenate([total[..., : self._basis.has_ones], products], axis=-1)

    def columns(self, chosen: np.ndarray) -> Matrix:
        if (some := super().columns(chosen)) is self:
            return self
        return Dense(np.vstack([some.rows(chunk).dense() for chunk in self.chunks()]))

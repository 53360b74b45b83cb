"""Like learners on the device, stored once. Under a vector of weights, a stack gives its `Part`."""

import collections
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jaxgd._models.additive.device import Entries
from jaxgd._models.additive.padding import next_size, pad, zeros_around
from jaxgd._models.additive.term import Term
from jaxgd._models.design.constants import is_constant
from jaxgd._models.design.matrix import as_sparse
from jaxgd._models.design.table import FeatureTable
from jaxgd.boosting._engine.banded_parts import Banded, Blocks, Cones, Factors
from jaxgd.boosting._engine.parts import Indicators, Part, SparseLines, Splines
from jaxgd.boosting._smoothing import gram_of, level_ridge, smoother

#: A factor with more levels than this is kept as codes, and never gets a matrix of its own.
MANY_LEVELS = 256


class LearnerStack:
    """Like learners on the device, with their candidates' `numbers` in the order of its part."""

    numbers: np.ndarray

    @property
    def shift(self) -> np.ndarray:
        """What was taken from each line's column before it was stored."""
        return np.zeros(len(self.numbers))

    def part(self, share: np.ndarray) -> Part:
        """The learners under these weights, which sum to 1."""
        raise NotImplementedError


class IndicatorStack(LearnerStack):
    """The lines of one factor, kept as codes. `numbers` are in the order of ties."""

    def __init__(self, table: FeatureTable, name: str, numbers: np.ndarray, rows: int) -> None:
        self._skipped = table.design.skipped(name)
        # A first level that does not compete takes the last place, where it gets no scale.
        self.numbers = np.append(numbers, np.zeros(self._skipped, int))
        levels = np.append(numbers - numbers.min() + self._skipped, np.zeros(self._skipped, int))
        self._code = jax.device_put(
            pad(np.argsort(levels)[table.column(name)].astype(np.int32), rows)
        )

    def part(self, share: np.ndarray) -> Part:
        centre = np.bincount(np.asarray(self._code), share, len(self.numbers))
        varies = (centre > 0) & (np.count_nonzero(centre) > 1) & (self.numbers > 0)
        scale = varies / np.sqrt(np.where(varies, centre * (1 - centre), 1))
        return Indicators(self._code, *jax.device_put((centre, scale)))


class SparseStack(LearnerStack):
    """The lines of a sparse X. Only a column with an entry in most rows can need a shift."""

    def __init__(self, table: FeatureTable, numbers: np.ndarray, rows: int) -> None:
        self._table, self.numbers, self._shift = table, numbers, np.zeros(len(numbers))
        matrix = table.entries().columns(numbers - 1)
        full = np.flatnonzero(2 * np.diff(matrix.by_column.indptr) > len(table))
        if full.size:
            self._shift[full] = np.median(matrix.columns(full).dense(), axis=0)
            ones = scipy.sparse.csr_array(np.ones((len(table), 1)))
            matrix = as_sparse(matrix.values - ones @ scipy.sparse.csr_array(self._shift[None]))
        self._matrix, lengths = matrix, np.diff(matrix.by_column.indptr)
        self._longest = next_size(int(lengths.max()), (8,))
        self._entries = Entries.of(matrix, (rows, len(numbers)), spare=self._longest)
        self._starts = jax.device_put(matrix.by_column.indptr)

    @property
    def shift(self) -> np.ndarray:
        return self._shift

    def part(self, share: np.ndarray) -> Part:
        with np.errstate(over="ignore", invalid="ignore"):
            centre, variance = self._matrix.moments(share[: len(self._table)])
        scale = line_scales(self._table, self.numbers, self._shift, centre, variance)
        centre, scale = jax.device_put((centre, scale))
        return SparseLines(self._entries, self._starts, centre, scale, self._longest)


def line_scales(
    table: FeatureTable,
    numbers: np.ndarray,
    shift: np.ndarray,
    centre: np.ndarray,
    variance: np.ndarray,
) -> np.ndarray:
    """What gives each line a variance of 1, from its moments once `shift` is taken away."""
    underflows = (variance < 1e-290) & (centre != 0) & (np.abs(centre) < 1e-145)
    if (unusable := underflows | ~np.isfinite(variance)).any():
        table.refuse_to_square(table.design.terms[numbers[np.argmax(unusable)] - 1])
    # A column that differs from a constant only by rounding gets no scale, so it never wins.
    eps, size, spread = np.finfo(table.dtype).eps, np.abs(shift + centre), np.sqrt(variance)
    varies = spread > eps * size + 1e-12 * np.abs(centre)
    for place in np.flatnonzero(varies & (spread <= np.sqrt(eps) * size) & (numbers > 0)):
        varies[place] = not is_constant(table.term(numbers[place] - 1))
    return 1 / np.where(varies, spread, np.inf)


class SplineStack(LearnerStack):
    """Plain B-splines, as the cell of each row and how far along it the row lies."""

    def __init__(self, table: FeatureTable, terms: dict[int, Term], rows: int) -> None:
        self.numbers, self._terms, self._bases = np.array(list(terms)), list(terms.values()), []
        corner, shape = (len(terms), len(table)), (len(terms), rows)
        cell, along = (zeros_around(corner, shape, np.dtype(x)) for x in (np.int32, table.dtype))
        for j, term in enumerate(self._terms):
            basis, x = term.polynomials(*term.values_in(table))
            cell[j, : len(table)], along[j, : len(table)] = basis.locate(x)
            self._bases.append(basis)
        self._cell, self._along = jax.device_put((cell, along))

    def part(self, share: np.ndarray) -> Part:
        width = _padded_width(self._terms[0])
        rotation = np.zeros((len(self._terms), width, width))
        shrink = np.zeros(rotation.shape[:2])
        cell, along = np.asarray(self._cell), np.asarray(self._along)
        for j, (term, basis) in enumerate(zip(self._terms, self._bases, strict=True)):
            own, found = slice(term.width), smoother(term, basis.gram(cell[j], along[j], share))
            rotation[j, own, own], shrink[j, own] = found.rotation, found.shrink
        rotations, shrinks = jax.device_put((rotation, shrink))
        return Splines(self._cell, self._along, rotations, shrinks, self._bases[0].degree)


class BlockStack(LearnerStack):
    """Any terms of one shape."""

    def __init__(self, table: FeatureTable, terms: dict[int, Term], rows: int) -> None:
        self.numbers, self._terms = np.array(list(terms)), list(terms.values())
        offsets, width = self._terms[0].offsets, self._terms[0].width
        first = np.zeros((len(terms), rows), np.int32)
        values = np.zeros((len(terms), rows, len(offsets)))
        for j, term in enumerate(self._terms):
            first[j, : len(table)], values[j, : len(table)] = term.rows(term.values_in(table))
            if term.by and (size := np.abs(values[j]).max()) and not 1e-140 < size < 1e140:
                table.refuse_to_square(term.by)
        self._rows = Banded(jax.device_put(first), jax.device_put(values), offsets, width)

    def _grams(self, share: np.ndarray) -> list[tuple[Term, scipy.sparse.sparray]]:
        """Each term with its columns' weighted products."""
        rows = zip(
            self._terms, np.asarray(self._rows.first), np.asarray(self._rows.values), strict=True
        )
        return [(term, gram_of(term.sparse(*own), share)) for term, *own in rows]

    def part(self, share: np.ndarray) -> Part:
        found = [smoother(*own) for own in self._grams(share)]
        stacked = np.stack([x.rotation for x in found]), np.stack([x.shrink for x in found])
        return Blocks(self._rows, *jax.device_put(stacked))


class FactorStack(BlockStack):
    """Diagonal terms of one width, which need no matrix."""

    def part(self, share: np.ndarray) -> Part:
        sizes = [(term, gram.diagonal()) for term, gram in self._grams(share)]
        each = [(own, *level_ridge(term, own)) for term, own in sizes]
        return Factors(self._rows, *jax.device_put(tuple(map(np.stack, zip(*each, strict=True)))))


class ConeStack(BlockStack):
    """Monotone terms of one shape."""

    def part(self, share: np.ndarray) -> Part:
        each = []
        for term, gram in self._grams(share):
            found, cone = smoother(term, gram), term.cone()
            assert found.penalty is not None
            products = cone.T @ (gram @ cone)
            # With no penalty, coefficients that meet no row would be undetermined.
            system = products + cone.T @ found.penalty @ cone + 1e-12 * np.eye(term.width)
            each.append((cone * found.shrink.any(), products, system))
        return Cones(self._rows, *jax.device_put(tuple(map(np.stack, zip(*each, strict=True)))))


def stacks_of(table: FeatureTable, blocks: dict[int, Term], rows: int) -> list[LearnerStack]:
    """The blocks grouped into stacks. Plain splines come first, as the Gram matrix needs."""
    alike: dict[tuple[Any, ...], dict[int, Term]] = collections.defaultdict(dict)
    for number, term in blocks.items():
        alike[_likeness(term)][number] = term
    stacks = (kind(table, terms, rows) for (kind, *_), terms in alike.items())
    return sorted(stacks, key=lambda stack: not isinstance(stack, SplineStack))


def stack_bytes(term: Term, rows: int) -> int:
    """About the most memory that a term takes, with the matrices that its smoother needs."""
    matrices = 0 if _likeness(term)[0] is FactorStack else 48 * _padded_width(term) ** 2
    return matrices + rows * (12 if _is_plain(term) else 40 * len(term.offsets))


def _is_plain(term: Term) -> bool:
    """Whether a `SplineStack` can hold the term."""
    return term.has_polynomials and not (term.is_diagonal and term.width > MANY_LEVELS)


def _likeness(term: Term) -> tuple[Hashable, ...]:
    """The term's kind of stack, and the shape that it shares with the others there."""
    if term.is_constrained:
        return ConeStack, term.width, term.offsets
    if _is_plain(term):
        return SplineStack, _padded_width(term), term.offsets
    return FactorStack if term.is_diagonal else BlockStack, term.width, term.offsets


def _padded_width(term: Term) -> int:
    """The term's width in its stack. Factors get a power of two, so that few stacks hold all."""
    return next_size(term.width, (8,)) if term.of_levels else term.width

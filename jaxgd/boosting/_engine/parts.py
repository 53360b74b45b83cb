"""Learners as compiled code sees them: stacks of like learners, orthonormal under the weights.

`correlate` gives each learner's least-squares coefficients `z`, of shape (learners, width). A
learner's fit has the coefficients `shrink * z`, and it lowers the residual sum of squares by the
square of its score. A new kind of part implements `Part`.
"""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.trees import static
from jaxgd._jax.products import dot, sum_by_cell
from jaxgd._models.additive.device import Entries
from jaxgd._models.design.splines import pieces

_SMALL_STACK = 2**16


class Spectrum(NamedTuple):
    """Learners by directions: the share of each one's fit that is kept, and its inverse length."""

    shrink: np.ndarray
    unit: np.ndarray


class Part:
    """What the loops ask of a stack of learners. The defaults suit an orthonormal line."""

    #: The fields that depend on the weights of the rows. The others hold X.
    weighted_fields: ClassVar[tuple[str, ...]]

    @property
    def shape(self) -> tuple[int, int]:
        """`count` and `width`."""
        raise NotImplementedError

    @property
    def count(self) -> int:
        """How many learners it holds."""
        return self.shape[0]

    @property
    def width(self) -> int:
        """How many coefficients each learner has."""
        return self.shape[1]

    def replace(self, **fields: jax.Array) -> Self:
        """A copy with other values in these fields."""
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]

    def correlate(self, weighted: jax.Array) -> jax.Array:
        """Every learner's `z`, from the gradient times the weights."""
        raise NotImplementedError

    def curve(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        """Learner j's value in each row."""
        raise NotImplementedError

    def correlate_by_cell(self, weighted: jax.Array, cell: jax.Array, cells: int) -> jax.Array:
        """`correlate` of each column of `weighted` within each cell: cells by columns by `z`."""
        raise NotImplementedError

    def total(self, coefficients: jax.Array) -> jax.Array:
        """The sum of every learner's curve."""
        zero = jnp.zeros(jax.eval_shape(self.curve, 0, coefficients[0]).shape)
        return lax.fori_loop(
            0, self.count, lambda j, total: total + self.curve(j, coefficients[j]), zero
        )

    def scores(self, z: jax.Array) -> jax.Array:
        """The root of how much each learner's fit lowers the residual sum of squares."""
        return jnp.abs(z[:, 0])

    def shrunk(self, j: jax.Array, z: jax.Array) -> jax.Array:
        """The coefficients of learner j's fit."""
        return z

    def square(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        """The weighted mean square of `curve`."""
        return jnp.sum(coefficients**2)

    def in_units_of_x(self, j: int, coefficients: np.ndarray) -> np.ndarray:
        """Rows of a block's coefficients, as those of its term. This is for the host."""
        raise NotImplementedError

    def spectrum(self) -> Spectrum | None:
        """On the host, what a penalty does to the learners, if it only shrinks each direction."""
        return None


#: All learners of a fit. The first part is always the `Lines`, which hold the intercept.
Parts = tuple[Part, ...]


class Standardised(Part):
    """Linear learners: columns less their `centre`, times their `scale`."""

    weighted_fields = ("centre", "scale")

    centre: jax.Array
    scale: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scale), 1


class Smoothed(Part):
    """Blocks with the `rotation` and `shrink` of their smoothers."""

    weighted_fields = ("rotation", "shrink")

    rotation: jax.Array
    shrink: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.shrink.shape[0], self.shrink.shape[1]

    def scores(self, z: jax.Array) -> jax.Array:
        return jnp.sqrt(jax.vmap(dot)(self.shrink * (2 - self.shrink), z * z))

    def shrunk(self, j: jax.Array, z: jax.Array) -> jax.Array:
        return self.shrink[j] * z

    def in_units_of_x(self, j: int, coefficients: np.ndarray) -> np.ndarray:
        return coefficients @ np.asarray(self.rotation)[j].T

    def spectrum(self) -> Spectrum:
        return Spectrum(np.asarray(self.shrink), unit=np.ones(self.shape))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Lines(Standardised):
    """Linear learners. Learner j is `(values[j] - centre[j]) * scale[j]`, and row 0 is ones."""

    values: jax.Array
    centre: jax.Array
    scale: jax.Array

    def correlate(self, weighted: jax.Array) -> jax.Array:
        if self.values.dtype == weighted.dtype:
            sums = dot(self.values, weighted)
        else:  # in float32 the units of y could overflow or underflow
            unit = jnp.maximum(jnp.sum(jnp.abs(weighted)), jnp.finfo(weighted.dtype).tiny)
            sums = unit * dot(self.values, (weighted / unit).astype(self.values.dtype))
        return ((sums - self.centre * sums[0]) * self.scale)[:, None]

    def curve(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        return (self.values[j] - self.centre[j]) * (self.scale[j] * coefficients[0])

    def total(self, coefficients: jax.Array) -> jax.Array:
        slopes = coefficients[:, 0] * self.scale
        return dot(slopes.astype(self.values.dtype), self.values) - dot(slopes, self.centre)


def lines_of(parts: Parts) -> Lines:
    """The intercept and the dense linear learners."""
    lines = parts[0]
    assert isinstance(lines, Lines)
    return lines


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Indicators(Standardised):
    """The lines of a large factor. Learner j is `((code == j) - centre[j]) * scale[j]`."""

    code: jax.Array
    centre: jax.Array
    scale: jax.Array

    def correlate(self, weighted: jax.Array) -> jax.Array:
        sums = sum_by_cell(weighted, self.code, len(self.scale))
        return ((sums - self.centre * jnp.sum(sums)) * self.scale)[:, None]

    def curve(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        return ((self.code == j) - self.centre[j]) * (self.scale[j] * coefficients[0])

    def correlate_by_cell(self, weighted: jax.Array, cell: jax.Array, cells: int) -> jax.Array:
        levels = len(self.scale)
        sums = sum_by_cell(weighted, cell * levels + self.code, cells * levels)
        sums = sums.reshape(cells, levels, -1).transpose(0, 2, 1)
        return ((sums - self.centre * sums.sum(axis=2, keepdims=True)) * self.scale)[..., None]

    def total(self, coefficients: jax.Array) -> jax.Array:
        slopes = coefficients[:, 0] * self.scale
        return slopes[self.code] - dot(slopes, self.centre)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseLines(Standardised):
    """Sparse columns, centred and scaled like `Lines`. Column j's entries begin at `starts[j]`."""

    entries: Entries
    starts: jax.Array
    centre: jax.Array
    scale: jax.Array
    longest: int = static()

    def correlate(self, weighted: jax.Array) -> jax.Array:
        sums = self.entries.transposed_times(weighted)
        return ((sums - self.centre * jnp.sum(weighted)) * self.scale)[:, None]

    def curve(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        own = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, self.starts[j], self.longest), self.entries
        )
        column = sum_by_cell(own.values * (own.columns == j), own.rows, own.shape[0])
        return (column - self.centre[j]) * (self.scale[j] * coefficients[0])

    def correlate_by_cell(self, weighted: jax.Array, cell: jax.Array, cells: int) -> jax.Array:
        own, lines = self.entries, len(self.scale)
        terms = own.values[:, None] * weighted[own.rows]
        sums = sum_by_cell(terms, cell[own.rows] * lines + own.columns, cells * lines)
        sums = sums.reshape(cells, lines, -1).transpose(0, 2, 1)
        totals = sum_by_cell(weighted, cell, cells)[..., None]
        return ((sums - self.centre * totals) * self.scale)[..., None]

    def total(self, coefficients: jax.Array) -> jax.Array:
        slopes = coefficients[:, 0] * self.scale
        return self.entries.times(slopes) - dot(slopes, self.centre)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Splines(Smoothed):
    """B-splines of one size. A row meets only `degree + 1` basis functions, so none is stored."""

    cell: jax.Array
    along: jax.Array
    rotation: jax.Array
    shrink: jax.Array
    degree: int = static()

    @property
    def cells(self) -> int:
        return self.width - self.degree

    def powers(self, j: jax.Array) -> jax.Array:
        """Rows by the powers, from 0 to `degree`, of how far along its cell each row lies."""
        along = self.along[j].astype(self.shrink.dtype)
        return jnp.stack([along**k for k in range(self.degree + 1)], axis=1)

    def from_moments(self, j: jax.Array, moments: jax.Array) -> jax.Array:
        """Products with block j's directions, from sums over each cell of `powers` times them."""
        order = self.degree + 1
        by_cell = jnp.einsum("ck...,kb->bc...", moments, pieces(self.degree), precision="highest")
        rest = [(0, 0)] * (moments.ndim - 2)
        sums = sum(jnp.pad(by_cell[b], [(b, order - 1 - b), *rest]) for b in range(order))
        return dot(self.rotation[j].T, jnp.asarray(sums))

    def correlate_one(self, j: jax.Array, weighted: jax.Array) -> jax.Array:
        """`correlate` for block j alone."""
        terms = self.powers(j) * weighted[:, None]
        return self.from_moments(j, sum_by_cell(terms, self.cell[j], self.cells))

    def correlate(self, weighted: jax.Array) -> jax.Array:
        def one(j: jax.Array) -> jax.Array:
            return self.correlate_one(j, weighted)

        # A long stack is taken a block at a time, which keeps the temporaries in cache.
        blocks = jnp.arange(self.count)
        return jax.vmap(one)(blocks) if self.cell.size <= _SMALL_STACK else lax.map(one, blocks)

    def curve(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        plain = dot(self.rotation[j], coefficients)
        windows = jnp.stack([plain[b : b + self.cells] for b in range(self.degree + 1)])
        value = jnp.zeros(())
        # Without the barrier, XLA would work each cell's polynomial out again for every row.
        polynomials = lax.optimization_barrier(dot(jnp.asarray(pieces(self.degree)), windows))
        for by_cell in polynomials[::-1]:
            value = value * self.along[j] + by_cell.at[self.cell[j]].get(mode="promise_in_bounds")
        return value

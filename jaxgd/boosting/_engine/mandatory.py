"""Columns that do not compete: they are refitted in full at the start and after every step.

Newton's equations are solved by conjugate gradients, so a factor costs rows plus levels.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from jaxgd._core.trees import static
from jaxgd._jax.products import dot, sum_by_cell
from jaxgd._minimize.conjugate_gradients import conjugate_gradients
from jaxgd._models.additive.padding import pad
from jaxgd._models.design.constants import is_constant
from jaxgd._models.design.table import FeatureTable
from jaxgd.boosting._engine.state import State, refitted
from jaxgd.families._base import Family, Nuisance
from jaxgd.families._newton import minimum
from jaxgd.families._sample import Sample

MAX_ALTERNATIONS, MAX_PRODUCTS = 100, 500


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mandatory:
    """An indicator for every level of the factors, and then orthonormal `numeric` columns.

    `codes` are factors by rows, and count through all `levels`. The last factor is the constant.
    """

    codes: jax.Array | np.ndarray
    numeric: jax.Array | np.ndarray
    levels: int = static()

    @property
    def width(self) -> int:
        return self.levels + len(self.numeric)

    def times(self, x: jax.Array) -> jax.Array:
        """Predictors by rows, from predictors by coefficients."""
        return x[:, self.codes].sum(axis=1) + dot(x[:, self.levels :], jnp.asarray(self.numeric))

    def sums(self, values: jax.Array, power: int = 1) -> jax.Array:
        """The transpose of `times`, for this power of the columns."""
        codes, numeric = jnp.asarray(self.codes), jnp.asarray(self.numeric)
        by_level = sum_by_cell(jnp.tile(values, len(codes)).T, codes.ravel(), self.levels)
        return jnp.hstack([by_level.T, dot(values, numeric.T**power)])

    def matrix(self) -> scipy.sparse.csr_array:
        """The columns as a sparse matrix of rows by coefficients, on the host."""
        factors, rows = self.codes.shape
        places = np.tile(np.arange(rows), factors), self.codes.ravel()
        indicators = scipy.sparse.coo_array((np.ones(factors * rows), places), (rows, self.levels))
        return scipy.sparse.hstack([indicators, self.numeric.T], "csr")


def read_mandatory_columns(
    table: FeatureTable, names: tuple[str, ...], share: np.ndarray
) -> tuple[Mandatory, scipy.sparse.sparray]:
    """The columns, and the sparse matrix that turns their coefficients into intercept and slopes.

    `share` may have rows of padding. The factors with the most levels come first.
    """
    levels, rows = table.design.levels, len(table)
    factors = sorted((x for x in names if x in levels), key=lambda name: -len(levels[name]))
    numbers = [name for name in names if name not in levels]
    ends = np.cumsum([0, *(len(levels[name]) for name in factors), 1]).tolist()
    codes = np.array([*map(table.column, factors), np.zeros(rows)], np.int32)
    codes += np.array(ends[:-1], np.int32)[:, None]
    values = np.array([table.column(name) for name in numbers], float).reshape(-1, rows)
    numeric, slopes, centre = _orthonormal(values, share[:rows])
    codes, numeric = (pad(x, len(x), len(share)) for x in (codes, numeric))
    columns = Mandatory(codes, numeric, ends[-1])

    def on_numeric(matrix: np.ndarray) -> scipy.sparse.csr_array:
        return scipy.sparse.hstack([scipy.sparse.csr_array((len(matrix), ends[-1])), matrix], "csr")

    each = scipy.sparse.eye_array(columns.width, format="csr")
    terms = {name: on_numeric(own[None]) for name, own in zip(numbers, slopes.T, strict=True)}
    intercept = each[[ends[-2]]] - on_numeric((slopes @ centre)[None])
    for name, first in zip(factors, ends, strict=False):
        seen = table.seen(name, share[:rows])  # a level without weight is like the first with some
        own = first + np.where(seen, np.arange(len(seen)), np.argmax(seen))
        terms[name] = each[own[1:]] - each[np.full(len(own) - 1, own[0])]
        intercept += each[own[:1]]
    return columns, scipy.sparse.vstack([intercept, *map(terms.get, names)], "csr").T


def _orthonormal(columns: np.ndarray, share: np.ndarray) -> tuple[np.ndarray, ...]:
    """`slopes @ (columns - centre)`, which is orthonormal; `slopes`; and `centre`.

    A combination that does not vary becomes zeros, so that every fold has the same shapes.
    """
    typical = columns[:, np.argmax(share)]
    centre = typical + (columns - typical[:, None]) @ share
    centred = (columns - centre[:, None]) * (share > 0)
    sizes = np.abs(centred).max(axis=1)
    sizes[[is_constant(column[share > 0]) for column in columns]] = np.inf
    weighted = centred / sizes[:, None] * np.sqrt(share)
    axes, spreads, _ = np.linalg.svd(np.linalg.qr(weighted.T, "r").T, full_matrices=False)
    varies = spreads > 1e-9 * spreads.max(initial=0)
    slopes = (axes * varies / np.where(varies, spreads, 1)).T / sizes
    return slopes @ centred, slopes, centre


class _Alternation(NamedTuple):
    """The state after some `rounds` of fitting the coefficients and then the nuisance."""

    state: State
    moved: jax.Array
    rounds: jax.Array
    is_changing: jax.Array


def refit_mandatory(
    family: Family, sample: Sample, columns: Mandatory, state: State
) -> tuple[State, jax.Array]:
    """The state with the least risk along `columns`, and how far each predictor moved to it."""
    predictors = state.f.size // len(sample.share)

    def alternate(last: _Alternation) -> _Alternation:
        state = last.state

        def shifted(x: jax.Array) -> jax.Array:
            # Rows without weight stay at the start, where their loss cannot overflow.
            change = jnp.where(sample.share > 0, columns.times(x.reshape(predictors, -1)), 0)
            return state.f + change.reshape(state.f.shape)

        x = minimum(
            lambda x: family.risk(sample, shifted(x), state.nuisance),
            0 * last.moved,
            lambda x, risk: _newton_step(family, sample, columns, shifted(x), state.nuisance, risk),
        )
        after = refitted(family, sample, shifted(x), state.nuisance)
        is_changing = jnp.abs(after.risk - state.risk) > 1e-13 * jnp.abs(state.risk)
        return _Alternation(after, last.moved + x, last.rounds + 1, is_changing)

    unmoved = jnp.zeros(predictors * columns.width)
    start = _Alternation(state, unmoved, rounds=jnp.array(0), is_changing=jnp.array(True))
    if family.has_nuisance:
        end = lax.while_loop(
            lambda x: x.is_changing & (x.rounds < MAX_ALTERNATIONS), alternate, start
        )
    else:
        end = alternate(start)
    return end.state, end.moved


def _newton_step(
    family: Family,
    sample: Sample,
    columns: Mandatory,
    f: jax.Array,
    nuisance: Nuisance,
    risk: jax.Array,
) -> jax.Array:
    """Newton's step for the coefficients, solved in units that give each a curvature of 1."""
    gradient = jax.grad(lambda fits: family.risk(sample, fits.reshape(f.shape), nuisance))
    slope, hessian_in_f = jax.linearize(gradient, jnp.atleast_2d(f))
    # Where rows interact, alternating signs let the others' share of a row's curvature cancel.
    signs, places = 1.0 - 2 * (jnp.arange(slope.shape[1]) % 2), jnp.arange(len(slope))
    by_row = jnp.abs(jax.vmap(lambda k: hessian_in_f((places[:, None] == k) * signs)[k])(places))
    diagonal = columns.sums(by_row + family.is_coupled * jnp.abs(slope), 2)
    straight = (diagonal == 0) & family.can_be_straight
    if family.can_be_straight:  # such a level moves to a weighted mean of its rows
        secant = jnp.abs(slope / jnp.where(sample.y == f, jnp.inf, sample.y - f))
        diagonal = jnp.where(straight, columns.sums(secant, 2), diagonal)
    # A separated level stops once its rows have no bearing on the risk.
    unit = jnp.where(diagonal > 1e-20 * diagonal.max(axis=1, keepdims=True), lax.rsqrt(diagonal), 0)

    def hessian_times(v: jax.Array) -> jax.Array:
        v = v.reshape(unit.shape)
        return (unit * columns.sums(hessian_in_f(columns.times(unit * v))) + straight * v).ravel()

    downhill = -(unit * columns.sums(slope)).ravel()
    enough = jnp.maximum(1e-16 * dot(downhill, downhill), 1e-26 * jnp.abs(risk))
    found = conjugate_gradients(
        hessian_times,
        downhill,
        lambda now: (now.square > enough) & (now.curvature > 1e-12),
        MAX_PRODUCTS,
    )
    return unit.ravel() * jnp.where(found.solution.any(), found.solution, downhill)

"""Stacks of any kind of term, from the few values that each row has."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.trees import static
from jaxgd._jax.products import dot, sum_by_cell
from jaxgd.boosting._engine.parts import Part, Smoothed, Spectrum

MAX_EXCHANGES, PATIENCE = 500, 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Banded:
    """In term j, row i has `values[j, i]` at the coefficients `first[j, i] + offsets`."""

    first: jax.Array
    values: jax.Array
    offsets: tuple[int, ...] = static()
    width: int = static()

    def transposed_times(self, vector: jax.Array) -> jax.Array:
        """Terms by coefficients."""

        def one(first: jax.Array, values: jax.Array) -> jax.Array:
            return self._spread(sum_by_cell(values * vector[:, None], first, self._firsts))

        return lax.map(lambda own: one(*own), (self.first, self.values))

    def transposed_times_by_cell(self, matrix: jax.Array, cell: jax.Array, cells: int) -> jax.Array:
        """Cells by the columns of `matrix` by terms by coefficients."""

        def one(first: jax.Array, values: jax.Array) -> jax.Array:
            products = values[:, :, None] * matrix[:, None, :]
            sums = sum_by_cell(products, first * cells + cell, self._firsts * cells)
            return self._spread(sums.reshape(-1, cells, *products.shape[1:]).swapaxes(1, 2))

        return lax.map(lambda own: one(*own), (self.first, self.values)).transpose(2, 3, 0, 1)

    @property
    def _firsts(self) -> int:
        return self.width - self.offsets[-1]

    def _spread(self, sums: jax.Array) -> jax.Array:
        """Sums for each first coefficient and offset, added up for each coefficient."""
        last, rest = self.offsets[-1], [(0, 0)] * (sums.ndim - 2)
        shifted = (
            jnp.pad(sums[:, b], [(at, last - at), *rest]) for b, at in enumerate(self.offsets)
        )
        return jnp.asarray(sum(shifted))

    def times(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        """Term j's value in each row."""
        windows = jnp.stack([coefficients[at : at + self._firsts] for at in self.offsets], axis=1)
        return jnp.sum(self.values[j] * windows.at[self.first[j]].get(mode="promise_in_bounds"), 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Blocks(Smoothed):
    """Penalised terms."""

    rows: Banded
    rotation: jax.Array
    shrink: jax.Array

    def correlate(self, weighted: jax.Array) -> jax.Array:
        return _turned(self.rows.transposed_times(weighted), self.rotation)

    def correlate_by_cell(self, weighted: jax.Array, cell: jax.Array, cells: int) -> jax.Array:
        return _turned(self.rows.transposed_times_by_cell(weighted, cell, cells), self.rotation)

    def curve(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        return self.rows.times(j, dot(self.rotation[j], coefficients))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Factors(Part):
    """Diagonal terms in their own coefficients, with the `own` and `common` of a `LevelRidge`."""

    weighted_fields = ("sizes", "own", "common")

    rows: Banded
    sizes: jax.Array
    own: jax.Array
    common: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.sizes.shape[0], self.sizes.shape[1]

    def correlate(self, weighted: jax.Array) -> jax.Array:
        return self.rows.transposed_times(weighted)

    def correlate_by_cell(self, weighted: jax.Array, cell: jax.Array, cells: int) -> jax.Array:
        return self.rows.transposed_times_by_cell(weighted, cell, cells)

    def scores(self, z: jax.Array) -> jax.Array:
        return _scores_of_fits(self, z)

    def shrunk(self, j: jax.Array, z: jax.Array) -> jax.Array:
        return self.own[j] * z + self.common[j] * dot(self.common[j], z)

    def square(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        return dot(self.sizes[j] * coefficients, coefficients)

    def curve(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        return self.rows.times(j, coefficients)

    def in_units_of_x(self, j: int, coefficients: np.ndarray) -> np.ndarray:
        return coefficients

    def spectrum(self) -> Spectrum:
        sizes = np.asarray(self.sizes)
        shrink = np.minimum(np.asarray(self.own) * sizes, 1)
        return Spectrum(shrink, unit=np.where(sizes > 0, sizes, np.inf) ** -0.5)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Cones(Part):
    """Terms whose coefficients are `cone` times numbers of which only the first may be negative.

    Compiled code works with those numbers, which are not orthonormal: `gram` holds their products,
    and `system` has the penalty too. A sum of such fits stays in the cone.
    """

    weighted_fields = ("cone", "gram", "system")

    rows: Banded
    cone: jax.Array
    gram: jax.Array
    system: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.cone.shape[0], self.cone.shape[1]

    def correlate(self, weighted: jax.Array) -> jax.Array:
        return _turned(self.rows.transposed_times(weighted), self.cone)

    def correlate_by_cell(self, weighted: jax.Array, cell: jax.Array, cells: int) -> jax.Array:
        return _turned(self.rows.transposed_times_by_cell(weighted, cell, cells), self.cone)

    def scores(self, z: jax.Array) -> jax.Array:
        return _scores_of_fits(self, z)

    def shrunk(self, j: jax.Array, z: jax.Array) -> jax.Array:
        return _least_within_cone(self.system[j], z)

    def square(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        return dot(coefficients, dot(self.gram[j], coefficients))

    def curve(self, j: jax.Array, coefficients: jax.Array) -> jax.Array:
        return self.rows.times(j, dot(self.cone[j], coefficients))

    def in_units_of_x(self, j: int, coefficients: np.ndarray) -> np.ndarray:
        return coefficients @ np.asarray(self.cone)[j].T


def _scores_of_fits(part: Part, z: jax.Array) -> jax.Array:
    """The scores of a part that is not orthonormal, from each learner's fit."""

    def fall(j: jax.Array) -> jax.Array:
        coefficients = part.shrunk(j, z[j])
        return 2 * dot(coefficients, z[j]) - part.square(j, coefficients)

    return jnp.sqrt(jnp.maximum(lax.map(fall, jnp.arange(len(z))), 0))


def _turned(sums: jax.Array, matrices: jax.Array) -> jax.Array:
    """Each term's sums, in the last two axes, times its matrix."""
    return jax.vmap(dot, (-2, 0), -2)(sums, matrices)


class _Pivoting(NamedTuple):
    """`free` marks the entries that are guessed not to be zero, and `x` is the last solution.

    `patience` counts the block exchanges left before `fewest_wrong` must fall.
    """

    free: jax.Array
    x: jax.Array
    fewest_wrong: jax.Array
    patience: jax.Array
    exchanges: jax.Array
    is_wrong: jax.Array


def _least_within_cone(system: jax.Array, z: jax.Array) -> jax.Array:
    """Minimise ½·xᵀ·system·x - zᵀx with x[1:] ≥ 0, by block principal pivoting (Júdice and Pires).

    All wrong guesses of which entries are zero are exchanged at once while their number falls.
    Otherwise only the last is, which cannot cycle.
    """
    places = jnp.arange(len(z))
    rounding = 1e-12 * jnp.max(jnp.abs(z))

    def exchange(last: _Pivoting) -> _Pivoting:
        free = last.free
        reduced = jnp.where(free & free[:, None], system, jnp.eye(len(z)))
        x = jnp.linalg.solve(reduced, jnp.where(free, z, 0))
        wrong = (places > 0) & jnp.where(free, x < 0, dot(system, x) - z < -rounding)
        number = jnp.sum(wrong)
        patience = jnp.where(number < last.fewest_wrong, PATIENCE, last.patience - 1)
        chosen = wrong & ((patience > 0) | (places == jnp.max(places * wrong)))
        return _Pivoting(
            free=free ^ chosen,
            x=x,
            fewest_wrong=jnp.minimum(number, last.fewest_wrong),
            patience=patience,
            exchanges=last.exchanges + 1,
            is_wrong=number > 0,
        )

    start = _Pivoting(
        free=places >= 0,
        x=z,
        fewest_wrong=jnp.array(len(z)),
        patience=jnp.array(PATIENCE),
        exchanges=jnp.array(0),
        is_wrong=jnp.array(True),
    )
    end = lax.while_loop(lambda x: x.is_wrong & (x.exchanges < MAX_EXCHANGES), exchange, start)
    return jnp.where(places > 0, jnp.maximum(end.x, 0), end.x)

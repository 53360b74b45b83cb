"""X on the device, stored once for all folds, and its learners under one vector of weights."""

import dataclasses
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import checks
from jaxgd._jax.launch import launch
from jaxgd._jax.products import dot
from jaxgd._jax.xla_options import LIGHTLY_OPTIMISED
from jaxgd._models.additive.padding import pad, round_up, zeros_around
from jaxgd._models.design.table import FeatureTable
from jaxgd.boosting._engine.candidates import Candidates
from jaxgd.boosting._engine.parts import Lines, Parts
from jaxgd.boosting._engine.stacks import (
    MANY_LEVELS,
    IndicatorStack,
    SparseStack,
    line_scales,
    stack_bytes,
    stacks_of,
)

# Small tables are padded to round sizes with rows of no weight, so that they share programs.
SMALL_ROWS, SMALL_COLUMNS = 4096, 1024
ROUND_ROWS, ROUND_COLUMNS = 264, 16  # rows a power of two apart would collide in the cache
_TILE_COLUMNS, _TILE_ENTRIES = 256, 2**16
TINY_BYTES = 2**18


class Store:
    """The learners' columns on the device, from which `parts` are made for any weights.

    Each linear learner is a contiguous row of `values`, less a typical value of its own.
    That `shift` keeps a column such as 2e12 + i exact, whatever the weights later centre it on.
    The lines of large factors and of a sparse X are stacks instead.
    `numbers` are the candidates' numbers of the learners, in the order that compiled code counts.
    `cpu_options` are for the programs that read this table, and `size` is about its bytes.
    """

    def __init__(self, table: FeatureTable, candidates: Candidates) -> None:
        table = dataclasses.replace(table, design=candidates.design)
        self._table = table
        linear, coded, sparse = _lines_by_storage(table, candidates)
        is_small = len(table) <= SMALL_ROWS and len(linear) <= SMALL_COLUMNS
        self.rows = round_up(len(table), ROUND_ROWS if is_small else 1)
        lines = round_up(len(linear), ROUND_COLUMNS if is_small else 1)
        size = self.rows * lines * table.dtype.itemsize
        size += sum(stack_bytes(block, self.rows) for block in candidates.blocks.values())
        size += 40 * self.rows * len(candidates.mandatory)
        self.size = size
        is_tiny = self.rows == ROUND_ROWS and size <= TINY_BYTES
        self.cpu_options = LIGHTLY_OPTIMISED if is_tiny else ()
        checks.fits_in_memory(
            table.describe_size(), size, "use fewer rows, columns, levels or knots"
        )
        values = zeros_around((len(linear), len(table)), (lines, self.rows), table.dtype)
        self.shift = np.zeros(lines)
        values[0] = 1
        with np.errstate(invalid="ignore", over="ignore"):
            self._copy(linear[1:] - 1, values[1:, : len(table)], self.shift[1:])
        self.values = jax.device_put(values)
        self._stacks = stacks_of(table, candidates.blocks, self.rows)
        for name, numbers in coded.items():
            self._stacks.append(IndicatorStack(table, name, numbers, self.rows))
        if len(sparse):
            self._stacks.append(SparseStack(table, sparse, self.rows))
        padded = pad(linear, lines)
        self.numbers = np.concatenate([padded, *(stack.numbers for stack in self._stacks)])
        self.shift = np.concatenate([self.shift, *(stack.shift for stack in self._stacks)])

    def _copy(self, terms: np.ndarray, out: np.ndarray, shift: np.ndarray) -> None:
        """Write each term, less its median over nine rows, into `out`, and that into `shift`."""
        table, data = self._table, self._table.data
        few = np.linspace(0, len(table) - 1, 9).astype(int)
        if not isinstance(data, np.ndarray) or len(terms) < data.shape[1]:
            for place, term in enumerate(terms):
                column = table.term(term)
                shift[place] = np.sort(column[few])[4]
                np.subtract(column, shift[place], out=out[place], dtype=out.dtype)
            return
        shift[: len(terms)] = typical = np.sort(data[few], axis=0)[4].astype(out.dtype)
        height = _TILE_ENTRIES // min(len(terms), _TILE_COLUMNS)

        def transpose(corner: tuple[int, int]) -> None:
            columns = slice(corner[0], min(corner[0] + _TILE_COLUMNS, len(terms)))
            rows = slice(corner[1], corner[1] + height)
            with np.errstate(invalid="ignore", over="ignore"):
                np.subtract(data[rows, columns].T, typical[columns, None], out=out[columns, rows])

        corners = list(
            itertools.product(range(0, len(terms), _TILE_COLUMNS), range(0, len(data), height))
        )
        threads = min(os.cpu_count() or 1, 8)
        with ThreadPoolExecutor(threads) as pool:
            shares = np.array_split(corners, min(threads, len(corners)))
            list(pool.map(lambda own: list(map(transpose, own)), shares))

    def parts(self, share: np.ndarray) -> Parts:
        """The linear learners and then the stacks of blocks, orthonormal under `share`."""
        centre, variance = np.array(
            launch(_moments, self.values, share, cpu_options=self.cpu_options)
        )
        own = slice(len(centre))
        scale = line_scales(self._table, self.numbers[own], self.shift[own], centre, variance)
        centre[0], scale[0] = 0, 1
        lines = Lines(self.values, *jax.device_put((centre, scale)))
        return lines, *(stack.part(share) for stack in self._stacks)


def _lines_by_storage(
    table: FeatureTable, candidates: Candidates
) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
    """The numbers of the dense lines, of each large factor's, and of the sparse ones."""
    linear, coded = _in_order_of_ties(table, candidates.linear), {}
    for name, levels in table.design.levels.items():
        if len(levels) > MANY_LEVELS and name not in candidates.without_lines:
            own = np.isin(linear, 1 + candidates.terms_of([name]))
            coded[name], linear = linear[own], linear[~own]
    _, sparse_terms = table.sparse_terms()
    is_sparse = np.isin(linear, 1 + sparse_terms) & (not table.is_small)
    return linear[~is_sparse], coded, linear[is_sparse]


def _in_order_of_ties(table: FeatureTable, numbers: np.ndarray) -> np.ndarray:
    """`numbers` with each factor's levels in the order that X meets them, to settle ties."""
    order = np.arange(1 + len(table.design.terms))
    for name in table.design.complete:
        own, codes = order[1:][table.design.span(name)], table.column(name)
        first_rows = np.full(len(own), len(codes))
        np.minimum.at(first_rows, codes, np.arange(len(codes)))
        own[:] = own[np.argsort(first_rows)]
    return order[numbers]


def _moments(values: jax.Array, share: jax.Array) -> jax.Array:
    """Each row's weighted mean and variance, a few rows at a time, while they are in cache."""
    height = min(len(values), max(1, 2**18 // len(share)))

    def tile(i: jax.Array, moments: jax.Array) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(values, i * height, height).astype(share.dtype)
        mean = dot(rows, share)
        own = jnp.stack([mean, dot((rows - mean[:, None]) ** 2, share)])
        return lax.dynamic_update_slice_in_dim(moments, own, i * height, 1)

    return lax.fori_loop(0, -(-len(values) // height), tile, jnp.zeros((2, len(values))))

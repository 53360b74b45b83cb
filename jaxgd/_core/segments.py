"""Reductions over fixed groups of a vector's entries, which give the same bits each time.

A GPU adds in no fixed order in `segment_sum`, and in the derivative of an index that repeats. Here
each group is a row of a table and no index repeats, so this holds for derivatives of any order.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Segments:
    """`members` gives each entry's group, a number below `count`."""

    def __init__(self, members: np.ndarray, count: int) -> None:
        sizes = np.bincount(members, minlength=count)
        # Groups of like size share a table, which is then at least half full.
        kinds = np.frexp(sizes)[1]
        self._groups = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
        self._places = np.argsort(np.concatenate(self._groups))
        entries = np.append(np.argsort(members, kind="stable"), len(members))
        firsts, self._tables = np.cumsum(sizes) - sizes, []
        for groups in self._groups:
            column = np.arange(sizes[groups].max(initial=1))
            is_used = column < sizes[groups, None]
            self._tables.append(entries[np.where(is_used, firsts[groups, None] + column, -1)])
        self._cells = np.argsort(np.concatenate(self._tables, axis=None))[: len(members)]

    def reduce(self, reduction: Callable[..., Any], x: jax.Array, neutral: float) -> jax.Array:
        """A number for each group. `neutral` is one that leaves the reduction as it is."""
        parts = [reduction(_take(x, table, neutral), axis=1) for table in self._tables]
        return _take(jnp.concatenate(parts), self._places)

    def expand(self, x: jax.Array) -> jax.Array:
        """For each entry, its group's number in `x`."""
        pairs = zip(self._groups, self._tables, strict=True)
        parts = [jnp.broadcast_to(_take(x, rows)[:, None], table.shape) for rows, table in pairs]
        return _take(jnp.concatenate(parts, axis=None), self._cells)


def _take(x: jax.Array, places: np.ndarray, past_the_end: float = 0) -> jax.Array:
    return x.at[places].get(mode="fill", fill_value=past_the_end, unique_indices=True)

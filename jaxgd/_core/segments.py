"""Reductions over fixed groups of a vector's entries, which give the same bits each time.

A GPU adds in no fixed order in `segment_sum`, and in the derivative of an index that repeats. Here
each group is a row of a table and no index repeats, so this holds for derivatives of any order.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


class Segments:
    """A vector's entries, in `count` groups. `members` gives the number of each entry's group."""

    def __init__(self, members: np.ndarray, count: int) -> None:
        sizes = np.bincount(members, minlength=count)
        # Groups of like size share a table, which is then at least half full.
        size_classes = np.frexp(sizes)[1]
        self._groups = [np.flatnonzero(size_classes == x) for x in np.unique(size_classes)]
        # The entries by group, and last a place past the vector's end, which pads the tables.
        entries = np.append(np.argsort(members, kind="stable"), len(members))
        starts = np.cumsum(sizes) - sizes
        self._tables = []
        for groups in self._groups:
            column = np.arange(sizes[groups].max(initial=1))
            is_used = column < sizes[groups, None]
            self._tables.append(entries[np.where(is_used, starts[groups, None] + column, -1)])
        # Where each group and each entry is, with the tables laid end to end.
        self._row_of_group = np.argsort(np.concatenate(self._groups))
        self._cell_of_entry = np.argsort(np.concatenate(self._tables, axis=None))[: len(members)]

    def reduce(
        self, reduction: Callable[..., jax.Array], x: jax.Array, neutral: float
    ) -> jax.Array:
        """Reduce each group of `x`, as by `jnp.sum`. `neutral` leaves the reduction as it is."""
        parts = [reduction(_take(x, table, neutral), axis=1) for table in self._tables]
        return _take(jnp.concatenate(parts), self._row_of_group)

    def expand(self, x: jax.Array) -> jax.Array:
        """Give each entry the value that `x` has for its group."""
        pairs = zip(self._groups, self._tables, strict=True)
        parts = [jnp.broadcast_to(_take(x, rows)[:, None], table.shape) for rows, table in pairs]
        return _take(jnp.concatenate(parts, axis=None), self._cell_of_entry)


def _take(x: jax.Array, places: np.ndarray, past_the_end: float = 0) -> jax.Array:
    return x.at[places].get(mode="fill", fill_value=past_the_end, unique_indices=True)

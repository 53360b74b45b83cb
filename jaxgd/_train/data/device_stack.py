"""Join batches that are already on the devices into a block, with one wait for all of them."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.trees import is_inexact
from jaxgd._jax.launch import launch
from jaxgd._train.data import block as blocks
from jaxgd._train.data.block import Batches
from jaxgd._train.data.table import Table
from jaxgd._train.data.values import run_dtype
from jaxgd._train.devices.placement import Placement

_MAX_STEPS = 16  # each batch is an input of the program that stacks them


class DeviceStack:
    """Batches like `head`, of which some leaves are on the devices already."""

    def __init__(self, head: Table, placement: Placement) -> None:
        self.count = 0
        room = blocks.streamed_block_steps(head.rows * head.row_bytes, placement)
        self.capacity = min(room, _MAX_STEPS)
        self._placement, self._width = placement, placement.padded(head.rows)
        self._tables: list[Table] = []
        self._stacked: list[jax.Array] = []

    def add(self, table: Table) -> None:
        own = [x if isinstance(x, jax.Array) else np.array(x, run_dtype(x)) for x in table.leaves]
        self._tables.append(dataclasses.replace(table, leaves=own))
        self.count += 1

    def send(self) -> Batches:
        # Repeating the last batch gives every block one compilation.
        tables = self._tables + self._tables[-1:] * (self.capacity - self.count)
        self._stacked = [self._joined(x) for x in zip(*(x.leaves for x in tables), strict=True)]
        return Batches(self._stacked)

    def _joined(self, batches: Sequence[jax.Array | np.ndarray]) -> jax.Array:
        """One leaf's batches as an array of (batch, row, ...), with each device's rows on it."""
        placement, first = self._placement, batches[0]
        if isinstance(first, np.ndarray):
            spare = [(0, 0), (0, self._width - len(first))] + [(0, 0)] * (first.ndim - 1)
            whole = np.pad(np.stack(batches), spare, "edge")
        elif len(first.devices()) > 1:
            return launch(_stacked, placement.put(batches), rows=len(first))
        else:
            whole = launch(_stacked, batches, rows=self._width)
        return placement.block(self._width, lambda at: [_rows_of(whole, at)])[0]

    def count_before_nan(self) -> int:
        """After `send`, how many batches come before the first that brought NaN to the devices."""
        # Shard by shard, since an exchange among devices could cross one of the run's own.
        shards = [
            shard.data
            for x, given in zip(self._stacked, self._tables[0].leaves, strict=True)
            if is_inexact(x) and isinstance(given, jax.Array)
            for shard in x.addressable_shards
        ]
        found = jax.device_get([launch(_have_nan, x) for x in shards])
        return min((int(x.argmax()) for x in found if x.any()), default=self.count)

    def table(self, number: int) -> Table:
        return self._tables[number]


def _rows_of(whole: jax.Array | np.ndarray, at: slice) -> jax.Array | np.ndarray:
    return whole if at.stop - at.start == whole.shape[1] else whole[:, at]


def _stacked(batches: Sequence[jax.Array], *, rows: int) -> jax.Array:
    """The batches as one array, each filled up to `rows` with its last."""
    whole = jnp.stack(batches)
    spare = [(0, 0), (0, rows - whole.shape[1])] + [(0, 0)] * (whole.ndim - 2)
    return jnp.pad(whole, spare, "edge") if rows > whole.shape[1] else whole


def _have_nan(batches: jax.Array) -> jax.Array:
    return jnp.isnan(batches).any(tuple(range(1, batches.ndim)))

"""Join a stream's batches of equal shape into a block, on the host or where they already are."""

import dataclasses
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.launch import launch
from jaxgd._data import block as blocks
from jaxgd._data.block import Batches, Block
from jaxgd._data.checksums import Checksum
from jaxgd._data.placement import Placement
from jaxgd._data.prefetch import in_parts
from jaxgd._data.shards import empty_aligned
from jaxgd._data.sparse import SparseRows
from jaxgd._data.table import Table, run_dtype

_MAX_STEPS = 512
_FILL_SECONDS = 0.1  # a slow iterable sends short blocks, so that training is never kept waiting


def ready_to_stack(table: Table, placement: Placement) -> Table:
    """Leaves in NumPy, apart from those that the host could read only by a transfer."""

    def ready(x: Any) -> Any:
        if isinstance(x, SparseRows):
            return x.pack(np.arange(table.rows)[None], np.array([table.rows]), 1)[0]
        return x if blocks.is_off_host(x, placement) else np.asarray(x)

    return dataclasses.replace(table, leaves=list(map(ready, table.leaves)))


class Stack:
    """A block that is being filled. A host batch is copied at once, as its buffer may be reused."""

    def __init__(self, table: Table, first: int, placement: Placement) -> None:
        self._first, self._placement, self._kinds = first, placement, _kinds(table)
        self._size, self._width = table.rows, placement.padded(table.rows)
        self._on_device = any(isinstance(x, jax.Array) for x in table.leaves)
        # Processes must cut their blocks alike, so among several a low count replaces the clock.
        most = blocks.MAX_CHECKSUMS if placement.spans_processes or self._on_device else _MAX_STEPS
        wait = float("inf") if placement.spans_processes else _FILL_SECONDS
        room = blocks.block_bytes(placement)
        self._capacity = min(most, blocks.block_steps(table.rows * table.row_bytes, room))
        self._deadline = time.perf_counter() + wait
        self._rows: list[Any] = [
            [] if self._on_device else empty_aligned((self._capacity, *x.shape), x.dtype)
            for x in table.batch_shapes(self._width)
        ]
        self._positions: list[Any] = []
        self._checksums: list[int] = []

    def suits(self, table: Table) -> bool:
        return self._kinds == _kinds(table)

    def add(self, table: Table, position: Any) -> None:
        for rows, x in zip(self._rows, table.leaves, strict=True):
            if self._on_device:
                own = x if isinstance(x, jax.Array) else np.array(x, run_dtype(x))
                rows.append(self._placement.put(own))
            else:
                self._copy(x, rows[len(self._positions)])
        self._positions.append(position)
        if self._placement.spans_processes:
            on_host = (x for x in table.leaves if isinstance(x, np.ndarray))
            self._checksums.append(Checksum().add_rows(on_host).whole)

    def _copy(self, x: np.ndarray, slot: np.ndarray) -> None:
        in_parts(lambda at: np.copyto(slot[at], x[at], "unsafe"), len(x), x.nbytes, self._placement)
        if self._width > self._size:
            slot[self._size :] = x[-1]

    def is_ready(self) -> bool:
        return len(self._positions) == self._capacity or time.perf_counter() > self._deadline

    def block(self) -> Block:
        count, placement, rows = len(self._positions), self._placement, self._rows
        if self._on_device:
            filled = [x + x[-1:] * (self._capacity - count) for x in rows]  # for one compilation
            batches = Batches(launch(_stacked, filled))
        else:
            batches = blocks.send_rows(
                placement, self._width, lambda at: [x[:, at] for x in rows], count
            )
        notes: Any = {"checksums": tuple(self._checksums), "positions": tuple(self._positions)}
        return Block(batches, self._first, count, self._size, **notes)


def _kinds(table: Table) -> list[Any]:
    return [(x.shape, x.dtype, getattr(x, "sharding", None)) for x in table.leaves]


def _stacked(leaves: list[list[jax.Array]]) -> list[jax.Array]:
    return list(map(jnp.stack, leaves))

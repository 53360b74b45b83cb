"""Blocks of minibatches from arrays: gathered on the host or on the accelerator that has them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import precision
from jaxgd._core.launch import launch
from jaxgd._core.trees import total_bytes
from jaxgd._data import block as blocks
from jaxgd._data.block import Block
from jaxgd._data.order import Order
from jaxgd._data.placement import Placement
from jaxgd._data.table import Table, check_values, run_dtype

CHECKED_FIRST_BYTES = 2**30  # larger host data is checked as it is read, to spare a whole pass
_SAMPLE_ROWS = 1024
_SAMPLE_BYTES = 2**24


class ArraySource:
    def __init__(
        self, table: Table, order: Order, words: Any, placement: Placement, allow_nan: bool
    ) -> None:
        self.order, self.structure = order, table.structure
        self._placement, self._allow_nan = placement, allow_nan
        self._words = np.asarray(words)
        self.on_device = gathers_on_device(table, placement)
        self._table = table.on_device() if self.on_device else table.on_host()
        self._checks_late = not self.on_device and (
            placement.spans_processes or total_bytes(table.leaves) > CHECKED_FIRST_BYTES
        )
        if not self._checks_late:
            self._table.check_values(allow_nan)
        host_bytes = blocks.CPU_BLOCK_BYTES if placement.on_cpu else blocks.TRANSFER_BLOCK_BYTES
        self._capacity = blocks.block_steps(
            order.size * table.row_bytes,
            blocks.DEVICE_BLOCK_BYTES if self.on_device else host_bytes,
        )

    def blocks(self, step: int, stop: int, epoch: int = 0, epoch_start: int = 0) -> Iterator[Block]:
        """The batches of the steps from `step` up to `stop`."""
        order = self.order
        for first in range(step, stop, self._capacity):
            count = min(self._capacity, stop - first)
            rows = self._read(first, count, self._capacity)
            yield Block(rows, first, count, order.size, order.short_size, order.epoch_steps)

    def one_pass(self) -> Iterator[Block]:
        """An epoch in blocks of equal batches; the short batch is a block of its own."""
        order = self.order
        full = order.rows // order.size
        capacity = min(self._capacity, full)
        for first in range(0, full, capacity):
            count = min(capacity, full - first)
            yield Block(self._read(first, count, capacity), first, count, order.size)
        if order.short_size:
            yield Block(self._read(full, 1, 1), full, 1, order.short_size)

    def in_background(self, steps: int) -> bool:
        """Whether a thread should read ahead for a run of this many steps."""
        return not self.on_device and steps > self._capacity

    def first_batch(self) -> list[np.ndarray]:
        return self._host_rows(self.order.indices(self._words, 0, 1)[0])

    def identity(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        """Facts and a sample of rows that tell this data from other data."""
        table, order = self._table, self.order
        count = min(table.rows, _SAMPLE_ROWS, max(2, _SAMPLE_BYTES // table.row_bytes))
        if total_bytes(table.leaves) <= _SAMPLE_BYTES:
            count = table.rows
        sample = self._host_rows(np.linspace(0, table.rows - 1, count).round().astype(np.int64))
        facts = {
            "data's shape": [list(x.shape) for x in table.leaves],
            "batch_size": order.batch_size,
            "sampling": order.sampling,
        }
        return facts, sample

    def _host_rows(self, indices: np.ndarray) -> list[np.ndarray]:
        table = self._table
        return [
            precision.narrowed(path, np.asarray(x[indices]))
            for path, x in zip(table.paths, table.leaves, strict=True)
        ]

    def _read(self, first: int, count: int, capacity: int) -> list[jax.Array]:
        width = self._placement.padded(self.order.size)
        read: Callable[[slice], Any]
        if self.on_device:
            rows = launch(
                gather,
                self._table.leaves,
                self._words,
                np.int32(first),
                order=self.order,
                count=capacity,
                width=width,
            )
            read = functools.partial(_columns, rows, width)
        else:
            indices = _widen(np, self.order.indices(self._words, first, count), width)
            read = functools.partial(self._take, indices, capacity)
        return self._placement.block(width, read)

    def _take(self, indices: np.ndarray, capacity: int, columns: slice) -> list[np.ndarray]:
        count, width = indices[:, columns].shape
        chosen = indices[:, columns].astype(np.intp).ravel()
        taken = []
        for path, x in zip(self._table.paths, self._table.leaves, strict=True):
            rows = blocks.empty_rows((capacity, width, *x.shape[1:]), run_dtype(x))
            out = rows[:count].reshape(len(chosen), *x.shape[1:])
            # np.take would first copy the whole of any other array.
            direct = x.flags.c_contiguous and x.flags.aligned and x.dtype == out.dtype
            values = np.take(x, chosen, axis=0, out=out, mode="clip") if direct else x[chosen]
            if self._checks_late:
                check_values(path, values, self._allow_nan, chosen)
            if not direct:
                out[...] = values
            taken.append(rows)
        return taken


def gathers_on_device(table: Table, placement: Placement) -> bool:
    """On an accelerator, data that is there already or that fits easily is gathered there."""
    if placement.on_cpu or placement.spans_processes:
        return False
    to_move = [x for x in table.leaves if not isinstance(x, jax.Array)]
    if any(isinstance(x, np.memmap) for x in to_move):
        return False
    memory = placement.device.memory_stats() or {}
    return (
        total_bytes(to_move) <= (memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0)) / 4
    )


def gather(
    leaves: list[jax.Array], words: Any, first: Any, *, order: Order, count: int, width: int
) -> list[jax.Array]:
    indices = _widen(jnp, order.indices(jnp.asarray(words), first, count), width)
    return [x.at[indices].get(mode="promise_in_bounds") for x in leaves]


def _widen(xp: Any, indices: Any, width: int) -> Any:
    missing = width - indices.shape[1]
    return xp.pad(indices, ((0, 0), (0, missing)), mode="edge") if missing else indices


def _columns(rows: list[jax.Array], width: int, columns: slice) -> list[jax.Array]:
    return rows if columns == slice(0, width) else [x[:, columns] for x in rows]


def in_order(table: Table, batch_size: int, placement: Placement, allow_nan: bool) -> ArraySource:
    """A source that reads `table` from its first row to its last."""
    order = Order(table.rows, batch_size, "sequential")
    return ArraySource(table, order, np.zeros(2, np.uint32), placement, allow_nan)

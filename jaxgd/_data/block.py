"""Consecutive minibatches, held so that one compiled loop can step through them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.launch import launch
from jaxgd._core.trees import total_bytes
from jaxgd._data.placement import Placement, split_rows

MAX_BLOCK_STEPS = 2**17
MAX_CHECKSUMS = 16
_MIN_CPU_BLOCK_BYTES, MAX_CPU_BLOCK_BYTES = 2**22, 2**24
_TRANSFER_BLOCK_BYTES = 2**25
LARGE_BATCH_BYTES = 2**14  # from here on, a gather inside each step costs less than stacking
CACHED_BYTES = 2**25  # data that a processor's cache may hold
_WINDOW_BYTES = 2**21
_NARROW_BYTES = 8
_ALIGNMENT = 64  # JAX's CPU back end uses a buffer with this alignment without copying it


class Batches(NamedTuple):
    """Either `leaves` of shape (slot, row, ...), or whole arrays and `indices` of (slot, row)."""

    leaves: list[jax.Array]
    indices: jax.Array | None = None

    @property
    def slots(self) -> int:
        return len(self.leaves[0] if self.indices is None else self.indices)

    @property
    def own_bytes(self) -> int:
        return total_bytes(self.leaves if self.indices is None else self.indices)

    def shapes(self, size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        leading = 2 if self.indices is None else 1
        return tuple(jax.ShapeDtypeStruct((size, *x.shape[leading:]), x.dtype) for x in self.leaves)

    @property
    def window(self) -> int:
        """How many slots a CPU should gather at once. Only a large gather uses every core."""
        if self.indices is None:
            return 1
        step_bytes = total_bytes(self.shapes(self.indices.shape[1]))
        if total_bytes(self.leaves) > CACHED_BYTES or step_bytes < LARGE_BATCH_BYTES:
            return min(self.slots, block_steps(step_bytes, _WINDOW_BYTES))
        return 1

    def gatherer(self, count: int, lo: Any, hi: Any) -> Callable[[jax.Array], "Batches"]:
        """Inside compiled code, a function that gives the rows of `count` slots from a first one.

        A narrow leaf, such as the labels, is gathered for all slots at once: between windows, the
        wide leaves would push it out of the cache. Slots not from `lo` up to `hi` get row 0, which
        is quick to read.
        """
        assert self.indices is not None
        slots = jnp.arange(self.slots, dtype=jnp.int32)[:, None]
        indices = jnp.where((lo <= slots) & (slots < hi), self.indices, 0)
        stacked = [
            take_rows(x, indices) if total_bytes(x) <= _NARROW_BYTES * len(x) else None
            for x in self.leaves
        ]

        def gather(first: jax.Array) -> Batches:
            def cut(x: jax.Array) -> jax.Array:
                return lax.dynamic_slice_in_dim(x, first, count, allow_negative_indices=False)

            rows = [
                take_rows(x, cut(indices)) if ready is None else cut(ready)
                for x, ready in zip(self.leaves, stacked, strict=True)
            ]
            return Batches(lax.optimization_barrier(rows))

        return gather

    def read(self, slot: jax.Array, size: int, mesh: Any) -> list[jax.Array]:
        """Inside compiled code, the first `size` rows of a slot."""
        if self.indices is not None:
            chosen = read_slot(self.indices, slot)[:size]
            rows = [take_rows(x, chosen) for x in self.leaves]
        else:
            rows = [read_slot(x, slot)[:size] for x in self.leaves]
            if self.own_bytes < LARGE_BATCH_BYTES * self.slots:
                return split_rows(mesh, rows)
        # Unfused, the step is the same code in both forms, and so rounds the same way.
        return lax.optimization_barrier(split_rows(mesh, rows))


@dataclasses.dataclass(frozen=True)
class Block:
    """Slot i holds the `size` rows of step `first + i`, for each i below `count`.

    The last steps of each `epoch_steps` have only the rows that `tail` gives. A stream, whose
    epochs have no known length, marks an epoch's end with a block of no steps. Among several
    processes, each must have the same `checksums`, of which a zero matches any.
    """

    batches: Batches
    first: int
    count: int
    size: int
    tail: tuple[int, ...] = ()
    epoch_steps: int | None = None
    checksums: tuple[int, ...] = ()

    @property
    def end(self) -> int:
        return self.first + self.count

    def sizes(self, start: int, stop: int) -> np.ndarray:
        """The rows in each of the run's steps from `start` up to `stop`; one entry if all agree."""
        if not (self.tail and self.epoch_steps):
            return np.array([self.size], float)
        sizes = np.full(stop - start, float(self.size))
        for place, size in enumerate(self.tail, -len(self.tail)):
            sizes[(place - start) % self.epoch_steps :: self.epoch_steps] = size
        return sizes


def send_rows(
    placement: Placement, width: int, read: Callable[[slice], Sequence[Any]], count: int
) -> Batches:
    """`placement.block` for host rows that fill only the first `count` slots."""
    if placement.on_cpu or placement.mesh is not None:
        return Batches(placement.block(width, read))
    # Empty slots are added on the accelerator. A power of two keeps the compilations few.
    rows, sent = read(slice(0, width)), 2 ** (count - 1).bit_length()
    leaves, empty = jax.device_put([x[:sent] for x in rows], placement.device), len(rows[0]) - sent
    return Batches(launch(_with_empty_slots, leaves, empty=empty) if empty > 0 else leaves)


def _with_empty_slots(leaves: list[jax.Array], *, empty: int) -> list[jax.Array]:
    return [jnp.pad(x, [(0, empty)] + [(0, 0)] * (x.ndim - 1)) for x in leaves]


def read_slot(x: jax.Array, slot: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, slot, keepdims=False, allow_negative_indices=False)


def take_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def block_bytes(placement: Placement, data_bytes: int = 0) -> int:
    """A block costs a millisecond, but the few that are alive must stay small beside the data."""
    if not placement.on_cpu:
        return _TRANSFER_BLOCK_BYTES
    return int(np.clip(data_bytes // 16, _MIN_CPU_BLOCK_BYTES, MAX_CPU_BLOCK_BYTES))


def block_steps(step_size: int, block_size: int) -> int:
    return max(1, min(MAX_BLOCK_STEPS, block_size // step_size))


def empty_rows(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array that JAX's CPU back end need not copy."""
    length = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(length + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + length].view(dtype).reshape(shape)


def is_aligned(x: np.ndarray) -> bool:
    return x.flags.c_contiguous and x.ctypes.data % _ALIGNMENT == 0

"""Consecutive minibatches, held so that one compiled loop can step through them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.trees import total_bytes
from jaxgd._jax.launch import launch
from jaxgd._train.devices.placement import Placement

MAX_BLOCK_STEPS = 2**16
MAX_CHECKSUMS = 16
FILL_SECONDS = 0.1  # slow data comes in short blocks, so that training is never kept waiting
LARGE_BATCH_BYTES = 2**14  # from here on, a gather inside each step costs less than stacking
CACHED_BYTES = 2**25  # data that a processor's cache may hold
_WINDOW_BYTES = 2**21
_STREAMED_STEPS = 512


class Batches(NamedTuple):
    """Either `leaves` of shape (slot, row, ...), or whole arrays and `indices` of (slot, row)."""

    leaves: list[jax.Array]
    indices: jax.Array | None = None

    @property
    def slots(self) -> int:
        return (self.leaves[0] if self.indices is None else self.indices).shape[0]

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

    def gathered(self, first: jax.Array, count: int, lo: Any, hi: Any) -> "Batches":
        """Inside compiled code, the rows of `count` slots from `first` on.

        Slots not from `lo` up to `hi` get row 0, which is quick to read.
        """
        assert self.indices is not None
        slots = first + jnp.arange(count, dtype=jnp.int32)[:, None]
        chosen = lax.dynamic_slice_in_dim(self.indices, first, count, allow_negative_indices=False)
        chosen = lax.optimization_barrier(jnp.where((lo <= slots) & (slots < hi), chosen, 0))
        return Batches(lax.optimization_barrier([take_rows(x, chosen) for x in self.leaves]))

    def read(self, slot: jax.Array, size: int, placement: Placement) -> list[jax.Array]:
        """Inside compiled code, the first `size` rows of a slot."""
        if self.indices is not None:
            chosen = read_slot(self.indices, slot)[:size]
            rows = placement.split_rows([take_rows(x, chosen) for x in self.leaves])
        else:
            rows = placement.split_rows([read_slot(x, slot)[:size] for x in self.leaves])
        is_small = self.indices is None and self.own_bytes < LARGE_BATCH_BYTES * self.slots
        # Unfused, a CPU's step is the same code in both forms, and so rounds the same way.
        return (
            lax.optimization_barrier(rows) if placement.hardware.is_host and not is_small else rows
        )


@dataclasses.dataclass(frozen=True)
class Block:
    """Slot i holds the `size` rows of step `first + i`, for each i below `count`.

    The last steps of each `epoch_steps` have only the rows that `tail` gives. A stream, whose
    epochs have no known length, marks an epoch's end with a block of no steps. Among several
    processes, each must have the same `checksums`, of which a zero matches any. `positions` say
    where a stream is after each step, or after the end.
    """

    batches: Batches
    first: int
    count: int
    size: int
    tail: tuple[int, ...] = ()
    epoch_steps: int | None = None
    checksums: Sequence[int] = ()
    positions: Sequence[Any] = ()

    @property
    def end(self) -> int:
        return self.first + self.count


def batch_sizes(layout: Any, first: Any, count: int, xp: Any = np) -> Any:
    """The rows in `count` steps from `first` on, for an `Order` or a `Block`."""
    if not layout.tail:
        return xp.broadcast_to(float(layout.size), count)
    sizes = xp.full(count, layout.size, np.int32)
    for place, size in enumerate(layout.tail, -len(layout.tail)):
        before = (place - first) % layout.epoch_steps
        if xp is np:
            sizes[before :: layout.epoch_steps] = size
        else:
            sizes = jnp.where(jnp.arange(count) % layout.epoch_steps == before, size, sizes)
    return sizes


def is_off_host(x: Any, placement: Placement) -> bool:
    """Whether `x` is on an accelerator or on several devices, where it had better stay."""
    if not isinstance(x, jax.Array) or x.sharding.memory_kind == "pinned_host":
        return False
    is_spread = placement.mesh is not None and len(x.devices()) > 1
    return is_spread or not (placement.hardware.is_host and x.is_fully_addressable)


def send_rows(
    placement: Placement, width: int, read: Callable[[slice], Sequence[Any]], count: int
) -> Batches:
    """`placement.block` for host rows that fill only the first `count` slots."""
    if placement.hardware.is_host or placement.mesh is not None:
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
    return int(np.clip(data_bytes // 16, *placement.hardware.block_bytes))


def streamed_block_steps(batch_bytes: int, placement: Placement) -> int:
    """The most batches in a block that the caller's code fills.

    Processes must cut their blocks alike, so among several a low count replaces the clock.
    """
    most = MAX_CHECKSUMS if placement.spans_processes else _STREAMED_STEPS
    return min(most, block_steps(max(1, batch_bytes), block_bytes(placement)))


def block_steps(step_size: int, block_size: int) -> int:
    return max(1, min(MAX_BLOCK_STEPS, block_size // step_size))

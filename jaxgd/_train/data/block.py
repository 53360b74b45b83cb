"""Consecutive minibatches, held so that one compiled loop can step through them."""

import dataclasses
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.trees import total_bytes
from jaxgd._jax.launch import launch
from jaxgd._train.data.order import Order
from jaxgd._train.data.position import Position
from jaxgd._train.devices.placement import Placement

Index: TypeAlias = int | jax.Array

MAX_BLOCK_STEPS = 2**16
MAX_CHECKSUMS = 16
FILL_SECONDS = 0.1  # slow data comes in short blocks, so that training is never kept waiting
LARGE_BATCH_BYTES = 2**14  # from here on, a gather inside each step costs less than stacking
CACHED_BYTES = 2**25  # data that a processor's cache may hold
_WINDOW_BYTES = 2**21
_STREAMED_STEPS = 512


class Batches(NamedTuple):
    """The rows of a block's batches on the device, in one of two forms.

    Either `leaves` have the shape (batch, row, ...), or they are the whole data and `indices`, of
    shape (batch, row), has the numbers of the rows.
    """

    leaves: list[jax.Array]
    indices: jax.Array | None = None

    @property
    def capacity(self) -> int:
        """How many batches there is room for. The last ones may be unused."""
        return (self.leaves[0] if self.indices is None else self.indices).shape[0]

    @property
    def own_bytes(self) -> int:
        """The memory that they take, apart from whole data that other blocks share."""
        return total_bytes(self.leaves if self.indices is None else self.indices)

    def shapes(self, size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The leaves of one batch of `size` rows."""
        leading = 2 if self.indices is None else 1
        return tuple(jax.ShapeDtypeStruct((size, *x.shape[leading:]), x.dtype) for x in self.leaves)

    @property
    def window(self) -> int:
        """How many batches a CPU should gather at once. Only a large gather uses every core."""
        if self.indices is None:
            return 1
        step_bytes = total_bytes(self.shapes(self.indices.shape[1]))
        if total_bytes(self.leaves) > CACHED_BYTES or step_bytes < LARGE_BATCH_BYTES:
            return min(self.capacity, block_steps(step_bytes, _WINDOW_BYTES))
        return 1

    def gathered(self, first: jax.Array, count: int, start: Index, stop: Index) -> "Batches":
        """Inside compiled code, the rows of `count` batches from number `first` on.

        Batches that are not from `start` up to `stop` get row 0, which is quick to read.
        """
        assert self.indices is not None
        numbers = first + jnp.arange(count, dtype=jnp.int32)[:, None]
        chosen = lax.dynamic_slice_in_dim(self.indices, first, count, allow_negative_indices=False)
        is_used = (start <= numbers) & (numbers < stop)
        chosen = lax.optimization_barrier(jnp.where(is_used, chosen, 0))
        return Batches(lax.optimization_barrier([take_rows(x, chosen) for x in self.leaves]))

    def read(self, number: jax.Array, size: int, placement: Placement) -> list[jax.Array]:
        """Inside compiled code, the first `size` rows of the batch of this number."""
        if self.indices is None:
            rows = [_entry(x, number)[:size] for x in self.leaves]
        else:
            chosen = _entry(self.indices, number)[:size]
            rows = [take_rows(x, chosen) for x in self.leaves]
        rows = placement.split_rows(rows)
        is_small = self.indices is None and self.own_bytes < LARGE_BATCH_BYTES * self.capacity
        if is_small or not placement.hardware.is_host:
            return rows
        # Unfused, a CPU's step is the same code in both forms, and so rounds the same way.
        return lax.optimization_barrier(rows)


@dataclasses.dataclass(frozen=True)
class Block:
    """The batches of `count` consecutive steps, from step `first`.

    An iterable, whose epochs have no known length, marks an epoch's end with a block of no steps.

    Attributes:
        size: The rows of a batch.
        tail: The rows of the short batches that end each epoch.
        epoch_steps: The length of an epoch, if it is known.
        checksums: Of the data. All processes must have the same, and a zero matches any.
        positions: In a saved run, where an iterable is after each step, or after the epoch's end.
    """

    batches: Batches
    first: int
    count: int
    size: int
    tail: tuple[int, ...] = ()
    epoch_steps: int | None = None
    checksums: Sequence[int] = ()
    positions: Sequence[Position | None] = ()

    @property
    def end(self) -> int:
        """The step after its last."""
        return self.first + self.count


def batch_sizes(layout: Order | Block, first: Index, count: int, xp: ModuleType = np) -> np.ndarray:
    """The rows of each of `count` steps from `first` on, in an array of `xp`."""
    if not layout.tail:
        return xp.broadcast_to(float(layout.size), count)
    assert layout.epoch_steps is not None
    sizes = xp.full(count, layout.size, np.int32)
    for place, size in enumerate(layout.tail, -len(layout.tail)):
        before = (place - first) % layout.epoch_steps
        if xp is np:
            sizes[before :: layout.epoch_steps] = size
        else:
            sizes = jnp.where(jnp.arange(count) % layout.epoch_steps == before, size, sizes)
    return sizes


def is_off_host(x: object, placement: Placement) -> bool:
    """Whether `x` is on an accelerator or on several devices, where it had better stay."""
    if not isinstance(x, jax.Array) or x.sharding.memory_kind == "pinned_host":
        return False
    is_spread = placement.mesh is not None and len(x.devices()) > 1
    return is_spread or not (placement.hardware.is_host and x.is_fully_addressable)


def send_rows(
    placement: Placement, width: int, read: Callable[[slice], Sequence[np.ndarray]], count: int
) -> Batches:
    """Put a block of `count` batches on the devices.

    `read(rows)` gives arrays of (batch, row, ...) with room for the block's capacity. It is asked
    only for this process's share of the `width` rows.
    """
    if placement.hardware.is_host or placement.mesh is not None:
        return Batches(placement.block(width, read))
    # The unused room is added on the accelerator. A power of two keeps the compilations few.
    rows, sent = read(slice(0, width)), 2 ** (count - 1).bit_length()
    leaves = jax.device_put([x[:sent] for x in rows], placement.device)
    unused = len(rows[0]) - sent
    return Batches(launch(_padded, leaves, unused=unused) if unused > 0 else leaves)


def _padded(leaves: list[jax.Array], *, unused: int) -> list[jax.Array]:
    return [jnp.pad(x, [(0, unused)] + [(0, 0)] * (x.ndim - 1)) for x in leaves]


def _entry(x: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def take_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    """`x[indices]`, for indices that are known to be in range."""
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def block_bytes(placement: Placement, data_bytes: int = 0) -> int:
    """The size of a block. Each costs a millisecond, but must stay small beside the data."""
    return int(np.clip(data_bytes // 16, *placement.hardware.block_bytes))


def streamed_block_steps(batch_bytes: int, placement: Placement) -> int:
    """The most batches in a block that the caller's code fills.

    Processes must cut their blocks alike, so among several a low count replaces the clock.
    """
    most = MAX_CHECKSUMS if placement.spans_processes else _STREAMED_STEPS
    return min(most, block_steps(max(1, batch_bytes), block_bytes(placement)))


def block_steps(step_size: int, block_size: int) -> int:
    """How many steps of `step_size` fit in `block_size`, both in bytes or both in rows."""
    return max(1, min(MAX_BLOCK_STEPS, block_size // step_size))

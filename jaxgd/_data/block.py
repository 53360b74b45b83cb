"""Consecutive minibatches, stacked so that one compiled loop can step through them."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

MAX_BLOCK_STEPS = 2**15
CPU_BLOCK_BYTES = 2**22  # still in the processor's cache when the loop reads it
TRANSFER_BLOCK_BYTES = 2**25
DEVICE_BLOCK_BYTES = 2**28
_ALIGNMENT = 64  # JAX's CPU back end uses a buffer with this alignment without copying it


@dataclasses.dataclass(frozen=True)
class Block:
    """`rows[leaf][i, :size]` is the batch of step `first + i`, for each i below `count`.

    With `short_size`, each `epoch_steps`-th step of the run has only that many rows. A stream,
    whose epochs have no known length, marks an epoch's end with a block of no steps.
    """

    rows: list[jax.Array]
    first: int
    count: int
    size: int
    short_size: int = 0
    epoch_steps: int | None = None

    @property
    def end(self) -> int:
        return self.first + self.count

    def batch_shapes(self, size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(jax.ShapeDtypeStruct((size, *x.shape[2:]), x.dtype) for x in self.rows)

    def sizes(self, start: int, stop: int) -> np.ndarray:
        """The number of rows in each of the run's steps from `start` up to `stop`."""
        sizes = np.full(stop - start, float(self.size))
        if self.short_size and self.epoch_steps:
            sizes[(-1 - start) % self.epoch_steps :: self.epoch_steps] = self.short_size
        return sizes


def block_steps(batch_bytes: int, block_bytes: int) -> int:
    return max(1, min(MAX_BLOCK_STEPS, block_bytes // batch_bytes))


def empty_rows(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    length = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(length + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + length].view(dtype).reshape(shape)

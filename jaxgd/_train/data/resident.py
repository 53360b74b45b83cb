"""Whether the device holds a whole table, so that each step can gather its own batch."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd._core.trees import total_bytes
from jaxgd._train.data import block as blocks
from jaxgd._train.data.table import Table, run_dtype
from jaxgd._train.devices.placement import Placement
from jaxgd._train.devices.shards import empty_aligned, is_aligned

MAPPED_BYTES = 2**30  # a larger file may be out of the page cache, and is better read ahead
_COPIED_BYTES = 2**28
_CACHE_LINE_BYTES = 64
_LARGE_MODEL_ROWS = 64
_UNREPORTED_BYTES = 2**32  # the free memory of a device that keeps no statistics


class Use(NamedTuple):
    """What a run does with a table: whether it reads it twice, and the size of what it trains."""

    reread: bool
    params_bytes: int = 0

    def hides_reading(self, table: Table) -> bool:
        """Whether a CPU's step outlasts a second thread's gathering of its rows."""
        return self.params_bytes >= _LARGE_MODEL_ROWS * table.row_bytes


def can_be_resident(table: Table, batch_size: int, placement: Placement, use: Use) -> bool:
    """On a CPU, copying a table takes as long as an epoch, so it pays only if it is reread."""
    mapped = [x for x in table.leaves if isinstance(x, np.memmap)]
    there = [x for x in table.leaves if blocks.is_off_host(x, placement)]
    if any(len(x.devices()) > 1 for x in there) and not any(table.schema.sparse):
        return True
    if placement.spans_processes or total_bytes(mapped) > MAPPED_BYTES or any(table.schema.sparse):
        return False
    if not placement.hardware.is_host:
        there = [x for x in there if _is_on(x, placement) and placement.mesh is None]
        memory = placement.device.memory_stats() or {}
        free = memory.get("bytes_limit", _UNREPORTED_BYTES) - memory.get("bytes_in_use", 0)
        return total_bytes(table.leaves) - total_bytes(there) <= free / 4
    to_copy = [x for x in table.leaves if not (_is_on(x, placement) or _is_usable_in_place(x))]
    # Small batches of a small table are always stacked, since the other loop may round differently.
    bulky = table.row_bytes >= _CACHE_LINE_BYTES and total_bytes(table.leaves) > blocks.CACHED_BYTES
    return (
        placement.mesh is None
        and not use.hides_reading(table)
        and (bulky or batch_size * table.row_bytes >= blocks.LARGE_BATCH_BYTES)
        and total_bytes(to_copy) <= (_COPIED_BYTES if use.reread else blocks.CACHED_BYTES)
        and all(map(_is_usable_in_place, mapped))
    )


def resident(table: Table, placement: Placement) -> list[jax.Array]:
    """The table's leaves on the run's devices."""
    return placement.put([_ready_to_send(x, placement) for x in table.leaves])


def _is_on(x: Any, placement: Placement) -> bool:
    return isinstance(x, jax.Array) and x.devices() == {placement.device}


def _is_usable_in_place(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == run_dtype(x) and is_aligned(x)


def _ready_to_send(x: Any, placement: Placement) -> Any:
    if isinstance(x, jax.Array):
        return x if x.dtype == run_dtype(x) else x.astype(run_dtype(x))
    if _is_usable_in_place(x) or (x.dtype == run_dtype(x) and not placement.hardware.is_host):
        return x.view(np.ndarray)  # a new view, for which JAX remembers no converted copy
    copy = empty_aligned(x.shape, run_dtype(x))
    with np.errstate(over="ignore"):  # the source's check names such a value
        copy[...] = x
    return copy

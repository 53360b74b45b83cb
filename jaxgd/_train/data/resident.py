"""Whether the device holds a whole table, so that each step can gather its own batch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxgd._core import hardware
from jaxgd._core.shards import empty_aligned, is_aligned
from jaxgd._core.trees import total_bytes
from jaxgd._train.data import block as blocks
from jaxgd._train.data.table import Table
from jaxgd._train.data.values import Leaf, run_dtype
from jaxgd._train.devices.placement import Placement

MAPPED_BYTES = 2**30  # a larger file may be out of the page cache, and is better read ahead
_COPIED_BYTES = 2**28
_CACHE_LINE_BYTES = 64
_LARGE_MODEL_ROWS = 64


class Use(NamedTuple):
    """What a run does with a table, and what else it needs room for.

    Attributes:
        reread: Whether it reads the table at least twice.
        params_bytes: The size of what it trains.
        bytes_to_come: Gives what each device will hold of the run that it does not hold yet.
    """

    reread: bool
    params_bytes: int = 0
    bytes_to_come: Callable[[], int] = int

    def hides_reading(self, table: Table) -> bool:
        """Whether a CPU's step outlasts a second thread's gathering of its rows."""
        return self.params_bytes >= _LARGE_MODEL_ROWS * table.row_bytes


def can_be_resident(table: Table, batch_size: int, placement: Placement, use: Use) -> bool:
    """Whether the device should hold `table` for the whole run."""
    if any(table.schema.sparse):
        return False
    off_host = [x for x in table.leaves if blocks.is_off_host(x, placement)]
    if any(len(x.devices()) > 1 for x in off_host):
        return True
    mapped = [x for x in table.leaves if isinstance(x, np.memmap)]
    if placement.spans_processes or total_bytes(mapped) > MAPPED_BYTES:
        return False
    if placement.hardware.is_host:
        return all(map(_is_usable_in_place, mapped)) and _pays_on_cpu(
            table, batch_size, placement, use
        )
    there = [x for x in off_host if _is_on(x, placement) and placement.mesh is None]
    free = hardware.free_bytes(placement.device) - use.bytes_to_come()
    return total_bytes(table.leaves) - total_bytes(there) <= max(0, free) / 4


def _pays_on_cpu(table: Table, batch_size: int, placement: Placement, use: Use) -> bool:
    """Whether a gather inside each step beats stacking the batches on a second thread."""
    if placement.mesh is not None or use.hides_reading(table):
        return False
    # Small batches of a small table are always stacked, since the other loop may round differently.
    is_bulky = (
        table.row_bytes >= _CACHE_LINE_BYTES and total_bytes(table.leaves) > blocks.CACHED_BYTES
    )
    if not is_bulky and batch_size * table.row_bytes < blocks.LARGE_BATCH_BYTES:
        return False
    # Copying a table takes as long as an epoch, so a large copy pays only if it is reread.
    to_copy = [x for x in table.leaves if not (_is_on(x, placement) or _is_usable_in_place(x))]
    return total_bytes(to_copy) <= (_COPIED_BYTES if use.reread else blocks.CACHED_BYTES)


def resident(table: Table, placement: Placement) -> list[jax.Array]:
    """The table's leaves on the run's devices."""
    return placement.put([_ready_to_send(x, placement) for x in table.leaves])


def _is_on(x: Leaf, placement: Placement) -> bool:
    return isinstance(x, jax.Array) and x.devices() == {placement.device}


def _is_usable_in_place(x: Leaf) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == run_dtype(x) and is_aligned(x)


def _ready_to_send(x: np.ndarray | jax.Array, placement: Placement) -> np.ndarray | jax.Array:
    """`x` in the run's dtype, and for a CPU in memory that JAX uses without a copy."""
    if isinstance(x, jax.Array):
        return x if x.dtype == run_dtype(x) else x.astype(run_dtype(x))
    if _is_usable_in_place(x) or (x.dtype == run_dtype(x) and not placement.hardware.is_host):
        return x.view(np.ndarray)  # a new view, for which JAX remembers no converted copy
    copy = empty_aligned(x.shape, run_dtype(x))
    with np.errstate(over="ignore"):  # the source's check names such a value
        copy[...] = x
    return copy

"""Bring scattered rows of a large table into a CPU's cache before they are gathered."""

import math

import jax
import numpy as np

from jaxgd._core import hardware
from jaxgd._jax.row_gathers import after_reading

_CACHE_LINE_BYTES = 64
_CACHED_TABLE_BYTES = 2**21  # a smaller table tends to stay in the cache
_SHORT_ROW_BYTES = 256  # a longer row is gathered as quickly with no help


def after_prefetch(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`ids`, which must not be negative, once their rows of `table` are in the cache.

    XLA copies a short row number by number, which fills the processor's queue, so a gather waits
    for memory once for each row in turn. Reading only one number of each cache line first lets
    those waits overlap.
    """
    itemsize = table.dtype.itemsize
    width = math.prod(table.shape[1:])
    has_short_rows = _CACHE_LINE_BYTES < width * itemsize <= _SHORT_ROW_BYTES
    if not (has_short_rows and table.size * itemsize > _CACHED_TABLE_BYTES and hardware.on_cpu()):
        return ids
    columns = np.unravel_index(np.arange(0, width, _CACHE_LINE_BYTES // itemsize), table.shape[1:])
    numbers = table.at[(ids[:, None], *columns)].get(mode="clip", wrap_negative_indices=False)
    return after_reading(ids, numbers)

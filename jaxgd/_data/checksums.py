"""Checksums of arrays' values, whatever their kind, byte order and layout in memory.

They are part of the checkpoint format.
"""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxgd._core.trees import host_array
from jaxgd._data.table import run_dtype

WHOLE_BYTES = 2**32  # of one leaf of the data, or of one iterable
_PIECE_BYTES = 2**20
_SAMPLED_PIECES = 1024


def checksum(x: Any, dtype: Any = None, crc: int = 0, sampled: bool = False) -> int:
    """The CRC-32 of an array as `dtype`, going on from `crc`. It is read in pieces, not copied."""
    array = host_array(x)
    dtype = np.dtype(dtype or array.dtype.newbyteorder("="))
    crc = zlib.crc32(f"{dtype.name}{array.shape}".encode(), crc)
    array = np.atleast_1d(array)
    rows = max(1, _PIECE_BYTES // max(1, array[:1].size * dtype.itemsize))
    firsts: Iterable[int] = range(0, len(array), rows)
    if sampled:
        firsts = np.unique(np.linspace(0, max(0, len(array) - rows), _SAMPLED_PIECES).astype(int))
    for first in firsts:
        with np.errstate(over="ignore"):  # the data's own check names such a value
            piece = np.ascontiguousarray(array[first : first + rows], dtype)
        crc = zlib.crc32(piece.reshape(-1).view(np.uint8).data, crc)
    return crc


def of_rows(leaves: Iterable[Any], crc: int = 0) -> int:
    """One checksum for some rows of the data, as the run sees them."""
    for leaf in leaves:
        crc = checksum(leaf, run_dtype(leaf), crc)
    return crc


def is_sampled(leaf: Any) -> bool:
    """Whether a leaf of the data is too large to be read whole before each run."""
    return leaf.size * run_dtype(leaf).itemsize > WHOLE_BYTES

"""Checksums of arrays' values, whatever their kind, byte order, memory layout and sharding.

Each is a sum modulo 2**64 of the array's words, times an odd weight for each index. So shards add
up, in any process. They are part of the checkpoint format.
"""

import functools
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxgd._train.data.sparse import SparseRows
from jaxgd._train.data.table import run_dtype
from jaxgd._train.devices.lockstep import Lockstep
from jaxgd._train.devices.shards import Shards, is_split_among_processes

WHOLE_BYTES = 2**32  # of one leaf of the data, or of one iterable
_PIECE_BYTES = 2**20
_SAMPLED_PIECES = 1024
_WORDS = 2**64


class Checksum(NamedTuple):
    """Of some arrays in turn. Those that are split among processes are summed apart."""

    whole: int = 0
    share: int | None = None
    arrays: int = 0

    def add(self, x: Any, dtype: Any = None, sampled: bool = False) -> "Checksum":
        """With one more array, read as `dtype` in pieces and not copied."""
        if isinstance(x, SparseRows):
            return functools.reduce(lambda total, part: total.add(*part), x.parts(), self)
        shards, weight = Shards.of(x), int(_weights(0, self.arrays, 1)[0])
        dtype = np.dtype(dtype or shards.dtype.newbyteorder("="))
        whole = self.whole + weight * zlib.crc32(f"{dtype.name}{shards.shape}".encode())
        if not is_split_among_processes(x):
            whole += weight * _weighted_sum(shards, shards.parts, dtype, sampled)
            return Checksum(whole % _WORDS, self.share, self.arrays + 1)
        own = [part for part in shards.parts if part.is_first]
        share = (self.share or 0) + weight * _weighted_sum(shards, own, dtype, sampled)
        return Checksum(whole % _WORDS, share % _WORDS, self.arrays + 1)

    def add_rows(self, leaves: Iterable[Any]) -> "Checksum":
        """With some rows of the data, as the run sees them."""
        return functools.reduce(lambda total, x: total.add(x, run_dtype(x)), leaves, self)

    def total(self, lockstep: Lockstep) -> int:
        """If an array was split among processes, all of them must ask."""
        shares = 0 if self.share is None else lockstep.total(self.share)
        return (self.whole + shares) % _WORDS


def is_sampled(leaf: Any) -> bool:
    """Whether a leaf of the data is too large to be read whole before each run."""
    return not isinstance(leaf, SparseRows) and leaf.size * run_dtype(leaf).itemsize > WHOLE_BYTES


def _weighted_sum(shards: Shards, parts: list[Any], dtype: Any, sampled: bool) -> int:
    length, *row_shape = shards.shape or (1,)
    rows = max(1, _PIECE_BYTES // max(1, int(np.prod(row_shape)) * dtype.itemsize))
    firsts: Any = range(0, length, rows)
    if sampled:
        firsts = np.unique(np.linspace(0, max(0, length - rows), _SAMPLED_PIECES).astype(int))
    word = np.dtype(f"u{min(4, dtype.itemsize)}")  # two changes of a top bit must not cancel
    total = 0
    for part in parts:
        if not (values := np.atleast_1d(part.read())).size:
            continue
        top, *corner = part.corner or (0,)
        spans = zip([*corner, 0], [*values.shape[1:], dtype.itemsize // word.itemsize], strict=True)
        across = functools.reduce(np.outer, (_weights(i, *x) for i, x in enumerate(spans, 2)))
        for first in firsts:
            lo, hi = max(first, top), min(first + rows, top + len(values))
            if lo < hi:
                with np.errstate(over="ignore"):  # the data's own check names such a value
                    piece = np.ascontiguousarray(values[lo - top : hi - top], dtype)
                sums = np.einsum("ij,j->i", piece.reshape(hi - lo, -1).view(word), across.ravel())
                total += int(sums @ _weights(1, int(lo), int(hi - lo)))
    return total


@functools.lru_cache(32)
def _weights(axis: int, first: int, count: int) -> np.ndarray:
    index = np.arange(first + 1, first + 1 + count, dtype=np.uint64)
    x = (index + (axis << 48)) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 31)) * 0xBF58476D1CE4E5B9
    return x ^ (x >> 29) | 1

"""Checksums of arrays' values, whatever their kind, byte order, memory layout and sharding.

Each is a sum modulo 2**64 of the array's words, times an odd weight for each index. So shards add
up, in any process. They are part of the checkpoint format.
"""

import functools
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxgd._core.shards import Shard, Shards, is_split_among_processes
from jaxgd._core.trees import Array
from jaxgd._train.data.sparse import SparseRows
from jaxgd._train.data.values import Leaf, run_dtype
from jaxgd._train.devices.lockstep import Lockstep

WHOLE_BYTES = 2**32  # of one leaf of the data, or of one iterable
_PIECE_BYTES = 2**20
_SAMPLED_PIECES = 1024
_WORDS = 2**64


class Checksum(NamedTuple):
    """A checksum of a sequence of arrays.

    Attributes:
        whole: The sum over the arrays that each process has whole.
        share: This process's part of the sum over the others, if there are any.
        arrays: How many have been added.
    """

    whole: int = 0
    share: int | None = None
    arrays: int = 0

    def add(
        self, x: Leaf | Array, dtype: DTypeLike | None = None, sampled: bool = False
    ) -> "Checksum":
        """The checksum with one more array, which is read as `dtype` in pieces and not copied."""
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

    def add_rows(self, leaves: Iterable[Leaf]) -> "Checksum":
        """The checksum with some leaves of the data, in the run's precision."""
        return functools.reduce(lambda total, x: total.add(x, run_dtype(x)), leaves, self)

    def total(self, lockstep: Lockstep) -> int:
        """The checksum as one number. If an array was split among processes, all must ask."""
        shares = 0 if self.share is None else lockstep.total(self.share)
        return (self.whole + shares) % _WORDS


def is_sampled(leaf: Leaf) -> bool:
    """Whether a leaf of the data is too large to be read whole before each run."""
    return not isinstance(leaf, SparseRows) and leaf.size * run_dtype(leaf).itemsize > WHOLE_BYTES


def _weighted_sum(shards: Shards, parts: list[Shard], dtype: np.dtype, sampled: bool) -> int:
    """The weighted sum of the words in some `parts` of an array, or in a sample of its rows."""
    length, *row_shape = shards.shape or (1,)
    piece_rows = max(1, _PIECE_BYTES // max(1, math.prod(row_shape) * dtype.itemsize))
    starts: Sequence[int] = range(0, length, piece_rows)
    if sampled:
        spaced = np.linspace(0, max(0, length - piece_rows), _SAMPLED_PIECES)
        starts = np.unique(spaced.astype(int)).tolist()
    word = np.dtype(f"u{min(4, dtype.itemsize)}")  # two changes of a top bit must not cancel
    total = 0
    for part in parts:
        if not (values := np.atleast_1d(part.read())).size:
            continue
        top, *corner = part.corner or (0,)
        # A number's words count as one more axis.
        spans = zip([*corner, 0], [*values.shape[1:], dtype.itemsize // word.itemsize], strict=True)
        by_axis = (_weights(axis, *span) for axis, span in enumerate(spans, 2))
        within_row = functools.reduce(np.outer, by_axis).ravel()
        for start in starts:
            first, stop = max(start, top), min(start + piece_rows, top + len(values))
            if first < stop:
                with np.errstate(over="ignore"):  # the data's own check names such a value
                    piece = np.ascontiguousarray(values[first - top : stop - top], dtype)
                sums = np.einsum("ij,j->i", piece.reshape(stop - first, -1).view(word), within_row)
                total += int(sums @ _weights(1, first, stop - first))
    return total


@functools.lru_cache(32)
def _weights(axis: int, first: int, count: int) -> np.ndarray:
    """Odd hashes of `count` indices from `first` on. Axis 0 is that of the arrays, 1 of rows."""
    index = np.arange(first + 1, first + 1 + count, dtype=np.uint64)
    x = (index + (axis << 48)) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 31)) * 0xBF58476D1CE4E5B9
    return x ^ (x >> 29) | 1

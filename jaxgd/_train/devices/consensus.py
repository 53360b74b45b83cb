"""Check that all processes make the same call, and read their shares of the same batches."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar
from zlib import crc32

import jax

from jaxgd._core.shards import is_split_among_processes
from jaxgd._core.trees import PyTree, is_inexact
from jaxgd._train.data.block import Block
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.lockstep import Ballot, Lockstep

MaybeBlock = TypeVar("MaybeBlock", bound=Block | None)

_BLOCK = "a block of data"
_COUNT, _FIRST, _SHAPES, _CHECKSUMS = range(4)  # the columns of a vote on a block


class _Pending(NamedTuple):
    """What a source gave, and the vote on it. After its last block, a source gives neither."""

    ballot: Ballot
    block: Block | None = None
    error: Exception | None = None


def check_alike(
    lockstep: Lockstep, options: Mapping[str, object], arrays: Mapping[str, PyTree]
) -> None:
    """Refuse options and arrays, by name, that differ between the processes.

    Other options would leave processes waiting, and other copies of an array would drift apart.
    """

    def checksum(tree: PyTree) -> int:
        leaves = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) or is_inexact(x))
        copies = (x for x in leaves if not is_split_among_processes(x))
        return functools.reduce(Checksum.add, copies, Checksum()).whole

    given = {**options, **{name: checksum(tree) for name, tree in arrays.items()}}
    hashes = (crc32(repr(x).encode()) % 2**31 for x in given.values())
    votes = lockstep.vote(*hashes, tag="the call")
    if names := [name for name, x in zip(given, votes.T, strict=True) if (x != x[0]).any()]:
        raise ValueError(f"the processes differ in {'; '.join(names)}. Give each the same.")


def agreed(lockstep: Lockstep, blocks: Iterable[MaybeBlock]) -> Iterator[MaybeBlock | Block]:
    """The same blocks, each once all processes have found that theirs match it."""
    return _agreed(lockstep, blocks) if lockstep.size > 1 else iter(blocks)


def _agreed(lockstep: Lockstep, blocks: Iterable[Block | None]) -> Iterator[Block]:
    votes = _votes_on(lockstep, blocks)
    pending = next(votes)
    while (block := _counted(lockstep, pending)) is not None:
        # The next vote is queued before this block's steps, so counting it idles no device.
        pending = next(votes)
        yield block


def _votes_on(lockstep: Lockstep, blocks: Iterable[Block | None]) -> Iterator[_Pending]:
    """Begin a vote on each block's steps, shapes and checksums, and on the end or an error."""
    try:
        for block in filter(None, blocks):
            shapes = crc32(repr(block.batches.shapes(block.size)).encode())
            sums = (x % 2**31 for x in (shapes, *block.checksums))
            yield _Pending(lockstep.cast(block.count, block.first, *sums, tag=_BLOCK), block)
    except Exception as error:
        yield _Pending(lockstep.cast(failed=True), error=error)
    else:
        yield _Pending(lockstep.cast(0, -1, tag=_BLOCK))


def _counted(lockstep: Lockstep, pending: _Pending) -> Block | None:
    """The steps of a block that all processes have, or `None` at the end of the data."""
    votes = lockstep.count(pending.ballot, pending.error)
    layouts, checksums = votes[:, [_FIRST, _SHAPES]], votes[:, _CHECKSUMS:]
    if (layouts != layouts[0]).any():
        raise ValueError(
            "the processes' data differ in the number or the shape of their batches; "
            "every process must have as many, and of the same shapes"
        )
    if ((checksums != 0) & (checksums != checksums.max(axis=0))).any():
        raise ValueError(
            "the processes' data differ in their values. Give every process the same whole arrays "
            "or batches, of which each takes its share. If each has rows of its own, join them "
            "with jax.make_array_from_process_local_data."
        )
    if pending.block is None:
        return None
    # Where a source ended early, the next vote says why.
    return dataclasses.replace(pending.block, count=int(votes[:, _COUNT].min()))

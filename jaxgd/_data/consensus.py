"""Pass on a block once every process is known to have read its share of the same batches."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any
from zlib import crc32

from jaxgd._data.block import Block
from jaxgd._data.lockstep import Lockstep

_Ballot = tuple[Block | Exception | None, Any]  # `None` follows the last block


def agreed(lockstep: Lockstep, blocks: Iterable[Block | None]) -> Iterator[Any]:
    return _agreed(lockstep, blocks) if lockstep.size > 1 else iter(blocks)


def _agreed(lockstep: Lockstep, blocks: Iterable[Block | None]) -> Iterator[Block]:
    ballots = _ballots(lockstep, blocks)
    pending = next(ballots)
    while (block := _counted(lockstep, *pending)) is not None:
        # The next vote is queued before this block's steps, so counting it idles no device.
        pending = next(ballots)
        yield block


def _ballots(lockstep: Lockstep, blocks: Iterable[Block | None]) -> Iterator[_Ballot]:
    """Each outcome, with a vote under way on its steps, first step, shapes and checksums."""
    try:
        for block in filter(None, blocks):
            shapes = crc32(repr(block.batches.shapes(block.size)).encode())
            sums = (x % 2**31 for x in (shapes, *block.checksums))
            yield block, lockstep.cast(block.count, block.first, *sums)
    except Exception as error:
        yield error, lockstep.cast(failed=True)
    else:
        yield None, lockstep.cast(0, -1)


def _counted(lockstep: Lockstep, outcome: Any, ballot: Any) -> Block | None:
    votes = lockstep.count(ballot, outcome if isinstance(outcome, Exception) else None)
    counts, places, checksums = votes[:, 0], votes[:, 1:3], votes[:, 3:]
    if (places != places[0]).any():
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
    # Where a source ended early, the next vote says why.
    return None if outcome is None else dataclasses.replace(outcome, count=int(counts.min()))

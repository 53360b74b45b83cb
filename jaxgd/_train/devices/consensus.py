"""Check that all processes make the same call, and read their shares of the same batches."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any
from zlib import crc32

import jax

from jaxgd._core.trees import PyTree, is_inexact
from jaxgd._train.data.block import Block
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.lockstep import Lockstep
from jaxgd._train.devices.shards import is_split_among_processes

_Ballot = tuple[Block | Exception | None, Any]  # `None` follows the last block


def check_alike(lockstep: Lockstep, options: dict[str, Any], arrays: dict[str, PyTree]) -> None:
    """Other options would leave processes waiting, and other copies of an array drift apart."""

    def checksum(tree: PyTree) -> int:
        leaves = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) or is_inexact(x))
        copies = (x for x in leaves if not is_split_among_processes(x))
        return functools.reduce(Checksum.add, copies, Checksum()).whole

    given = options | {name: checksum(tree) for name, tree in arrays.items()}
    votes = lockstep.vote(
        *(crc32(repr(x).encode()) % 2**31 for x in given.values()), tag="the call"
    )
    if names := [name for name, x in zip(given, votes.T, strict=True) if (x != x[0]).any()]:
        raise ValueError(f"the processes differ in {'; '.join(names)}. Give each the same.")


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
            yield block, lockstep.cast(block.count, block.first, *sums, tag="a block of data")
    except Exception as error:
        yield error, lockstep.cast(failed=True)
    else:
        yield None, lockstep.cast(0, -1, tag="a block of data")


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

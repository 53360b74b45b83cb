"""Make an error in one process an error in all of them, since the others would wait for ever."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any
from zlib import crc32

import jax
import numpy as np

from jaxgd._data.block import MAX_CHECKSUMS, Block
from jaxgd._data.placement import Placement

_Outcome = Block | Exception | None  # `None` follows the last block


@contextlib.contextmanager
def failing_together(placement: Placement) -> Iterator[None]:
    """For work that needs no other process. Each waits for the rest at the block's end."""
    try:
        yield
    except BaseException:
        placement.gather([True])
        raise
    _raise_for_others(placement, placement.gather([False])[:, 0])


def agreed(placement: Placement, blocks: Iterable[Block | None]) -> Iterator[Any]:
    """The same blocks, each once every process is known to have read its share."""
    return _agreed(placement, blocks) if placement.spans_processes else iter(blocks)


def _agreed(placement: Placement, blocks: Iterable[Block | None]) -> Iterator[Block]:
    ballots = _ballots(placement, blocks)
    pending = next(ballots)
    while (block := _counted(placement, *pending)) is not None:
        # The next vote is queued before this block's steps, so counting it idles no device.
        pending = next(ballots)
        yield block


def _counted(placement: Placement, outcome: _Outcome, vote: jax.Array) -> Block | None:
    """The steps of a block that every process has, or `None` at the end of the data."""
    votes = np.asarray(vote)
    failed, counts, places = votes[:, 0], votes[:, 1], votes[:, 2:4]
    if isinstance(outcome, Exception):
        raise outcome
    _raise_for_others(placement, failed)
    if (places != places[0]).any():
        raise ValueError(
            "the processes' data differ in the number or the shape of their batches; "
            "give every process the same batches"
        )
    checksums = votes[:, 4:]
    if ((checksums != 0) & (checksums != checksums.max(axis=0))).any():
        raise ValueError(
            "the processes' data differ in their values. Each process takes its own share of the "
            "rows, so give every process the same whole arrays or batches: do not split the data "
            "by host, and give a loader the same seed on each."
        )
    # Where a source ended early, the next vote says why.
    return None if outcome is None else dataclasses.replace(outcome, count=int(counts.min()))


def _ballots(
    placement: Placement, blocks: Iterable[Block | None]
) -> Iterator[tuple[_Outcome, jax.Array]]:
    """Each outcome, with a vote under way of (failed, steps, first step, shapes, checksums)."""

    def vote(*numbers: int) -> jax.Array:
        return placement.start_gather([*numbers] + [0] * (4 + MAX_CHECKSUMS - len(numbers)))

    try:
        for block in filter(None, blocks):
            shapes = crc32(repr(block.batches.shapes(block.size)).encode()) // 2
            checksums = (x // 2 for x in block.checksums)  # votes are int32
            yield block, vote(False, block.count, block.first, shapes, *checksums)
    except Exception as error:
        yield error, vote(True)
    else:
        yield None, vote(False, 0, -1)


def _raise_for_others(placement: Placement, failed: np.ndarray) -> None:
    if placement.mesh is not None and failed.any():
        process = placement.mesh.devices[failed.argmax()].process_index
        raise RuntimeError(f"the run stopped for an error in process {process}, which raises it")

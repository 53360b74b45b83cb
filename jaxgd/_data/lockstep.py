"""Make an error in one process an error in all of them, since the others would wait for ever."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxgd._data.block import Block
from jaxgd._data.placement import Placement


@contextlib.contextmanager
def failing_together(placement: Placement) -> Iterator[None]:
    """For work that needs no other process. None leaves the `with` block before all have."""
    try:
        yield
    except Exception:
        placement.gather([True])
        raise
    _raise_for_others(placement, placement.gather([False])[:, 0])


def agreed(placement: Placement, blocks: Iterable[Block | None]) -> Iterator[Any]:
    """The same blocks, each once every process is known to have read its share."""
    return _agreed(placement, blocks) if placement.spans_processes else iter(blocks)


def _agreed(placement: Placement, blocks: Iterable[Block | None]) -> Iterator[Block]:
    ballots = _ballots(placement, blocks)
    pending = next(ballots)
    while (block := _carried(placement, *pending)) is not None:
        # The next vote is queued before this block's steps, so counting it idles no device.
        pending = next(ballots)
        yield block


def _carried(placement: Placement, outcome: Block | Exception | None, vote: Any) -> Block | None:
    votes = np.asarray(vote)
    if isinstance(outcome, Exception):
        raise outcome
    _raise_for_others(placement, votes[:, 0])
    if (votes != votes[0]).any():
        raise ValueError(
            "the processes' data differ in the number or the size of their batches; "
            "give every process the same batches"
        )
    return outcome


def _ballots(placement: Placement, blocks: Iterable[Block | None]) -> Iterator[tuple[Any, Any]]:
    """Each block, then the error or `None`, with a vote of (failed, steps, rows) under way."""
    try:
        for block in filter(None, blocks):
            yield block, placement.start_gather([False, block.count, block.size])
    except Exception as error:
        yield error, placement.start_gather([True, 0, 0])
    else:
        yield None, placement.start_gather([False, -1, 0])


def _raise_for_others(placement: Placement, failed: np.ndarray) -> None:
    if placement.mesh is not None and failed.any():
        process = placement.mesh.devices[failed.argmax()].process_index
        raise RuntimeError(f"the run stopped for an error in process {process}, which raises it")

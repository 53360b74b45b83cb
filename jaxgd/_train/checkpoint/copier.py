"""Copy a checkpoint's arrays to the host, so that steps may go on while it is written."""

import dataclasses
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from jaxgd._core import memory
from jaxgd._core.shards import Shard, Shards
from jaxgd._train.checkpoint.files import Checkpoint, is_written_by
from jaxgd._train.stepper import Stepper

_SHARE = 0.25  # of the free memory, at most: a host's other processes copy at the same moment
_SMALL_BYTES = 2**24  # a copy of up to this size needs neither a check nor preparation

Place: TypeAlias = tuple[str, tuple[int, ...], tuple[int, ...]]  # a name, a corner and a shape


class Copier:
    """Makes a run's copies. Each may overwrite the last, which must be on the disk by then."""

    def __init__(self) -> None:
        self._buffers: Future[dict[Place, np.ndarray]] | None = None

    def prepare(self, stepper: Stepper, checkpoint: Checkpoint) -> None:
        """Set memory aside, on another thread, for copies of checkpoints like this one.

        The first write to new memory takes several times as long as the copy itself.
        """
        arrays = _own_parts(stepper, checkpoint)
        is_large = stepper.placement.hardware.is_host and _bytes_to_copy(arrays) > _SMALL_BYTES
        if not (is_large and _has_room(stepper, arrays)):
            return
        dtypes = {
            (name, part.corner, part.shape): x.dtype
            for name, x in arrays.items()
            if not x.is_copy
            for part in x.parts
        }
        thread = ThreadPoolExecutor(1)
        self._buffers = thread.submit(_touched, dtypes)
        thread.shutdown(wait=False)

    def copy(self, stepper: Stepper, checkpoint: Checkpoint) -> Checkpoint | None:
        """The parts that this process writes, on the host, or `None` if memory is too short."""
        arrays = _own_parts(stepper, checkpoint)
        buffers = self._buffers.result() if self._buffers else {}
        if not _has_room(stepper, arrays, set_aside=sum(x.nbytes for x in buffers.values())):
            return None

        def copied(name: str, x: Shards) -> Shards:
            places = [(name, part.corner, part.shape) for part in x.parts]
            if x.is_copy or not all(place in buffers for place in places):
                return x.on_host()
            parts = [_into(buffers[at], part) for at, part in zip(places, x.parts, strict=True)]
            return dataclasses.replace(x, parts=parts)

        copies = {name: copied(name, x) for name, x in arrays.items()}
        return dataclasses.replace(checkpoint, arrays=copies)


def _own_parts(stepper: Stepper, checkpoint: Checkpoint) -> dict[str, Shards]:
    rank = stepper.placement.lockstep.rank
    return {
        name: dataclasses.replace(x, parts=[p for p in x.parts if is_written_by(rank, p, x)])
        for name, x in checkpoint.arrays.items()
    }


def _bytes_to_copy(arrays: dict[str, Shards]) -> int:
    return sum(x.own_bytes for x in arrays.values() if not x.is_copy)


def _has_room(stepper: Stepper, arrays: dict[str, Shards], set_aside: int = 0) -> bool:
    """Whether the host should hold a second copy of what the next steps will change."""
    if (size := _bytes_to_copy(arrays) - set_aside) <= _SMALL_BYTES:
        return True
    # Row-sparse steps are chosen for tables so large that the memory may hold little else.
    if stepper.placement.hardware.is_host and stepper.outcome.written_rows:
        return False
    return size <= _SHARE * _free_bytes()


def _free_bytes() -> int:
    """The memory that is left on this host, and within any limit on this process."""
    import psutil

    within_limit = memory.host_bytes() - psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available, within_limit)


def _touched(dtypes: dict[Place, np.dtype]) -> dict[Place, np.ndarray]:
    buffers = {place: np.empty(place[-1], dtype) for place, dtype in dtypes.items()}
    for x in buffers.values():
        x.reshape(-1).view(np.uint8).fill(0)
    return buffers


def _into(buffer: np.ndarray, part: Shard) -> Shard:
    np.copyto(buffer, part.read(), casting="no")
    return part._replace(read=lambda: buffer)

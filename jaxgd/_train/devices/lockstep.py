"""Votes among the processes of a run. An error in one must end them all, or the rest would wait."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

VOTE_NUMBERS = 20
_FAILED, _TAG, _FIRST_NUMBER = range(3)  # the columns of a ballot


class Ballot(NamedTuple):
    """A vote that is under way: what it is about, and a row for each device."""

    tag: str
    rows: jax.Array | np.ndarray


class Lockstep:
    """The processes that share a mesh, and the votes by which they exchange a few integers.

    All must vote in the same order. Each vote has a `tag` that says what it is about, so
    processes that have fallen out of step get an error instead of each other's numbers. Every vote
    has the same shape, so a process that fails can answer whichever comes next.

    Attributes:
        size: The number of processes.
        rank: This one's number. Rank 0 has the first device. It logs, shows the progress and owns
            the checkpoint folder.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        self._mesh = mesh if mesh is not None and mesh.is_multi_process else None
        owners = [] if self._mesh is None else [x.process_index for x in self._mesh.devices.flat]
        self._processes = list(dict.fromkeys(owners)) or [jax.process_index()]
        self._first_devices = [owners.index(x) for x in self._processes] if owners else [0]
        self._announced = 0  # the `id` of the error that all processes have heard of
        self.size = len(self._processes)
        self.rank = self._processes.index(jax.process_index())

    def vote(self, *numbers: int, tag: str = "") -> np.ndarray:
        """Each process's `numbers`, which fit int32, in a row for each rank."""
        return self.count(self.cast(*numbers, tag=tag))[:, : len(numbers)]

    def cast(self, *numbers: int, tag: str = "", failed: bool = False) -> Ballot:
        """Queue a vote on the devices without waiting for it. `count` gives its outcome."""
        mine = np.zeros((1, _FIRST_NUMBER + VOTE_NUMBERS), np.int32)
        mine[0, : _FIRST_NUMBER + len(numbers)] = failed, zlib.crc32(tag.encode()) >> 1, *numbers
        if (mesh := self._mesh) is None:
            return Ballot(tag, mine)
        by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        spread = jax.make_array_from_callback((mesh.size, mine.size), by_device, lambda _: mine)
        gather = jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))
        return Ballot(tag, gather(spread))

    def count(self, ballot: Ballot, own_error: BaseException | None = None) -> np.ndarray:
        """The votes, in a row for each rank. If any process failed or is out of step, all raise."""
        votes = np.asarray(ballot.rows)[self._first_devices]
        has_failed, is_astray = votes[:, _FAILED], votes[:, _TAG] != votes[self.rank, _TAG]
        if has_failed.any():
            error = own_error or RuntimeError(
                f"the run stopped for an error in process {self._processes[has_failed.argmax()]}, "
                "which raises it"
            )
        elif is_astray.any():
            error = RuntimeError(
                f"the processes are out of step: this one is at {ballot.tag!r}, and process "
                f"{self._processes[is_astray.argmax()]} is elsewhere. Each must make the same "
                "calls, with the same options, in the same order."
            )
        else:
            return votes[:, _FIRST_NUMBER:]
        self._announced = id(error)
        raise error

    def total(self, number: int) -> int:
        """The sum of each process's `number`, modulo 2**64."""
        words = self.vote(*np.array([number], np.uint64).view(np.int32), tag="a checksum")
        return int(np.ascontiguousarray(words).view(np.uint64).sum())

    @contextlib.contextmanager
    def failing_together(self, tag: str = "the end of a call") -> Iterator[None]:
        """A block in which one process's error is raised in all. It ends in a vote.

        Inside it, any other work across processes must directly follow a vote.
        """
        try:
            yield
        except BaseException as error:
            if id(error) != self._announced:
                np.asarray(self.cast(failed=True).rows)
                self._announced = id(error)
            raise
        self.vote(tag=tag)


def _identity(x: jax.Array) -> jax.Array:
    return x

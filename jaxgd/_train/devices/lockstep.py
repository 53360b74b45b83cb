"""Votes among the processes of a run. An error in one must end them all, or the rest would wait."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

VOTE_NUMBERS = 20


class Lockstep:
    """Every vote has the same shape, so a process that fails can answer whichever comes next."""

    def __init__(self, mesh: Mesh | None) -> None:
        self._mesh = mesh if mesh is not None and mesh.is_multi_process else None
        owners = [] if self._mesh is None else [x.process_index for x in self._mesh.devices.flat]
        self._processes = list(dict.fromkeys(owners)) or [jax.process_index()]
        self._first_devices = [owners.index(x) for x in self._processes] if owners else [0]
        self._announced = 0  # the `id` of the error that all processes have heard of
        self.size = len(self._processes)
        # Rank 0 has the first device. It logs, shows the progress and owns the checkpoint folder.
        self.rank = self._processes.index(jax.process_index())

    def vote(self, *numbers: int) -> np.ndarray:
        """Each process's `numbers`, which fit int32, in a row for each rank."""
        return self.count(self.cast(*numbers))[:, : len(numbers)]

    def cast(self, *numbers: int, failed: bool = False) -> Any:
        """A ballot, which is queued on the devices and not waited for."""
        mine = np.zeros((1, 1 + VOTE_NUMBERS), np.int32)
        mine[0, : 1 + len(numbers)] = failed, *numbers
        if (mesh := self._mesh) is None:
            return mine
        by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        spread = jax.make_array_from_callback((mesh.size, mine.size), by_device, lambda _: mine)
        return jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))(spread)

    def count(self, ballot: Any, own_error: BaseException | None = None) -> np.ndarray:
        """The votes, or an error if any process has failed."""
        votes = np.asarray(ballot)[self._first_devices]
        if votes[:, 0].any():
            process = self._processes[votes[:, 0].argmax()]
            error = own_error or RuntimeError(
                f"the run stopped for an error in process {process}, which raises it"
            )
            self._announced = id(error)
            raise error
        return votes[:, 1:]

    def total(self, number: int) -> int:
        """The sum of each process's `number`, modulo 2**64."""
        words = self.vote(*np.array([number], np.uint64).view(np.int32))
        return int(np.ascontiguousarray(words).view(np.uint64).sum())

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """The block ends in a vote. Inside it, any work across processes must follow one."""
        try:
            yield
        except BaseException as error:
            if id(error) != self._announced:
                np.asarray(self.cast(failed=True))
                self._announced = id(error)
            raise
        self.vote()


def _identity(x: jax.Array) -> jax.Array:
    return x

"""When an eager run saves itself, and whether from a copy of its state."""

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

from jaxgd._core import memory
from jaxgd._core.shards import Shards
from jaxgd._core.trees import PyTree
from jaxgd._train.checkpoint import files as checkpoint_files
from jaxgd._train.checkpoint.contents import pack
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.checkpoint.folder import CheckpointFolder
from jaxgd._train.checkpoint.identity import Identity
from jaxgd._train.checkpoint.resuming import resumed_run
from jaxgd._train.data.source import Source
from jaxgd._train.observers import Observer
from jaxgd._train.progress import Progress
from jaxgd._train.run import Run
from jaxgd._train.settings import Settings
from jaxgd._train.stepper import Stepper

SAVE_SECONDS = 60.0
_SAVING_SHARE = 0.05  # of the run's time, at most
_COPY_SHARE = 0.25  # of the free memory, at most: a host's other processes copy at the same moment
_SMALL_COPY_BYTES = 2**24


class _Moment(NamedTuple):
    """All that can change between two saves of one run."""

    step: int
    epoch: int
    validations: int
    is_closed: bool

    @classmethod
    def of(cls, progress: Progress) -> "_Moment":
        count = len(progress.validations.steps)
        return cls(progress.step, progress.epoch, count, is_closed=bool(progress.closing))


class Saver(Observer):
    """Saves a run every `checkpoint_every` steps, or else by the first process's clock.

    Such a save goes on in the background. Only one is under way at a time.

    Args:
        identity: Gives the run's `Identity`, which is computed on its first call.
        sources: Under "data", and under "validation" if there is any.
    """

    def __init__(
        self,
        folder: CheckpointFolder,
        settings: Settings,
        identity: Callable[[], Identity],
        sources: dict[str, Source],
    ) -> None:
        self._folder, self._settings, self._identity = folder, settings, identity
        self._sources, self.period = sources, settings.checkpoint_every
        self._due_at = time.monotonic() + SAVE_SECONDS
        self._interval = SAVE_SECONDS
        self._saved: _Moment | None = None
        self._begun: _Moment | None = None

    def observe(self, run: Run) -> None:
        if step := run.progress.step:
            self._identity()  # before the caller can change what the loss captures
        self._finish(waits=False)
        is_time = not self._folder.is_saving and time.monotonic() > self._due_at
        is_due = step % self.period == 0 if self.period else is_time
        votes = run.stepper.placement.lockstep.vote(is_due, tag="whether to save")
        if votes[0, 0] and not run.is_at_budget:
            self._begin(run, goes_on=True)

    def save(self, run: Run) -> None:
        """Save the run, and wait until that is whole. Every process must call it."""
        self._begin(run, goes_on=False)
        self.wait()

    def wait(self) -> None:
        """Wait until any save that is under way is whole. Every process must call it."""
        self._finish(waits=True)

    def _finish(self, waits: bool) -> None:
        if self._folder.finish_save(waits):
            self._saved, self._due_at = self._begun, time.monotonic() + self._interval

    def _begin(self, run: Run, goes_on: bool) -> None:
        """Start a save, unless the run is saved already or has blown up."""
        self.wait()
        progress, lockstep = run.progress, run.stepper.placement.lockstep
        if not progress.records.used or self._saved == _Moment.of(progress) or run.rise().blown_up:
            return
        began = time.monotonic()
        loaders = [] if progress.position is None else [progress.position.to_json(lockstep)]
        checkpoint = dataclasses.replace(pack(run.stepper, run.state, progress), loaders=loaders)
        checkpoint.description.update(
            identity=dataclasses.asdict(self._identity()),
            last_batch=self._settings.last_batch,
            first_batch=[x.shape for x in self._sources["data"].batch_shapes],
        )
        if is_copy := goes_on and _has_room_to_copy(run.stepper, checkpoint):
            checkpoint = _copy_of(checkpoint, lockstep.rank)
        self._folder.begin_save(progress.step, checkpoint, is_copy)
        self._begun = _Moment.of(progress)
        self._interval = max(SAVE_SECONDS, (time.monotonic() - began) / _SAVING_SHARE)

    def resume(self, saved: Checkpoint, stepper: Stepper, start: PyTree) -> Run:
        """The run that goes on from `saved`, which then counts as its last save."""
        run = resumed_run(
            saved,
            self._folder.path,
            stepper,
            self._settings,
            identity=self._identity(),
            sources=self._sources,
            start=start,
        )
        self._saved = _Moment.of(run.progress)
        return run


def _has_room_to_copy(stepper: Stepper, checkpoint: Checkpoint) -> bool:
    """Whether the host should hold a second copy of what the next steps will change."""
    size = sum(x.own_bytes for x in checkpoint.arrays.values() if not x.is_copy)
    if size <= _SMALL_COPY_BYTES:
        return True
    # Row-sparse steps are chosen for tables so large that the memory may hold little else.
    if stepper.placement.hardware.is_host and stepper.outcome.written_rows:
        return False
    return size <= _COPY_SHARE * _free_bytes()


def _free_bytes() -> int:
    """The memory that is left on this host, and within any limit on this process."""
    import psutil

    within_limit = memory.host_bytes() - psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available, within_limit)


def _copy_of(checkpoint: Checkpoint, rank: int) -> Checkpoint:
    """A checkpoint whose arrays are on the host, with only the parts that this process writes."""

    def copied(x: Shards) -> Shards:
        parts = [part for part in x.parts if checkpoint_files.is_written_by(rank, part, x)]
        return dataclasses.replace(x, parts=parts).on_host()

    arrays = {name: copied(x) for name, x in checkpoint.arrays.items()}
    return dataclasses.replace(checkpoint, arrays=arrays)

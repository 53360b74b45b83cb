"""When an eager run saves itself."""

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

from jaxgd._core.trees import PyTree
from jaxgd._train.checkpoint.contents import pack
from jaxgd._train.checkpoint.copier import Copier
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
_NOTICE_SECONDS = 10.0  # before a save by the clock, memory is set aside for it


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
        self._copier, self._is_prepared = Copier(), False

    def observe(self, run: Run) -> None:
        if step := run.progress.step:
            self._identity()  # before the caller can change what the loss captures
        self._finish(waits=False)
        is_time = not self._folder.is_saving and time.monotonic() > self._due_at
        is_due = step % self.period == 0 if self.period else is_time
        votes = run.stepper.placement.lockstep.vote(is_due, tag="whether to save")
        if votes[0, 0] and not run.is_at_budget:
            self._begin(run, goes_on=True)
        elif not self._is_prepared and self._expects_a_save(run):
            self._is_prepared = True
            if self._may_copy(run):
                self._copier.prepare(run.stepper, pack(run.stepper, run.state, run.progress))

    def _may_copy(self, run: Run) -> bool:
        """A run that spares the memory of its best state would lose that gain to a copy."""
        return not (run.settings.patience and run.keeps_copies_in_files)

    def _expects_a_save(self, run: Run) -> bool:
        """Whether the run is about to be saved while it goes on."""
        if run.is_at_budget or not run.progress.records.used:
            return False
        if next_save := self.next_pause(run.progress.step):
            return next_save < run.settings.steps
        return time.monotonic() > self._due_at - _NOTICE_SECONDS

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
        copy = (
            self._copier.copy(run.stepper, checkpoint) if goes_on and self._may_copy(run) else None
        )
        self._folder.begin_save(progress.step, copy or checkpoint, is_copy=copy is not None)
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

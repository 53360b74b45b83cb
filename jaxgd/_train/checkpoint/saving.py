"""When an eager run saves itself."""

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

from jaxgd._core.trees import PyTree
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
        self._saved: _Moment | None = None

    def observe(self, run: Run) -> None:
        if step := run.progress.step:
            self._identity()  # before the caller can change what the loss captures
        is_due = step % self.period == 0 if self.period else time.monotonic() > self._due_at
        votes = run.stepper.placement.lockstep.vote(is_due, tag="whether to save")
        if votes[0, 0] and not run.is_at_budget:
            self.save(run)

    def save(self, run: Run) -> None:
        """Save the run, unless it is saved already or has blown up. Every process must call it."""
        progress, lockstep = run.progress, run.stepper.placement.lockstep
        if not progress.records.used or self._saved == _Moment.of(progress) or run.rise().blown_up:
            return
        began = time.monotonic()
        checkpoint = pack(run.stepper, run.state, progress)
        checkpoint.description.update(
            identity=dataclasses.asdict(self._identity()),
            last_batch=self._settings.last_batch,
            first_batch=[x.shape for x in self._sources["data"].batch_shapes],
        )
        if progress.position is not None:
            checkpoint.loaders.append(progress.position.to_json(lockstep))
        self._folder.save(progress.step, checkpoint)
        lockstep.vote(tag="the end of a save")
        self._saved, now = _Moment.of(progress), time.monotonic()
        self._due_at = now + max(SAVE_SECONDS, (now - began) / _SAVING_SHARE)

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

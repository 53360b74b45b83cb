"""Write a checkpoint on a second thread, while the run's own thread casts every vote."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

from jaxgd._train.checkpoint.files import Stage, Writing
from jaxgd._train.devices.lockstep import Lockstep


class BackgroundWrite:
    """A checkpoint on its way to the disk.

    Args:
        is_copy: Whether the checkpoint has arrays of its own. If not, they are handed to the
            operating system at once, and only the wait for the disk is in the background.

    Attributes:
        is_over: Whether the checkpoint is whole or has failed. All processes learn it at one vote.
    """

    def __init__(self, writing: Writing, lockstep: Lockstep, is_copy: bool) -> None:
        self._writing, self._lockstep = writing, lockstep
        self.is_over = False
        if not is_copy:
            next(writing)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="jaxgd-save")
        self._stage: Future[Stage] = self._thread.submit(self._write_until_vote)

    def _write_until_vote(self) -> Stage:
        return next((x for x in self._writing if x is Stage.SHARDS_WHOLE), Stage.WHOLE)

    def is_whole(self, waits: bool) -> bool:
        """Whether all processes have finished. All must ask, and one's error is raised in all."""
        while True:
            if waits:
                wait([self._stage])
            is_idle = self._stage.done()
            error = self._stage.exception() if is_idle else None
            are_idle, have_failed = self._lockstep.vote(
                is_idle, error is not None, tag="the progress of a save"
            ).T
            if have_failed.any():
                self.is_over = True
                if error is not None:
                    raise error
                self._lockstep.vote(tag="a failed save")  # raises, as the other process answers
            if not are_idle.all():
                return False
            if self._stage.result() is Stage.WHOLE:
                self.is_over = True
                return True
            self._stage = self._thread.submit(self._write_until_vote)

    def close(self) -> None:
        """Let the thread do what needs no vote, and remove any file that is still unfinished."""
        self._thread.shutdown()
        self._writing.close()

"""A folder of checkpoints: one writer at a time, and always a whole file to fall back on."""

import errno
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Self

from jaxgd._core import checks
from jaxgd._core.storage import DamagedFileError, local_path
from jaxgd._train.checkpoint import files as checkpoint_files
from jaxgd._train.checkpoint.background import BackgroundWrite
from jaxgd._train.checkpoint.files import Checkpoint, Writing
from jaxgd._train.devices.lockstep import Lockstep

if TYPE_CHECKING:
    from filelock import BaseFileLock

KEPT_BY_DEFAULT = 2
_DIGITS = "[0-9]" * 10
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class CheckpointFolder:
    """The checkpoints of one run.

    Inside a `with` block, the first process holds the folder's lock and may tidy it. Outside one,
    nothing is changed.

    Args:
        keep: How many of the newest checkpoints a save leaves. `None` is all. The default gives way
            to a larger count that the folder's run has had before.
    """

    def __init__(
        self, path: str | os.PathLike[str], lockstep: Lockstep, keep: int | None = KEPT_BY_DEFAULT
    ) -> None:
        self.path, self._lockstep, self._keep = local_path("checkpoint", path), lockstep, keep
        self._lock: BaseFileLock | None = None
        self._write: BackgroundWrite | None = None

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"checkpoint must be a folder, but {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        if self._lockstep.rank == 0:
            self._lock = _lock(self.path)
            for kind in ("step", "shards"):
                for leftover in self.path.glob(f".{kind}-*.partial"):
                    leftover.unlink()
            self._remember_how_many_stay()
        return self

    def _remember_how_many_stay(self) -> None:
        """Note a count above the default, so that a run that resumes without it deletes no more."""
        noted = list(self.path.glob(".keep-*"))
        if self._keep == KEPT_BY_DEFAULT and noted and self._files():
            count = noted[0].name.removeprefix(".keep-")
            self._keep = int(count) if count.isdecimal() else None
            return
        for note in noted:
            note.unlink()
        if self._keep is None or self._keep > KEPT_BY_DEFAULT:
            (self.path / f".keep-{self._keep or 'all'}").touch()

    def __exit__(self, *_: object) -> None:
        try:
            self._end_write()
        finally:
            if self._lock is not None:
                self._lock.release()

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or `None` in a new folder. Every process must ask.

        Outside the `with` block, a run may be saving meanwhile. What looks missing or damaged then
        counts only if the folder has not changed.
        """
        while True:
            listing = self._listing()
            found, problems = self._first_whole(list(listing))
            has_changed = (problems or found is None) and self._listing() != listing
            if not self._lockstep.vote(bool(has_changed), tag="a folder's changes").any():
                break
        if self.path in problems:
            raise checkpoint_files.not_shared(self.path)
        if found is None and problems:
            raise ValueError(
                f"{next(iter(problems.values()))}, and no earlier checkpoint is whole. "
                f"Empty {self.path} to start again."
            )
        for damaged, reason in problems.items():
            used = list(listing)[len(problems)]
            warnings.warn(f"{reason}. Resuming from {used.name}.", RuntimeWarning, stacklevel=2)
            if self._lock is not None:
                damaged.replace(damaged.with_suffix(".damaged"))
        return found

    def _first_whole(self, files: list[Path]) -> tuple[Checkpoint | None, dict[Path, str]]:
        """The first of `files` that all processes can read, and what is wrong before it."""
        lockstep = self._lockstep
        newest = _step_of(files[0]) if files else 0
        if len(set(lockstep.vote(newest, tag="the newest checkpoint")[:, 0])) > 1:
            return None, {self.path: "the processes see different files"}
        problems: dict[Path, str] = {}
        for file in files:
            try:
                found = checkpoint_files.read(file, lockstep)
            except DamagedFileError as error:
                problems[file] = str(error)
            except FileNotFoundError:
                problems[file] = f"{file} is missing"
            is_damaged, counts = lockstep.vote(
                file in problems, len(files), tag="a file's damage"
            ).T
            if not is_damaged.any():
                return found, problems
            problems.setdefault(file, f"{file} or one of its files of shards is damaged")
            if len(problems) == counts.min():  # some process has seen no older file
                break
        return None, problems

    def _listing(self) -> dict[Path, tuple[int, int] | None]:
        """Each checkpoint's main file, newest first, with what tells it from a replacement."""
        return {file: _stamp(file) for file in self._files()}

    def file_of(self, step: int) -> Path:
        """The main file of a step's checkpoint."""
        return self.path / f"step-{step:010d}.safetensors"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in order."""
        return sorted(map(_step_of, self._files()))

    def begin_save(self, step: int, checkpoint: Checkpoint, is_copy: bool) -> None:
        """Start to write the checkpoint of a step, after which older ones are deleted.

        Every process must call it, and the save before must be whole.
        """
        writing, shards = checkpoint_files.write(self.file_of(step), checkpoint, self._lockstep)

        def write_and_tidy() -> Writing:
            yield from writing
            if self._lock is not None:
                self._delete_old(step, shards)

        write = BackgroundWrite(write_and_tidy(), self._lockstep, is_copy)
        try:
            self._lockstep.vote(tag="the start of a save")
        except BaseException:  # a save that one process could not begin is under way in none
            write.close()
            raise
        self._write = write

    @property
    def is_saving(self) -> bool:
        """Whether a save has begun that is not known to be whole, or to have failed."""
        return self._write is not None

    def finish_save(self, waits: bool) -> bool:
        """Whether a save that was under way is now whole. Every process must ask.

        If it has failed, its error is raised, once.
        """
        if self._write is None:
            return False
        try:
            return self._write.is_whole(waits)
        finally:
            if self._write.is_over:
                self._end_write()

    def _end_write(self) -> None:
        write, self._write = self._write, None
        if write is not None:
            write.close()

    def _delete_old(self, step: int, shards: list[str]) -> None:
        """Delete what is not to be kept, now that `step` is saved with these files of shards."""
        files = self._files()
        kept = files[: self._keep]
        for old in files[len(kept) :]:
            old.unlink(missing_ok=True)
        earlier = set(map(_step_of, kept)) - {step}
        for old in self.path.glob(f"shards-{_DIGITS}-*.safetensors"):
            if old.name not in shards and _step_of(old) not in earlier:
                old.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        return sorted(self.path.glob(f"step-{_DIGITS}.safetensors"), reverse=True)


def kept_count(keep_checkpoints: object) -> int | None:
    """The argument of `train` as a count, or `None` for all."""
    if not isinstance(keep_checkpoints, str):
        return checks.count("keep_checkpoints", keep_checkpoints)
    if keep_checkpoints != "all":
        raise ValueError(f'keep_checkpoints must be a count or "all", got {keep_checkpoints!r}')
    return None


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def _step_of(file: Path) -> int:
    return int(file.stem.split("-")[1])


def _lock(folder: Path) -> "BaseFileLock":
    """Take the folder's lock, or refuse if another run holds it."""
    import filelock  # slow to import

    try:
        try:
            return filelock.FileLock(folder / ".lock").acquire(timeout=0).lock
        except (OSError, NotImplementedError) as error:
            if getattr(error, "errno", errno.ENOSYS) not in _NO_FLOCK:
                raise
        # Many network folders have no `flock`. There a file is the lock, and may outlive a kill.
        return filelock.SoftFileLock(folder / ".held").acquire(timeout=0).lock
    except filelock.Timeout as error:
        raise ValueError(
            f"checkpoint {folder} is in use by another run; wait, or pick another folder. "
            f"If that run was killed, delete {error.lock_file} to free the folder."
        ) from None

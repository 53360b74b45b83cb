"""A folder of checkpoints: one writer at a time, and always a whole file to fall back on."""

import errno
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Self

from jaxgd._core.storage import DamagedFileError, local_path
from jaxgd._train.checkpoint import files as checkpoint_files
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.devices.lockstep import Lockstep

if TYPE_CHECKING:
    from filelock import BaseFileLock

_KEPT_FILES = 2
_DIGITS = "[0-9]" * 10
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class CheckpointFolder:
    """The checkpoints of one run.

    Inside a `with` block, the first process holds the folder's lock and may tidy it. Outside one,
    nothing is changed.
    """

    def __init__(self, path: str | os.PathLike[str], lockstep: Lockstep) -> None:
        self.path, self._lockstep = local_path("checkpoint", path), lockstep
        self._lock: BaseFileLock | None = None

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"checkpoint must be a folder, but {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        if self._lockstep.rank == 0:
            self._lock = _lock(self.path)
            for kind in ("step", "shards"):
                for leftover in self.path.glob(f".{kind}-*.partial"):
                    leftover.unlink()
        return self

    def __exit__(self, *_: object) -> None:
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

    def save(self, step: int, checkpoint: Checkpoint) -> None:
        """Write the checkpoint of a step, and delete older ones. Every process must call it."""
        file = self.path / f"step-{step:010d}.safetensors"
        shards = checkpoint_files.write(file, checkpoint, self._lockstep)
        if self._lock is None:
            return
        files = self._files()
        for old in files[_KEPT_FILES:]:
            old.unlink()
        earlier = {_step_of(x) for x in files[:_KEPT_FILES]} - {step}
        for old in self.path.glob(f"shards-{_DIGITS}-*.safetensors"):
            if old.name not in shards and _step_of(old) not in earlier:
                old.unlink()

    def _files(self) -> list[Path]:
        return sorted(self.path.glob(f"step-{_DIGITS}.safetensors"), reverse=True)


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

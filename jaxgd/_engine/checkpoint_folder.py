"""A folder of checkpoints: one writer at a time, and always a whole file to fall back on."""

import os
import warnings
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxgd._core import storage

KIND = "checkpoint"
VERSION = 1
_KEPT_FILES = 2

Contents = tuple[dict[str, Any], dict[str, np.ndarray]]


class CheckpointFolder:
    """Only a process that `writes` locks the folder and changes it; the others read."""

    def __init__(self, path: str | os.PathLike[str], writes: bool) -> None:
        self.path, self._writes = Path(path).expanduser(), writes
        self._lock: Any = None

    def __enter__(self) -> Self:
        if not self._writes:
            return self
        import filelock

        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"checkpoint must be a folder, but {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise ValueError(
                f"checkpoint {self.path} is in use by another run; wait, or pick another folder"
            ) from None
        for leftover in self.path.glob(".step-*.partial"):
            leftover.unlink()
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            self._lock.release()

    def newest(self) -> Contents | None:
        """The newest whole checkpoint, or `None` in a new folder."""
        damaged: list[tuple[Path, Exception]] = []
        for file in self._files():
            try:
                _, description, arrays = storage.read(file, {KIND: VERSION})
            except storage.DamagedFileError as error:
                damaged.append((file, error))
                continue
            for bad, reason in damaged:
                warnings.warn(f"{reason}. Resuming from {file.name}.", RuntimeWarning, stacklevel=2)
                if self._writes:
                    bad.replace(bad.with_suffix(".damaged"))
            return description, arrays
        if damaged:
            raise ValueError(
                f"{damaged[0][1]}, and no earlier checkpoint is whole. "
                f"Empty {self.path} to start again."
            )
        return None

    def save(self, step: int, contents: Contents) -> None:
        storage.write(self.path / f"step-{step:010d}.safetensors", KIND, VERSION, *contents)
        for old in self._files()[_KEPT_FILES:]:
            old.unlink()

    def _files(self) -> list[Path]:
        return sorted(self.path.glob(f"step-{'[0-9]' * 10}.safetensors"), reverse=True)

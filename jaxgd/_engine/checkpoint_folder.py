"""A folder of checkpoints: one writer at a time, and always a whole file to fall back on."""

import errno
import os
import warnings
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxgd._core import storage

KIND = "checkpoint"
VERSION = 2
_KEPT_FILES = 2
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

Contents = tuple[dict[str, Any], dict[str, np.ndarray]]


class CheckpointFolder:
    """Only a process that `writes` locks the folder and changes it; the others read."""

    def __init__(self, path: str | os.PathLike[str], writes: bool) -> None:
        self.path, self._writes = Path(path).expanduser(), writes
        self._lock: Any = None

    def __enter__(self) -> Self:
        if not self._writes:
            return self
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"checkpoint must be a folder, but {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = _lock(self.path)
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
            for name, dtype in description.get("dtypes", {}).items():
                arrays[name] = arrays[name].view(jnp.dtype(dtype))
            return description, arrays
        if damaged:
            raise ValueError(
                f"{damaged[0][1]}, and no earlier checkpoint is whole. "
                f"Empty {self.path} to start again."
            )
        return None

    def save(self, step: int, contents: Contents) -> None:
        description, arrays = contents
        # safetensors cannot write int4 or read float8, so every such type goes as its byte.
        dtypes = {name: x.dtype.name for name, x in arrays.items() if _is_narrow(x.dtype)}
        arrays = arrays | {name: arrays[name].view(np.uint8) for name in dtypes}
        file = self.path / f"step-{step:010d}.safetensors"
        storage.write(file, KIND, VERSION, description | {"dtypes": dtypes}, arrays)
        for old in self._files()[_KEPT_FILES:]:
            old.unlink()

    def _files(self) -> list[Path]:
        return sorted(self.path.glob(f"step-{'[0-9]' * 10}.safetensors"), reverse=True)


def _lock(folder: Path) -> Any:
    import filelock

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


def _is_narrow(dtype: np.dtype) -> bool:
    return dtype.itemsize == 1 and dtype not in (np.bool_, np.int8, np.uint8)

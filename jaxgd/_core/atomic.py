"""Replace a file in one step, so that a kill or a full disk leaves the old one whole."""

import contextlib
import errno
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# How network and FUSE file systems say that they do not offer an operation.
_NOT_OFFERED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EPERM, errno.EACCES)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which is flushed to the disk and renamed to `path` if the block ends well.

    A symbolic link is followed, and a file that is replaced hands on its permissions.
    """
    target = Path(os.path.realpath(path))
    try:
        old = target.stat()
    except FileNotFoundError:
        old = None
    if old is not None and not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file")
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    mode = 0o666 if old is None else 0o600  # private until it has the old file's permissions
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old is not None:
                _copy_permissions(old, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    _flush_folder(target.parent)


def _copy_permissions(old: os.stat_result, new: Path) -> None:
    if os.name == "posix":
        # Apart, since a member of the group may set the group, and only root the owner.
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with _where_offered():
                os.chown(new, owner, group)
    with _where_offered():
        os.chmod(new, stat.S_IMODE(old.st_mode))


def _flush_folder(folder: Path) -> None:
    with _where_offered():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _where_offered() -> Iterator[None]:
    """Pass over an operation that the file system does not offer."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise

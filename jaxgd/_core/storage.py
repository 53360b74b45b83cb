"""Files of arrays with a JSON description: safetensors, versioned, checksummed and atomic."""

import contextlib
import errno
import json
import os
import stat
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

# How network and FUSE file systems say that they do not offer an operation.
_NOT_OFFERED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EPERM, errno.EACCES)

_FLOAT8 = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}


class DamagedFileError(ValueError):
    """A file is cut short, altered or not one of jaxgd's."""


def write(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    description: dict[str, Any],
    arrays: dict[str, np.ndarray],
) -> None:
    """Replace `path` in one step. After a kill or a full disk, the old file is still whole.

    A symbolic link is followed, and a file that is replaced hands on its permissions.
    """
    # safetensors writes the raw buffer, which scrambles an array that is not in C order.
    arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    text = json.dumps(description)
    header = {
        "jaxgd": kind,
        "version": str(version),
        "description": text,
        "crc32": _checksum(text, arrays),
    }
    try:
        _replace(Path(os.path.realpath(path)), safetensors.numpy.save(arrays, header))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def read(
    path: str | os.PathLike[str], newest_versions: dict[str, int]
) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    """The kind, description and arrays of a file whose kind is a key of `newest_versions`."""
    with open(path, "rb"):  # the usual errors for a missing file or a folder
        pass
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            dtypes = {name: file.get_slice(name).get_dtype() for name in file.offset_keys()}
            arrays = {name: file.get_tensor(name) for name in dtypes if dtypes[name] not in _FLOAT8}
        if len(arrays) < len(dtypes):
            arrays |= _float8_arrays(path)
        kind, version, text = header["jaxgd"], int(header["version"]), header["description"]
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged or was not saved by jaxgd ({error})") from None
    if kind not in newest_versions:
        raise ValueError(f"{path} holds a {kind}, expected a {' or '.join(newest_versions)}")
    if version > newest_versions[kind]:
        raise ValueError(
            f"{path} has format version {version}, and this jaxgd reads up to "
            f"{newest_versions[kind]}. Upgrade jaxgd to open it."
        )
    if header.get("crc32") != _checksum(text, arrays):
        raise DamagedFileError(f"{path} is damaged: its checksum does not match its content")
    return kind, json.loads(text), arrays


def _float8_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Checkpoints of format 1 may hold these, which safetensors writes but cannot give to NumPy."""
    return {
        name: np.frombuffer(x["data"], _FLOAT8[x["dtype"]]).reshape(x["shape"])
        for name, x in safetensors.deserialize(Path(path).read_bytes())
        if x["dtype"] in _FLOAT8
    }


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    crc = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name}{array.dtype.name}{array.shape}".encode(), crc)
        crc = zlib.crc32(array.ravel().view(np.uint8).data, crc)
    return f"{crc:08x}"


def _replace(target: Path, content: bytes) -> None:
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
            file.write(content)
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
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise

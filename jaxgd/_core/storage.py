"""Files of arrays with a JSON description: safetensors, versioned, checksummed and atomic."""

import json
import os
import uuid
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy


class DamagedFileError(ValueError):
    """A file is cut short, altered or not one of jaxgd's."""


def write(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    description: dict[str, Any],
    arrays: dict[str, np.ndarray],
) -> None:
    """Replace `path` in one step. After a kill or a full disk, the old file is still whole."""
    path = Path(path)
    # safetensors writes the raw buffer, which scrambles an array that is not in C order.
    arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    text = json.dumps(description)
    header = {
        "jaxgd": kind,
        "version": str(version),
        "description": text,
        "crc32": _checksum(text, arrays),
    }
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(safetensors.numpy.save(arrays, header))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
    _flush_folder(path.parent)


def read(
    path: str | os.PathLike[str], newest_versions: dict[str, int]
) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    """The kind, description and arrays of a file whose kind is a key of `newest_versions`."""
    with open(path, "rb"):  # the usual errors for a missing file or a folder
        pass
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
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


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    crc = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name}{array.dtype.name}{array.shape}".encode(), crc)
        crc = zlib.crc32(array.ravel().view(np.uint8).data, crc)
    return f"{crc:08x}"


def _flush_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""Files of arrays with a JSON description: safetensors, versioned, checksummed and atomic."""

import contextlib
import functools
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxgd._core import atomic
from jaxgd._core.encoding import SAFETENSORS_DTYPES

OPEN_CHECKPOINT = "Open a checkpoint of train with jaxgd.restore(path, like=x0)."

# safetensors refuses a header of over 100 MB, and escaping may double a description's length. A
# longer one than this is stored as an array of bytes.
DESCRIPTION_BYTES = 2**25
_DESCRIPTION_ARRAY = "__description__"

_LARGE_BYTES = 2**20  # from here on, an array is written while another thread sums it

# One slash is enough, as `pathlib` merges the two. One letter would be a drive of Windows.
_URL = re.compile(r"([a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]+:/", re.IGNORECASE)

_FLOAT8 = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}
_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}


class Lazy(NamedTuple):
    """An array that is in memory only while it is used."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    def pieces(self) -> Iterable[np.ndarray]:
        return [self.read()]


class InPieces(NamedTuple):
    """An array that is never whole in memory. `pieces` gives its numbers in row-major order."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: Callable[[], Iterable[np.ndarray]]


class OpenFile(NamedTuple):
    """A file whose arrays are not yet read. They stay readable if it is deleted or replaced.

    `verify` reads each once, and raises `DamagedFileError` if the checksum does not match.
    """

    kind: str
    description: dict[str, Any]
    arrays: dict[str, Lazy]
    verify: Callable[[], None]


class DamagedFileError(ValueError):
    """A file is cut short, altered or not one of jaxgd's."""


def local_path(name: str, path: str | os.PathLike[str]) -> Path:
    """The argument `name` as a path with `~` expanded. A URL is refused."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a path, got {path!r}")
    text = os.fsdecode(path)
    if _URL.match(text):
        raise ValueError(
            f"{name} must be a local path, got the URL {text!r}. To use a bucket, mount it "
            "(with gcsfuse or mountpoint-s3, say) and pass the mounted path."
        )
    return Path(os.path.expanduser(text))


def write(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    description: dict[str, Any],
    arrays: Mapping[str, np.ndarray | Lazy | InPieces],
) -> None:
    """Replace `path` in one step. After a kill or a full disk, the old file is still whole.

    Arrays are read in the order of their names.
    """
    with writing(path, kind, version, description, arrays):
        pass


@contextlib.contextmanager
def writing(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    description: dict[str, Any],
    arrays: Mapping[str, np.ndarray | Lazy | InPieces],
) -> Iterator[None]:
    """`write` in two parts. Entering reads the arrays, and leaving puts the file in its place."""
    path, text = local_path("path", path), json.dumps(description)
    lazy = {
        name: x if isinstance(x, Lazy | InPieces) else _lazy(np.asarray(x))
        for name, x in arrays.items()
    }
    if len(text) > DESCRIPTION_BYTES:
        lazy[_DESCRIPTION_ARRAY], text = _lazy(np.frombuffer(text.encode(), np.uint8)), ""
    metadata = {
        "jaxgd": kind,
        "version": str(version),
        "label_crc32": _label_checksum(kind, str(version)),
        "description": text,
    }
    try:
        with atomic.replacing(path) as file:
            _write_to(file, metadata, lazy)
            yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def read(
    path: str | os.PathLike[str], newest_versions: dict[str, int]
) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    """The kind, description and arrays of a file whose kind is a key of `newest_versions`."""
    file = open_lazily(path, newest_versions)
    file.verify()
    return file.kind, file.description, {name: x.read() for name, x in file.arrays.items()}


def open_lazily(path: str | os.PathLike[str], newest_versions: dict[str, int]) -> OpenFile:
    """As `read`, but only the header is read and checked so far."""
    path = local_path("path", path)
    with open(path, "rb"):  # the usual errors for a missing file or a folder
        pass
    try:
        file = safetensors.safe_open(path, framework="numpy")
        header, names = file.metadata() or {}, file.keys()
        stored = {name: _stored(path, file, name) for name in names}
        kind, version, text = header["jaxgd"], int(header["version"]), header["description"]
        description = json.loads(text or stored[_DESCRIPTION_ARRAY].read().tobytes())
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged or was not saved by jaxgd ({error})") from None
    if version > newest_versions.get(kind, -1):
        raise _unreadable(path, header, newest_versions)

    def verify() -> None:
        if header.get("crc32") != _checksum(text, stored):
            raise DamagedFileError(f"{path} is damaged: its checksum does not match its content")

    arrays = {name: x for name, x in stored.items() if name != _DESCRIPTION_ARRAY}
    return OpenFile(kind, description, arrays, verify)


def _unreadable(path: Path, header: dict[str, str], newest_versions: dict[str, int]) -> ValueError:
    """The error for a file of another kind or a later version.

    Those two labels are taken for damaged if one flipped bit explains them, and their checksum does
    not vouch for them. Files of jaxgd 0.2 and earlier have no such checksum.
    """
    kind, version = header["jaxgd"], header["version"]
    readable = (f"{x} {n + 1}" for x, newest in newest_versions.items() for n in range(newest))
    is_vouched_for = header.get("label_crc32") == _label_checksum(kind, version)
    if not is_vouched_for and any(_is_one_bit_off(f"{kind} {version}", x) for x in readable):
        return DamagedFileError(f"{path} is damaged: it claims to be a {kind} of version {version}")
    if kind not in newest_versions:
        advice = f". {OPEN_CHECKPOINT}" if kind == "checkpoint" else ""
        expected = " or ".join(newest_versions)
        return ValueError(f"{path} holds a {kind}, expected a {expected}{advice}")
    return ValueError(
        f"{path} has format version {version}, and this jaxgd reads up to "
        f"{newest_versions[kind]}. Upgrade jaxgd to open it."
    )


def _label_checksum(kind: str, version: str) -> str:
    return f"{zlib.crc32(f'{kind} {version}'.encode()):08x}"


def _is_one_bit_off(a: str, b: str) -> bool:
    return (int.from_bytes(a.encode()) ^ int.from_bytes(b.encode())).bit_count() == 1


def _lazy(x: np.ndarray) -> Lazy:
    return Lazy(x.shape, x.dtype, lambda: x)


def _stored(path: Path, file: safetensors.safe_open, name: str) -> Lazy:
    entry = file.get_slice(name)
    shape, code = tuple(entry.get_shape()), entry.get_dtype()
    if code not in _FLOAT8:
        return Lazy(shape, SAFETENSORS_DTYPES[code], functools.partial(file.get_tensor, name))
    # Checkpoints of format 1 may hold these, which safetensors cannot give to NumPy.
    content = dict(safetensors.deserialize(path.read_bytes()))[name]["data"]
    return _lazy(np.frombuffer(content, _FLOAT8[code]).reshape(shape))


def _write_to(
    file: BinaryIO, metadata: dict[str, str], arrays: Mapping[str, Lazy | InPieces]
) -> None:
    """Write safetensors one array at a time. Its own library needs them all in memory at once."""
    entries, starts, end = {}, {}, 0
    for name, x in sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize):  # aligned
        starts[name], end = end, end + math.prod(x.shape) * x.dtype.itemsize
        offsets = starts[name], end
        entries[name] = {"dtype": _CODES[x.dtype], "shape": x.shape, "data_offsets": offsets}

    def header(crc: str) -> bytes:
        text = json.dumps({"__metadata__": metadata | {"crc32": crc}, **entries}).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    header_bytes, crc = len(header("0" * 8)), zlib.crc32(metadata["description"].encode())
    with ThreadPoolExecutor(1) as other_thread:
        for name, x in sorted(arrays.items()):
            file.seek(header_bytes + starts[name])
            crc = zlib.crc32(_label(name, x), crc)
            for content in map(_bytes_of, x.pieces()):
                is_large = len(content) >= _LARGE_BYTES
                summing = other_thread.submit(zlib.crc32, content, crc) if is_large else None
                file.write(content)
                crc = summing.result() if summing else zlib.crc32(content, crc)
    file.seek(0)
    file.write(header(f"{crc:08x}"))
    file.flush()


def _checksum(text: str, arrays: dict[str, Lazy]) -> str:
    """The CRC that `_write_to` gives a description and arrays."""
    crc = zlib.crc32(text.encode())
    for name, x in sorted(arrays.items()):
        crc = zlib.crc32(_bytes_of(x.read()), zlib.crc32(_label(name, x), crc))
    return f"{crc:08x}"


def _label(name: str, x: Lazy | InPieces) -> bytes:
    return f"{name}{x.dtype.name}{x.shape}".encode()


def _bytes_of(x: np.ndarray) -> memoryview:
    return x.ravel().view(np.uint8).data

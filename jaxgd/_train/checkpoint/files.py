"""One checkpoint on disk: a main file, and for several processes a file of shards from each.

The main file is written last and names the others, so it exists only once all of them are whole.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import re
import secrets
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jaxgd._core import encoding, storage
from jaxgd._core.shards import Shard, Shards
from jaxgd._core.trees import Shaped, is_key_dtype
from jaxgd._train.devices.lockstep import Lockstep

KIND, SHARDS_KIND = "checkpoint", "checkpoint's shards"
VERSION = 3


class Stage(enum.Enum):
    """How far the writing of a checkpoint has come."""

    ARRAYS_READ = enum.auto()  # the run may now change them
    SHARDS_WHOLE = enum.auto()  # all processes must be here before any goes on
    WHOLE = enum.auto()


# It yields at each stage before the last, and casts no vote, so any thread may run it. Closing it
# removes what is unfinished.
Writing: TypeAlias = Generator[Stage, None, None]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The content of a checkpoint.

    Attributes:
        description: Plain JSON.
        arrays: By name, in their stored dtypes. They are read when they are used.
        loaders: Where each process's iterable is. When writing, it has this process's alone.
    """

    description: dict[str, Any]
    arrays: dict[str, Shards]
    loaders: list[Any] = dataclasses.field(default_factory=list)

    def group(
        self, name: str, like: Sequence[Shaped], any_shape: bool = False
    ) -> list[Shards] | None:
        """The arrays `name/0`, `name/1` and so on, or `None` if they are not like `like`."""
        names = [f"{name}/{i}" for i in range(len(like))]
        if f"{name}/{len(like)}" in self.arrays or not all(x in self.arrays for x in names):
            return None
        found = [self.array(x, y.dtype) for x, y in zip(names, like, strict=True)]
        return found if any_shape or all(map(fits, found, like)) else None

    def array(self, name: str, dtype: np.dtype) -> Shards:
        """The array as `dtype`, or as its data if that is a key's."""
        x = self.arrays[name]
        if is_key_dtype(dtype) or x.dtype == dtype:
            return x
        axes = slice(-1 if dtype.kind == "c" else None)
        parts = [
            Shard(part.corner[axes], part.shape[axes], functools.partial(_decoded, part, dtype))
            for part in x.parts
        ]
        return Shards(x.shape[axes], dtype, parts)


def fits(stored: Shards, like: Shaped) -> bool:
    """Whether an array has the shape of `like`, or that of its data if it is a key."""
    return (stored.shape[:-1] if is_key_dtype(like.dtype) else stored.shape) == like.shape


def is_written_by(rank: int, part: Shard, x: Shards) -> bool:
    """Whether this process writes a part of `x`. The first writes all that is not split."""
    return rank == 0 if part.shape == x.shape else part.is_first


def write(file: Path, checkpoint: Checkpoint, lockstep: Lockstep) -> tuple[Writing, list[str]]:
    """The work that writes a checkpoint, and the names of its files of shards.

    Every process must call it. Nothing is read or written yet.
    """
    whole, split = {}, {}
    for name, x in checkpoint.arrays.items():
        for part in x.parts:
            if not is_written_by(lockstep.rank, part, x):
                continue
            if part.shape == x.shape:
                whole[name] = _encoded(part, x.dtype)
            else:
                split[f"{name}@{','.join(map(str, part.corner))}"] = _encoded(part, x.dtype)
    has_own = bool(split or checkpoint.loaders)
    tokens, have_own = lockstep.vote(secrets.randbits(31), has_own, tag="a save").T
    names = []
    if lockstep.size > 1 and have_own.any():
        # A step may be saved twice, and the token keeps the earlier main file's shards apart.
        stem = f"shards-{file.stem.removeprefix('step-')}-{tokens[0]:08x}"
        names = [f"{stem}-{rank}.safetensors" for rank in range(lockstep.size)]
    own = {"loaders": checkpoint.loaders}
    description = checkpoint.description | ({"loaders": []} if names else own) | {"shards": names}

    def writing() -> Writing:
        with contextlib.ExitStack() as main:
            if lockstep.rank == 0:
                arrays = whole if names else whole | split
                main.enter_context(storage.writing(file, KIND, VERSION, description, arrays))
            if not names:
                yield Stage.ARRAYS_READ
                return
            own_file = file.with_name(names[lockstep.rank])
            with storage.writing(own_file, SHARDS_KIND, VERSION, own, split):
                yield Stage.ARRAYS_READ
            yield Stage.SHARDS_WHOLE
            if lockstep.rank == 0 and not all(file.with_name(name).exists() for name in names):
                raise not_shared(file.parent)

    return writing(), names


def read(file: Path, lockstep: Lockstep) -> Checkpoint:
    """Open and verify a checkpoint. The processes share the work of checking its files."""
    main = storage.open_lazily(file, {KIND: VERSION})
    description, stored = main.description, main.arrays
    loaders = description.get("loaders", [])
    try:
        others = [
            storage.open_lazily(file.with_name(name), {SHARDS_KIND: VERSION})
            for name in description.get("shards", ())
        ]
    except FileNotFoundError as error:
        raise storage.DamagedFileError(f"{file} lacks its file of shards ({error})") from None
    # All are open by now, so a run that goes on may delete them during the long part.
    if lockstep.rank == 0:
        main.verify()
    for other in others[lockstep.rank :: lockstep.size]:
        other.verify()
    for other in others:
        loaders, stored = loaders + other.description["loaders"], stored | other.arrays
    return Checkpoint(description, _assembled(stored), loaders)


def _assembled(stored: dict[str, storage.Lazy]) -> dict[str, Shards]:
    """Whole arrays from stored ones, in which `name@0,128` is the shard with that corner."""
    parts, dtypes = collections.defaultdict(list), {}
    for label, x in stored.items():
        name, *at = re.split("[@,]", label)
        corner = (*map(int, at), *[0] * (len(x.shape) - len(at)))
        parts[name].append(Shard(corner, x.shape, x.read))
        dtypes[name] = x.dtype
    return {name: Shards(_extent(each), dtypes[name], each) for name, each in parts.items()}


def not_shared(folder: Path) -> ValueError:
    """The error for processes that see different files."""
    return ValueError(f"checkpoint {folder} must be a folder that all hosts share")


def _extent(parts: list[Shard]) -> tuple[int, ...]:
    return tuple(at.stop for at in max(parts, key=lambda part: part.corner).region)


def _encoded(part: Shard, dtype: np.dtype) -> storage.Lazy:
    stored, added_axes = encoding.stored_type(dtype)
    return storage.Lazy(part.shape + added_axes, stored, lambda: encoding.encode(part.read()))


def _decoded(part: Shard, dtype: np.dtype) -> np.ndarray:
    stored = part.read()
    return stored if stored.dtype == dtype else encoding.decode(stored, dtype)

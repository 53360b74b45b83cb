"""An array as the shards that one process has of it: on devices, on the host or in files."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import DTypeLike

from jaxgd._core.trees import Array, Shaped, is_key, is_key_dtype

Region: TypeAlias = tuple[slice, ...]

_ALIGNMENT = 64  # JAX's CPU back end uses a buffer with this alignment without copying it


class Shard(NamedTuple):
    """A rectangular part of an array.

    Attributes:
        corner: Its first index in the whole.
        read: Gives its values.
        is_first: True for just one of its replicas, over all processes.
        is_on_accelerator: Whether each `read` makes a new copy on the host.
    """

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    is_first: bool = True
    is_on_accelerator: bool = False

    @property
    def region(self) -> Region:
        return tuple(slice(a, a + n) for a, n in zip(self.corner, self.shape, strict=True))


@dataclasses.dataclass(frozen=True)
class Shards:
    """An array's shape and dtype, and the distinct parts of it that this process can read.

    Attributes:
        is_copy: Whether the parts are on the host, where nothing changes them.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    parts: list[Shard]
    is_copy: bool = False

    @classmethod
    def of(cls, x: Array | complex) -> "Shards":
        """The shards of an array, none of which is read yet. A PRNG key stands for its data."""
        if isinstance(x, jax.Array) and is_key(x):
            x = jax.random.key_data(x)
        if not isinstance(x, jax.Array):
            x = np.asarray(x)
            return cls(x.shape, x.dtype, [Shard((0,) * x.ndim, x.shape, lambda: x)])
        return cls(x.shape, x.dtype, list(_shards_on_devices(x)))

    @property
    def own_bytes(self) -> int:
        """The size of this process's parts."""
        return sum(math.prod(part.shape) for part in self.parts) * self.dtype.itemsize

    def on_host(self) -> "Shards":
        """A copy that outlives the array or the file."""
        if self.is_copy:
            return self
        parts = [part._replace(read=_holding(_copied(part))) for part in self.parts]
        return dataclasses.replace(self, parts=parts, is_copy=True)

    def kept(self, sharding: Sharding) -> "Shards":
        """A copy on the host of what this process would hold under `sharding`."""
        holders = sharding.devices_indices_map(self.shape)
        parts: dict[tuple[int, ...], Shard] = {}
        for device in sharding.addressable_devices:
            region = holders[device]
            first = next(holder for holder, at in holders.items() if at == region)
            if (corner := tuple(at.start or 0 for at in region)) not in parts:
                values, is_first = self.read(region), first in sharding.addressable_devices
                parts[corner] = Shard(corner, values.shape, _holding(values), is_first)
        return dataclasses.replace(self, parts=list(parts.values()), is_copy=True)

    def read(self, region: Region | None = None) -> np.ndarray:
        """A new array of a region, or of the whole. Only the shards that it touches are read."""
        region = region or ()
        region += (slice(None),) * (len(self.shape) - len(region))
        region = tuple(slice(*at.indices(n)) for at, n in zip(region, self.shape, strict=True))
        out = empty_aligned(tuple(at.stop - at.start for at in region), self.dtype)
        self.read_into(out, region)
        return out

    def read_into(self, out: np.ndarray, region: Region) -> None:
        """Fill `out` with a region that has all its bounds, as far as the parts cover it."""
        for part in self.parts:
            if (shared := out[_index(part.region, within=region)]).size:
                shared[...] = part.read()[_index(region, within=part.region)]

    def to_device(self, like: "Shaped | Shards", sharding: Sharding | None = None) -> jax.Array:
        """An array of `like`'s type. Each device gets only its own shard, or it is uncommitted."""
        if sharding is None:
            x = jax.device_put(self.read())
        else:
            x = jax.make_array_from_callback(self.shape, sharding, self.read)
        dtype: Any = like.dtype  # JAX has no public type for a key's
        return jax.random.wrap_key_data(x, dtype=dtype) if is_key_dtype(dtype) else x


def is_split_among_processes(x: object) -> bool:
    """Whether `x` is an array of which this process lacks a part."""
    return isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)


def empty_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """`np.empty`, in memory that JAX can use on a CPU without a copy."""
    length = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(length + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + length].view(dtype).reshape(shape)


def is_aligned(x: np.ndarray) -> bool:
    """Whether JAX can use `x` on a CPU without a copy."""
    return x.flags.c_contiguous and x.ctypes.data % _ALIGNMENT == 0


def _shards_on_devices(x: jax.Array) -> Iterator[Shard]:
    seen = set()
    for shard in sorted(x.addressable_shards, key=lambda shard: shard.replica_id):
        corner = tuple(at.start or 0 for at in shard.index)
        if corner not in seen:
            seen.add(corner)
            yield Shard(
                corner,
                shard.data.shape,
                _reading(shard.data),
                is_first=shard.replica_id == 0,
                is_on_accelerator=shard.device.platform != "cpu"
                and shard.data.sharding.memory_kind == "device",
            )


def _reading(x: jax.Array) -> Callable[[], np.ndarray]:
    # Through a new handle, since JAX keeps the host's copy for as long as the handle lives.
    return lambda: jax.device_get(
        jax.make_array_from_single_device_arrays(x.shape, x.sharding, [x])
    )


def _copied(part: Shard) -> np.ndarray:
    return part.read() if part.is_on_accelerator else np.array(part.read())


def _holding(values: np.ndarray) -> Callable[[], np.ndarray]:
    return lambda: values


def _index(region: Region, within: Region) -> tuple[slice | EllipsisType, ...]:
    """The index of `region` in an array that covers `within`. Slicing clips the far ends."""
    pairs = zip(region, within, strict=True)
    return *(slice(max(0, a.start - b.start), max(0, a.stop - b.start)) for a, b in pairs), ...

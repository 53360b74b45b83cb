"""An array as the shards that one process has of it: on devices, on the host or in files."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd._core.trees import is_key, is_key_dtype


class Shard(NamedTuple):
    """`read` gives its values. Of each set of replicas, in all processes, one `is_first`."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    is_first: bool = True

    @property
    def region(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.corner, self.shape, strict=True))


@dataclasses.dataclass(frozen=True)
class Shards:
    shape: tuple[int, ...]
    dtype: Any
    parts: list[Shard]

    @classmethod
    def of(cls, x: Any) -> "Shards":
        """Nothing is read yet. A PRNG key stands for its data."""
        x = jax.random.key_data(x) if is_key(x) else x
        if not isinstance(x, jax.Array):
            x = np.asarray(x)
            return cls(x.shape, x.dtype, [Shard((0,) * x.ndim, x.shape, lambda: x)])
        return cls(x.shape, x.dtype, list(_shards_on_devices(x)))

    def on_host(self) -> "Shards":
        """A copy that outlives the array or the file."""
        parts = [part._replace(read=_holding(np.array(part.read()))) for part in self.parts]
        return dataclasses.replace(self, parts=parts)

    def kept(self, sharding: Any) -> "Shards":
        """A copy on the host of what this process would hold under `sharding`."""
        holders = sharding.devices_indices_map(self.shape)
        parts: dict[Any, Shard] = {}
        for device in sharding.addressable_devices:
            region = holders[device]
            first = next(holder for holder, at in holders.items() if at == region)
            if (corner := tuple(at.start or 0 for at in region)) not in parts:
                values, is_first = self.read(region), first in sharding.addressable_devices
                parts[corner] = Shard(corner, values.shape, _holding(values), is_first)
        return dataclasses.replace(self, parts=list(parts.values()))

    def read(self, region: Any = ()) -> np.ndarray:
        """A new array of a region, or of the whole. Only the shards that it touches are read."""
        region += (slice(None),) * (len(self.shape) - len(region))
        region = [slice(*at.indices(n)) for at, n in zip(region, self.shape, strict=True)]
        out = empty_aligned(tuple(at.stop - at.start for at in region), self.dtype)
        for part in self.parts:
            if (shared := out[_index(part.region, within=region)]).size:
                shared[...] = part.read()[_index(region, within=part.region)]
        return out

    def to_device(self, like: Any, sharding: Any = None) -> jax.Array:
        """An array of `like`'s type. Each device gets only its own shard, or it is uncommitted."""
        if sharding is None:
            x = jax.device_put(self.read())
        else:
            x = jax.make_array_from_callback(self.shape, sharding, self.read)
        return jax.random.wrap_key_data(x, dtype=like.dtype) if is_key_dtype(like.dtype) else x


def is_split_among_processes(x: Any) -> bool:
    return isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)


_ALIGNMENT = 64  # JAX's CPU back end uses a buffer with this alignment without copying it


def empty_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    length = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(length + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + length].view(dtype).reshape(shape)


def is_aligned(x: np.ndarray) -> bool:
    return x.flags.c_contiguous and x.ctypes.data % _ALIGNMENT == 0


def _shards_on_devices(x: jax.Array) -> Iterator[Shard]:
    seen = set()
    for shard in sorted(x.addressable_shards, key=lambda shard: shard.replica_id):
        corner = tuple(at.start or 0 for at in shard.index)
        if corner not in seen:
            seen.add(corner)
            yield Shard(corner, shard.data.shape, _reading(shard.data), shard.replica_id == 0)


def _reading(x: jax.Array) -> Callable[[], np.ndarray]:
    # Through a new handle, since JAX keeps the host's copy for as long as the handle lives.
    return lambda: np.asarray(jax.make_array_from_single_device_arrays(x.shape, x.sharding, [x]))


def _holding(values: np.ndarray) -> Callable[[], np.ndarray]:
    return lambda: values


def _index(region: Any, within: Any) -> tuple[Any, ...]:
    """Views what an array that covers `within` has of `region`. Slicing clips the far ends."""
    pairs = zip(region, within, strict=True)
    return *(slice(max(0, a.start - b.start), max(0, a.stop - b.start)) for a, b in pairs), ...

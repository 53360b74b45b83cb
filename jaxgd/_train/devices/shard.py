"""`jaxgd.shard`: split a model over devices."""

import math

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgd._core import precision, transfers
from jaxgd._core.shards import Shards
from jaxgd._core.trees import PyTree, is_inexact
from jaxgd._train.devices.placement import Devices, mesh_of

_LARGE_NUMBERS = 2**12  # a smaller leaf costs more to exchange than to hold


def shard(x0: PyTree, devices: Devices) -> PyTree:
    """Split each large leaf over the devices, for `train` to keep so (FSDP).

    A leaf of at least 4,096 numbers is split along its longest axis that the devices divide
    evenly. Other arrays are copied to each device, and everything else passes through.

    Args:
        x0: Any pytree. With several processes, each passes the same values. A
            `jax.ShapeDtypeStruct` gets the sharding alone, as a template for `restore`.
        devices: A list of devices, or a mesh, all of whose axes are used.
    """
    mesh = mesh_of(devices)

    def place(x: PyTree) -> PyTree:
        is_shape = isinstance(x, jax.ShapeDtypeStruct)
        if not (is_shape or isinstance(x, jax.Array) or is_inexact(x)):
            return x
        sharding = _sharding(x.shape, mesh)
        if is_shape:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
        if isinstance(x, jax.Array) and not (mesh.is_multi_process and x.is_fully_addressable):
            return jax.device_put(x, sharding)
        return Shards.of(x).to_device(x, sharding)

    # Float64 parameters ask for a float64 run, and stay so.
    wide = any(is_inexact(x) and precision.is_wide(x.dtype) for x in jax.tree.leaves(x0))
    with jax.enable_x64(wide or precision.x64_enabled()), transfers.explicit():
        return jax.tree.map(place, x0)


def _sharding(shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    even = [axis for axis, length in enumerate(shape) if length % mesh.size == 0]
    if not even or math.prod(shape) < _LARGE_NUMBERS:
        return NamedSharding(mesh, PartitionSpec())
    longest = max(even, key=lambda axis: shape[axis])
    return NamedSharding(mesh, PartitionSpec(*[None] * longest, mesh.axis_names))

"""Where a run's arrays live: on one device, or on a mesh that splits each batch by rows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import (
    AbstractMesh,
    Mesh,
    NamedSharding,
    PartitionSpec,
    Sharding,
    make_single_device_sharding,
)

from jaxgd._core import hardware
from jaxgd._core.trees import Array, PyTree, is_key, named_leaves
from jaxgd._train.devices.lockstep import Lockstep

AXIS = "rows"

Devices: TypeAlias = Sequence[jax.Device] | Mesh


@dataclasses.dataclass(frozen=True)
class Placement:
    """A run's devices.

    Attributes:
        device: The first of them in this process.
        mesh: `None` on one device. Its axes are automatic, as explicit ones would refuse a loss
            that was written for one device.
        row_axes: The axes along which a batch is split.
        given: The mesh on which `x0` lies, if it does. Results go back on to it.
    """

    device: jax.Device
    mesh: Mesh | None = None
    row_axes: tuple[str, ...] = ()
    given: Mesh | None = None

    @property
    def hardware(self) -> hardware.Hardware:
        return hardware.of(self.device)

    @functools.cached_property
    def lockstep(self) -> Lockstep:
        return Lockstep(self.mesh)

    @property
    def spans_processes(self) -> bool:
        """Whether other processes have some of the devices."""
        return self.mesh is not None and self.mesh.is_multi_process

    def padded(self, size: int) -> int:
        """The width at which a block stores batches of `size` rows."""
        parts = math.prod(self.mesh.shape[x] for x in self.row_axes) if self.mesh else 1
        return -(-size // parts) * parts

    def sharding(self, *spec: str | tuple[str, ...] | None) -> Sharding:
        """The sharding with this `PartitionSpec` on the mesh, or else that of the one device."""
        if self.mesh is None:
            return make_single_device_sharding(self.device)
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def sharding_of(self, x: PyTree) -> Sharding:
        """How the run holds `x`: split as it is now if the mesh can say so, and else whole."""
        now = getattr(x, "sharding", None)
        if self.mesh is not None and isinstance(now, NamedSharding):
            if _automatic(now.mesh) == self.mesh:
                return self.sharding(*now.spec)
            for axes in (self.row_axes, self.mesh.axis_names) if x.ndim else ():
                if now.is_equivalent_to(self.sharding(axes), x.ndim):
                    return self.sharding(axes)
        if now is not None and not (now.is_fully_addressable or now.is_fully_replicated):
            raise ValueError(
                f"an array of shape {x.shape} is split among processes as {now}, which is not on "
                "the run's mesh. Use the mesh of x0, or pass this one as devices."
            )
        return self.sharding()

    def spec_of(self, x: PyTree) -> PartitionSpec:
        """Along which axes of the mesh the run splits `x`."""
        sharding = self.sharding_of(x)
        return sharding.spec if isinstance(sharding, NamedSharding) else PartitionSpec()

    def put(self, tree: PyTree) -> PyTree:
        """Arrays on the run's devices. Of one that is not split, each process has the same."""
        return jax.tree.map(lambda x: self._put(x, self.sharding_of(x)), tree)

    def put_fixed(self, x: Array) -> jax.Array:
        """`put` for an array that the loss only reads. One in pinned memory stays there."""
        sharding = self.sharding_of(x)
        if isinstance(x, jax.Array) and x.sharding.memory_kind == "pinned_host":
            sharding = sharding.with_memory_kind("pinned_host")
        return self._put(x, sharding)

    def _put(self, x: Array, sharding: Sharding) -> jax.Array:
        if isinstance(x, jax.Array) and x.sharding.is_equivalent_to(sharding, x.ndim):
            return _relabelled(x, sharding)
        if isinstance(x, jax.Array) and x.is_fully_replicated:
            x = x.addressable_data(0)
        if not self.spans_processes:
            return jax.device_put(x, sharding)
        copies = [
            jax.device_put(x, make_single_device_sharding(at, memory_kind=sharding.memory_kind))
            for at in sharding.addressable_devices
        ]
        return jax.make_array_from_single_device_arrays(copies[0].shape, sharding, copies)

    def export(self, x: jax.Array, sharding: Sharding) -> jax.Array:
        """An array of the run's as the caller expects it: on their mesh, or on one device."""
        if self.given is None:
            return x.addressable_data(0) if self.mesh and x.is_fully_replicated else x
        assert isinstance(sharding, NamedSharding)
        return _relabelled(x, NamedSharding(self.given, sharding.spec))

    def block(self, width: int, read: Callable[[slice], Sequence[Array]]) -> list[jax.Array]:
        """Arrays of (step, row, ...) from `read(rows)`, which is asked only for this process's."""
        if self.mesh is None:
            return jax.device_put(list(read(slice(0, width))), self.device)
        by_rows = self.sharding(None, self.row_axes)
        shares = by_rows.addressable_devices_indices_map((1, width))
        read_once = functools.cache(lambda *span: list(read(slice(*span))))
        spans = {device: at[1].indices(width) for device, at in shares.items() if at is not None}
        parts = [jax.device_put(read_once(*span), device) for device, span in spans.items()]
        return [
            jax.make_array_from_single_device_arrays(
                (len(shards[0]), width, *shards[0].shape[2:]), by_rows, list(shards)
            )
            for shards in zip(*parts, strict=True)
        ]

    def constrain(self, tree: PyTree, shardings: PyTree = None) -> PyTree:
        """Inside compiled code, keep arrays split by `shardings`, or else whole on each device."""
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, shardings or self.sharding())

    def split_rows(self, batch: PyTree) -> PyTree:
        """Inside compiled code, keep a batch split by rows, evenly or not."""
        return self.constrain(batch, self.sharding(self.row_axes))


def placement_of(devices: Devices | None, x0: PyTree) -> Placement:
    """Where a run takes place: where `x0` is, unless that is whole and `devices` are given."""
    arrays = {path: x for path, x in named_leaves(x0, "x0") if isinstance(x, jax.Array)}
    meshes = {
        path: x.sharding.mesh
        for path, x in arrays.items()
        if isinstance(x.sharding, NamedSharding) and isinstance(x.sharding.mesh, Mesh)
    }
    split = [path for path in meshes if not arrays[path].is_fully_replicated]
    mesh = None if devices is None else mesh_of(devices)
    if split or (meshes and mesh is None):
        first = split[0] if split else next(iter(meshes))
        given = meshes[first]
        for path in split:
            if meshes[path] != given:
                raise ValueError(f"{path} lies on another mesh than {first}; use one mesh")
        if mesh is not None and set(mesh.devices.flat) != set(given.devices.flat):
            raise ValueError("x0 is split over other devices than devices lists; leave devices out")
        row_axes = given.axis_names[:1]
        return Placement(given.local_devices[0], _automatic(given), row_axes, given=given)
    if mesh is None:
        used = sorted({at for x in arrays.values() for at in x.devices()}, key=lambda at: at.id)
        if len(used) <= 1:
            return Placement(used[0] if used else hardware.default_device())
        mesh = mesh_of(used)
    return Placement(mesh.local_devices[0], _automatic(mesh), row_axes=mesh.axis_names)


def mesh_of(devices: Devices) -> Mesh:
    """A caller's mesh, or their list of devices as a mesh with one axis."""
    chosen = list(np.ravel(np.array(getattr(devices, "devices", devices), object)))
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise TypeError(f"devices must be a list of JAX devices or a mesh, got {devices!r}")
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"devices lists a device twice: {chosen}")
    if all(device.process_index != jax.process_index() for device in chosen):
        raise ValueError(f"devices holds none of this process's devices: {chosen}")
    return devices if isinstance(devices, Mesh) else Mesh(np.array(chosen), (AXIS,))


def _automatic(mesh: Mesh | AbstractMesh) -> Mesh:
    """The same mesh with automatic axes."""
    assert isinstance(mesh, Mesh)
    return Mesh(mesh.devices, mesh.axis_names)


def _relabelled(x: jax.Array, sharding: Sharding) -> jax.Array:
    """The same buffers under an equivalent sharding."""
    if x.sharding == sharding:
        return x
    if is_key(x):
        data = _relabelled(jax.random.key_data(x), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)

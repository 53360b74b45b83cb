"""Where a run's arrays live: on one device, or spread by rows over several."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgd._core.trees import PyTree, is_key

_AXIS = "rows"


@dataclasses.dataclass(frozen=True)
class Placement:
    """`mesh` is `None` for a run on `device` alone. A block's axes are (step, row, ...)."""

    device: Any
    mesh: Mesh | None = None

    @property
    def on_cpu(self) -> bool:
        return self.device.platform == "cpu"

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def leads(self) -> bool:
        """Whether this process writes the checkpoints and shows the progress."""
        return self.mesh is None or self.mesh.devices[0].process_index == jax.process_index()

    def padded(self, size: int) -> int:
        """The width at which a block stores batches of `size` rows."""
        parts = 1 if self.mesh is None else self.mesh.size
        return -(-size // parts) * parts

    def replicate(self, tree: PyTree) -> PyTree:
        """A copy on every device. Each process must hold the same values."""
        if self.mesh is None:
            return tree
        everywhere = NamedSharding(self.mesh, PartitionSpec())

        def spread(x: Any) -> Any:
            if is_key(x):
                data = spread(jax.random.key_data(x))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
            if not self.spans_processes or getattr(x, "sharding", None) == everywhere:
                return jax.device_put(x, everywhere)
            host = np.asarray(x)
            return jax.make_array_from_callback(host.shape, everywhere, lambda index: host[index])

        return jax.tree.map(spread, tree)

    def local(self, tree: PyTree) -> PyTree:
        """Replicated arrays as ordinary ones of this process."""
        if self.mesh is None:
            return tree
        return jax.tree.map(
            lambda x: x.addressable_data(0) if isinstance(x, jax.Array) else x, tree
        )

    def off_mesh(self, tree: PyTree) -> PyTree:
        """Arrays that lie on a mesh of the caller's, whose axes would clash with the run's own."""

        def move(x: Any) -> Any:
            if not (isinstance(x, jax.Array) and isinstance(x.sharding, NamedSharding)):
                return x
            whole = x.addressable_data(0) if x.is_fully_replicated else x
            return jax.device_put(whole, self.device)

        return jax.tree.map(move, tree)

    def block(self, width: int, read: Callable[[slice], Sequence[Any]]) -> list[jax.Array]:
        """Assemble a block from `read(columns)`, asking only for this process's rows."""
        if self.mesh is None:
            return jax.device_put(list(read(slice(0, width))), self.device)
        share = width // self.mesh.size
        parts = [
            jax.device_put(list(read(slice(i * share, (i + 1) * share))), device)
            for i, device in enumerate(self.mesh.devices)
            if device.process_index == jax.process_index()
        ]
        by_rows = NamedSharding(self.mesh, PartitionSpec(None, _AXIS))
        return [
            jax.make_array_from_single_device_arrays(
                (shards[0].shape[0], width, *shards[0].shape[2:]), by_rows, list(shards)
            )
            for shards in zip(*parts, strict=True)
        ]

    def gather(self, numbers: Sequence[int]) -> np.ndarray:
        """Every process's `numbers`, a row per device, the leader's first."""
        return np.asarray(self.start_gather(numbers))

    def start_gather(self, numbers: Sequence[int]) -> Any:
        """`gather`, queued on the devices and not waited for."""
        mine = np.array([numbers], np.int32)
        if self.mesh is None or not self.spans_processes:
            return mine
        shape = (self.mesh.size, len(numbers))
        by_device = NamedSharding(self.mesh, PartitionSpec(_AXIS))
        spread = jax.make_array_from_callback(shape, by_device, lambda _: mine)
        everywhere = NamedSharding(self.mesh, PartitionSpec())
        return jax.jit(_identity, out_shardings=everywhere)(spread)


def _identity(x: jax.Array) -> jax.Array:
    return x


def split_rows(mesh: Mesh | None, batch: PyTree) -> PyTree:
    """Inside compiled code, keep a batch spread by rows, evenly or not."""
    if mesh is None:
        return batch
    return jax.lax.with_sharding_constraint(batch, NamedSharding(mesh, PartitionSpec(_AXIS)))


def keep_replicated(mesh: Mesh | None, tree: PyTree) -> PyTree:
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def placement_of(devices: Any, params: PyTree) -> Placement:
    """Without `devices`, a run stays where its parameters are."""
    if devices is None:
        used = {device for x in jax.tree.leaves(params) for device in x.devices()}
        devices = sorted(used, key=lambda device: device.id)
        if len(devices) == 1:
            return Placement(devices[0])
    if isinstance(devices, Mesh):
        devices = devices.devices
    chosen = list(np.ravel(np.array(devices, object)))
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise TypeError(f"devices must be a list of JAX devices or a mesh, got {devices!r}")
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"devices lists a device twice: {chosen}")
    own = [device for device in chosen if device.process_index == jax.process_index()]
    if not own:
        raise ValueError(f"devices holds none of this process's devices: {chosen}")
    # Mesh makes its axis automatic; explicit axes would break indexing in the caller's loss.
    return Placement(own[0], Mesh(np.array(chosen), (_AXIS,)))

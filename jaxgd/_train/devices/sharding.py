"""How a run's state is split over its mesh, and how the caller's loss sees that mesh."""

import contextlib
import dataclasses
import math
from collections.abc import Callable

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxgd._core.tracers import under_transformation
from jaxgd._core.trees import PyTree, Shaped
from jaxgd._train.devices.placement import Placement


def following(placement: Placement, params: PyTree, tree: PyTree) -> list[Sharding]:
    """Shardings for a rule's state or an average, in which a copy of a parameter is split alike.

    A leaf is a copy, or a stack of copies, if its path and its shape end in the parameter's. Other
    matrices, such as a preconditioner's factors, are split over the axes that the model uses.
    """
    by_path = dict(jax.tree.leaves_with_path(params)) if placement.mesh else {}
    model_axes = _axes_in_use(placement, list(by_path.values()))

    def sharding(path: tuple[object, ...], leaf: Shaped) -> Sharding:
        for start in range(len(path) + 1):
            x = by_path.get(path[start:])
            if x is not None and x.ndim and leaf.shape[-x.ndim :] == x.shape:
                stacked = (None,) * (leaf.ndim - x.ndim)
                return placement.sharding(*stacked, *placement.spec_of(x))
        return _split_evenly(placement, leaf.shape, model_axes)

    return [sharding(*named) for named in jax.tree.leaves_with_path(tree)]


def _axes_in_use(placement: Placement, arrays: list[Shaped]) -> dict[str, int]:
    """The mesh's axes along which any of these arrays is split, with their lengths."""
    used = jax.tree.leaves([tuple(placement.spec_of(x)) for x in arrays])
    lengths = placement.mesh.shape if placement.mesh else {}
    return {axis: length for axis, length in lengths.items() if axis in used}


def _split_evenly(placement: Placement, shape: tuple[int, ...], axes: dict[str, int]) -> Sharding:
    """Split matrices along their first axis that the devices divide. Anything else stays whole.

    In a stack of matrices that is the stack's own if possible, so each device has whole ones.
    """
    parts = math.prod(axes.values())
    even = [i for i, length in enumerate(shape) if length and length % parts == 0]
    if parts == 1 or len(shape) < 2 or not even:
        return placement.sharding()
    return placement.sharding(*[None] * even[0], tuple(axes))


@dataclasses.dataclass(frozen=True)
class CallersView:
    """The leaves of `x0` and the `args` that the loss gets, and the model state's first value."""

    placement: Placement
    leaves: tuple[PyTree, ...]
    args: tuple[PyTree, ...]
    state: PyTree

    @classmethod
    def of(cls, placement: Placement, *trees: PyTree) -> "CallersView":
        """The view of `leaves`, `args` and `state`, with arrays on any mesh moved to the run's."""

        def moved(x: PyTree) -> PyTree:
            is_on_mesh = isinstance(x, jax.Array) and isinstance(x.sharding, NamedSharding)
            return placement.put_fixed(x) if is_on_mesh else x

        return cls(placement, *(trees if under_transformation() else jax.tree.map(moved, trees)))

    def on_mesh(self) -> contextlib.AbstractContextManager[object]:
        """A context in which a trace may name the mesh's axes, as in a bare `PartitionSpec`."""
        if self.placement.mesh is None:
            return contextlib.nullcontext()
        return jax.sharding.use_abstract_mesh(self.placement.mesh.abstract_mesh)

    def call(
        self,
        loss: Callable[..., PyTree],
        model: PyTree,
        batch: PyTree,
        state: PyTree,
        key: jax.Array | None,
    ) -> PyTree:
        """`loss(model, batch, args, state, key)`, on automatic axes unless it needs explicit ones.

        `jax.make_mesh` gives explicit axes to a caller who never asked for them, and those refuse
        most plain code. Code that was written for them, with `out_sharding`, refuses the others.
        """
        inputs, given = (model, batch, self.args, state, key), self.placement.given
        try:
            return loss(*inputs)
        except Exception:
            if given is None or not given.explicit_axes:
                raise
            return _on_explicit_axes(loss, inputs, self._specs(batch), given.explicit_axes)

    def _specs(self, batch: PyTree) -> list[PartitionSpec]:
        """How each leaf of the loss's inputs is split, with one more entry for a key."""
        placement = self.placement

        def as_held(tree: PyTree) -> list[PartitionSpec]:
            return [placement.spec_of(x) for x in jax.tree.leaves(tree)]

        def by_rows(x: jax.Array) -> PartitionSpec:
            is_even = placement.padded(len(x)) == len(x)
            return PartitionSpec(placement.row_axes if is_even else None)

        rows = map(by_rows, jax.tree.leaves(batch))
        return [*as_held(self.leaves), *rows, *as_held((self.args, self.state)), PartitionSpec()]


def _on_explicit_axes(
    function: Callable[..., PyTree],
    inputs: PyTree,
    specs: list[PartitionSpec],
    axes: tuple[str, ...],
) -> PyTree:
    """`function(*inputs)` with these mesh axes explicit, and each array split as in `specs`."""
    leaves, structure = jax.tree.flatten(inputs)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

    def on_arrays(arrays: dict[int, jax.Array]) -> PyTree:
        return function(
            *jax.tree.unflatten(structure, (arrays.get(i, x) for i, x in enumerate(leaves)))
        )

    explicit = jax.sharding.explicit_axes(on_arrays, axes=axes)
    return explicit(arrays, in_sharding=({i: specs[i] for i in arrays},))

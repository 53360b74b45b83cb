"""How a run's state is split over its mesh, and how the caller's loss sees that mesh."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxgd._core.precision import under_transformation
from jaxgd._core.trees import PyTree
from jaxgd._train.devices.placement import Placement


def following(placement: Placement, params: PyTree, tree: PyTree) -> list[Any]:
    """Shardings for a rule's state or an average, in which a copy of a parameter is split alike.

    A leaf is a copy, or a stack of copies, if its path and its shape end in the parameter's.
    """
    by_path = dict(jax.tree.leaves_with_path(params)) if placement.mesh else {}

    def sharding(path: Any, leaf: Any) -> Any:
        for start in range(len(path) + 1):
            x = by_path.get(path[start:])
            if x is not None and x.ndim and leaf.shape[-x.ndim :] == x.shape:
                stacked = (None,) * (leaf.ndim - x.ndim)
                return placement.sharding(*stacked, *placement.sharding_of(x).spec)
        return placement.sharding()

    return [sharding(*named) for named in jax.tree.leaves_with_path(tree)]


@dataclasses.dataclass(frozen=True)
class CallersView:
    """The leaves of `x0` and the `args` that the loss gets, and the model state's first value."""

    placement: Placement
    leaves: tuple[Any, ...]
    args: tuple[Any, ...]
    state: PyTree

    @classmethod
    def of(cls, placement: Placement, *trees: PyTree) -> "CallersView":
        """What lies on a mesh of the caller's moves to the run's, with which it would clash."""

        def moved(x: Any) -> Any:
            is_on_mesh = isinstance(x, jax.Array) and isinstance(x.sharding, NamedSharding)
            return placement.put(x) if is_on_mesh else x

        return cls(placement, *(trees if under_transformation() else jax.tree.map(moved, trees)))

    def on_mesh(self) -> contextlib.AbstractContextManager[Any]:
        """A trace in here may name the mesh's axes, as in a bare `PartitionSpec`."""
        if self.placement.mesh is None:
            return contextlib.nullcontext()
        return jax.sharding.use_abstract_mesh(self.placement.mesh.abstract_mesh)

    def call(self, loss: Callable[..., Any], model: Any, batch: Any, state: Any, key: Any) -> Any:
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
            return self._on_explicit_axes(loss, inputs, given.explicit_axes)

    def _on_explicit_axes(self, loss: Callable[..., Any], inputs: Any, axes: Any) -> Any:
        placement, (leaves, structure) = self.placement, jax.tree.flatten(inputs)
        model, others = (
            [placement.sharding_of(x).spec for x in jax.tree.leaves(tree)]
            for tree in (self.leaves, (self.args, self.state, "the key"))
        )
        rows = [
            PartitionSpec(placement.row_axes if placement.padded(len(x)) == len(x) else None)
            for x in jax.tree.leaves(inputs[1])
        ]
        specs = [*model, *rows, *others]
        leaves_by_place = dict(enumerate(leaves))
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

        def on_arrays(arrays: dict[int, jax.Array]) -> Any:
            return loss(*jax.tree.unflatten(structure, (leaves_by_place | arrays).values()))

        explicit = jax.sharding.explicit_axes(on_arrays, axes=axes)
        return explicit(arrays, in_sharding=({i: specs[i] for i in arrays},))

"""A tree's leaves, seen as a few stacks of matrices.

Leaves of one shape share a stack, so a deep model compiles to no more products than a shallow one.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.trees import PyTree


class MatrixShape(NamedTuple):
    """How a leaf is read: as `count` matrices, each of `rows` × `columns`."""

    count: int
    rows: int
    columns: int


def matrix_shape(shape: tuple[int, ...], longest_side: int) -> MatrixShape:
    """The matrices that a leaf of this shape stands for.

    Its axes are joined into the squarest matrix, which suits a convolution's kernel and attention
    heads in any library's order. The first axis counts matrices instead if it is the shortest of
    three, as for stacked layers or experts, or if joining would pass `longest_side`.
    """
    shape = tuple(length for length in shape if length != 1)
    if len(shape) < 2:
        return MatrixShape(1, math.prod(shape), 1)
    splits = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
    rows, columns = min(splits, key=max)
    is_stack = len(shape) == 3 and shape[0] == min(shape)
    if is_stack or (len(shape) > 2 and max(rows, columns) > longest_side):
        inner = matrix_shape(shape[1:], longest_side)
        return inner._replace(count=shape[0] * inner.count)
    return MatrixShape(1, rows, columns)


class _Kind(NamedTuple):
    """What the matrices of one stack have in common."""

    rows: int
    columns: int
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Stacking:
    """Takes trees of one structure to stacks of matrices, in 32 bits or more, and back."""

    like: PyTree
    members: dict[_Kind, list[int]]  # the indices of each stack's leaves

    @classmethod
    def of(cls, tree: PyTree, longest_side: int) -> "Stacking":
        members: dict[_Kind, list[int]] = {}
        for index, leaf in enumerate(jax.tree.leaves(tree)):
            if jnp.size(leaf):
                _, rows, columns = matrix_shape(jnp.shape(leaf), longest_side)
                kind = _Kind(rows, columns, jnp.result_type(leaf, jnp.float32))
                members.setdefault(kind, []).append(index)
        return cls(tree, members)

    def stack(self, tree: PyTree) -> list[jax.Array]:
        """An array of shape (matrices, rows, columns) for each stack."""
        leaves = jax.tree.leaves(tree)
        return [
            jnp.concatenate(
                [jnp.reshape(leaves[i], (-1, kind.rows, kind.columns)) for i in indices],
                dtype=kind.dtype,
            )
            for kind, indices in self.members.items()
        ]

    def unstack(self, stacks: list[jax.Array]) -> PyTree:
        """The inverse of `stack`."""
        leaves, structure = jax.tree.flatten(self.like)
        for stack, (kind, indices) in zip(stacks, self.members.items(), strict=True):
            ends = np.cumsum([jnp.size(leaves[i]) // (kind.rows * kind.columns) for i in indices])
            for i, part in zip(indices, jnp.split(stack, ends[:-1]), strict=True):
                leaves[i] = part.reshape(jnp.shape(leaves[i])).astype(jnp.result_type(leaves[i]))
        return jax.tree.unflatten(structure, leaves)

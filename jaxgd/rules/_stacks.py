"""A tree's leaves, seen as a few stacks of matrices.

Leaves of one shape share a stack, so a deep model needs no more products than a shallow one.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.trees import PyTree


class MatrixShape(NamedTuple):
    """How a leaf is read: as some `matrices`, each of `rows` × `columns`."""

    matrices: int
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
        return inner._replace(matrices=shape[0] * inner.matrices)
    return MatrixShape(1, rows, columns)


class _Kind(NamedTuple):
    """What the matrices of one stack have in common. A wide matrix is stacked as its transpose."""

    long_side: int
    short_side: int
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Stacking:
    """Takes trees of one structure to stacks of matrices, in 32 bits or more, and back."""

    like: PyTree
    members: dict[_Kind, dict[int, MatrixShape]]  # each stack's leaves, by their indices

    @classmethod
    def of(cls, tree: PyTree, longest_side: int) -> "Stacking":
        members: dict[_Kind, dict[int, MatrixShape]] = {}
        for index, leaf in enumerate(jax.tree.leaves(tree)):
            if jnp.size(leaf):
                shape = matrix_shape(jnp.shape(leaf), longest_side)
                sides = shape.rows, shape.columns
                kind = _Kind(max(sides), min(sides), jnp.result_type(leaf, jnp.float32))
                members.setdefault(kind, {})[index] = shape
        return cls(tree, members)

    def stack(self, tree: PyTree) -> list[jax.Array]:
        """An array of shape (matrices, long side, short side) for each stack."""
        leaves = jax.tree.leaves(tree)
        return [
            jnp.concatenate(
                [_turned(jnp.reshape(leaves[i], shape), shape) for i, shape in shapes.items()],
                dtype=kind.dtype,
            )
            for kind, shapes in self.members.items()
        ]

    def unstack(self, stacks: list[jax.Array]) -> PyTree:
        """The inverse of `stack`."""
        leaves, structure = jax.tree.flatten(self.like)
        for stack, shapes in zip(stacks, self.members.values(), strict=True):
            ends = np.cumsum([shape.matrices for shape in shapes.values()])
            for (i, shape), part in zip(shapes.items(), jnp.split(stack, ends[:-1]), strict=True):
                leaf = _turned(part, shape).reshape(jnp.shape(leaves[i]))
                leaves[i] = leaf.astype(jnp.result_type(leaves[i]))
        return jax.tree.unflatten(structure, leaves)


def _turned(matrices: jax.Array, shape: MatrixShape) -> jax.Array:
    """Transpose the matrices of a wide leaf, on their way into a stack or out of it."""
    return matrices.swapaxes(1, 2) if shape.rows < shape.columns else matrices

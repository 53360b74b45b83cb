"""The caller's extra `args`, passed to compiled code as data."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.tree_util import KeyPath

from jaxgd._core import precision, rounding
from jaxgd._core.trees import PyTree


def prepare_args(args: Sequence[PyTree]) -> tuple[PyTree, ...]:
    """Return `args` with NumPy arrays and plain floats as JAX arrays, to be closed over.

    They become inputs of the compiled program, so new values cost no compilation. Integers,
    strings and the like stay as they are, so that they can set shapes and pick branches.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}; write args=(value,)")

    return _floats_as_inputs(jax.tree.map_with_path(_array_as_input, tuple(args)))


def _array_as_input(path: KeyPath, leaf: object) -> object:
    """Copy a leaf to the device if it is an array of numbers, checking what that loses."""
    if isinstance(leaf, jax.Array) or not hasattr(leaf, "__array__"):
        return leaf
    array = np.asarray(leaf)
    if array.dtype.kind in "OUSMm":
        return leaf
    name = "args" + jax.tree_util.keystr(path)
    precision.check_unmasked(name, leaf)
    on_device = precision.to_device(name, array)
    rounding.check_spread(name, array, by_rows=False)
    return on_device


def _floats_as_inputs(tree: PyTree) -> PyTree:
    """Convert the floats in dicts, lists and tuples. Those in a module are settings, and stay."""
    if type(tree) is float:
        return jax.device_put(tree)
    if isinstance(tree, dict | list | tuple):
        return jax.tree.map(_floats_as_inputs, tree, is_leaf=lambda x: x is not tree)
    return tree

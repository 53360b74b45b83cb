"""The floating numbers of a tree, one by one, on the host.

They are in the order of a covariance's rows: leaf by leaf, with a complex leaf's real parts first.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.trees import PyTree, is_inexact


def entries_of(tree: PyTree) -> np.ndarray:
    """A vector of float64."""
    parts = [np.zeros(0)]
    for leaf in map(np.asarray, filter(is_inexact, jax.tree.leaves(tree))):
        parts += [leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf]
    return np.concatenate([x.astype(np.float64).ravel() for x in parts])


def with_entries(like: PyTree, entries: np.ndarray) -> PyTree:
    """The inverse of `entries_of`: `like`, with NumPy arrays in place of its floating leaves."""
    used = 0

    def take(shape: tuple[int, ...], size: int) -> np.ndarray:
        nonlocal used
        used += size
        return entries[used - size : used].reshape(shape)

    def fill(leaf: PyTree) -> PyTree:
        if not is_inexact(leaf):
            return leaf
        array = take(leaf.shape, leaf.size).astype(leaf.dtype)
        if jnp.iscomplexobj(leaf):
            array.imag = take(leaf.shape, leaf.size)
        return array[()]

    return jax.tree.map(fill, like)


def entry_names(tree: PyTree) -> list[str]:
    """Names such as `rate`, `layer.weight[0, 1]`, or `params[2]` where the tree gives none."""
    names = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not is_inexact(leaf):
            continue
        name = "".join(map(_part_of_name, path))
        name = name[1:] if name.startswith(".") else f"params{name}"
        own = [f"{name}{list(index) if index else ''}" for index in np.ndindex(leaf.shape)]
        parts = (".real", ".imag") if jnp.iscomplexobj(leaf) else ("",)
        names += [each + part for part in parts for each in own]
    return names


def in_float64(tree: PyTree) -> PyTree:
    """`tree`, with each floating leaf as a NumPy array of float64 or complex128."""

    def widen(leaf: PyTree) -> PyTree:
        if not is_inexact(leaf):
            return leaf
        return np.asarray(leaf).astype(np.complex128 if jnp.iscomplexobj(leaf) else np.float64)

    return jax.tree.map(widen, tree)


def _part_of_name(key: jax.tree_util.KeyEntry) -> str:
    text = jax.tree_util.keystr((key,), simple=True)
    return f"[{text}]" if text.isdigit() else f".{text}"

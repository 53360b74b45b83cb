"""Give each leaf of the params its share of a setting, such as a bound or a mask."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, PyTreeDef

from jaxgd._core.precision import check_unmasked
from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import Array, PyTree, is_inexact


def spread(name: str, setting: PyTree, params: PyTree, fill: float | None = None) -> list[Any]:
    """Return an array for each floating leaf of `params`, which broadcasts to the leaf's shape.

    `setting` is a prefix of `params`. It holds numbers, arrays, lists of numbers, functions of
    the leaf, or `None`, which stands for `fill`.
    """
    if _is_leaf(params):
        return [_for_leaf(name, setting, params, fill)] if is_inexact(params) else []
    children, structure = _one_level(params)
    if not children:
        return []
    if setting is None or _is_leaf(setting):
        return [x for _, child in children for x in spread(name, setting, child, fill)]
    settings, given = _one_level(setting)
    both_sequences = isinstance(setting, list | tuple) and isinstance(params, list | tuple)
    if given != structure and not (both_sequences and len(setting) == len(params)):
        raise ValueError(
            f"{name} must be a scalar or have the structure of x0, {structure}; got {given}"
        )
    return [
        x
        for (path, child), (_, part) in zip(children, settings, strict=True)
        for x in spread(name + jax.tree_util.keystr(path), part, child, fill)
    ]


def map_floating(change: Callable[..., Array], params: PyTree, *shares: Sequence[object]) -> PyTree:
    """Replace each floating leaf by `change(leaf, *its shares)`."""
    remaining = zip(*shares, strict=True)
    return jax.tree.map(lambda x: change(x, *next(remaining)) if is_inexact(x) else x, params)


def _is_leaf(tree: PyTree) -> bool:
    return tree is not None and jax.tree_util.all_leaves([tree])


def _one_level(tree: PyTree) -> tuple[list[tuple[KeyPath, PyTree]], PyTreeDef]:
    """The children of a tree's root, with their paths, and the root's structure."""
    return jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)


def _for_leaf(name: str, setting: PyTree, leaf: Array, fill: float | None) -> Array:
    """Make an array of one leaf's setting, and check that it fits."""
    if callable(setting):
        setting = setting(leaf)
    check_unmasked(name, setting)
    if isinstance(setting, np.ndarray) and setting.dtype == object:  # it may hold None
        setting = setting.tolist()
    setting = jax.tree.map(lambda x: fill if x is None else x, setting, is_leaf=lambda x: x is None)
    traced = any(map(is_tracer, jax.tree.leaves(setting)))
    try:
        array = (jnp if traced else np).asarray(setting)
        fits = np.broadcast_shapes(array.shape, leaf.shape) == leaf.shape
    except ValueError:
        fits = False
    if not fits:
        got = getattr(setting, "shape", setting)
        raise ValueError(f"{name} must fit an array of shape {leaf.shape}, got {got!r}")
    if array.dtype.kind in "OUSMmc":
        raise TypeError(f"{name} must hold real numbers, got {setting!r}")
    return array

"""Any pytree as JSON and arrays, and back as nested dicts, lists and tuples.

One of the caller's classes comes back as a dict of its fields, and any other object as a text.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeGuard, cast

import jax
import numpy as np

from jaxgd._core.encoding import Entry, pack, unpack
from jaxgd._core.trees import PyTree, is_array
from jaxgd._studies.settings import describe, is_number, is_sequence

Arrays: TypeAlias = dict[str, np.ndarray]
JsonScalar: TypeAlias = bool | int | float | str | None
Json: TypeAlias = "JsonScalar | Sequence[Json] | Mapping[str, Json]"


def is_json_scalar(x: object) -> TypeGuard[JsonScalar]:
    """Whether JSON holds a value as it is."""
    return x is None or isinstance(x, bool | int | float | str)


def encode_tree(tree: PyTree, arrays: Arrays) -> Json:
    """The JSON for a tree, whose arrays are added to `arrays`."""
    if is_array(tree):
        return pack(tree, arrays)
    if is_json_scalar(tree):
        return tree
    if jax.tree_util.all_leaves([tree]):
        return describe(tree)
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree)
    items = [encode_tree(child, arrays) for _, child in children]
    if is_sequence(tree):
        return {type(tree).__name__: items}
    keys = [
        getattr(path[0], "key", jax.tree_util.keystr(path, simple=True)) for path, _ in children
    ]
    if not all(map(is_number, keys)):
        keys = list(map(str, keys))
    return {"dict": list(zip(keys, items, strict=True))}


def decode_tree(saved: Json, arrays: Arrays) -> PyTree:
    """The tree for which `encode_tree` gave `saved`."""
    match saved:
        case {"array": _}:
            return unpack(cast(Entry, saved), arrays)
        case {"dict": list(pairs)}:
            return {key: decode_tree(x, arrays) for key, x in pairs}
        case {"list": list(items)}:
            return [decode_tree(x, arrays) for x in items]
        case {"tuple": list(items)}:
            return tuple(decode_tree(x, arrays) for x in items)
        case dict():
            raise ValueError(f"expected an array, a dict, a list or a tuple, got {list(saved)}")
    return saved

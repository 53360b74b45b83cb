"""A result's file: safetensors, with each array named by its path, as `params.layers.0.weight`.

The description has `leaves`, which lists each field's leaves with their `path`. An entry has the
`value` of a Python number or text, or else the `dtype` or the kind of `key` of an array.
"""

import collections
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import encoding, gathering, precision, storage
from jaxgd._core.shards import Shards, is_split_among_processes
from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import Array, PyTree, is_array, is_key, is_key_dtype

KIND, VERSION = "result", 1

Path: TypeAlias = list[str | int]  # a number is a place in a list or a tuple


def write(
    path: str | os.PathLike[str], fields: Mapping[str, PyTree], summary: Mapping[str, str]
) -> None:
    """Save trees by their field's name. `summary` is for a reader who has no jaxgd."""
    path = storage.local_path("path", path)
    leaves: dict[str, list[encoding.Entry]] = {}
    arrays: dict[str, Array] = {}
    names: set[str] = set()
    for field, tree in fields.items():
        for keys, x in jax.tree.leaves_with_path(tree):
            if (entry := _entry(x)) is None:
                continue
            if (name := _name(field, _path(keys))) in names:
                raise ValueError(f"two leaves would both be saved as {name}; rename one of them")
            names.add(name)
            leaves.setdefault(field, []).append({"path": _path(keys), **entry})
            if "value" not in entry:
                arrays[name] = x
    _write_arrays(path, {**summary, "leaves": leaves}, arrays)


def _entry(x: object) -> encoding.Entry | None:
    """What the description says of a leaf, or `None` for one like a function, which is left out."""
    if is_tracer(x):
        raise TypeError("a result cannot be saved under jit, vmap or grad; return it, then save it")
    if is_key(x):
        return {"key": str(jax.random.key_impl(x))}
    if is_array(x) and not x.dtype.hasobject:
        dtype = x.dtype.newbyteorder("=")
        return {"dtype": dtype.str if dtype.kind in "SU" else dtype.name}
    return {"value": x} if isinstance(x, bool | int | float | str) else None


def _write_arrays(
    path: os.PathLike[str], description: encoding.Entry, arrays: dict[str, Array]
) -> None:
    """Write the file. If arrays are split among processes, the first writes and the rest send."""
    streams = {name: gathering.pieces(x) for name, x in arrays.items()}
    stored = {name: _stored(x, streams[name]) for name, x in arrays.items()}
    if not (split := sorted(name for name, x in arrays.items() if is_split_among_processes(x))):
        storage.write(path, KIND, VERSION, description, stored)
        return
    processes, error = gathering.processes_of(arrays[name] for name in split), None
    writer = processes.devices[0].process_index
    if jax.process_index() == writer:
        try:
            storage.write(path, KIND, VERSION, description, stored)
        except Exception as caught:
            error = caught
    for name in split:  # after an error too, or the others would wait for ever
        collections.deque(streams[name], maxlen=0)
    if gathering.merged(np.array([error is not None]), processes).any():
        raise error or RuntimeError(f"saving failed in process {writer}, which raises the error")


def _stored(x: Array, pieces: Iterator[np.ndarray]) -> storage.InPieces:
    shards = Shards.of(x)
    native = shards.dtype.newbyteorder("=")
    dtype, added_axes = encoding.stored_type(native)
    encoded = (encoding.encode(np.asarray(piece, native)) for piece in pieces)
    return storage.InPieces(shards.shape + added_axes, dtype, lambda: encoded)


def _path(keys: jax.tree_util.KeyPath) -> Path:
    return [
        key.idx
        if isinstance(key, jax.tree_util.SequenceKey)
        else jax.tree_util.keystr((key,), simple=True)
        for key in keys
    ]


def _name(field: str, path: Path) -> str:
    return ".".join([field, *map(str, path)])


class MismatchError(ValueError):
    """A template does not have the saved leaves."""


class SavedFields(NamedTuple):
    """The fields in an open file. Each array is read when it is asked for."""

    file: storage.OpenFile

    def nested(self, field: str, has_lists: bool) -> PyTree:
        """A field as nested dicts, or `None` if the file lacks it. Arrays are NumPy's.

        Unless it `has_lists`, the places in a list become the keys "0", "1" and so on.
        """
        root: dict[str | int, PyTree] = {}
        for name, entry in self._entries(field).items():
            path: Path = [field, *entry["path"]]
            *branches, last = [key if has_lists else str(key) for key in path]
            node = root
            for key in branches:
                node = node.setdefault(key, {})
            node[last] = self._leaf(name, entry)
        return _with_lists(root.get(field))

    def arranged(self, field: str, like: PyTree) -> PyTree:
        """A field in the structure of `like`, with `None` where it has no leaf."""
        entries = self._entries(field)
        paths, structure = _flattened(field, like, entries)
        found = [self._leaf(name, entries[name]) if name in entries else None for name in paths]
        return structure.unflatten(found) if entries else None

    def matched(self, field: str, like: PyTree, argument: str) -> PyTree:
        """A field with the structure, kinds of array and shardings of `like`, which must fit it."""
        entries = self._entries(field)
        templates, structure = _flattened(field, like, entries)

        def mismatch(name: str, words: str) -> MismatchError:
            return MismatchError(f"{argument} does not match the saved result: {name} {words}")

        for name, entry in entries.items():
            if name not in templates and "value" not in entry:
                raise mismatch(name, f"is missing from {argument}")
        found = []
        for name, template in templates.items():
            if name not in entries:
                if _holds_numbers(template):
                    raise mismatch(name, "was not saved")
                found.append(template)
                continue
            x = self._leaf(name, entries[name])
            if (shape := np.shape(template)) != np.shape(x):
                raise mismatch(name, f"has shape {shape}, but was saved with {np.shape(x)}")
            found.append(_placed(x, template))
        return structure.unflatten(found)

    def _entries(self, field: str) -> dict[str, encoding.Entry]:
        return {_name(field, x["path"]): x for x in self.file.description["leaves"].get(field, ())}

    def _leaf(self, name: str, entry: encoding.Entry) -> PyTree:
        if "value" in entry:
            return entry["value"]
        stored = self.file.arrays[name].read()
        if "key" in entry:
            return jax.random.wrap_key_data(jnp.asarray(stored), impl=entry["key"])
        return encoding.decode(stored, jnp.dtype(entry["dtype"]))[()]


def _flattened(
    field: str, like: PyTree, entries: Mapping[str, encoding.Entry]
) -> tuple[dict[str, PyTree], jax.tree_util.PyTreeDef]:
    """The leaves of `like` by name. A list of numbers is one, if the run made an array of it."""

    def is_array_now(keys: jax.tree_util.KeyPath, x: object) -> bool:
        return isinstance(x, list) and _name(field, _path(keys)) in entries

    leaves, structure = jax.tree.flatten_with_path(like, is_array_now, is_leaf_takes_path=True)
    return {_name(field, _path(keys)): x for keys, x in leaves}, structure


def _holds_numbers(x: object) -> bool:
    is_shape = isinstance(x, jax.ShapeDtypeStruct)
    return is_shape or (is_array(x) and not x.dtype.hasobject) or isinstance(x, float)


def _placed(x: PyTree, template: PyTree) -> PyTree:
    """`x` on the devices of a template that is JAX's, unless that would cost it its precision."""
    if not (is_array(x) and isinstance(template, jax.Array | jax.ShapeDtypeStruct)):
        return x
    if is_key(x) != is_key_dtype(template.dtype):
        return x
    is_wide = not is_key(x) and precision.is_wide(x.dtype)
    can_be_wide = isinstance(template, jax.Array) or template.sharding is not None
    if is_wide and not (precision.x64_enabled() or (can_be_wide and template.dtype == x.dtype)):
        return x
    # A template that is tied to no device gives an array that is not, and so suits any mesh.
    sharding = template.sharding if getattr(template, "committed", True) else None
    with jax.enable_x64(is_wide or precision.x64_enabled()), jax.set_mesh(None):
        return Shards.of(x).to_device(x, sharding)


def _with_lists(node: PyTree) -> PyTree:
    """Nested dicts, with a list for each whose keys are numbers."""
    if not isinstance(node, dict):
        return node
    children = {key: _with_lists(x) for key, x in node.items()}
    if all(isinstance(key, int) for key in children):
        return [children.get(i) for i in range(max(children) + 1)]
    return children

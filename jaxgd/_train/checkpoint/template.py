"""Match the `like` of `restore` against the `x0` of a saved run."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxgd._core.layout import Layout, layout_of
from jaxgd._core.trees import PyTree, is_array, is_inexact, is_key, is_key_dtype, named_leaves
from jaxgd._train.checkpoint import format_1
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.checkpoint.identity import LAYOUT, type_of
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.lockstep import Lockstep


class Template(NamedTuple):
    """`like`, split as the run split its `x0`.

    Attributes:
        layout: It merges restored leaves with the others of `like`.
        trained: `like`, with `None` for each leaf that the run did not train.
    """

    layout: Layout
    trained: PyTree


def template_of(like: PyTree, saved: Checkpoint, lockstep: Lockstep) -> Template:
    """`like` as a template for `saved`, or an error that names a leaf that does not match."""
    shapes = {
        path: x for path, x in named_leaves(like, "x0") if isinstance(x, jax.ShapeDtypeStruct)
    }
    layout = layout_of(jax.tree.map(_stand_in, like))
    leaves = dict(named_leaves(layout.treedef.unflatten(layout.leaves), "x0"))
    trained = dict(line.rsplit(": ", 1) for line in format_1.facts(saved)[LAYOUT])
    _check_trained(leaves, trained)
    if not format_1.is_format_1(saved):  # which names only the trained leaves
        _check_frozen_paths(leaves, trained, _start_checksums(saved))
    if [path for path in leaves if path in trained] != list(trained):
        raise _mismatch("x0", "has its leaves in another order")
    frozen = [path for path in leaves if path not in trained and path not in shapes]
    _check_frozen_values(leaves, frozen, saved, lockstep)

    layout = dataclasses.replace(
        layout,
        leaves=tuple((leaves | shapes).values()),
        optimised=tuple(path in trained for path in leaves),
        # Shapes ask for JAX arrays, unless only NumPy can hold their precision.
        returns_numpy=layout.returns_numpy and (layout.float64 or not shapes),
    )
    return Template(layout, layout.split(layout.treedef.unflatten(layout.leaves)))


def _stand_in(x: PyTree) -> PyTree:
    """For a shape, an array that takes no memory."""
    if not isinstance(x, jax.ShapeDtypeStruct) or is_key_dtype(x.dtype):
        return x
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def _check_trained(leaves: dict[str, PyTree], trained: dict[str, str]) -> None:
    for path, expected in trained.items():
        if (x := leaves.get(path)) is None:
            raise _mismatch(path, f"is missing, and should be {expected}")
        if (found := type_of(x) if is_inexact(x) else repr(x)) != expected:
            raise _mismatch(path, f"is {found}, but was saved as {expected}")


def _check_frozen_paths(
    leaves: dict[str, PyTree], trained: dict[str, str], start: dict[str, int]
) -> None:
    for path, x in leaves.items():
        if is_inexact(x) and path not in trained and path not in start:
            raise _mismatch(path, "was not in the run's x0")
    for path in start:
        if path.startswith("x0") and path not in leaves:
            raise _mismatch(path, "is missing; it was frozen, so like must supply it")


def _check_frozen_values(
    leaves: dict[str, PyTree], frozen: list[str], saved: Checkpoint, lockstep: Lockstep
) -> None:
    """Refuse frozen arrays that are not the run's. Keys, as for dropout, may differ."""
    paths = [path for path in frozen if _holds_weights(leaves[path])]
    if format_1.is_format_1(saved):
        changed = format_1.changed_at_start(saved, leaves, paths)
    else:
        theirs = _start_checksums(saved)
        mine = {path: Checksum().add(leaves[path]) for path in paths if path in theirs}
        changed = [path for path, x in mine.items() if x.total(lockstep) != theirs[path]]
    if changed:
        others = f", as do {len(changed) - 1:,} more frozen leaves" if len(changed) > 1 else ""
        raise _mismatch(
            changed[0],
            f"was frozen, and has other values than in the run's x0{others}. Load the weights that "
            "the run had, or give a frozen leaf as a jax.ShapeDtypeStruct to restore the trained "
            "leaves without it.",
        )


def _holds_weights(x: PyTree) -> bool:
    return is_array(x) and not is_key(x) and x.dtype != object


def _start_checksums(saved: Checkpoint) -> dict[str, int]:
    return saved.description["identity"]["checksums"]["start"]


def _mismatch(path: str, words: str) -> ValueError:
    return ValueError(f"like does not match the checkpoint: like{path.removeprefix('x0')} {words}")

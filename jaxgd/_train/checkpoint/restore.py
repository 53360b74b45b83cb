"""`jaxgd.restore`: a trained model from a checkpoint."""

import dataclasses
import os
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgd._core import checks, precision, storage
from jaxgd._core.layout import Layout, layout_of
from jaxgd._core.result import Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, is_array, is_inexact, is_key, is_key_dtype, named_leaves
from jaxgd._train.checkpoint import files as checkpoint_files
from jaxgd._train.checkpoint import format_1
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.checkpoint.folder import CheckpointFolder
from jaxgd._train.checkpoint.identity import LAYOUT
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.lockstep import Lockstep
from jaxgd._train.devices.placement import placement_of
from jaxgd._train.devices.shards import Shards
from jaxgd._train.progress import paths_of, stored_records, stored_validations
from jaxgd._train.scoring import Score
from jaxgd._train.validation import Validations


def restore(
    folder: str | os.PathLike[str], like: PyTree, *, state: PyTree = None, which: str | None = None
) -> Result:
    """The parameters that `train` saved. It needs no data, loss or rule, and changes no file.

    Args:
        folder: A checkpoint folder, whose newest whole checkpoint is read, or one of its files.
        like: A tree like the run's `x0`. It gives the structure, the shardings and the frozen
            leaves, which must have the values that the run had. Any leaf may be a
            `jax.ShapeDtypeStruct`; a frozen one is then returned as it is.
        state: The same for the model state. Without it, the result has none.
        which: `None` for what `train` returned: the best point of a run with `patience`, or else
            the average if there is one. Otherwise `"last"`, `"best"` by validation loss, or
            `"average"`.

    Returns:
        A `Result` with the run's history. `value` is the validation loss at `params`, if known.
    """
    if which is not None:
        checks.choice("which", which, ("last", "best", "average"))
    lockstep = placement_of(None, like).lockstep
    saved = _open(storage.local_path("folder", folder), lockstep)
    description, validations = saved.description, stored_validations(saved)
    step, averages = description["step"], "average/0" in saved.arrays
    if description["closing"]:
        validations.add(step, Score(*description["closing"]))
    which = which or _returned_by_train(saved, validations)
    value = validations.value_at(step) if averages == (which == "average") else None
    if which == "best":
        which, value = _best(saved, validations), validations.scores[validations.best_index].value
    if which == "average" and not averages:
        raise ValueError(f"checkpoint {folder} holds no average: the run had no average=")

    layout = _layout(like, description)
    shapes = {path: x for path, x in named_leaves(like, "") if isinstance(x, jax.ShapeDtypeStruct)}
    with lockstep.failing_together("the frozen leaves"):
        _check_frozen(layout, shapes, saved, lockstep)
    trained = layout.split(layout.treedef.unflatten(layout.leaves))
    trained = jax.tree.map_with_path(lambda at, x: shapes.get(jax.tree_util.keystr(at), x), trained)
    with precision.scope(layout.float64), jax.set_mesh(None):
        params = _placed(_parameters(saved, which, trained), trained)
        if state is not None:
            state = _model_state(saved, which, state)
    params, state = layout.export((params, state))
    layout = dataclasses.replace(layout, leaves=_with_shapes(layout, shapes))

    records, names = stored_records(saved), description["metrics"]
    with np.errstate(all="ignore"):
        history = records.history([jax.ShapeDtypeStruct((), float)] * len(names), None)
        metrics = dict(zip(names, history.metrics or (), strict=True)) or None
        return Result(
            params=layout.merge(params),
            value=value,
            steps=step,
            evaluations=int(history.evaluations[-1]),
            grad_norm=history.grad_norm[-1],
            cause=int(Cause.RESTORED),
            history=validations.joined_to(dataclasses.replace(history, metrics=metrics)),
            rule_state=None,
            state=state,
            train_loss=records.train_loss,
            recent_loss=records.recent_loss(),
        )


def _open(path: Path, lockstep: Lockstep) -> Checkpoint:
    with lockstep.failing_together():
        if not path.is_dir():
            return format_1.migrated(checkpoint_files.read(path, lockstep))
        if (saved := CheckpointFolder(path, lockstep).newest()) is None:
            raise ValueError(f"{path} holds no checkpoint")
        return format_1.migrated(saved)


def _returned_by_train(saved: Checkpoint, validations: Validations) -> str:
    facts = saved.description.get("identity", saved.description)["facts"]
    if facts["patience's use"] and any(score.value < np.inf for score in validations.scores):
        return "best"
    return "average" if "average/0" in saved.arrays else "last"


def _check_frozen(
    layout: Layout, shapes: Container[str], saved: Checkpoint, lockstep: Lockstep
) -> None:
    """Refuse frozen arrays that are not the run's. Keys and mere `shapes` are not compared."""
    leaves = dict(named_leaves(layout.treedef.unflatten(layout.leaves), ""))
    frozen = [
        path
        for (path, x), is_trained in zip(leaves.items(), layout.optimised, strict=True)
        if is_array(x) and not (is_trained or path in shapes or is_key(x) or x.dtype == object)
    ]
    if format_1.is_format_1(saved):
        changed = format_1.changed_at_start(saved, leaves, frozen)
    else:
        sums = saved.description["identity"]["checksums"]["start"]
        mine = {path: Checksum().add(leaves[path]).total(lockstep) for path in frozen}
        changed = [path for path, total in mine.items() if sums.get(f"x0{path}", total) != total]
    if changed:
        others = f", as do {len(changed) - 1:,} more frozen leaves" if len(changed) > 1 else ""
        raise ValueError(
            f"like does not match the checkpoint: like{changed[0]} was frozen, and has other "
            f"values than in the run's x0{others}. Load the weights that the run had, or give a "
            "frozen leaf as a jax.ShapeDtypeStruct to restore the trained leaves without it."
        )


def _with_shapes(layout: Layout, shapes: dict[str, jax.ShapeDtypeStruct]) -> tuple[object, ...]:
    """The leaves of `like`, with its shapes back in place of their stand-ins."""
    named = named_leaves(layout.treedef.unflatten(layout.leaves), "")
    return tuple(shapes.get(path, x) for path, x in named)


def _best(saved: Checkpoint, validations: Validations) -> str:
    """Which of the stored points is the best."""
    if not validations.steps:
        raise ValueError("the checkpoint holds no best point: the run had no validation")
    best = validations.best_index
    if not validations.scores[best].value < np.inf:
        raise ValueError("the checkpoint holds no best point: no validation loss was finite")
    if validations.steps[best] == saved.description["step"]:
        return "average" if "average/0" in saved.arrays else "last"
    if "best_params/0" not in saved.arrays:
        raise ValueError(
            "the checkpoint holds no best point: jaxgd 0.1 kept one only with patience"
        )
    return "best"


def _layout(like: PyTree, description: dict[str, Any]) -> Layout:
    """`like`, checked against the run's `x0`, with the leaves that the run trained."""
    shapes = {path for path, x in named_leaves(like, "x0") if isinstance(x, jax.ShapeDtypeStruct)}
    layout = layout_of(jax.tree.map(_stand_in, like))
    leaves = dict(named_leaves(layout.treedef.unflatten(layout.leaves), "x0"))
    identity = description.get("identity", description)
    trained = dict(line.rsplit(": ", 1) for line in identity["facts"][LAYOUT])
    frozen = identity.get("checksums", {}).get("start", leaves)  # format 1 does not name them

    def refuse(path: str, words: str) -> ValueError:
        return ValueError(f"like does not match the checkpoint: like{path[2:]} {words}")

    for path, kind in trained.items():
        if (x := leaves.get(path)) is None:
            raise refuse(path, f"is missing, and should be {kind}")
        if (found := f"{x.dtype.name}{list(x.shape)}" if is_inexact(x) else repr(x)) != kind:
            raise refuse(path, f"is {found}, but was saved as {kind}")
    for path, x in leaves.items():
        if path not in trained and is_inexact(x) and path not in frozen:
            raise refuse(path, "was not in the run's x0")
    for path in frozen:
        if path.startswith("x0") and path not in leaves:
            raise refuse(path, "is missing; it was frozen, so like must supply it")
    if [path for path in leaves if path in trained] != list(trained):
        raise refuse("x0", "has its leaves in another order")
    returns_numpy = layout.returns_numpy and not (shapes and not layout.float64)
    optimised = tuple(path in trained for path in leaves)
    return dataclasses.replace(layout, optimised=optimised, returns_numpy=returns_numpy)


def _stand_in(x: Any) -> Any:
    """For a shape, an array that takes no memory."""
    if not isinstance(x, jax.ShapeDtypeStruct) or is_key_dtype(x.dtype):
        return x
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def _parameters(saved: Checkpoint, which: str, params: PyTree) -> list[Shards]:
    like = jax.tree.leaves(params)
    if which == "average":
        return [saved.array(f"average/{i}", x.dtype) for i, x in enumerate(like)]
    name = "best_params" if which == "best" else "params"
    stored = [saved.array(f"{name}/{i}", x.dtype) for i, x in enumerate(like)]
    # A schedule-free rule's iterate is a mixture of its answer and of its own copy, `z`.
    places = {path: i for i, path in enumerate(saved.description["paths"]["rule_state"])}
    roots = [path.removesuffix(".weight_sum") for path in places if path.endswith(".weight_sum")]
    if which == "best" or not (roots and f"{roots[0]}.b1" in places):
        return stored
    b1 = float(saved.arrays[f"rule_state/{places[f'{roots[0]}.b1']}"].read())

    def answer(y: Shards, path: str) -> Shards:
        z = saved.array(f"rule_state/{places[f'{roots[0]}.z{path}']}", y.dtype)
        parts = [
            part._replace(read=lambda x=part: (x.read() - (1 - b1) * z.read(x.region)) / b1)  # type: ignore[misc]
            for part in y.parts
        ]
        return dataclasses.replace(y, parts=parts)

    return list(map(answer, stored, paths_of(params)))


def _model_state(saved: Checkpoint, which: str, like: PyTree) -> PyTree:
    paths, leaves = saved.description["paths"]["state"], dict(named_leaves(like, ""))
    if odd := [path for path in [*paths, *leaves] if (path in paths) != (path in leaves)]:
        words = "is missing" if odd[0] in paths else "was not in the run's state"
        raise ValueError(f"state does not match the checkpoint: state{odd[0]} {words}")
    stored, averaged = [], saved.description["paths"].get("average_state", [])
    for path, x in leaves.items():
        x = x if hasattr(x, "dtype") else np.asarray(x)
        index = paths.index(path)
        label = f"{'best_state' if which == 'best' else 'state'}/{index}"
        # The run may have widened the dtype, as when a state starts from int 0.
        is_encoded = is_key_dtype(x.dtype) or x.dtype.kind == "c"
        is_encoded |= saved.arrays[label].dtype == np.uint8
        stored.append(saved.array(label, x.dtype) if is_encoded else saved.arrays[label])
        is_floating = jax.numpy.issubdtype(stored[-1].dtype, jax.numpy.inexact)
        if which == "average" and is_floating and f".mean[{index}]" in averaged:
            label = f"average_state/{averaged.index(f'.mean[{index}]')}"
            stored[-1] = saved.array(label, stored[-1].dtype)
        if not checkpoint_files.fits(stored[-1], x):
            raise ValueError(
                f"state does not match the checkpoint: state{path} has shape {x.shape}, "
                f"but was saved with {stored[-1].shape}"
            )
    return _placed(stored, like)


def _placed(stored: list[Shards], like: PyTree) -> PyTree:
    """A leaf whose template is tied to no device is not tied either, and so suits any mesh."""

    def place(x: Shards, y: Any) -> jax.Array:
        sharding = getattr(y, "sharding", None) if getattr(y, "committed", True) else None
        return x.to_device(y if hasattr(y, "dtype") else x, sharding)

    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, map(place, stored, leaves))

"""`jaxgd.restore`: a trained model from a checkpoint."""

import dataclasses
import functools
import numbers
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks, precision, storage
from jaxgd._core.result import Result
from jaxgd._core.shards import Shard, Shards
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, is_array, is_key_dtype, named_leaves
from jaxgd._train.checkpoint import files as checkpoint_files
from jaxgd._train.checkpoint import format_1
from jaxgd._train.checkpoint.contents import paths_of, stored_records, stored_validations
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.checkpoint.folder import CheckpointFolder
from jaxgd._train.checkpoint.identity import PATIENCE
from jaxgd._train.checkpoint.template import template_of
from jaxgd._train.devices.lockstep import Lockstep
from jaxgd._train.devices.placement import placement_of
from jaxgd._train.scoring import Score
from jaxgd._train.validation import Validations

_LISTED_STEPS = 20


def restore(
    folder: str | os.PathLike[str],
    like: PyTree,
    *,
    state: PyTree = None,
    which: str | int | None = None,
) -> Result:
    """The parameters that `train` saved. It needs no data, loss or rule, and changes no file.

    Args:
        folder: A checkpoint folder, whose newest whole checkpoint is read, or one of its files.
        like: A tree like the run's `x0`. It gives the structure, the shardings and the frozen
            leaves, which must have the values that the run had, except for PRNG keys. Any leaf may
            be a `jax.ShapeDtypeStruct`; a frozen one is then returned as it is.
        state: The same for the model state. Without it, the result has none.
        which: `None` for what `train` returned: the best point of a run with `patience`, or else
            the average if there is one. Otherwise `"last"`, `"best"` by validation loss, or
            `"average"`. A step whose checkpoint was kept gives the point that the run validated
            there, which is the average if there is one. `"best"` needs a run with `validation`,
            and with `patience` too if jaxgd 0.1.0 saved it.

    Returns:
        A `Result` with the run's history. `value` is the validation loss at `params`, if known.
        Each metric has its name in `train`'s log. There is no `rule_state`: to go on training,
        repeat the call to `train`.
    """
    step = _step_in(which)
    lockstep = placement_of(None, like).lockstep
    with lockstep.failing_together("a checkpoint to restore"):
        saved = _open(storage.local_path("folder", folder), step, lockstep)
        template = template_of(like, saved, lockstep)
    validations = stored_validations(saved)
    if closing := saved.description["closing"]:
        validations.add(saved.description["step"], Score(*closing))
    if not isinstance(which, str):
        which = _default(saved, validations) if step is None else _validated_point(saved)
    stored_as, value = _choose(saved, validations, which)
    if stored_as == "average" and not _has_average(saved):
        raise ValueError(f"checkpoint {folder} holds no average: the run had no average=")

    with precision.scope(template.layout.float64), jax.set_mesh(None):
        params = _placed(_parameters(saved, stored_as, template.trained), template.trained)
        if state is not None:
            state = _placed(_model_state(saved, stored_as, state), state)
    params, state = template.layout.export((params, state))
    return _result(saved, validations, template.layout.merge(params), state, value)


def _step_in(which: object) -> int | None:
    """The step that `which` names, or `None` if it names a point of the newest checkpoint."""
    if which is None or (isinstance(which, str) and which in ("last", "best", "average")):
        return None
    if isinstance(which, bool) or not (isinstance(which, numbers.Real) or is_array(which)):
        raise ValueError(
            f"which must be one of 'last', 'best', 'average', or a step, got {which!r}"
        )
    return checks.count("which", which, minimum=0)


def _open(path: Path, step: int | None, lockstep: Lockstep) -> Checkpoint:
    """The checkpoint in a file, or that of `step` in a folder, or else the newest there."""
    folder = CheckpointFolder(path, lockstep)
    if not path.is_dir():
        saved = checkpoint_files.read(path, lockstep)
        if step not in (None, saved.description["step"]):
            raise _not_kept(path, step, [saved.description["step"]])
    elif step is not None and (steps := folder.steps()):
        if step not in steps:
            raise _not_kept(path, step, steps)
        saved = checkpoint_files.read(folder.file_of(step), lockstep)
    elif newest := folder.newest():
        saved = newest
    else:
        raise ValueError(f"{path} holds no checkpoint")
    return format_1.migrated(saved)


def _not_kept(path: Path, step: int | None, steps: list[int]) -> ValueError:
    shown = steps if len(steps) <= _LISTED_STEPS else [*steps[:3], "...", *steps[-3:]]
    return ValueError(
        f"{path} holds no checkpoint of step {step}, only of {', '.join(map(str, shown))}. "
        "In train, checkpoint_every sets which steps are saved, and keep_checkpoints how many stay."
    )


def _has_average(saved: Checkpoint) -> bool:
    return "average/0" in saved.arrays


def _validated_point(saved: Checkpoint) -> str:
    """Which point of its last step the run validates and returns."""
    return "average" if _has_average(saved) else "last"


def _default(saved: Checkpoint, validations: Validations) -> str:
    """The `which` of the point that `train` returned."""
    has_best = any(score.value < np.inf for score in validations.scores)
    return "best" if has_best and format_1.facts(saved)[PATIENCE] else _validated_point(saved)


def _choose(saved: Checkpoint, validations: Validations, which: str) -> tuple[str, float | None]:
    """As which point the checkpoint holds the one asked for, and its validation loss if known."""
    step = saved.description["step"]
    if which != "best":
        return which, validations.value_at(step) if which == _validated_point(saved) else None
    if not validations.steps:
        raise ValueError("the checkpoint holds no best point: the run had no validation")
    value = validations.scores[validations.best_index].value
    if not value < np.inf:
        raise ValueError("the checkpoint holds no best point: no validation loss was finite")
    if validations.steps[validations.best_index] == step:
        return _validated_point(saved), value
    if "best_params/0" not in saved.arrays:
        raise ValueError(
            "the checkpoint holds no best point: jaxgd 0.1 kept one only with patience"
        )
    return "best", value


def _parameters(saved: Checkpoint, which: str, like: PyTree) -> list[Shards]:
    """The stored leaves of a point, in the dtypes of the trained leaves `like`."""
    group = {"last": "params", "best": "best_params", "average": "average"}[which]
    stored = [saved.array(f"{group}/{i}", x.dtype) for i, x in enumerate(jax.tree.leaves(like))]
    return _evaluation_point(saved, stored, paths_of(like)) if which == "last" else stored


def _evaluation_point(saved: Checkpoint, iterate: list[Shards], paths: list[str]) -> list[Shards]:
    """The iterate, unless a schedule-free rule made it as y = b1 x + (1 - b1) z. Then it is x."""
    rule_paths = saved.description["paths"]["rule_state"]
    names = {path: f"rule_state/{i}" for i, path in enumerate(rule_paths)}
    roots = (path.removesuffix(".weight_sum") for path in names if path.endswith(".weight_sum"))
    if (root := next(roots, None)) is None or f"{root}.b1" not in names:
        return iterate
    b1 = float(saved.arrays[names[f"{root}.b1"]].read())

    def read_x(y: Shard, z: Shards) -> np.ndarray:
        return (y.read() - (1 - b1) * z.read(y.region)) / b1

    point = []
    for y, path in zip(iterate, paths, strict=True):
        z = saved.array(names[f"{root}.z{path}"], y.dtype)
        parts = [part._replace(read=functools.partial(read_x, part, z)) for part in y.parts]
        point.append(dataclasses.replace(y, parts=parts))
    return point


def _model_state(saved: Checkpoint, which: str, like: PyTree) -> list[Shards]:
    """The stored leaves of a point's model state, which must match `like` in paths and shapes."""
    paths, leaves = saved.description["paths"]["state"], dict(named_leaves(like, ""))
    if odd := [path for path in [*paths, *leaves] if (path in paths) != (path in leaves)]:
        words = "is missing" if odd[0] in paths else "was not in the run's state"
        raise ValueError(f"state does not match the checkpoint: state{odd[0]} {words}")
    found = []
    for path, leaf in leaves.items():
        x = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        stored = _state_leaf(saved, which, paths.index(path), x.dtype)
        if not checkpoint_files.fits(stored, x):
            raise ValueError(
                f"state does not match the checkpoint: state{path} has shape {x.shape}, "
                f"but was saved with {stored.shape}"
            )
        found.append(stored)
    return found


def _state_leaf(saved: Checkpoint, which: str, index: int, dtype: np.dtype) -> Shards:
    """One leaf of the model state, whose template has `dtype`.

    The run may have widened that, as when a state starts from int 0. So the template's is used only
    where the file cannot say which it holds.
    """
    name = f"best_state/{index}" if which == "best" else f"state/{index}"
    stored = saved.arrays[name]
    if is_key_dtype(dtype) or dtype.kind == "c" or stored.dtype == np.uint8:
        stored = saved.array(name, dtype)
    means, mean = saved.description["paths"].get("average_state", []), f".mean[{index}]"
    if which == "average" and mean in means and jnp.issubdtype(stored.dtype, jnp.inexact):
        return saved.array(f"average_state/{means.index(mean)}", stored.dtype)
    return stored


def _placed(stored: list[Shards], like: PyTree) -> PyTree:
    """The arrays in a tree like `like`, and with its shardings.

    A leaf whose template is tied to no device is not tied either, and so suits any mesh.
    """

    def place(x: Shards, template: PyTree) -> jax.Array:
        is_tied = getattr(template, "committed", True)
        sharding = getattr(template, "sharding", None) if is_tied else None
        return x.to_device(template if hasattr(template, "dtype") else x, sharding)

    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, map(place, stored, leaves))


def _result(
    saved: Checkpoint, validations: Validations, params: PyTree, state: PyTree, value: float | None
) -> Result:
    """A restored point, with the run's history. Its metrics are a dict, by their names in a log."""
    records, names = stored_records(saved), saved.description["metrics"]
    with np.errstate(all="ignore"):
        history = records.history([jax.ShapeDtypeStruct((), float)] * len(names), None)
        metrics = dict(zip(names, history.metrics or (), strict=True)) or None
        return Result(
            params=params,
            value=value,
            steps=saved.description["step"],
            evaluations=int(history.evaluations[-1]),
            grad_norm=history.grad_norm[-1],
            cause=int(Cause.RESTORED),
            history=validations.joined_to(dataclasses.replace(history, metrics=metrics)),
            rule_state=None,
            state=state,
            train_loss=records.train_loss,
            recent_loss=records.recent_loss(),
        )

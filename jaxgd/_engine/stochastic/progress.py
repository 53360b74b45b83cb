"""How far a stochastic run has come, and that with its state as the contents of a checkpoint."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np

from jaxgd._core.recording import default_stride
from jaxgd._core.trees import PyTree, named_leaves
from jaxgd._data.shards import Shards
from jaxgd._data.stream import Position
from jaxgd._engine.checkpoint_files import Checkpoint
from jaxgd._engine.stochastic.history import Columns, Records
from jaxgd._engine.stochastic.identity import METRICS
from jaxgd._engine.stochastic.logging import metric_names
from jaxgd._engine.stochastic.settings import Settings
from jaxgd._engine.stochastic.step import Point, TrainState
from jaxgd._engine.stochastic.stepper import Leaves, Stepper
from jaxgd._engine.stochastic.validation import Score, Validations


class _Misfit(ValueError):
    """A checkpoint lacks a part of the run, or has it in other shapes."""


@dataclasses.dataclass
class Progress:
    """Only a stream has an `epoch`, an `epoch_start` and a `position`."""

    records: Records
    stride: int
    validations: Validations = dataclasses.field(default_factory=Validations)
    closing: Score | None = None  # a validation of this step, for no reason but the run's end
    step: int = 0
    epoch: int = 0
    epoch_start: int = 0
    position: Position | None = None
    aux: PyTree = None
    worsened: bool = False

    @classmethod
    def blank(cls, stepper: Stepper, settings: Settings, step: int = 0) -> "Progress":
        kept = jax.tree.leaves(stepper.shapes.params) * settings.record_params
        records = Records.blank(np, 2, stepper.outcome.figures, stepper.plan.gauges, kept)
        return cls(records, settings.record_every or default_stride(step), step=step)


def pack(stepper: Stepper, leaves: Leaves, progress: Progress) -> Checkpoint:
    """The arrays are not copied, so the checkpoint must be written before the next step."""
    state, validations = stepper.unflatten(leaves)._asdict(), progress.validations
    records, scores = progress.records.trimmed(progress.records.used), validations.columns()
    best_params, best_state = validations.best_point or (None, None)
    trees = state | {
        "best_params": best_params,
        "best_state": best_state,
        "aux": progress.aux,
        "history/params": records.columns.params,
        "validation/metrics": list(scores.metrics.values()),
    }
    arrays = {
        f"{name}/{i}": x for name in trees for i, x in enumerate(jax.tree.leaves(trees[name]))
    }
    arrays |= {
        "history/step": records.columns.step,
        "history/sums": records.columns.sums,
        "history/grad_norm": records.columns.gauges[:, 0],
        "epoch_sums": records.epoch_sums,
        "last_batches": records.last_batches,
        "validation/step": np.array(validations.steps, np.int64),
        "validation/value": scores.value,
        "validation/counted": np.array(validations.counted, bool),
    }
    shards = {name: x if isinstance(x, Shards) else Shards.of(x) for name, x in arrays.items()}
    description = {
        "step": progress.step,
        "epoch": progress.epoch,
        "epoch_start": progress.epoch_start,
        "stride": progress.stride,
        "best_index": validations.best_index,
        "closing": progress.closing,
        "paths": {name: paths_of(part) for name, part in state.items()},
        "metrics": metric_names(stepper.outcome.aux),
        "validation_metrics": list(scores.metrics),
        "worsened": progress.worsened,
    }
    return Checkpoint(description, shards)


def unpack_state(saved: Checkpoint, stepper: Stepper, new_rule: bool) -> Leaves:
    """With a `new_rule`, the rule's state starts afresh unless it has the saved one's structure."""

    def part(name: str) -> PyTree:
        like, shardings = getattr(stepper.shapes, name), getattr(stepper.shardings, name)
        return jax.tree.map(Shards.to_device, _stored(saved, name, like), like, shardings)

    def merged(path: Any, new: Any, old: Any) -> Any:
        # `inject_hyperparams` keeps the rate in the state, and the new one counts.
        return new if ".hyperparams[" in jax.tree_util.keystr(path) else old

    params = part("params")
    rule_state = (
        stepper.unflatten(stepper.start(params)).rule_state if new_rule else part("rule_state")
    )
    if new_rule and saved.description["paths"]["rule_state"] == paths_of(rule_state):
        with contextlib.suppress(_Misfit):
            rule_state = jax.tree.map_with_path(merged, rule_state, part("rule_state"))
    return jax.tree.leaves(TrainState(params, rule_state, part("state"), part("average")))


def unpack_progress(
    saved: Checkpoint, stepper: Stepper, settings: Settings, differences: dict[str, str]
) -> Progress:
    """Of a forced resume, whatever no longer fits starts afresh."""
    description = saved.description
    progress = Progress.blank(stepper, settings, description["step"])
    progress.epoch, progress.epoch_start = description["epoch"], description["epoch_start"]
    progress.worsened = description["worsened"]
    with contextlib.suppress(_Misfit):
        aux = _stored(saved, "aux", stepper.outcome.aux, any_shape=True)
        progress.aux = jax.tree.map(Shards.to_device, aux, stepper.outcome.aux)
    if not any(name.startswith(("validation", "patience")) for name in differences):
        progress.validations = stored_validations(saved)
        if closing := description["closing"]:
            progress.closing = Score(*closing)
        with contextlib.suppress(_Misfit):
            like = stepper.point_shapes._asdict()
            best = Point(*(_stored(saved, f"best_{name}", x) for name, x in like.items()))
            progress.validations.best_point = jax.tree.map(
                Shards.kept, best, stepper.point_shardings
            )

    # The history goes on at this call's `record_every` and `record_params`.
    blank, records = progress.records.columns, stored_records(saved)
    kept = saved.group("history/params", blank.params, any_shape=True)
    if METRICS in differences or (blank.params and not kept and settings.resume == "force"):
        return progress
    unknown = jax.tree.map(
        lambda x: np.full((records.used, *x.shape[1:]), np.nan, x.dtype), blank[2:]
    )
    unknown[0][:, 0] = records.columns.gauges[:, 0]
    params = [x.read() for x in kept] if kept else unknown[1]
    progress.records = records._replace(columns=Columns(*records.columns[:2], unknown[0], params))
    if progress.stride > description["stride"] and progress.stride % description["stride"] == 0:
        progress.records = progress.records.coarsened(progress.stride)
    return progress


def stored_records(saved: Checkpoint) -> Records:
    """Without the parameters."""
    names = "history/step", "history/sums", "history/grad_norm", "epoch_sums", "last_batches"
    step, sums, grad_norm, *rest = (saved.arrays[name].read() for name in names)
    return Records(Columns(step, sums, grad_norm[:, None], []), np.int64(len(step)), *rest)


def stored_validations(saved: Checkpoint) -> Validations:
    """Without the best point."""

    def column(name: Any) -> list[Any]:
        return saved.arrays[f"validation/{name}"].read().tolist()

    names = saved.description["validation_metrics"]
    rows = zip(column("value"), *(column(f"metrics/{i}") for i in range(len(names))), strict=True)
    scores = [Score(value, dict(zip(names, metrics, strict=True))) for value, *metrics in rows]
    return Validations(column("step"), scores, column("counted"), saved.description["best_index"])


def _stored(saved: Checkpoint, name: str, like: PyTree, any_shape: bool = False) -> PyTree:
    """A group of the checkpoint's arrays, in the structure of `like`."""
    leaves, structure = jax.tree.flatten(like)
    if (stored := saved.group(name, leaves, any_shape)) is None:
        raise _Misfit(f"the checkpoint's {name} has another structure than this run's")
    return jax.tree.unflatten(structure, stored)


def paths_of(tree: Any) -> list[str]:
    return [path for path, _ in named_leaves(tree, "")]

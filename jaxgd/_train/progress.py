"""How far a stochastic run has come, and that with its state as the contents of a checkpoint."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxgd._core.recording import default_stride
from jaxgd._core.trees import named_leaves
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.checkpoint.identity import METRICS
from jaxgd._train.data.position import Position
from jaxgd._train.devices.shards import Shards
from jaxgd._train.history import Columns, Records
from jaxgd._train.logging import metric_names
from jaxgd._train.scoring import Score
from jaxgd._train.settings import Settings
from jaxgd._train.state import FlatState, Point
from jaxgd._train.stepper import Stepper
from jaxgd._train.validation import Validations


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
    aux: list[Any] = dataclasses.field(default_factory=list)
    worsened: bool = False

    @classmethod
    def blank(cls, stepper: Stepper, settings: Settings, step: int = 0) -> "Progress":
        kept = jax.tree.leaves(stepper.shapes.params) * settings.record_params
        records = Records.blank(
            np, 2, stepper.outcome.scalars, stepper.plan.diagnostics_count, kept
        )
        return cls(records, settings.record_every or default_stride(step), step=step)


def pack(stepper: Stepper, flat: FlatState, progress: Progress) -> Checkpoint:
    """The arrays are not copied, so the checkpoint must be written before the next step."""
    state, validations = stepper.shapes.with_leaves(flat)._asdict(), progress.validations
    records, scores = progress.records.trimmed(progress.records.used), validations.columns()
    groups = {name: jax.tree.leaves(part) for name, part in state.items()}
    groups |= {"aux": progress.aux, "history/params": records.columns.params}
    groups["validation/metrics"] = list(scores.metrics.values())
    arrays = {f"{name}/{i}": x for name, group in groups.items() for i, x in enumerate(group)}
    arrays |= {
        "history/step": records.columns.step,
        "history/sums": records.columns.sums,
        "history/grad_norm": records.columns.diagnostics[:, 0],
        "epoch_sums": records.epoch_sums,
        "last_batches": records.last_batches,
        "validation/step": np.array(validations.steps, np.int64),
        "validation/value": scores.value,
        "validation/counted": np.array(validations.counted, bool),
    }
    shards = {name: Shards.of(x) for name, x in arrays.items()}
    best = validations.best_point or Point([], [])
    shards |= {f"best_params/{i}": x for i, x in enumerate(best.params)}
    shards |= {f"best_state/{i}": x for i, x in enumerate(best.state)}
    shards |= {f"best_rule_state/{i}": x for i, x in enumerate(validations.best_rule_state or [])}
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


def unpack_state(saved: Checkpoint, stepper: Stepper, new_rule: bool) -> FlatState:
    """The saved state on the run's devices. See `_state_for_new_rule` for a `new_rule`."""
    shapes, shardings = stepper.shapes.flat(), stepper.shardings

    def part(name: str) -> list[jax.Array]:
        like = getattr(shapes, name)
        if (stored := saved.group(name, like)) is None:
            raise ValueError(f"the checkpoint's {name} has another structure than this run's")
        return list(map(Shards.to_device, stored, like, getattr(shardings, name)))

    params, state = part("params"), part("state")
    rule_state = _state_for_new_rule(saved, stepper, params) if new_rule else part("rule_state")
    if not shapes.average or "average_state" in saved.description["paths"]:
        return FlatState(params, rule_state, state, part("average"), part("average_state"))
    # Before 0.3.0 the model state had no mean, and fewer means carried their rounding error. So
    # the first starts from the saved state, and a missing error from zero.
    fresh = stepper.first_state(Point(params, state))
    stored = saved.group("average", shapes.average) or saved.group(
        "average", shapes.average[: len(params)]
    )
    average = list(map(Shards.to_device, stored or [], shapes.average, shardings.average))
    average += fresh.average[len(average) :]
    return FlatState(params, rule_state, state, average, fresh.average_state)


def _state_for_new_rule(
    saved: Checkpoint, stepper: Stepper, params: list[jax.Array]
) -> list[jax.Array]:
    """The saved rule's state if it has the new rule's structure, and else a fresh one."""
    like, paths = stepper.shapes.flat().rule_state, paths_of(stepper.shapes.rule_state)
    fresh = stepper.first_state(Point(params, stepper.origin().state)).rule_state
    stored = saved.group("rule_state", like)
    if stored is None or saved.description["paths"]["rule_state"] != paths:
        return fresh
    kept = map(Shards.to_device, stored, like, stepper.shardings.rule_state)
    # `inject_hyperparams` keeps the rate in the state, and the new one counts.
    return [
        new if ".hyperparams[" in path else old
        for path, new, old in zip(paths, fresh, kept, strict=True)
    ]


def unpack_progress(
    saved: Checkpoint, stepper: Stepper, settings: Settings, differences: dict[str, str]
) -> Progress:
    """Of a forced resume, whatever no longer fits starts afresh."""
    description = saved.description
    progress = Progress.blank(stepper, settings, description["step"])
    progress.epoch, progress.epoch_start = description["epoch"], description["epoch_start"]
    progress.worsened = description["worsened"]
    shapes = jax.tree.leaves(stepper.outcome.aux)
    if stored := saved.group("aux", shapes, any_shape=True):
        progress.aux = list(map(Shards.to_device, stored, shapes))
    if not any(name.startswith(("validation", "patience")) for name in differences):
        progress.validations = stored_validations(saved)
        if closing := description["closing"]:
            progress.closing = Score(*closing)
        like, shardings = stepper.shapes.flat(), stepper.shardings
        if params := saved.group("best_params", like.params):
            best = Point(params, saved.group("best_state", like.state) or [])
            progress.validations.best_point = jax.tree.map(Shards.kept, best, shardings.iterate)
            if (rule_state := saved.group("best_rule_state", like.rule_state)) is not None:
                kept_rule_state = map(Shards.kept, rule_state, shardings.rule_state)
                progress.validations.best_rule_state = list(kept_rule_state)

    # The history goes on at this call's `record_every` and `record_params`.
    blank, records = progress.records.columns, stored_records(saved)
    kept = saved.group("history/params", blank.params, any_shape=True)
    if METRICS in differences or (blank.params and not kept and settings.resume == "force"):
        return progress
    unknown = jax.tree.map(
        lambda x: np.full((records.used, *x.shape[1:]), np.nan, x.dtype), blank[2:]
    )
    unknown[0][:, 0] = records.columns.diagnostics[:, 0]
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


def paths_of(tree: Any) -> list[str]:
    return [path for path, _ in named_leaves(tree, "")]

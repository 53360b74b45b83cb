"""A run's state and progress as the arrays and description of a checkpoint, and back."""

from collections.abc import Collection

import jax
import numpy as np

from jaxgd._core.scalars import metric_names
from jaxgd._core.shards import Shards
from jaxgd._core.trees import PyTree, named_leaves
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.checkpoint.identity import METRICS
from jaxgd._train.history import Columns, Records
from jaxgd._train.progress import Progress
from jaxgd._train.scoring import Score
from jaxgd._train.settings import Settings
from jaxgd._train.state import FlatState, Point
from jaxgd._train.stepper import Stepper
from jaxgd._train.validation import Validations


def pack(stepper: Stepper, flat: FlatState, progress: Progress) -> Checkpoint:
    """The checkpoint of a run. It shares the arrays that the next step will change."""
    validations, scores = progress.validations, progress.validations.columns()
    records = progress.records.trimmed(progress.records.used)
    arrays = {
        "history/step": records.columns.step,
        "history/sums": records.columns.sums,
        "history/grad_norm": records.columns.diagnostics[:, 0],
        "history/seconds": records.seconds,
        "epoch_sums": records.epoch_sums,
        "last_batches": records.last_batches,
        "validation/step": np.array(validations.steps, np.int64),
        "validation/value": scores.value,
        "validation/counted": np.array(validations.counted, bool),
    }
    groups = flat._asdict() | {
        "aux": progress.aux,
        "history/params": records.columns.params,
        "validation/metrics": list(scores.metrics.values()),
    }
    best = validations.best_point or Point([], [])
    groups_of_shards = {name: list(map(Shards.of, group)) for name, group in groups.items()} | {
        "best_params": best.params,
        "best_state": best.state,
        "best_rule_state": validations.best_rule_state or [],
    }
    shards = {name: Shards.of(x) for name, x in arrays.items()}
    for name, group in groups_of_shards.items():
        shards |= {f"{name}/{i}": x for i, x in enumerate(group)}
    description = {
        "step": progress.step,
        "epoch": progress.epoch,
        "epoch_start": progress.epoch_start,
        "stride": progress.stride,
        "best_index": validations.best_index,
        "closing": progress.closing,
        "paths": {name: paths_of(part) for name, part in stepper.shapes._asdict().items()},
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
    saved: Checkpoint, stepper: Stepper, settings: Settings, changed: Collection[str]
) -> Progress:
    """The saved progress. After a forced resume, what depends on a `changed` topic is dropped."""
    description = saved.description
    progress = Progress.blank(stepper, settings, description["step"])
    progress.epoch, progress.epoch_start = description["epoch"], description["epoch_start"]
    progress.worsened = description["worsened"]
    aux = jax.tree.leaves(stepper.outcome.aux)
    if stored := saved.group("aux", aux, any_shape=True):
        progress.aux = list(map(Shards.to_device, stored, aux))
    if not any(topic.startswith(("validation", "patience")) for topic in changed):
        progress.validations = _validations_with_best(saved, stepper)
        if closing := description["closing"]:
            progress.closing = Score(*closing)
    if METRICS not in changed:
        progress.records = _continued_records(saved, progress, settings.resume == "force")
    return progress


def _validations_with_best(saved: Checkpoint, stepper: Stepper) -> Validations:
    """The validations, with this process's shards of the best point copied to the host."""
    validations, like, shardings = (
        stored_validations(saved),
        stepper.shapes.flat(),
        stepper.shardings,
    )
    if params := saved.group("best_params", like.params):
        best = Point(params, saved.group("best_state", like.state) or [])
        validations.best_point = jax.tree.map(Shards.kept, best, shardings.iterate)
        if (rule_state := saved.group("best_rule_state", like.rule_state)) is not None:
            validations.best_rule_state = list(map(Shards.kept, rule_state, shardings.rule_state))
    return validations


def _continued_records(saved: Checkpoint, blank: Progress, is_forced: bool) -> Records:
    """The saved records, with the columns and the stride of a `blank` progress.

    What this call records and the saved run did not is NaN.
    """
    wanted, records = blank.records.columns, stored_records(saved)
    stored_params = saved.group("history/params", wanted.params, any_shape=True)
    if is_forced and wanted.params and not stored_params:
        return blank.records

    def unknown(column: np.ndarray) -> np.ndarray:
        return np.full((records.used, *column.shape[1:]), np.nan, column.dtype)

    diagnostics = unknown(wanted.diagnostics)
    diagnostics[:, :1] = records.columns.diagnostics
    params = (
        [x.read() for x in stored_params] if stored_params else list(map(unknown, wanted.params))
    )
    columns = records.columns._replace(diagnostics=diagnostics, params=params)
    records, saved_stride = records._replace(columns=columns), saved.description["stride"]
    if blank.stride > saved_stride and blank.stride % saved_stride == 0:
        return records.coarsened(blank.stride)
    return records


def stored_records(saved: Checkpoint) -> Records:
    """The saved records, without parameters. Of the diagnostics, they have the gradient's norm."""

    def read(name: str) -> np.ndarray:
        return saved.arrays[name].read()

    columns = Columns(
        step=read("history/step"),
        sums=read("history/sums"),
        diagnostics=read("history/grad_norm")[:, None],
        params=[],
    )
    used, is_timed = len(columns.step), "history/seconds" in saved.arrays  # since 0.3.0
    seconds = read("history/seconds").copy() if is_timed else np.full(used, np.nan)
    return Records(columns, np.int64(used), read("epoch_sums"), read("last_batches"), seconds)


def stored_validations(saved: Checkpoint) -> Validations:
    """The saved validations, without the best point."""

    def column(name: str) -> list:
        return saved.arrays[f"validation/{name}"].read().tolist()

    names = saved.description["validation_metrics"]
    rows = zip(column("value"), *(column(f"metrics/{i}") for i in range(len(names))), strict=True)
    scores = [Score(value, dict(zip(names, metrics, strict=True))) for value, *metrics in rows]
    return Validations(column("step"), scores, column("counted"), saved.description["best_index"])


def paths_of(tree: PyTree) -> list[str]:
    """The path of each leaf, as a checkpoint names it."""
    return [path for path, _ in named_leaves(tree, "")]

"""The `Result` of an eager stochastic run."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause
from jaxgd._engine.stochastic.progress import Progress
from jaxgd._engine.stochastic.records import history_of
from jaxgd._engine.stochastic.safeguard import DIVERGED
from jaxgd._engine.stochastic.stepper import Point, Stepper, copied


def report(
    stepper: Stepper,
    progress: Progress,
    cause: Cause,
    point: Point,
    value: float | None,
    last: Point | None,
) -> Result:
    """`last` is where the run ended, if `point` is an earlier one."""
    layout, local = stepper.problem.layout, stepper.placement.local
    params, state = layout.export(local(stepper.unflatten_point(*point)))
    last_params = layout.export(local(stepper.unflatten_point(*last)[0])) if last else params
    structure: Any
    leaves, structure = jax.tree.flatten(stepper.carry.rule_state)
    if cause == Cause.RUNNING:
        leaves = copied(leaves)  # the next launch reuses these buffers
    # What a rule has learnt from a divergence is of no use at the point that is returned.
    diverged = cause in DIVERGED
    aux = None
    if progress.aux:
        aux = jax.tree.unflatten(jax.tree.structure(stepper.aux_shape), progress.aux)
    history = _history(stepper, progress)
    return Result(
        params=layout.merge(params),
        value=value,
        steps=progress.step,
        evaluations=int(history.evaluations[-1]) if len(history.step) else progress.step,
        grad_norm=history.grad_norm[-1] if len(history.step) else np.nan,
        cause=int(cause),
        history=history,
        rule_state=None if diverged else layout.export(local(structure.unflatten(leaves))),
        aux=layout.export(aux),
        state=state,
        train_loss=progress.records.train_loss,
        recent_loss=progress.records.recent_loss,
        last_params=layout.merge(last_params),
        worsened=progress.worsened and point is not progress.validation.best_point and not diverged,
    )


def _history(stepper: Stepper, progress: Progress) -> History:
    if not progress.records.pieces:
        return History(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))
    columns, log = progress.records.columns(), progress.validation
    kept = [x for name, x in columns.items() if name.startswith("params/")]
    params = stepper.structure.children()[0].unflatten(kept) if kept else None
    step, sums, grad_norm = (columns[name] for name in ("step", "sums", "grad_norm"))
    history = history_of(np, stepper.outcome_shape, step, sums, grad_norm, params)
    if not log.steps:
        return history
    return dataclasses.replace(
        history, validation=np.array(log.values), validation_step=np.array(log.steps)
    )

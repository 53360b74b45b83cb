"""The `Result` of an eager stochastic run."""

from typing import Any

import jax
import numpy as np

from jaxgd._core.result import History, Result
from jaxgd._core.status import Cause
from jaxgd._engine.stochastic.progress import Progress
from jaxgd._engine.stochastic.step import metrics_tree
from jaxgd._engine.stochastic.stepper import Stepper, copied
from jaxgd._engine.stochastic.validation import Point


def report(
    stepper: Stepper, progress: Progress, cause: Cause, point: Point, value: float | None
) -> Result:
    layout, local = stepper.problem.layout, stepper.placement.local
    params, state = layout.export(local(stepper.unflatten_point(*point)))
    structure: Any
    leaves, structure = jax.tree.flatten(stepper.carry.rule_state)
    if cause == Cause.RUNNING:
        leaves = copied(leaves)  # the next launch reuses these buffers
    # What a rule has learnt from a divergence is of no use at the point that is returned.
    diverged = cause in (Cause.NOT_FINITE, Cause.BLOW_UP)
    aux = None
    if progress.aux:
        aux = jax.tree.unflatten(jax.tree.structure(stepper.aux_shape), progress.aux)
    history = _history(stepper, progress)
    return Result(
        params=layout.merge(params),
        value=value,
        steps=progress.step,
        evaluations=progress.step,
        grad_norm=history.grad_norm[-1] if len(history.step) else np.nan,
        cause=int(cause),
        history=history,
        rule_state=None if diverged else layout.export(local(structure.unflatten(leaves))),
        aux=layout.export(aux),
        state=state,
        train_loss=progress.records.train_loss,
    )


def _history(stepper: Stepper, progress: Progress) -> History:
    if not progress.records.pieces:
        return History(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))
    columns, log = progress.records.columns(), progress.validation
    rows, *sums = columns["sums"].T
    value, *metrics = (x / rows for x in sums)
    params = [x for name, x in columns.items() if name.startswith("params/")]
    return History(
        step=columns["step"],
        value=value,
        grad_norm=columns["grad_norm"],
        params=stepper.structure.children()[0].unflatten(params) if params else None,
        evaluations=columns["step"],
        metrics=metrics_tree(stepper.aux_shape, metrics) if metrics else None,
        validation=np.array(log.values) if log.steps else None,
        validation_step=np.array(log.steps) if log.steps else None,
    )

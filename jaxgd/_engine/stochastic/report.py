"""The `Result` of a stochastic run."""

from typing import Any

from jaxgd._core.result import History, Result
from jaxgd._engine.stochastic.history import Records
from jaxgd._engine.stochastic.step import Point
from jaxgd._engine.stochastic.stepper import Stepper


def result_of(
    stepper: Stepper, records: Records, history: History, point: Point, last: Point, **known: Any
) -> Result:
    """`point` is the one to return, and the run ended at `last`. `known` has the other fields."""
    layout, steps, xp = stepper.step.layout, known["steps"], records.xp
    # Records past the one in which the run ended, as a traced run has, do not count.
    trials = (history.evaluations - history.step) * (xp.cumsum(history.step >= steps) == 1)
    return Result(
        params=layout.merge(point.params),
        state=point.state,
        last_params=layout.merge(last.params),
        history=history,
        evaluations=steps + trials.sum(),
        grad_norm=history.grad_norm[-1] if len(history.step) else xp.nan,
        train_loss=records.train_loss,
        recent_loss=records.recent_loss() if len(history.step) else xp.nan,
        **known,
    )

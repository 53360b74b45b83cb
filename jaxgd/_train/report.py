"""The `Result` of a stochastic run."""

import jax

from jaxgd._core.result import History, Result
from jaxgd._train.history import Records, Values
from jaxgd._train.state import Point
from jaxgd._train.stepper import Stepper


def result_of(
    stepper: Stepper, records: Records, history: History, point: Point, last: Point, **known: Values
) -> Result:
    """The result that returns `point`, of a run that ended at `last`. `known` has other fields."""
    layout, steps, xp = stepper.step.loss.layout, known["steps"], records.xp
    params, state = stepper.trees_of(point)
    # Records past the one in which the run ended, as a traced run has, do not count.
    has_ended = history.step >= steps
    is_last_record = has_ended & (xp.cumsum(has_ended) == 1)
    trials = (history.evaluations - history.step) * is_last_record
    aux = known.pop("aux")
    return Result(
        params=layout.merge(params),
        state=state,
        last_params=layout.merge(stepper.trees_of(last)[0]),
        aux=jax.tree.unflatten(jax.tree.structure(stepper.outcome.aux), aux) if aux else None,
        history=history,
        evaluations=steps + trials.sum(),
        grad_norm=history.grad_norm[-1] if len(history.step) else xp.nan,
        train_loss=records.train_loss,
        recent_loss=records.recent_loss() if len(history.step) else xp.nan,
        **known,
    )

"""Tell a run without `rules.lazy` if that would make its steps many times as fast."""

import jax
import optax

from jaxgd._core.trees import named_leaves
from jaxgd._jax import cost
from jaxgd._train.loss import Batch, Evaluation, Loss
from jaxgd._train.state import TrainState
from jaxgd._train.updates import advice
from jaxgd._train.updates.lazy import LazyUpdate
from jaxgd._train.updates.protocol import Update

_GAIN = 10
_OVERESTIMATE = 3  # the estimate counts each of the rule's passes over a table, and XLA joins them
_FEWEST_ROWS, _FEWEST_NUMBERS = 2**12, 2**17  # a pass over less takes as long as any lazy step


def suggest_lazy(
    dense: Update,
    rule: optax.GradientTransformation,
    microbatch: int | None,
    inputs: tuple[TrainState, Loss, Batch, jax.Array | None],
) -> None:
    """Compare the estimated times of both updates, if most of the model could be tables."""
    old, _, batch, _ = inputs
    leaves = jax.tree.leaves(old.params)
    tall = sum(x.size for x in leaves if x.ndim and len(x) >= _FEWEST_ROWS)
    rest = sum(x.size for x in leaves) - tall
    if tall < max(_FEWEST_NUMBERS, _GAIN * rest) or not advice.is_first_time("lazy's gain"):
        return

    def estimate(update: Update) -> tuple[float, Evaluation]:
        closed, (_, seen) = jax.make_jaxpr(lambda: update(*inputs), return_shape=True)()
        return cost.estimate_seconds(closed.jaxpr, batch.placement.hardware), seen

    try:
        seconds, seen = estimate(LazyUpdate(rule, microbatch, explains=False))
    except (TypeError, ValueError):  # lazy refuses this run, or the loss reads its values
        return
    if seen.written and estimate(dense)[0] > _GAIN * _OVERESTIMATE * seconds:
        names = ", ".join(named_leaves(old.params, "x0")[i][0] for i in seen.written)
        advice.tell_once(
            f"Each step updates all of {names}, though a batch reads few of the rows. With "
            "jaxgd.rules.lazy(rule), steps would be over ten times as fast. SGD and Adagrad give "
            "the same result that way; momentum, Adam and weight decay then skip the unread rows."
        )

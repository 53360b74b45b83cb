"""Score the end of a transformed run on a whole table, as a study does if it has no validation."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgd._core.layout import Layout
from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree, at_least_float32
from jaxgd._jax.dependence import trace_dependence
from jaxgd._train.devices.placement import placement_of
from jaxgd._train.devices.sharding import CallersView
from jaxgd._train.loss import Evaluation, Loss
from jaxgd._train.mean_check import VALIDATION_WARNING
from jaxgd._train.scoring import checked_score, means

_ROWS_AT_ONCE = 1024


def mean_loss(
    loss: Callable[..., PyTree],
    result: Result,
    table: PyTree,
    *,
    layout: Layout,
    batch_size: int,
    args: tuple[PyTree, ...],
    has_aux: bool,
    weight: Callable[[PyTree], jax.Array | float] | None,
    validation_loss: Callable[..., PyTree] | None,
) -> jax.Array:
    """What validation on a pytree of dense arrays would give at `result.params`.

    The other arguments are those of the run. Several small batches are scored at once, since the
    table may have far more of them than the run had steps.
    """
    params, state = layout.split(result.params), result.state
    checked = Loss(
        function=loss,
        layout=layout,
        view=CallersView.of(placement_of(None, None), layout.leaves, args, state),
        has_state=state is not None,
        has_aux=has_aux,
        weight=weight,
    )

    def value_of(batch: PyTree) -> jax.Array:
        if validation_loss is None:
            return at_least_float32(checked.evaluate(params, state, batch, None)[0])
        return checked_score(checked.call(validation_loss, params, state, batch, None)).value

    def weight_and_value(batch: PyTree) -> jax.Array:
        seen = checked.weighed(Evaluation(value_of(batch), None, None), None, batch)
        batch_weight = _rows(batch) if seen.weight is None else seen.weight
        return jnp.array([batch_weight, seen.value], seen.value.dtype)

    rows = _rows(table)
    size = min(rows, batch_size)
    count, rest = divmod(rows, size)
    batches = jax.tree.map(lambda x: x[: count * size].reshape(count, size, *x.shape[1:]), table)
    if weight is None and rows > size:
        first = jax.tree.map(lambda x: x[0], batches)
        if trace_dependence(value_of, first).has_normalisers:
            warnings.warn(VALIDATION_WARNING, RuntimeWarning, stacklevel=2)
    at_once = min(count, max(1, _ROWS_AT_ONCE // size))
    scores = jax.lax.map(weight_and_value, batches, batch_size=at_once)
    if rest:
        last = weight_and_value(jax.tree.map(lambda x: x[-rest:], table))
        scores = jnp.concatenate([scores, last[None]])
    return jnp.asarray(means(scores))[0]


def _rows(table: PyTree) -> int:
    return len(jax.tree.leaves(table)[0])

"""One whole step of `train`: the update, the averages, and the numbers that the run records."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxgd._core import optax_rule
from jaxgd._core.scalars import is_metric
from jaxgd._core.trees import (
    Array,
    PyTree,
    all_finite,
    at_least_float32,
    is_inexact,
    strongly_typed,
)
from jaxgd._train.averaging import Averaging, averaged_leaves
from jaxgd._train.loss import Batch, Evaluation, Loss
from jaxgd._train.state import TrainState
from jaxgd._train.updates import Update, choose_update
from jaxgd._train.updates.dense import DenseUpdate
from jaxgd._train.updates.hint import suggest_lazy
from jaxgd.rules._lazy import refusing_hidden_lazy


class Start(NamedTuple):
    """What the caller gave a run to start from. `rule_state` is usually `None`."""

    params: PyTree
    state: PyTree
    rule_state: PyTree


class Outcome(NamedTuple):
    """What a step saw on its batch, before it changed the parameters.

    Attributes:
        scalars: The loss, each metric, and last any trials of a line search per unit of weight.
        weight: What those count for, or `None` if it is the batch's rows.
        state_failed: Whether the step left the model state not finite, if that is floating.
        written_rows: By a table's index among the parameters, the rows that the step wrote.
        tables_failed: Whether it wrote anything there that is not finite, if there are tables.
    """

    scalars: jax.Array
    weight: jax.Array | None
    grad: list[jax.Array]
    aux: PyTree
    state_failed: jax.Array | None
    written_rows: dict[int, jax.Array]
    tables_failed: jax.Array | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainStep:
    """A pure function from a run's state, a batch and the step's number to the next state.

    Attributes:
        root_key: The data and the implementation of the seed's key, if the loss takes a key.
    """

    loss: Loss
    rule: optax.GradientTransformation
    root_key: tuple[Array, str] | None = None
    averaging: Averaging | None = None
    microbatch: int | None = None

    @property
    def update(self) -> Update:
        return choose_update(self.rule, self.microbatch)

    def first_state(self, start: Start) -> TrainState:
        """The state before any step."""
        params, state = start.params, strongly_typed(start.state)
        with refusing_hidden_lazy(self.rule):
            rule_state = optax_rule.init_rule(self.rule, params)
        average = average_state = None
        if self.averaging:
            average = self.averaging.start(params)
            average_state = self.averaging.start(averaged_leaves(state))
        if start.rule_state is not None:
            rule_state = optax_rule.adopt_state(start.rule_state, rule_state)
            params = optax_rule.iterate_from(rule_state, params)
        return TrainState(params, rule_state, state, average, average_state)

    def __call__(
        self, old: TrainState, batch: Batch, step: jax.Array, full_aux: PyTree
    ) -> tuple[TrainState, Outcome]:
        """Take step number `step`. `full_aux` has the shapes of a full batch's aux, once known."""
        update, inputs = self.update, (old, self.loss, batch, self.key(step))
        new, seen = update(*inputs)
        if update.kind == DenseUpdate.kind:
            suggest_lazy(update, self.rule, self.microbatch, inputs)
        optax_rule.check_same_structure(old.rule_state, new.rule_state)
        new = strongly_typed(self._averaged(new, step))
        aux = strongly_typed(seen.aux)
        if full_aux is not None:  # a `squeeze` in the loss takes the axis of a batch of one row
            aux = jax.tree.map(lambda x, full: x[None] if x.ndim < full.ndim else x, aux, full_aux)
        written = seen.written or {}
        return new, Outcome(
            scalars=_scalars(seen._replace(aux=aux), new.rule_state, batch.size),
            weight=seen.weight,
            grad=jax.tree.leaves(seen.grad),
            aux=aux,
            state_failed=_turns_non_finite(jax.tree.leaves(old.state), jax.tree.leaves(new.state)),
            written_rows={index: rows.ids for index, rows in written.items()},
            tables_failed=~all_finite(written) if written else None,
        )

    def key(self, step: jax.Array | int) -> jax.Array | None:
        """The key that the loss gets at a step, if it takes one."""
        if self.root_key is None:
            return None
        data, kind = self.root_key
        return jax.random.fold_in(jax.random.wrap_key_data(jnp.asarray(data), impl=kind), step)

    def _averaged(self, new: TrainState, step: jax.Array) -> TrainState:
        if self.averaging is None or new.average is None or new.average_state is None:
            return new
        params = optax_rule.evaluation_point(new.rule_state, new.params)
        leaves = jax.tree.leaves(new.state)
        state = {index: leaves[index] for index in new.average_state.mean}
        return new._replace(
            average=self.averaging.extend(new.average, params, step),
            average_state=self.averaging.extend(new.average_state, state, step),
        )


def _scalars(seen: Evaluation, rule_state: PyTree, rows: int) -> jax.Array:
    value = at_least_float32(seen.value)
    scalars = [value, *filter(is_metric, jax.tree.leaves(seen.aux))]
    if optax_rule.makes_trials(rule_state):
        # The history multiplies each scalar by the weight, which gives the count back.
        weight = rows if seen.weight is None else jnp.where(seen.weight > 0, seen.weight, 1)
        scalars.append(jnp.asarray(optax_rule.search_trials(rule_state), value.dtype) / weight)
    return jnp.stack(scalars)


def _turns_non_finite(old: list[jax.Array], new: list[jax.Array]) -> jax.Array | None:
    """Whether a finite entry has stopped being so. A running minimum may start from infinity."""
    lost = [
        jnp.any(jnp.isfinite(a) & ~jnp.isfinite(b))
        for a, b in zip(old, new, strict=True)
        if is_inexact(b) and b.size
    ]
    return functools.reduce(jnp.logical_or, lost) if lost else None
